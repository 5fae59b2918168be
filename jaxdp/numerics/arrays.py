"""Small array operations that the whole package shares."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdp.numerics.modes import plain_modes

# A float32 sum of more terms than this could lose 1e-4 of its size.
LONG_SUM = 1024
# The golden ratio's inverse has no short binary form, so scaling a vector by it changes every rounding.
RESCALE = 0.6180339887
# From this size on, XLA hands a plain reduction to a library kernel, whose `min` and `max` skip NaN.
_LIBRARY_SIZE = 4096


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def shapes_of(tree: Any) -> Any:
    """The tree without its values, for a function that outlives the trace and so must hold no tracer."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), tree)


def is_spread(*trees: Any) -> bool:
    """Whether any leaf lies on a mesh of several devices, among which the compiler may divide it."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees))
    return any(size > 1 and name not in mesh.manual_axes for mesh in meshes for name, size in mesh.shape.items())


@contextlib.contextmanager
def eagerly_if_concrete(*trees: Any) -> Iterator[None]:
    """A context in which work on concrete input is done at once, even inside a caller's `jit`."""
    with plain_modes(), contextlib.nullcontext() if is_traced(*trees) else jax.core.eval_context():
        yield


def is_float(x: Any) -> bool:
    """Whether an array holds floating-point numbers."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def roundoff(dtype: DTypeLike) -> float:
    """The unit roundoff u: one operation has a relative error of at most u."""
    return float(jnp.finfo(dtype).eps) / 2


def least_payment(dtype: DTypeLike) -> Any:
    """What a reward that underflows is rounded up to. It survives division by a row's sum."""
    return 2 * jnp.finfo(dtype).tiny


def is_nonzero(x: Array) -> Array:
    """`x != 0`, also for subnormal numbers, which a CPU's arithmetic takes for 0."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"uint{8 * x.dtype.itemsize}")
    # The even factor drops the sign. The compiler would turn a plain test of the bits back into one of the float.
    return (x != 0) | (6 * bits > 4)


def is_subnormal(x: Array) -> Array:
    """Whether each entry lies between 0 and the least normal number."""
    return is_nonzero(x) & (jnp.abs(x) < jnp.finfo(x.dtype).tiny)


def subnormal_units(x: Array) -> Array:
    """How many times the least subnormal number goes into each positive subnormal x."""
    return lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.dtype.itemsize}").astype(x.dtype)


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision. The default on recent GPUs keeps only 10 bits."""
    highest = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if b.ndim > 1 or jax.__version_info__ < (0, 11):
        return highest(a, b)
    # A CPU always works at full precision, but in JAX 0.12 asking for it makes this product 3 to 15 times slower.
    return lax.platform_dependent(
        a, b, cpu=functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT), default=highest
    )


def take(v: Array, index: Array) -> Array:
    """`v[index]`, with indices clamped. Their range is checked elsewhere, once."""
    return v.at[index].get(mode="clip", wrap_negative_indices=False)


def widened(x: Array) -> Array:
    """`x` in float64, whatever the mode. Only `lax` operations are sure to keep it so."""
    with jax.enable_x64(True):
        return lax.convert_element_type(x, jnp.float64)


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


# On a CPU, XLA takes 5 ms to compile a kernel, and each kernel has one result unless it is a joint reduction.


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


def unfused(product: Array) -> Array:
    """The same numbers, rounded before any sum that follows. The compiler would fuse the two in some kernels only."""
    return jnp.where(product == product, product, jnp.nan)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` and the exact error of that addition (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` on pytrees, with a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
