"""Indexing and reducing whole arrays, in the forms that XLA compiles best."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import is_spread, is_traced
from jaxdp.numerics.floats import is_float, roundoff

# From this size on, XLA hands a plain reduction to a library kernel, whose `min` and `max` skip NaN.
_LIBRARY_SIZE = 4096


def take(v: Array, index: Array) -> Array:
    """`v[index]`, with indices clamped. Their range is checked elsewhere, once."""
    return v.at[index].get(mode="clip", wrap_negative_indices=False)


_compiled_take = compiled()(take)


def rows_of(table: Any, index: Any) -> Any:
    """`table[index]` outside a program, where the table may be NumPy's or lie on any mesh."""
    return table[index] if isinstance(table, np.ndarray) and not is_traced(index) else _compiled_take(table, index)


def pick(table: Array, column: Array) -> Array:
    """`table[s, column[s]]` for every row s. The columns are `[S]` or `[S, 1]`."""
    S, A = table.shape[:2]
    if is_spread(table, column):  # This form is slower, but keeps rows that are sharded where they are.
        return jax.vmap(take)(table, column)
    first = jnp.arange(S, dtype=jnp.uint32).reshape(column.shape) * A  # With no sign, it is clamped on one side only.
    return take(table.reshape(S * A, *table.shape[2:]), first + jnp.minimum(column.astype(jnp.uint32), A - 1))


def take_along(table: Array, columns: Array) -> Array:
    """`table[s, columns[s, k]]`, where `columns` may have one row for all."""
    if len(columns) == 1:
        return jnp.take(table, columns[0], axis=1, mode="clip")
    return jax.vmap(take)(table, columns)


def greatest_by_label(x: Array, label: Array) -> Array:
    """For each entry, the greatest x among those with its label. Labels are indices into x."""
    return take(jax.ops.segment_max(x, label, len(x), mode="clip"), label)


def with_column(table: Array, last: Array | float) -> Array:
    """The table with one more column. Unlike a concatenation, this fuses with what is around it."""
    wider = lax.pad(table, np.zeros((), table.dtype), [(0, 0, 0), (0, 1, 0)])
    is_last = lax.broadcasted_iota(jnp.int32, wider.shape, 1) == table.shape[1]
    return jnp.where(is_last, jnp.asarray(last, table.dtype).reshape(-1, 1), wider)


def first_largest(x: Array, axis: int = 0) -> Array:
    """`argmax` as int32. An int64 one, traced in a 64-bit part of a 32-bit program, cannot be compiled."""
    return lax.argmax(x, axis, jnp.int32)


# On a CPU, XLA takes milliseconds to compile a kernel, and each kernel has one result unless it is a joint reduction.


def _greater(a: tuple, b: tuple) -> tuple:
    return tuple(lax.bitwise_or(x, y) if x.dtype == bool else lax.max(x, y) for x, y in zip(a, b, strict=True))


def _joint_max(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    starts = tuple(np.array(-np.inf if is_float(x) else False, x.dtype) for x in arrays)
    return lax.reduce(arrays, starts, _greater, range(arrays[0].ndim))


def maxima(*arrays: Array) -> tuple[Array, ...]:
    """The greatest entry of each float or boolean array, or NaN if it holds one. They must have one shape."""
    if arrays[0].size < _LIBRARY_SIZE:
        return _joint_max(arrays)
    # The compiler drops the results that are not read. Whichever are, the flag keeps the reduction from the library.
    *greatest, spoilt = _joint_max((*arrays, functools.reduce(lax.bitwise_or, map(jnp.isnan, arrays))))
    return tuple(jnp.where(spoilt, jnp.nan, x) if is_float(x) else x for x in greatest)


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest entry, or NaN if there is one."""
    low, high = maxima(-x, x)
    return -low, high


def largest(x: Array) -> Array:
    """The maximum norm."""
    return jnp.maximum(*maxima(-x, x))


def typical(x: Array, size: Array) -> Array:
    """The geometric mean of |x|, which a few huge or vanishing entries hardly move. `size` is the largest."""
    return jnp.exp(jnp.log(jnp.abs(x) + roundoff(x.dtype) ** 2 * size).mean())


def irregular(like: Array) -> Array:
    """A fixed vector in [-1, 1] that has nothing to do with any model's structure: a hash of the index."""
    index = jnp.arange(1, len(like) + 1, dtype=jnp.uint32) * jnp.uint32(2654435761)
    return ((index ^ (index >> 15)) * jnp.uint32(2246822519)).astype(like.dtype) / 2.0**31 - 1


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` on pytrees, with a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
