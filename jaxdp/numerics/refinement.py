"""Iterating on the system of `equation.py` with direct or Krylov steps, which count only if the residual falls."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.numerics.arrays import largest, roundoff, select
from jaxdp.numerics.equation import ACCEPT, AIM, Equation, Map
from jaxdp.numerics.krylov import bicgstab, irregular


class Round(NamedTuple):
    x: Array
    residual: Array
    size: Array
    length: Array
    steps: Array
    finished: Array


def _sweeps(equation: Equation, start: Array, residual: Array, count: Array) -> tuple[Array, Array, Array]:
    """The last of so many iterates or their mean, whichever is better, with its residual and the size of that.

    On a long cycle the iterates circle the solution, and their mean gets there long before they do.
    """

    def sweep(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Damped, because a periodic chain would otherwise go round for ever at a discount of 1.
        x = equation.regauge(state[0] + 0.875 * state[1])
        return x, equation.residual(x), state[2] + (x - start)

    x, residual, moved = lax.fori_loop(0, count, sweep, (start, residual, jnp.zeros_like(start)))
    mean = equation.regauge(start + moved / jnp.maximum(count, 1).astype(x.dtype))
    other = lax.cond(count > 0, equation.residual, lambda _: residual, mean)
    size, other_size = equation.norm(residual), equation.norm(other)
    return select(other_size < size, (mean, other, other_size), (x, residual, size))


def refine(equation: Equation, start: Array, steps: Array, direct: Map | None) -> tuple[Round, Array]:
    """Alternates an accelerated step with sweeps, which always contract. Both lengthen while progress is slow.

    Also returns the amplification met: how far x moved, over the residual that it started with.
    """
    n, dtype = len(start), start.dtype
    holds = direct is not None and equation.system.direct_holds
    aim = jnp.where(holds, ACCEPT // 2, AIM).astype(dtype)

    def by_krylov(state: Round, length: Array) -> Array:
        target = jnp.maximum(equation.target, roundoff(dtype) * AIM * state.size)
        target = jnp.maximum(target, roundoff(dtype) * equation.norm(state.x))
        return bicgstab(lambda x: equation.centre(equation.apply(x)), state.residual, equation.norm, target, length)

    def accelerate(state: Round, length: Array) -> Array:
        if direct is None:
            return by_krylov(state, length)
        if holds is True:
            return direct(state.residual)
        return lax.cond(holds, lambda: direct(state.residual), lambda: by_krylov(state, length))

    def one_round(state: Round) -> Round:
        length = jnp.minimum(state.length, equation.max_steps - state.steps)
        x = equation.regauge(state.x + accelerate(state, length))
        residual = equation.residual(x)
        size = equation.norm(residual)
        x, residual, size = select(size < state.size, (x, residual, size), state[:3])
        quick = size < state.size / 4
        sweeps = jnp.where(quick | equation.within(ACCEPT, x, size), 0, length)
        x, residual, size = _sweeps(equation, x, residual, sweeps)
        steps = state.steps + sweeps + jnp.where(holds, 1, length)
        slow = ~(size < state.size / 2)
        # News crosses the chain in n sweeps, so only a longer round that gains nothing shows a stall.
        stalled = slow & (equation.within(ACCEPT, x, size) | (state.length > 2 * n + 1000))
        solved = equation.within(aim, x, size)
        finished = solved | stalled | (steps >= equation.max_steps) | ~jnp.isfinite(size)
        return Round(x, residual, size, jnp.where(quick, 1, 2) * state.length, steps, finished)

    residual = equation.residual(start)
    size = equation.norm(residual)
    solved = jnp.where(holds, equation.within(aim, start, size), size == 0)
    first = Round(start, residual, size, jnp.where(holds, 8, 64).astype(jnp.int32), steps, solved | ~jnp.isfinite(size))
    last = lax.while_loop(lambda state: ~state.finished, one_round, first)
    return last, equation.norm(last.x - start) / jnp.where(size > 0, size, 1)


def amplification(equation: Equation, active: Array) -> Array:
    """The most by which an error can exceed its residual, in either direction, or infinity if that cannot be told.

    For a chain that ends, it is the longest mean time to end. Otherwise it is that of the slowest mode, which two
    steps of inverse iteration find from an irregular vector.
    """
    forward, closed, zero = equation.untransposed(), equation.system.closed, jnp.zeros_like(equation.b)
    # A hundredth of what the irregular vector holds of a slow mode, or else a fraction of one step.
    target = jnp.where(closed, 1e-2 / len(zero) ** 0.5, 1 / 4)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        probe = forward.with_right_side(forward.centre(state[0] / largest(state[0])), target)
        last, met = refine(probe, zero, jnp.int32(0), None)
        # Rounding that is more than a small part of the right side could hide a far slower mode.
        clear = probe.within(ACCEPT, last.x, last.size) & (ACCEPT * roundoff(zero.dtype) * met < 1 / 32)
        solved = jnp.where(closed, clear, last.size <= 2 * target)
        return last.x, jnp.where(solved, jnp.maximum(2 * met, state[1]), jnp.inf)

    start = jnp.where(closed, irregular(zero), 1)
    return lax.fori_loop(0, jnp.where(closed, 2, 1) * active, step, (start, zero[0]))[1]
