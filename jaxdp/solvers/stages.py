"""The stages of a solve: backups while they pay, and then policy iteration if it is needed.

A plain call runs `first` and `second` as programs of their own, so it compiles the second only when it comes to it.
Under a transform, `both` chains them on the device.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp import plan
from jaxdp.backups.base import Backup
from jaxdp.backups.expectation import Expectation
from jaxdp.linear.chain import working_bytes
from jaxdp.methods import column_generation, head_start, local_search, modified_policy_iteration, value_iteration
from jaxdp.methods.iterates import Progress, Setting
from jaxdp.methods.log import Log
from jaxdp.methods.problem import Blame, Estimate, Limits, Problem
from jaxdp.models import shortlist, terminal_values
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.numerics.arrays import is_float, largest, shapes_of
from jaxdp.numerics.batching import knowing_batch, where_needed
from jaxdp.numerics.memory import MAX_INDEX
from jaxdp.numerics.sharding import compiled
from jaxdp.solvers.conclusion import conclude
from jaxdp.solvers.solution import Solution

Method = Callable[[Problem, Setting], tuple[Estimate, Array]]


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


class Start(NamedTuple):
    values: Array | None
    policy: Array | None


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
    estimate, needed, valid = _back_up(problem.for_search(), limits, valid, start, method, history, progress)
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
    estimate, needed, valid = _back_up(constant, limits, valid, lax.stop_gradient(start), method, history, progress)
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
    """The solution with the terminal states' own values, which the stages hold at 0."""
    if call.terminal_value is None:
        return solution
    own, history = terminal_values.own(call.model, call.terminal_value), solution.history
    history = history and history._replace(value=history.value + lax.stop_gradient(own)[None])
    return solution._with(value=solution.value + own, history=history)


def _back_up(
    problem: Problem, limits: Limits, valid: Array, start: Start, method: Method | None, history: int, progress: bool
) -> tuple[Estimate, Array, Array]:
    """The first stage, from the user's starting point. Also says whether the second is needed, and all is valid."""
    (values, policy), prepared = start, problem.prepared
    log = Log.empty(history, prepared.R[:, 0], progress)
    if values is not None:
        values = jnp.where(
            prepared.terminal | (problem.episodic & (values == -jnp.inf)), 0, values.astype(problem.dtype)
        )
        values = jnp.where(largest(values) < jnp.inf, values, 0)
    if policy is not None:
        given, allowed = _following(problem, policy)
        policy, valid = shortlist.taken(given.prepared, given.backup.policy(prepared.R)), valid & allowed
        # Policy iteration can start from actions. Otherwise the solve starts from the given policy's values.
        if method or is_float(policy):
            brief = Limits(None, jnp.int32(MAX_INDEX) if limits.sweeps is None else limits.sweeps)
            how = modified_policy_iteration.run if limits.sweeps is None else value_iteration.run
            unlogged = Log.empty(0, prepared.R[:, 0], False)
            values, policy = _run(how, given, brief, values, unlogged, valid)[0].values, None
    if problem.backup.searches(prepared):
        best = shortlist.greedy(problem.whole, problem.starting_values(values), problem.discount.gamma, prepared.plan)
        problem, valid = problem.changed(prepared=best), valid & best.valid()
        method = method and partial(local_search.run, sweeps=method is modified_policy_iteration.run)
    if method is None:
        return _unproved(problem, values, policy, log), valid, valid
    estimate, good = _run(method, problem, limits, values, log, valid)
    if problem.may_be_episodic:  # As when the graph has settled every state.
        nothing_left = prepared.terminal.all()
        estimate, good = estimate._replace(bound=jnp.where(nothing_left, 0, estimate.bound)), good | nothing_left
    # An episodic solve has no bound, and no policy that is sure to end, until policy iteration has looked.
    return estimate, valid & ~good & (problem.episodic | ~estimate.cut_short), valid


def _following(problem: Problem, policy: Array) -> tuple[Problem, Array]:
    """The problem of evaluating a policy, and whether that is valid."""
    if problem.prepared.shortlist:
        problem, policy = problem.listing(policy[:, None]), jnp.zeros_like(policy)
    backup, valid = problem.backup.following(Expectation(policy)).bind(problem.prepared)
    return problem.changed(backup=backup), valid


def _unproved(problem: Problem, values: Array | None, policy: Array | None, log: Log) -> Estimate:
    """Where policy iteration starts if it runs alone: from the given policy, or else the greedy one."""
    R, v, no = problem.prepared.R, problem.starting_values(values), jnp.array(False)
    if policy is None:
        policy = problem.backup.policy(R if values is None else problem.action_values(v))
        policy = shortlist.taken(problem.prepared, policy) if problem.backup.adapts else policy
    gain, bound, blame = jnp.zeros((), R.dtype), jnp.array(jnp.inf, R.dtype), Blame(jnp.int32(0), jnp.int32(0))
    return Estimate(v, jnp.zeros_like(v), gain, R, policy, bound, log, no, no, blame)


def _run(
    method: Method, problem: Problem, limits: Limits, init: Array | None, log: Log, active: Array
) -> tuple[Estimate, Array]:
    """Runs a method in the way that suits the batch, if there is one."""
    shapes, R = shapes_of(problem.prepared), problem.prepared.R
    table_bytes = 3 * R.nbytes * (plan.action_blocks(len(R))[0] if problem.backup.searches(problem.prepared) else 1)

    def member_bytes(batched: Any) -> int:
        if shapes.shares_matrix(batched[0].prepared):
            return min(table_bytes, plan.shared_member_bytes(_of_discounts(batched[0])))
        return table_bytes + sum(leaf.size for leaf in jax.tree.leaves(shapes.model)) * shapes.R.dtype.itemsize

    setting = Setting(limits, init, Progress.none(problem, log), active)
    estimate, good = knowing_batch(partial(_run_member, method), problem, setting, member_bytes=member_bytes)
    # A batch would otherwise copy its given policies out of each chunk.
    return estimate if problem.backup.adapts else estimate._replace(policy=problem.backup.policy(R)), good


def _of_discounts(batched: Problem) -> bool:
    """Whether a batch, in which the flagged leaves vary, shares its model and its backup."""
    return not any(jax.tree.leaves((batched.prepared, batched.backup)))


def _run_member(method: Method, batched: Any, problem: Problem, setting: Setting) -> tuple[Estimate, Array]:
    shares = bool(batched) and problem.prepared.shares_matrix(batched[0].prepared)
    if method is modified_policy_iteration.run and setting.limits.sweeps is None and setting.init is None:
        of_discounts = shares and _of_discounts(batched[0])
        if of_discounts or not shares:  # Otherwise each member would read rows of its own.
            setting = setting._replace(init=head_start.values(problem, setting.limits.tol, of_discounts))
    if not shares:
        return method(problem, setting)
    shared = problem.prepared.model._for_batch()
    return method(problem.changed(prepared=problem.prepared._replace(model=shared)), setting._replace(shared=shared))
