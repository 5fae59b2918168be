"""Plain sweeps, x <- b + gamma P x. They converge as fast as the chain mixes, and need no memory."""

import jax.numpy as jnp
from jax import Array

from jaxdp import plan
from jaxdp.linear.system import Attempt, System, unsolved
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import irregular, largest, select


def solve(system: System, b: Array, start: Array, target: Array, max_steps: Array) -> Attempt:
    """Sweeps until the residual is rounding, or within the target."""

    def sweep(last: Attempt) -> Attempt:
        attempt, residual = system.attempt(b, last.x, last.steps + 1)
        # On a periodic chain, rounding can keep undamped sweeps swinging far above the residual that is asked for.
        return attempt._replace(x=last.x + jnp.where(last.steps < plan.MIXED_SWEEPS, 1, plan.DAMPING) * residual)

    def finished(last: Attempt) -> Array:
        return last.within(plan.RESIDUAL_AIM, target) | (last.steps >= max_steps) | jnp.isnan(last.residual)

    return loop.iterate_in_strides(sweep, unsolved(start), finished, plan.LIGHT_STRIDE)


def damped(system: System, residual: Array, count: Array) -> tuple[Array, Array, Array]:
    """The correction that so many damped sweeps make for a residual, the residual that is left, and its norm.

    On a long cycle the iterates circle the solution, and their mean gets there long before they do. So the better of
    the last and the mean is taken.
    """

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        done, x, left, total = state
        change = plan.DAMPING * left
        return done + 1, x + change, left - system.centre(system.apply(change)), total + x

    zeros = jnp.zeros_like(residual)
    start: tuple[Array, ...] = (jnp.zeros_like(count), zeros, residual, zeros)
    _, x, left, total = loop.iterate_in_strides(sweep, start, lambda state: state[0] >= count, plan.LIGHT_STRIDE)
    share = 1 / jnp.maximum(count, 1).astype(x.dtype)
    mean_left = x * (share / plan.DAMPING)  # The residuals add up to the whole move.
    size, mean_size = system.norms(left, mean_left)
    return select((count > 0) & (mean_size < size), (share * total, mean_left, mean_size), (x, left, size))


def mixes(system: System, max_steps: Array) -> Array:
    """Whether so many sweeps level an irregular vector out, by more than averaging over a region would."""
    start = irregular(system.chain.prepared.R[:, 0])
    level = plan.SLOW_MODE_SHARE / len(start) ** 0.5

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x = system.centre(system.chain.discount.gamma * system.step(state[0]))
        return x, largest(x), state[2] + 1

    def finished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] <= level) | (state[2] >= max_steps)

    first = (start, jnp.ones((), start.dtype), jnp.int32(0))
    return loop.iterate_in_strides(sweep, first, finished, plan.LIGHT_STRIDE)[1] <= level
