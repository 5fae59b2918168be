"""The one path from a user's call to a `Solution`, shared by every iterative solver."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import checks, inputs
from jaxdp.models.base import Model
from jaxdp.models.inputs import Discount
from jaxdp.models.policy import normalised
from jaxdp.models.prepared import prepare
from jaxdp.numerics.arrays import is_float, is_traced
from jaxdp.numerics.batching import where_needed
from jaxdp.numerics.memory import MAX_INDEX, require_memory
from jaxdp.numerics.sharding import compiled
from jaxdp.solvers import careful, episodic, sweeps
from jaxdp.solvers.derivative import Root, differentiable
from jaxdp.solvers.failure import raise_if_failed
from jaxdp.solvers.log import Log, require_host, without_padding
from jaxdp.solvers.problem import Criterion, Estimate, Limits, Method, Problem
from jaxdp.solvers.rules import Given, Rule, Soft
from jaxdp.solvers.solution import Solution, Status, blanked_unless

_LARGE = 2**17
# The result, and what the loops of the two phases carry.
_HISTORY_COPIES = 6
_constant = jax.jit(lambda: 0)


def limit(name: str, value: Any) -> Any:
    """A count of iterations, which unlike a size may be traced."""
    if is_traced(value):
        return value
    whole = isinstance(value, float) and value.is_integer()
    return min(inputs.count(name, int(value) if whole else value), MAX_INDEX)


def run(
    mdp: Model,
    rule: Rule,
    gamma: ArrayLike | None,
    method: Method,
    tol: ArrayLike | None,
    max_iter: ArrayLike | None,
    init: ArrayLike | None,
    history: int,
    progress: bool,
    allow_unconverged: bool,
    *,
    n_sweeps: ArrayLike | None = None,
    init_policy: Array | None = None,
) -> Solution:
    """Checks a call's arguments, solves, and raises if a concrete solve failed. No `gamma` means the average."""
    checks.require_model(mdp)
    discount = Discount.of(1.0 if gamma is None else gamma)
    criterion = Criterion.TOTAL if discount.may_be_one() else Criterion.DISCOUNTED
    limits = Limits(
        None if tol is None else inputs.scalar("tol", tol, 0, jnp.inf),
        MAX_INDEX if max_iter is None else limit("max_iter", max_iter),  # type: ignore[arg-type]
        None if n_sweeps is None else limit("sweeps", n_sweeps),
    )
    if history := inputs.count("history", history, least=0):
        size = _HISTORY_COPIES * history * (mdp.n_states + 1) * mdp.dtype.itemsize
        require_memory(size, f"A history of {history:,} iterations", "Ask for fewer.", mdp)
    if progress:
        require_host()
    init = None if init is None else inputs.values("init", init, mdp.n_states)
    arguments = (mdp, mdp._checked, rule, discount, limits, init, init_policy)
    eager = not is_traced(arguments, _constant())  # Inside `jit` even a constant is traced.
    solve = functools.partial(
        _solve,
        *arguments,
        allow_unconverged or eager,  # A failure that will be raised keeps its last iterate.
        criterion=Criterion.AVERAGE if gamma is None else criterion,
        method=method,
        history=history,
        progress=bool(progress),
    )
    # Outside a transform, a large model need neither compile the careful phase nor reserve its memory unasked.
    in_stages = eager and method is not Method.NEWTON and mdp.n_states * mdp.n_actions >= _LARGE
    solution, unfinished, estimate = solve(None, sweeps_only=in_stages)
    if in_stages and unfinished:
        del solution
        solution, _, _ = solve(estimate, sweeps_only=False)
    raise_if_failed(solution, mdp, limits.tol, allow_unconverged)
    if history and not eager and jax.config.jax_debug_nans:  # type: ignore[attr-defined]
        return without_padding(solution)
    return solution


def _sweep(
    problem: Problem,
    limits: Limits,
    method: Method,
    init: Array | None,
    init_policy: Array | None,
    log: Log,
    valid: Array,
) -> tuple[Estimate, Array]:
    """The fast phase from the user's starting point, and whether the careful phase must follow."""
    prepared = problem.prepared
    if init is not None:
        init = jnp.where(prepared.terminal, 0, init.astype(prepared.R.dtype))
        init = jnp.where(jnp.isfinite(init).all(), init, 0)
    # Newton steps can start from actions. Anything else is evaluated first, and they start from its values.
    direct_start = init_policy is not None and method is Method.NEWTON and not is_float(init_policy)
    if init_policy is not None and not direct_start:
        given = dataclasses.replace(problem, rule=Given(init_policy))
        brief = Limits(None, jnp.int32(MAX_INDEX) if limits.sweeps is None else limits.sweeps, None)
        how = Method.AUTO if limits.sweeps is None else Method.BACKUPS
        start, _ = sweeps.iterate(given, brief, how, init, Log(jnp.int32(0), None, False), valid)
        init = start.centred
    estimate, good = sweeps.iterate(problem, limits, method, init, log, valid)
    if init_policy is not None and direct_start:
        estimate = estimate._replace(policy=init_policy)
    # An episodic solve has no bound, and no policy that is sure to end, until the careful phase has looked.
    return estimate, valid & ~good & (problem.episodic | ~estimate.cut_short)


@compiled("sweeps_only", "criterion", "method", "history", "progress")
def _solve(
    model: Model,
    checked: Any,
    rule: Rule,
    discount: Discount,
    limits: Limits,
    init: Array | None,
    init_policy: Array | None,
    keep_last: Array | bool,
    swept: Estimate | None,
    *,
    sweeps_only: bool,
    criterion: Criterion,
    method: Method,
    history: int,
    progress: bool,
) -> tuple[Solution, Array | None, Estimate | None]:
    """Solves, going on from `swept` if given. With `sweeps_only`, also says whether and from what to go on."""
    prepared = prepare(model, checked)
    dtype = prepared.R.dtype
    discount, valid = discount.cast(dtype)
    rule, allowed = rule.bind(prepared)
    valid &= allowed if checked else allowed & prepared.valid()
    if init_policy is not None:
        init_policy, allowed = normalised(init_policy, prepared)
        valid &= allowed
    counts = jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), limits[1:])
    limits = Limits(None if limits.tol is None else jnp.asarray(limits.tol, dtype), *counts)
    for setting, least in zip(limits, (0, 1, 1), strict=True):
        valid &= True if setting is None else setting >= least
    problem = Problem(prepared, rule, discount.gamma, discount.leak, criterion)

    frozen, limits, init, init_policy = lax.stop_gradient((problem, limits, init, init_policy))
    frozen = episodic.with_exact_signs(frozen)
    if swept is None:
        log = Log.empty(history, frozen.prepared.R[:, 0], progress)
        estimate, needed = _sweep(frozen, limits, method, init, init_policy, log, valid)
    else:
        estimate, needed = swept._replace(advantage=prepared.R), valid
    if sweeps_only:
        solution = _conclude(problem, limits, estimate, valid, keep_last, last=~needed)
        return solution, needed, estimate._replace(advantage=None)  # type: ignore[arg-type]
    member_bytes = frozen.chain(estimate.policy, prepared.terminal).working_bytes()
    estimate = where_needed(careful.finish, needed, estimate, (frozen, limits), lambda _: member_bytes)
    return _conclude(problem, limits, estimate, valid, keep_last, last=True), None, None


def _conclude(
    problem: Problem,
    limits: Limits,
    estimate: Estimate,
    valid: Array,
    keep_last: Array | bool,
    *,
    last: Array | bool,
) -> Solution:
    """Judges an estimate, and gives it its derivatives, or NaN."""
    frozen, rule, dtype = lax.stop_gradient(problem), problem.rule, estimate.centred.dtype
    answer = frozen.answer(estimate.centred, estimate.gain)
    # Numbers below the least normal one are flushed to zero, which the bounds so far leave out.
    underflow = 64 * jnp.finfo(dtype).tiny * jnp.where(frozen.episodic, len(answer), frozen.horizon)
    estimate = estimate._replace(bound=estimate.bound + jnp.where(answer.any(), underflow, 0))
    status = _status(frozen, limits, estimate, answer, valid)
    ok = (status == Status.CONVERGED) | (keep_last & (status <= Status.PRECISION) & jnp.isfinite(answer).all())
    bound = jnp.where(status <= Status.PRECISION, jnp.fmin(estimate.bound, jnp.inf), jnp.inf)
    log = estimate.log.record(answer, bound, new=False, last=last)

    centred = estimate.centred if frozen.average else jnp.where(frozen.closed, estimate.centred, answer)
    gain = jnp.full_like(centred, jnp.where(frozen.closed, estimate.gain, 0))
    # A failed member goes on with harmless numbers, so that nothing it shares with the others meets a NaN.
    root = Root(*(jnp.where(ok, x, 0) for x in (centred, gain, estimate.advantage)))
    policy = jnp.where(ok, estimate.policy, 0)
    root = differentiable(problem, root, policy, ok)

    solution = Solution(
        value=root.centred - root.centred[0] if problem.average else problem.answer(root.centred, root.gain),
        policy=rule.policy(root.advantage) if is_float(policy) else policy,
        advantage=root.advantage,
        error_bound=bound,
        iterations=log.iterations,
        status=status,
        history=log.history,
        log_policy=rule.log_policy(root.advantage) if isinstance(rule, Soft) else None,
        gain=root.gain if problem.average else None,
    )
    return blanked_unless(ok, solution, (problem.prepared.inputs, problem.gamma, rule))


def _status(problem: Problem, limits: Limits, estimate: Estimate, answer: Array, valid: Array) -> Array:
    if limits.tol is None:
        success = ~estimate.cut_short & (estimate.bound <= problem.acceptable(answer, estimate.policy))
    else:
        success = estimate.bound <= limits.tol
    success &= jnp.isfinite(estimate.bound) & jnp.isfinite(answer).all()
    status = jnp.where(estimate.cut_short, Status.MAX_ITER, Status.PRECISION)
    status = jnp.where(estimate.unbounded, Status.UNBOUNDED, jnp.where(success, Status.CONVERGED, status))
    return jnp.where(valid, status, Status.INVALID).astype(jnp.int32)
