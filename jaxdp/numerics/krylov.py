"""A Krylov step for linear systems that have no direct solve."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    rho: Array
    best: Array
    best_norm: Array
    steps: Array


def irregular(like: Array) -> Array:
    """A fixed vector in [-1, 1] that has nothing to do with any model's structure."""
    index = jnp.arange(1, len(like) + 1, dtype=jnp.uint32) * jnp.uint32(2654435761)
    return ((index ^ (index >> 15)) * jnp.uint32(2246822519)).astype(like.dtype) / 2.0**31 - 1


def bicgstab(
    apply: Callable[[Array], Array], b: Array, norm: Callable[[Array], Array], target: Array, max_steps: Array
) -> Array:
    """The best iterate of BiCGStab (van der Vorst, 1992) for `apply(x) = b`.

    The method can break down or drift from its own residual, so the caller must check the result.
    """
    scale = norm(b)
    b = b / scale
    # The usual choice, b itself, is orthogonal to the next residual on a cycle.
    shadow = b + jnp.max(jnp.abs(b)) * irregular(b) / 8

    def unfinished(state: _State) -> Array:
        return (state.steps < max_steps) & (state.best_norm * scale > target) & jnp.isfinite(state.rho)

    def step(state: _State) -> _State:
        along = apply(state.direction)
        alpha = state.rho / jnp.sum(shadow * along)
        half = state.residual - alpha * along
        across = apply(half)
        square = jnp.sum(across * across)
        omega = jnp.sum(across * half) / jnp.where(square > 0, square, 1)
        x = state.x + alpha * state.direction + omega * half
        residual = half - omega * across
        rho = jnp.sum(shadow * residual)
        direction = residual + (rho / state.rho) * (alpha / omega) * (state.direction - omega * along)
        size = norm(residual)
        best = jnp.where(size < state.best_norm, x, state.best)
        return _State(x, residual, direction, rho, best, jnp.fmin(size, state.best_norm), state.steps + 1)

    zero = jnp.zeros_like(b)
    start = _State(zero, b, b, jnp.sum(shadow * b), zero, norm(b), jnp.int32(0))
    return scale * lax.while_loop(unfinished, step, start).best
