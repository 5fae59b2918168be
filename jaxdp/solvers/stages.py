"""The stages of a solve: backups while they pay, and then policy iteration if it is needed.

A plain call runs `first` and `second` as programs of their own, so it compiles the second only when it comes to it.
Under a transform, `both` chains them on the device.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp import plan
from jaxdp.backups.base import Backup
from jaxdp.linear.chain import working_bytes
from jaxdp.methods import column_generation
from jaxdp.methods.problem import Blame, Estimate, Limits, Problem
from jaxdp.models import terminal_values
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.numerics.batching import where_needed
from jaxdp.numerics.compiling import compiled
from jaxdp.solvers import first_stage
from jaxdp.solvers.conclusion import conclude
from jaxdp.solvers.first_stage import Method, Start
from jaxdp.solvers.solution import Solution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """What both stages need of a call."""

    criterion: type[Problem] = dataclasses.field(metadata={"static": True})
    model: Model
    checked: Any
    """The `RowSums` from when a concrete model was built, or None."""
    plan: plan.Plan
    backup: Backup
    discount: Discount
    limits: Limits
    keep_last: Array | bool
    """Whether a solve that falls short returns its last iterate."""
    terminal_value: Array | None = None
    survey: Any = None
    """What the graph decided, if it was asked before the first stage."""


@compiled()
def survey(call: Call) -> Any:
    problem, _, valid = _problem(lax.stop_gradient(call))
    return problem.for_search().take_survey(valid)


@compiled("method", "history", "progress")
def first(
    call: Call, start: Start, *, method: Method, history: int, progress: bool
) -> tuple[Solution, Array, Estimate]:
    """The solution after the first stage, whether the second is needed, and what that would start from."""
    problem, limits, valid = _problem(call)
    estimate, needed, valid = first_stage.run(problem.for_search(), limits, valid, start, method, history, progress)
    solution = conclude(problem, limits, estimate, valid, call.keep_last, last=~needed)
    return _paid(call, solution), needed, estimate._replace(advantage=None)  # type: ignore[arg-type]


@compiled()
def second(call: Call, estimate: Estimate) -> tuple[Solution, Blame]:
    problem, limits, valid = _problem(call)
    estimate = _finish(valid, estimate, (problem.for_search(), limits))
    return _paid(call, conclude(problem, limits, estimate, valid, call.keep_last)), estimate.blame


@compiled("method", "history", "progress")
def both(call: Call, start: Start, *, method: Method | None, history: int, progress: bool) -> tuple[Solution, Blame]:
    problem, limits, valid = _problem(call)
    constant = lax.stop_gradient(problem).for_search()
    estimate, needed, valid = first_stage.run(
        constant, limits, valid, lax.stop_gradient(start), method, history, progress
    )
    member_bytes = working_bytes(problem.prepared)
    estimate = where_needed(_finish, needed, estimate, (constant, limits), lambda _: member_bytes)
    return _paid(call, conclude(problem, limits, estimate, valid, call.keep_last)), estimate.blame


@jax.jit  # So that `where_needed` traces it once.
def _finish(needed: Array, estimate: Estimate, given: tuple[Problem, Limits]) -> Estimate:
    problem, limits = given
    # The first stage's table is not read, so that it is never stored unless the caller asks for action values.
    estimate = estimate._replace(advantage=problem.prepared.R)
    if problem.backup.searches(problem.prepared):
        return column_generation.finish(problem, limits, estimate, needed)
    return problem.finish(limits, estimate, needed)


def _problem(call: Call) -> tuple[Problem, Limits, Array]:
    """The problem and the limits in the model's dtype, and whether all input is valid."""
    discount, valid = call.discount.cast(call.model.dtype)
    own = None if call.terminal_value is None else terminal_values.own(call.model, call.terminal_value)
    model, backup = call.backup.paying(call.model, own, discount.gamma)
    prepared, backup = backup.prepare(model, call.checked, call.plan)
    backup, allowed = backup.bind(prepared)
    valid &= terminal_values.valid(model, call.terminal_value)
    # A search checks the model as it makes its first backup.
    checked = (call.checked and not prepared.survival) or backup.searches(prepared)
    valid &= allowed if checked else allowed & prepared.valid()
    tol, *counts = lax.stop_gradient(call.limits)
    counts = jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), counts)
    if tol is not None:  # Even an infinite tolerance asks for a finite bound.
        tol = jnp.minimum(jnp.asarray(tol, prepared.R.dtype), jnp.finfo(prepared.R.dtype).max)
    limits = Limits(tol, *counts)
    for setting, least in zip(limits, (0, 1, 1), strict=True):
        valid &= True if setting is None else setting >= least
    problem = call.criterion(prepared, backup, discount, prepared.terminal)
    return problem.changed(survey=call.survey) if call.survey else problem, limits, valid


def _paid(call: Call, solution: Solution) -> Solution:
    """The solution with its terminal states and their own values, which the stages hold at 0."""
    solution = solution._with(terminal=call.model.terminal)
    if call.terminal_value is None:
        return solution
    own = terminal_values.own(call.model, call.terminal_value)
    history = solution.history
    history = history and history._replace(value=history.value + lax.stop_gradient(own)[None])
    return solution._with(value=solution.value + own, history=history)
