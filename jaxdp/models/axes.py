"""Where a value lies on one axis: an increasing array, or a count that stands for the integers below it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.numerics.arrays import take
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.numerics.floats import is_float, roundoff

# In roundoffs of its terms, what a short formula can miss a point by.
_ROUNDING = 16
# How many times as large as a point, or as the gap beside it, those terms are taken to be at most. On a grid that spans
# many orders of magnitude, the rounding of the largest values would swallow the smallest.
_CANCELLING = 1024
# In roundoffs of two neighbouring points, a distance from one of them that is no move at all. Otherwise
# `x + 0.1 - 0.1` would leak to a neighbour, which at a discount of 1 changes where episodes end.
_SAME_POINT = 4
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
    index = _last_at_most(axis[:-1], x)
    left, right = take(axis, index), take(axis, index + 1)
    share = (finite(x.astype(jnp.result_type(axis, x))) - left) / (right - left)
    u = roundoff(share.dtype)
    # Where the dtype can hardly resolve a gap, even a move of a few roundoffs is a real share of it.
    least = jnp.minimum(_SAME_POINT * u * jnp.maximum(-left, right) / (right - left), u**0.5)
    share = overwrite(share, (share <= least) | (share >= 1 - least), lax.stop_gradient(share.clip(0, 1).round()))
    slack = _slack(axis, x)
    return Place(index, share, (x >= axis[0] - slack[0]) & (x <= axis[-1] + slack[-1]))


def nearest(axis: Any, x: Array) -> Place:
    """The point that x is, rounding aside."""
    x = lax.stop_gradient(x)
    if not isinstance(axis, int) and is_float(axis):
        axis = lax.stop_gradient(axis)
        below = _last_at_most(axis, x)
        index = below + (jnp.abs(take(axis, below + 1) - x) < jnp.abs(x - take(axis, below)))
        point = take(axis, index)
        # A wide gap beside a point says nothing of its rounding. Only 0 has no size of its own to go by.
        size = jnp.where((x == 0) | (point == 0), 1, jnp.abs(point))
        slack = jnp.minimum(take(_slack(axis, x), index), _ROUNDING * _roundoff(axis, x) * _CANCELLING * size)
        return Place(index, None, (x == point) | (jnp.abs(x - point) <= slack))
    whole = x.round() if is_float(x) else x
    found = jnp.array(True)
    if is_float(x):  # However large it is, a half is not whole.
        found = jnp.abs(x - whole) <= jnp.minimum(_ROUNDING * _roundoff(x) * (jnp.abs(x) + 1), 1 / 4)
    if isinstance(axis, int):
        whole = whole.astype(jnp.promote_types(whole.dtype, jnp.int32))  # A narrow type may not hold the count.
        return Place(whole.astype(jnp.int32).clip(0, axis - 1), None, found & (whole >= 0) & (whole < axis))
    index = _last_at_most(axis, whole)
    return Place(index, None, found & (take(axis, index) == whole))


def increases(axis: Any) -> Array:
    """Whether an array is finite and increasing."""
    return jnp.isfinite(axis).all() & (axis[1:] > axis[:-1]).all()


def _slack(axis: Array, x: Array) -> Array:
    """How far from each point rounding can have put x."""
    size = jnp.abs(finite(axis))
    gaps = jnp.diff(axis, prepend=-jnp.inf, append=jnp.inf)
    local = jnp.fmax(size, jnp.fmin(gaps[1:], gaps[:-1]))
    return _ROUNDING * _roundoff(axis, x) * jnp.minimum(size.max(), _CANCELLING * local)


def _roundoff(*arrays: Array) -> float:
    """That of the coarsest. Half precision is too coarse to tell rounding from a fault, and gets no more."""
    return min(max(roundoff(x.dtype) for x in arrays if is_float(x)), roundoff(jnp.float32))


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
