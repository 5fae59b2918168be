"""States, actions and events with names: products of axes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxdp.models import axes, inputs
from jaxdp.models.pytree import Immutable
from jaxdp.numerics.arrays import take
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import is_traced, to_host
from jaxdp.numerics.floats import is_float
from jaxdp.numerics.memory import MAX_INDEX


class Markov(Immutable):
    """An axis of the state that moves by its own transition matrix, whatever the action and the other axes.

    Args:
        values: `[n]`, the levels, in any order. A count stands for the integers below it.
        transition: `[n, n]`, the probability of going from level i to level j. Each row must sum to 1, as for
            `MDP`.

    Examples:
        >>> jaxdp.Markov([0.1, 1.0], [[0.9, 0.1], [0.2, 0.8]])
        Markov(2 levels from 0.1 to 1)
    """

    values: Array
    transition: Float[Array, "n n"]
    _leaves = ("values", "transition")

    def __init__(self, values: ArrayLike | list, transition: ArrayLike | list) -> None:
        levels = _points("The values of a Markov axis", np.arange(values) if _is_count(values) else values)  # type: ignore[arg-type]
        matrix = inputs.shaped("transition", transition, (len(levels),) * 2, "[len(values), len(values)]")
        matrix = inputs.probabilities(matrix, inputs.float_dtype(transition))
        if not is_traced(matrix):
            _require_stochastic(to_host(matrix, float))
        vars(self).update(values=levels, transition=matrix)

    def __repr__(self) -> str:
        return f"Markov({_outline(self.values, 'levels')})"


class Space(Immutable):
    """A product of named axes, numbered in row-major order: the last axis varies fastest.

    It is a pytree, so its grids and transition matrices can be batched and differentiated. `space["wealth"]` gives
    the values of one axis, and `x.reshape(space.shape)` lays a vector over the states out by axis.

    Args:
        **axes: Each a count n for the integers below it, an increasing array, or a `Markov`.

    Attributes:
        names: The names of the axes, in order.

    Examples:
        >>> space = jaxdp.Space(stock=3, price=[0.5, 2.0])
        >>> int(space.index({"stock": 2, "price": 0.5})), float(space.state(3)["price"])
        (4, 2.0)
    """

    names: tuple[str, ...]
    _arrays: tuple[Array | Markov | None, ...]
    _counts: tuple[int | None, ...]
    _leaves = ("_arrays",)
    _static = ("names", "_counts")

    def __init__(self, /, **axes: Markov | ArrayLike | list | range) -> None:
        if not axes:
            raise ValueError("A Space needs an axis, as in Space(stock=10).")
        read = [_axis(name, axis) for name, axis in axes.items()]
        vars(self).update(
            names=tuple(axes),
            _arrays=tuple(None if isinstance(axis, int) else axis for axis in read),
            _counts=tuple(axis if isinstance(axis, int) else None for axis in read),
        )
        if self.size > MAX_INDEX:
            raise ValueError(f"A Space of shape {self.shape} has {self.size:,} points, which overflows int32 indices.")

    def __repr__(self) -> str:
        def outline(axis: Any) -> str:
            return repr(axis) if isinstance(axis, int | Markov) else _outline(axis, "points")

        return f"Space({', '.join(f'{name}={outline(axis)}' for name, axis in self._axes.items())})"

    def __iter__(self) -> Iterator[str]:
        """The names of the axes."""
        return iter(self.names)

    def __getitem__(self, name: str) -> Array:
        """The values of one axis."""
        if name not in self.names:
            raise KeyError(f"There is no axis {name!r}. The axes are {list(self.names)}.")
        axis = self._axes[name]
        return jnp.arange(axis) if isinstance(axis, int) else axis.values if isinstance(axis, Markov) else axis

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(count or self[name].shape[-1] for name, count in zip(self.names, self._counts, strict=True))

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    def state(self, index: ArrayLike | list) -> dict[str, Array]:
        """The value on each axis, for an array of indices. One out of range raises, or if traced gives NaN or -1."""
        return dict(zip(self.names, _state(self, checked_indices(index, self.size)), strict=True))

    def index(self, state: Mapping[str, ArrayLike | list]) -> Array:
        """The index of each state, from arrays that broadcast together.

        A state that is not in the space, rounding aside, raises ValueError, or gives -1 if it is traced. So does a
        level that a `Markov` axis repeats, since that could be either state.
        """
        if not isinstance(state, Mapping) or set(state) != set(self.names):
            given = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"A state is a dict with the keys {list(self.names)}, but this is {given}.")
        values = [inputs.as_array(name, state[name]) for name in self.names]
        index, found = _index(self, values)
        if not is_traced(index) and not to_host(found).all():
            axis, *where = np.argwhere(~to_host(found))[0]
            name = self.names[axis]
            value = np.broadcast_to(to_host(values[axis]), index.shape)[tuple(where)]
            if isinstance(self._axes[name], Markov) and np.isclose(to_host(self[name]), value, atol=0).sum() > 1:
                raise ValueError(f"The axis {name} repeats the level {value}. Give Markov a count for its values.")
            raise ValueError(f"{name}={value} is not in the space, whose axis has {self._outline(name)}.")
        return index

    @property
    def _axes(self) -> dict[str, Any]:
        return {name: n or array for name, n, array in zip(self.names, self._counts, self._arrays, strict=True)}

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        arrays = (self[name] for name, count in zip(self.names, self._counts, strict=True) if count is None)
        return next((x.shape[:-1] for x in arrays if x.ndim > 1), ())

    def _digits(self, index: Any) -> list[Any]:
        """The position on each axis."""
        if len(self.shape) == 1:
            return [index]
        return [index // math.prod(self.shape[k + 1 :]) % n for k, n in enumerate(self.shape)]

    def _values(self, digits: list[Any]) -> dict[str, Array]:
        return {
            name: jnp.asarray(digit, int) if count else take(self[name], digit)
            for name, count, digit in zip(self.names, self._counts, digits, strict=True)
        }

    def _valid(self) -> Array:
        """Whether the axes that were traced, and so not checked, are finite and in order."""
        valid = jnp.array(True)
        for axis in self._arrays:
            if axis is not None:
                valid &= jnp.isfinite(axis.values).all() if isinstance(axis, Markov) else axes.increases(axis)
        return valid

    def _outline(self, name: str) -> str:
        return _outline(self[name], "points")

    def _label(self, index: int) -> str:
        """One point, for a message."""
        return ", ".join(f"{name}={shown(x)}" for name, x in self.state(index).items())


def shown(x: Any) -> str:
    """A number, for a message. Seven digits are what float32 holds."""
    return f"{float(x):.7g}" if is_float(x) else str(x)


def checked_indices(index: Any, size: int) -> Any:
    """An integer array, which must be in range if it is concrete."""
    index = inputs.read("index", index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise ValueError(f"An index is an integer, but this is {index.dtype} of shape {index.shape}.")
    if not is_traced(index) and (bad := ((known := to_host(index)) < 0) | (known >= size)).any():
        raise ValueError(f"The index {known[bad][0]} is out of the range 0 to {size - 1}.")
    return index


def blank_unless(known: Array, x: Array) -> Array:
    """`x`, or NaN, or else what -1 is in its dtype."""
    return jnp.where(known, x, jnp.nan if is_float(x) else jnp.array(-1).astype(x.dtype))


@compiled()
def _state(space: Space, index: Array) -> list[Array]:
    values = space._values(space._digits(inputs.indices(index)))
    return [blank_unless((index >= 0) & (index < space.size), x) for x in values.values()]


@compiled()
def _index(space: Space, values: list[Array]) -> tuple[Array, Array]:
    """The index or -1, and whether each axis has its value."""
    index, found = jnp.int32(0), []
    for axis, n, x in zip(space._axes.values(), space.shape, jnp.broadcast_arrays(*values), strict=True):
        if isinstance(axis, Markov):
            order = jnp.argsort(axis.values)
            place = axes.nearest(axis.values[order], x)
            unique = (axis.values[:, None] == axis.values[None]).sum(1) == 1
            level = take(order, place.point).astype(jnp.int32)
            place = axes.Place(level, None, place.found & take(unique, level))
        else:
            place = axes.nearest(axis, x)
        index = index * n + place.point
        found.append(place.found)
    return jnp.where(jnp.stack(found).all(0), index, -1), jnp.stack(found)


def _is_count(x: Any) -> bool:
    return isinstance(x, int | np.integer) or (getattr(x, "ndim", None) == 0 and not is_float(x))


def _axis(name: str, axis: Any) -> Any:
    if isinstance(axis, Markov):
        return axis
    if _is_count(axis):
        return inputs.count(f"The count of the axis {name}", axis)
    points = _points(f"The axis {name}", axis)
    if not is_traced(points):
        known = to_host(points)
        for k in np.flatnonzero(known[1:] <= known[:-1])[:1]:
            raise ValueError(
                f"The axis {name} must be increasing, but in {points.dtype} its point {k + 1} is "
                f"{shown(known[k + 1])}, after {shown(known[k])}. Sort it, and drop repeated points."
            )
    return points


def _points(what: str, given: Any) -> Array:
    if isinstance(given, list | tuple) and any(isinstance(x, str) for x in given):
        raise ValueError(
            f"{what} must hold real numbers. Give it the count {len(given)}, and name the levels afterwards: "
            "frame[axis].map(dict(enumerate(labels))) does so for a column of to_frame."
        )
    points = inputs.read(what, given)
    if points.ndim != 1 or not points.size:
        raise ValueError(f"{what} must be a count or a vector that is not empty, but has shape {points.shape}.")
    whole = bool if points.dtype == bool else jnp.result_type(int)
    cast = inputs.cast(points, inputs.float_dtype(given) if is_float(points) else whole)
    if is_traced(cast):
        return cast
    before, after = to_host(points), to_host(cast)
    if not (np.isfinite(after).all() if is_float(after) else np.array_equal(before, after)):
        raise ValueError(f"{what} must be finite in {cast.dtype}, but runs from {before.min()} to {before.max()}.")
    return cast


def is_stochastic(matrix: Any) -> Any:
    """Whether each row is a distribution."""
    return inputs.is_distribution(matrix, inputs.row_tolerance(len(matrix)))


def _require_stochastic(matrix: np.ndarray) -> None:
    if (bad := ~(matrix >= 0)).any():
        i, j = np.argwhere(bad)[0]
        raise ValueError(f"transition[{i}, {j}] is {matrix[i, j]:.6g}, which is no probability.")
    if (bad := ~is_stochastic(matrix)).any():
        mass = matrix[bad][0].sum()
        remedy = "Its columns do: transpose it." if is_stochastic(matrix.T).all() else inputs.row_remedy(mass)
        raise ValueError(f"Row {bad.argmax()} of transition sums to {mass:.7g}, not 1. {remedy}")


def _outline(points: Any, noun: str) -> str:
    if not isinstance(points, jax.Array | np.ndarray) or not points.ndim:  # Leaves can be anything, as in `in_axes`.
        return repr(points)
    count = f"{points.shape[-1]:,} {noun}"
    if is_traced(points):
        return count
    return f"{count} from {shown(to_host(points).min())} to {shown(to_host(points).max())}"
