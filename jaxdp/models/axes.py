"""Where a value lies on one axis: an increasing array, or a count that stands for the integers below it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.numerics.arrays import is_float, roundoff, take
from jaxdp.numerics.autodiff import finite, overwrite

# In roundoffs of an axis's largest value, what a short formula can miss a point by.
_ROUNDING = 16
# In roundoffs of two neighbouring points, a distance from one of them that is no move at all. Otherwise
# `x + 0.1 - 0.1` would leak to a neighbour, which at a discount of 1 changes where episodes end.
_SAME_POINT = 4
# However coarse the dtype, a value this far into a gap, as a share of it, is not at either end.
_OF_A_GAP = 1 / 4
# Comparing with each of this many points fuses into one kernel, and is as fast as a loop that bisects.
_FEW_POINTS = 16


class Place(NamedTuple):
    point: Array
    """The index of the point itself, or else the one below."""
    share: Array | None
    """The weight of the next point, on an axis that interpolates."""
    found: Array


def interpolates(axis: Any) -> bool:
    """Whether a value may lie between two points."""
    return not isinstance(axis, int) and is_float(axis) and axis.shape[-1] > 1


def locate(axis: Any, x: Array) -> Place:
    """The two points around x if the axis `interpolates`, and otherwise the point that it is."""
    if not interpolates(axis):
        return nearest(axis, x)
    u = _roundoff(axis, x)
    index = _last_at_most(axis[:-1], x)
    left, right = take(axis, index), take(axis, index + 1)
    share = (finite(x.astype(jnp.result_type(axis, x))) - left) / (right - left)
    least = jnp.minimum(_SAME_POINT * u * jnp.maximum(-left, right) / (right - left), _OF_A_GAP)
    share = overwrite(share, (share <= least) | (share >= 1 - least), lax.stop_gradient(share.clip(0, 1).round()))
    slack = _ROUNDING * u * jnp.maximum(-axis[0], axis[-1])
    return Place(index, share, (x >= axis[0] - slack) & (x <= axis[-1] + slack))


def nearest(axis: Any, x: Array) -> Place:
    """The point that x is, rounding aside."""
    x = lax.stop_gradient(x)
    if not isinstance(axis, int) and is_float(axis):
        axis = lax.stop_gradient(axis)
        below = _last_at_most(axis, x)
        left, right = take(axis, below), take(axis, below + 1)
        slack = _ROUNDING * _roundoff(axis, x) * jnp.abs(finite(axis)).max()
        slack = jnp.minimum(slack, jnp.where(right > left, _OF_A_GAP * (right - left), jnp.inf))
        up = jnp.abs(right - x) < jnp.abs(x - left)
        return Place(below + up, None, (x == left) | (jnp.abs(x - jnp.where(up, right, left)) <= slack))
    whole = x.round() if is_float(x) else x
    found = jnp.array(True)
    if is_float(x):
        found = jnp.abs(x - whole) <= jnp.minimum(_ROUNDING * roundoff(x.dtype) * (jnp.abs(x) + 1), _OF_A_GAP)
    if isinstance(axis, int):
        whole = whole.astype(jnp.promote_types(whole.dtype, jnp.int32))  # A narrow type may not hold the count.
        return Place(whole.astype(jnp.int32).clip(0, axis - 1), None, found & (whole >= 0) & (whole < axis))
    index = _last_at_most(axis, whole)
    return Place(index, None, found & (take(axis, index) == whole))


def increases(axis: Any) -> Array:
    """Whether an array is finite and increasing."""
    return jnp.isfinite(axis).all() & (axis[1:] > axis[:-1]).all()


def _roundoff(*arrays: Array) -> float:
    return max(roundoff(x.dtype) for x in arrays if is_float(x))


def _last_at_most(points: Array, x: Array) -> Array:
    """The last of the increasing points that is at most x, or else the first."""
    points, x = lax.stop_gradient((points, x))
    if len(points) <= _FEW_POINTS:
        return sum(((point <= x).astype(jnp.int32) for point in points[1:]), jnp.zeros(x.shape, jnp.int32))
    return bisect(lambda index: take(points, index) <= x, len(points), x.shape)


def bisect(holds: Callable[[Array], Array], n: int, shape: tuple[int, ...]) -> Array:
    """The last index below n at which a test holds, or else 0. Once it fails, it must fail for all later ones."""
    n_bits = (n - 1).bit_length()

    def halve(done: Array, index: Array) -> Array:
        further = jnp.minimum(index + (2 ** (n_bits - 1) >> done), n - 1)
        return jnp.where(holds(further), further, index)

    first = jnp.zeros(shape, jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(n_bits), halve, first) if n_bits else first
