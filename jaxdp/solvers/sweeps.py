"""The fast phase: backups of centred values, with cheap sweeps in between, stopped by span bounds.

If one backup changes every value by between `low` and `high`, the solution lies between the backed-up values
plus gamma / (1 - gamma) times each (MacQueen, 1966; Porteus, 1971). The midpoint is returned. The span shrinks
as fast as the chain mixes, whatever the discount.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.base import Model
from jaxdp.models.chain import follow, sweep_budget
from jaxdp.models.policy import Policy
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import extremes, is_float, largest, roundoff
from jaxdp.numerics.batching import knowing_batch
from jaxdp.solvers.log import Log
from jaxdp.solvers.problem import Estimate, Limits, Method, Problem
from jaxdp.solvers.rules import Given, Rule, Soft

# Value iteration that has not finished by now never will in good time, so Newton steps take over.
_MOST_BACKUPS = 100_000
# For the average reward, part of each step is held back, or a periodic chain would oscillate for ever.
_DAMPING = 0.875
# One model this small is solved as fast by Newton steps alone, and the program compiles sooner.
_TINY = 32


class _Backup(NamedTuple):
    """One backup of `centred`, and what it shows."""

    centred: Array
    q: Array
    value: Array
    middle: Array
    span: Array
    size: Array
    """The scale of the numbers that were rounded."""
    rounding: Array


class _State(NamedTuple):
    backup: _Backup
    policy: Policy
    """The policy that the last sweeps followed."""
    work: Array
    least_span: Array
    since_least: Array
    log: Log


class _Inner(NamedTuple):
    correction: Array
    change: Array
    sweeps: Array
    done: Array


def _span(x: Array) -> Array:
    low, high = extremes(x)
    return high - low


def _centre(x: Array, closed: Array) -> Array:
    low, high = extremes(x)
    return x - jnp.where(closed, low / 2 + high / 2, 0)


def backup_rounding(prepared: Prepared, rule: Rule, centred: Array, q: Array, value: Array) -> Array:
    """A bound on the rounding in one backup from `centred`, through `q`, to `value`."""
    u = roundoff(q.dtype)
    rounding = rule.rounding(q, value) + 3 * u * jnp.abs(value)
    if prepared.reward_error is not None:
        rounding += rule.value(q + 2 * prepared.reward_error) - value
    # Both the product and the row's sum are rounded.
    return largest(rounding) + (2 * prepared.model._product_terms + 5) * u * largest(centred)


def _assess(problem: Problem, centred: Array, q: Array) -> _Backup:
    value = problem.rule.value(q)
    residual = value - centred
    low, high = extremes(residual)
    rounding = backup_rounding(problem.prepared, problem.rule, centred, q, value)
    return _Backup(centred, q, value, low / 2 + high / 2, high - low, largest(centred) + largest(value), rounding)


def _gain(problem: Problem, backup: _Backup) -> Array:
    return jnp.where(problem.episodic, 0, problem.gamma * backup.middle)


def _answer(problem: Problem, backup: _Backup) -> tuple[Array, Array]:
    answer = problem.answer(backup.value, _gain(problem, backup))
    bound = problem.horizon * (problem.gamma * backup.span / 2 + backup.rounding)
    return answer, jnp.where(problem.episodic, jnp.inf, bound + 4 * roundoff(answer.dtype) * largest(answer))


def _needed_span(problem: Problem, limits: Limits, backup: _Backup) -> Array:
    """The span at which to stop: what the tolerance needs, or else what rounding leaves."""
    floor = 4 * roundoff(backup.size.dtype) * backup.size
    if limits.tol is None:
        return floor
    return jnp.maximum(floor, 2 * (limits.tol / problem.horizon - 3 * backup.rounding))


def _for_sweeps(model: Model, method: Method) -> Model:
    """A correction needs few digits, so it is swept in float32 where that halves the memory traffic.

    The bound comes from the next full backup, and does not depend on it.
    """
    return (model._in_float32() if method is Method.AUTO else None) or model


def _sweeper(
    problem: Problem, backup: _Backup, policy: Policy, scale: Array, method: Method, whole: Model | None
) -> tuple[Callable[[Array], Array], Array]:
    """A sweep of the correction to `backup.centred`, in units of `scale`, and the correction to start from.

    It uses the `whole` model if that is given, and otherwise a copy of the policy's rows.
    """
    prepared = problem.prepared
    model = whole or _for_sweeps(follow(prepared, policy, prepared.terminal), method)
    dtype = model.dtype
    shift = backup.centred + jnp.where(problem.closed, (backup.value - backup.centred).mean(), 0)
    residual, gamma = ((backup.value - shift) / scale).astype(dtype), problem.gamma.astype(dtype)
    if whole is None:
        onward = model._as_chain()
        return lambda d: residual + gamma * onward(d), residual
    rule = problem.rule if method is Method.AUTO else Given(policy)
    advantage = ((backup.q - shift[:, None]) / scale).astype(dtype)
    combine = rule.correction(advantage, residual, policy.astype(dtype) if is_float(policy) else policy)
    weight = prepared.normalise(problem.gamma).astype(dtype)
    return lambda d: combine(jnp.where(weight > 0, weight * model._expect(d), 0)), residual


def _correct(
    problem: Problem, limits: Limits, method: Method, model: Model, shared: bool, state: _State
) -> tuple[Array, Policy, Array]:
    """Sweeps from the last backup. Returns the new values, the policy followed and the number of sweeps."""
    backup = state.backup
    policy = problem.rule.policy(backup.q)
    scale = jnp.maximum(backup.span, jnp.where(problem.closed, 0, jnp.abs(backup.middle)))
    scale = jnp.where(scale > 0, scale, 1)
    # A batch that shares its model does better with one matrix product than with rows copied for each member.
    gathered = not shared and model._follow_pays(not is_float(policy))
    sweep, start = _sweeper(problem, backup, policy, scale, method, None if gathered else model)

    def step(_: Any, d: Array) -> Array:
        return d + _DAMPING * (sweep(d) - d) if problem.average else sweep(d)

    if method is Method.SWEEPS:
        assert limits.sweeps is not None
        count = limits.sweeps - 1
        return backup.centred + scale * lax.fori_loop(0, count, step, start), policy, count

    # Evaluating a policy closely is wasted while it still changes, but so is a round for only a sweep or two.
    # Beside sweeps of short rows, a round is cheap and a test of convergence is dear.
    A, budget, short = backup.q.shape[1], sweep_budget(model), model._product_terms <= 10
    fewest, most = (budget, budget) if not gathered else (A // 3, 3 * A) if short else (2 * A, 8 * A)
    stride = 4 if gathered and model._product_terms <= 64 else 1
    moved = jnp.abs(policy - state.policy).sum(1) if is_float(policy) else policy != state.policy
    changing = jnp.where((state.work == 0) & (not isinstance(problem.rule, Given)), 1, moved.mean())
    limit = jnp.where(changing > 0, min(most, budget), budget)
    u = roundoff(start.dtype)
    needed = jnp.maximum(_needed_span(problem, limits, backup) / scale, 16 * u)

    def some_sweeps(inner: _Inner) -> _Inner:
        new = lax.fori_loop(0, stride, step, inner.correction)
        if not short:  # The rounding of a long sum grows with any constant that the correction picks up.
            new -= jnp.where(problem.closed, new.mean(), 0)
        # The change over the last sweep is at most the mean over the stride.
        change, count = _span(new - inner.correction) / stride, inner.sweeps + stride
        done = (change <= needed) | ((change <= jnp.sqrt(changing) / 4) & (count >= fewest)) | (count >= limit)
        stalled = (change > 0.999 * inner.change) & (change < 256 * u * count)
        return _Inner(new, change, count, done | stalled | ~(change < jnp.inf))

    inner = _Inner(start, jnp.array(jnp.inf, start.dtype), jnp.int32(0), jnp.array(False))
    inner = lax.while_loop(lambda inner: ~inner.done, some_sweeps, inner)
    return backup.centred + scale * inner.correction.astype(scale.dtype), policy, inner.sweeps


def _run(
    method: Method,
    batched: Any,
    problem: Problem,
    coarse: Model,
    limits: Limits,
    init: Array | None,
    log: Log,
    active: Array,
) -> tuple[Estimate, Array]:
    prepared, rule = problem.prepared, problem.rule
    S, A = prepared.R.shape
    if method is Method.AUTO and batched is None and S <= _TINY:
        method = Method.NEWTON
    shared = batched is not None and prepared.model._shared_by(batched[0].prepared.model)

    def back_up(centred: Array) -> _Backup:
        return _assess(problem, centred, prepared.action_values(centred, problem.gamma))

    if init is not None:
        first = back_up(_centre(init, problem.closed))
    elif shared and method is Method.AUTO and not any(jax.tree.leaves((batched[0].prepared, batched[0].rule))):
        # Only the discount varies. Undiscounted backups are done once for the whole batch, and come closest for
        # the discounts near 1, which need the most digits.
        def undiscounted(_: Array, v: Array) -> Array:
            return _centre(rule.value(prepared.action_values(v, 1)), ~prepared.terminal.any())

        first = back_up(lax.fori_loop(0, 6, undiscounted, jnp.zeros(S, prepared.R.dtype)))
    else:
        first = _assess(problem, jnp.zeros(S, prepared.R.dtype), prepared.R)

    budget = sweep_budget(prepared.model) if method is Method.AUTO else _MOST_BACKUPS
    # Soft policies change at every round, so sweeps of them soon lose to Newton steps.
    most_rounds = jnp.minimum(limits.max_iter, 5) if isinstance(rule, Soft) else limits.max_iter

    def finished(state: _State) -> Array:
        backup = state.backup
        done = backup.span <= 4 * roundoff(backup.size.dtype) * backup.size
        if limits.tol is not None:
            done |= _answer(problem, backup)[1] <= limits.tol
        patience = jnp.where(backup.span > 4 * backup.rounding, S + 16, 1 if method is Method.AUTO else 8)
        return done | (state.since_least >= patience) | ~jnp.isfinite(backup.span)

    def unfinished(state: _State) -> Array:
        return active & ~finished(state) & (state.work < budget) & (state.log.iterations < most_rounds)

    def one_round(state: _State) -> _State:
        if method is Method.BACKUPS:
            values, policy, count = state.backup.value, state.policy, jnp.int32(0)
        else:
            values, policy, count = _correct(problem, limits, method, coarse, shared, state)
        backup = back_up(_centre(values, problem.closed))
        since_least = jnp.where(backup.span < state.least_span, 0, state.since_least + 1)
        work = state.work + (count + A if method is Method.AUTO else count + 1)
        log = state.log.record(*_answer(problem, backup))
        return _State(backup, policy, work, jnp.minimum(backup.span, state.least_span), since_least, log)

    if method is Method.NEWTON:
        return _estimate(problem, first, log)._replace(bound=jnp.full_like(first.span, jnp.inf)), jnp.array(False)
    log = log.record(*_answer(problem, first))
    state = _State(first, rule.policy(first.q), jnp.int32(0), first.span, jnp.int32(0), log)
    state = lax.while_loop(unfinished, one_round, state)
    estimate = _estimate(problem, state.backup, state.log)
    good = _at_full_accuracy(problem, state.backup, estimate) if limits.tol is None else estimate.bound <= limits.tol
    cut_short = ~good & ~finished(state) & (state.log.iterations >= limits.max_iter)
    return estimate._replace(cut_short=cut_short), good


def _estimate(problem: Problem, backup: _Backup, log: Log) -> Estimate:
    advantage, policy, no = backup.q - backup.value[:, None], problem.rule.policy(backup.q), jnp.array(False)
    return Estimate(backup.value, _gain(problem, backup), advantage, policy, _answer(problem, backup)[1], log, no, no)


def _at_full_accuracy(problem: Problem, backup: _Backup, estimate: Estimate) -> Array:
    """Whether Newton steps could add little. This goes by the likely error, since the bound is pessimistic."""
    u, size = roundoff(backup.q.dtype), largest(problem.answer(estimate.centred, estimate.gain))
    likely = problem.horizon * (problem.gamma * backup.span / 2 + u * backup.size)
    # Where rewards cancel, their own rounding sets the error.
    inherent = jnp.minimum(32 * u * problem.horizon * problem.reward_scale(estimate.policy), 1024 * u * size)
    allowed = jnp.maximum(32 * u * size, jnp.where(problem.closed, inherent, 0))
    if not problem.prepared.model._fits_matrix:  # The last digits of float64 would cost several whole solves.
        allowed = jnp.maximum(allowed, 1e-12 * size)
    # Values that should be 0 shrink until they underflow, and only Newton steps make them exact.
    underflows = (size > 0) & (size < jnp.finfo(size.dtype).tiny / u**2)
    return (likely <= allowed) & (estimate.bound <= 1e-3 * size) & ~underflows


def iterate(
    problem: Problem, limits: Limits, method: Method, init: Array | None, log: Log, active: Array
) -> tuple[Estimate, Array]:
    """Runs backups while they pay. Returns the estimate, and whether it is good enough to stop at."""
    prepared, model = problem.prepared, problem.prepared.model

    def member_bytes(batched: Any) -> int:
        if model._shared_by(batched[0].prepared.model):
            # The product needs some hundreds of columns to run at full speed.
            return min(3 * prepared.R.nbytes, 2**15)
        return 3 * prepared.R.nbytes + model._stored_entries * prepared.R.itemsize

    arguments = (problem, _for_sweeps(model, method), limits, init, log, active)
    return knowing_batch(partial(_run, method), *arguments, member_bytes=member_bytes)
