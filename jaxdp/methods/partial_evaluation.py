"""The sweeps of modified policy iteration.

They solve for a correction to the values, in units of the span. That needs few digits, so unless the user counts the
sweeps they run in float32, which halves the memory traffic. The bound comes from the next backup, whatever they do.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp import bounds, plan
from jaxdp.methods import anderson, iterates
from jaxdp.methods.iterates import Iterate, Progress, Setting
from jaxdp.methods.problem import Problem
from jaxdp.models.policy import policy_mean
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import extremes
from jaxdp.numerics.floats import is_float, roundoff

Sweep = Callable[[Array], Array]


def evaluate(
    problem: Problem, setting: Setting, last: Iterate, schedule: plan.Schedule | None = None
) -> tuple[Array, Array]:
    """Values nearer to those of `last.policy`, and the work that they took, in sweeps."""
    # The residual is centred and scaled, so that float32 can hold it.
    shift = jnp.where(problem.relative, last.span.middle, 0)
    scale = jnp.maximum(last.span.width, jnp.abs(last.span.middle - shift))
    scale = jnp.where(scale > 0, scale, 1)
    sweep, start, restricted = _sweep(problem, setting, last, last.before + shift, scale)
    if setting.limits.sweeps is not None:
        count = setting.limits.sweeps - 1
        return last.before + scale * lax.fori_loop(0, count, lambda _, x: sweep(x), start), count

    S, A = last.q.shape
    schedule = schedule or plan.sweep_schedule(
        problem.prepared.plan, S, A, problem.prepared.model._structure, restricted
    )
    needed = _needed_width(problem, setting, last) / scale
    correction, count = _sweep_enough(problem, schedule, sweep, start, needed, last.progress, restricted)
    return last.before + scale * correction.astype(scale.dtype), count + A - 1  # A backup costs A sweeps.


def _sweep(problem: Problem, setting: Setting, last: Iterate, base: Array, scale: Array) -> tuple[Sweep, Array, bool]:
    """A sweep of the correction to `base`, the correction to start from, and whether the policy's rows were copied."""
    chain = problem.chain(last.policy, last.before)
    exact = setting.limits.sweeps is not None
    # A batch that shares its model does better with one matrix product than with rows copied for each member.
    shared = setting.shared if problem.backup.risk_neutral else None
    restricted = shared is None and chain.restricts()
    model = chain.rows() if restricted else chain.prepared.model
    model = model if exact else shared or model._approximate()
    residual = ((last.values - base) / scale).astype(model.dtype)
    gamma = chain.discount.gamma.astype(model.dtype)
    if restricted:
        transition = model._transition(transposed=False)

        def whole_sweep(x: Array) -> Array:
            return residual + gamma * transition(x)
    else:
        advantage = ((last.q - base[:, None]) / scale).astype(model.dtype)
        policy = last.policy.astype(model.dtype) if is_float(last.policy) else last.policy
        # The discount stays out of this table, so that a batch of discounts shares it.
        weight = chain.prepared.normalise(jnp.ones((), scale.dtype)).astype(model.dtype)

        def whole_sweep(x: Array) -> Array:
            future = jnp.where(weight > 0, weight * model._expect(gamma * x), 0)
            if exact:
                return residual + policy_mean(future, policy)
            return problem.backup.sweep(advantage, residual, policy, future)

    def sweep(x: Array) -> Array:
        return whole_sweep(x) if problem.damping == 1 else x + problem.damping * (whole_sweep(x) - x)

    return sweep, residual, restricted


def _needed_width(problem: Problem, setting: Setting, last: Iterate) -> Array:
    """The span at which to stop: what the tolerance needs, with room to spare, or else what rounding leaves."""
    # Sweeps that stop just at the noise leave backup after backup just above it.
    floor, tol = plan.TOL_SHARE * iterates.noise(last.span), setting.limits.tol
    if tol is None:
        return floor
    # The span bound counts half the width and one rounding. The next backup rounds each end of the span once more.
    return jnp.maximum(floor, 2 * (tol / problem.horizon - 3 * bounds.span_rounding(problem.prepared, last.span)))


class _Stride(NamedTuple):
    correction: Array
    change: Array
    """The span of its change in one sweep."""
    change_before: Array
    sweeps: Array
    memory: anderson.Memory | None


def _sweep_enough(
    problem: Problem,
    schedule: plan.Schedule,
    sweep: Sweep,
    start: Array,
    needed: Array,
    progress: Progress,
    restricted: bool,
) -> tuple[Array, Array]:
    """Sweeps until the change is what is `needed`, or is small beside what a changing policy will undo."""
    u = roundoff(start.dtype)
    changing = progress.changing
    length = loop.length(schedule.stride)
    # A policy that held for one round may yet change, so the sweeps that it gets grow with the work so far.
    settled = jnp.clip(2 * progress.work, schedule.most, problem.prepared.plan.sweep_budget)
    most = jnp.where(changing > 0, schedule.most, settled)

    def swept(last: _Stride) -> tuple[Array, Array]:
        """The last two corrections of a stride."""
        return lax.fori_loop(0, length, lambda _, x: (x[1], sweep(x[1])), (last.correction,) * 2)

    def plain(last: _Stride) -> _Stride:
        new = swept(last)[1]
        low, high = _range(problem, new - last.correction)  # The mean change over a stride saves keeping a vector.
        width = (high - low) / jnp.asarray(length, new.dtype)
        # The rounding of a long sum grows with any constant that the correction picks up.
        new -= jnp.where(problem.relative, low / 2 + high / 2, 0)
        return _Stride(new, width, last.change, last.sweeps + length, None)

    def mixed(last: _Stride) -> _Stride:
        assert last.memory
        before, new = swept(last)
        change = new - last.correction
        low, high = _range(problem, new - before)  # The mean change would hide a cycle that a mix goes on to remove.
        shift = jnp.where(problem.relative, change.mean(), 0)
        # The solution is within a horizon of changes. Episodes go on from these values, which must not overshoot.
        farthest = jnp.where(problem.episodic, 0, 2 * problem.discount.horizon)
        new, memory = anderson.mix(last.memory, anderson.Step(new - shift, change - shift), farthest)
        return _Stride(new, high - low, last.change, last.sweeps + length, memory)

    def finished(last: _Stride) -> Array:
        change = last.change
        if not restricted:  # The next backup is one more sweep. To count on that is a gamble where it costs many.
            rate = (change / jnp.minimum(last.change_before, 1)) ** jnp.asarray(1 / length, start.dtype)
            change *= jnp.minimum(2 * rate, 1)
        accurate = change <= jnp.maximum(needed, 2 * plan.SPAN_NOISE * u)
        enough = (last.change <= plan.useful_change(changing)) & (last.sweeps >= schedule.fewest)
        spent = last.sweeps >= most
        noisy = last.change < plan.SWEEP_NOISE * u * last.sweeps
        stalled = noisy & (last.change >= plan.STALLED * last.change_before)
        return accurate | enough | spent | stalled | jnp.isnan(last.change)

    unknown = jnp.array(jnp.inf, start.dtype)
    stride, memory = (mixed, anderson.Memory.empty(start)) if schedule.accelerated else (plain, None)
    last = loop.iterate(stride, _Stride(start, unknown, unknown, jnp.int32(0), memory), finished)
    return last.correction, last.sweeps


def _range(problem: Problem, change: Array) -> tuple[Array, Array]:
    """The least and the greatest change. As in `bounds.span`, a survival adds a state that does not change."""
    low, high = extremes(change)
    return (low, high) if problem.prepared.survival is None else (jnp.minimum(low, 0), jnp.maximum(high, 0))
