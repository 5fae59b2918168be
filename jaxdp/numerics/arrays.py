"""Small array operations that the whole package shares."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def eagerly_if_concrete(*trees: Any) -> contextlib.AbstractContextManager:
    """A context in which work on concrete input is done at once, even inside a caller's `jit`."""
    return contextlib.nullcontext() if is_traced(*trees) else jax.core.eval_context()


def is_float(x: Any) -> bool:
    """Whether an array holds floating-point numbers."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def roundoff(dtype: DTypeLike) -> float:
    """The unit roundoff u: one operation has a relative error of at most u."""
    return float(jnp.finfo(dtype).eps) / 2


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision. The default on recent GPUs keeps only 10 bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def take(v: Array, index: Array) -> Array:
    """`v[index]`, with indices clamped. Their range is checked elsewhere, once."""
    return v.at[index].get(mode="clip", wrap_negative_indices=False)


def pick(table: Array, column: Array) -> Array:
    """`table[s, column[s]]` for every row s."""
    return jax.vmap(take)(table, column)


def largest(x: Array) -> Array:
    """The maximum norm."""
    return jnp.max(jnp.abs(x))


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` and the exact error of that addition (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` on pytrees, with a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
