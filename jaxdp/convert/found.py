"""The states that exploring found, with the index of each."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxdp.models import axes, inputs
from jaxdp.models.pytree import Immutable
from jaxdp.models.space import blank_unless, checked_indices
from jaxdp.numerics.arrays import first_largest, take
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import is_traced, to_host


class FoundStates(Immutable):
    """What the indices of a model from `from_step` stand for. The terminal state that it adds is not among them."""

    # Each entry of each field is kept as a code: its place among the values that the field takes.
    _levels: list[Array]
    _first: Int[Array, " entries"]
    _varying: Int[Array, " V"]
    """The entries that differ between states. An environment's state often holds its whole fixed map."""
    _codes: Int[Array, "N V"]
    _order: Int[Array, " N"]
    """What sorts the rows of codes."""
    _structure: Any
    _shapes: tuple[tuple[int, ...], ...]
    _leaves = ("_levels", "_first", "_varying", "_codes", "_order")
    _static = ("_structure", "_shapes")

    @classmethod
    def of(cls, structure: Any, fields: list[np.ndarray]) -> "FoundStates":
        """From the leaves of all the states, stacked."""
        levels = [np.unique(x) if x.size else np.zeros(1, x.dtype) for x in fields]
        tables = [x.reshape(len(x), x[0].size) for x in fields]
        varies = [(x != x[0]).any(0) for x in tables]
        next(v for v in varies if v.size)[0] = True  # With one entry always kept, no table is empty.
        codes = np.hstack([np.searchsorted(known, x[:, v]) for known, x, v in zip(levels, tables, varies, strict=True)])
        first = np.hstack([np.searchsorted(known, x[0]) for known, x in zip(levels, tables, strict=True)])
        indices = first, np.flatnonzero(np.hstack(varies)), codes, np.lexsort(codes.T[::-1])
        arrays = [list(map(jnp.asarray, levels)), *(jnp.asarray(x, jnp.int32) for x in indices)]
        shapes = tuple(x.shape[1:] for x in fields)
        return cls._unchecked(**dict(zip(cls._leaves, arrays, strict=True)), _structure=structure, _shapes=shapes)

    def __repr__(self) -> str:
        return f"FoundStates({self.size:,} states)"

    @property
    def size(self) -> int:
        """How many states were found. The model has one more."""
        return self._order.shape[-1]

    def state(self, index: ArrayLike | list) -> Any:
        """The pytree of each state, for an array of indices. One out of range raises, or if traced gives NaN or -1."""
        return self._structure.unflatten(_state(self, checked_indices(index, self.size)))

    def index(self, state: Any) -> Array:
        """The index of each state, from fields with any leading axes.

        A state that was not found, rounding aside, raises ValueError, or gives -1 if it is traced.
        """
        try:
            given = self._structure.flatten_up_to(state)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"A state is like {self._structure}, but this is like {jax.tree.structure(state)}."
            ) from error
        names, fields = field_names(self._structure.unflatten(self._levels)), []
        for name, x, shape in zip(names, given, self._shapes, strict=True):
            fields.append(x := inputs.as_array(name, x))
            if x.shape[max(x.ndim - len(shape), 0) :] != shape:
                raise ValueError(f"The field {name} must end with the shape {shape}, but has the shape {x.shape}.")
        index = _index(self, fields)
        if not is_traced(index) and (missing := to_host(index) < 0).any():
            one = [
                np.broadcast_to(to_host(x), index.shape + shape)[missing][0]
                for x, shape in zip(fields, self._shapes, strict=True)
            ]
            raise ValueError(f"The state ({label(names, one)}) is not among those that can be reached from the first.")
        return index


def field_names(state: Any) -> list[str]:
    paths = jax.tree.leaves_with_path(state)
    return [jax.tree_util.keystr(path, simple=True, separator=".") or "state" for path, _ in paths]


def entries(name: str, field: np.ndarray) -> dict[str, np.ndarray]:
    """Each entry of a field by its name, from that field of all the states, stacked."""
    return {f"{name}{list(at) or ''}": field[:, *at] for at in np.ndindex(field.shape[1:])}


def label(names: list[str], fields: list[np.ndarray]) -> str:
    """One state, for a message."""
    return ", ".join(
        f"{name}={np.array2string(np.asarray(x).ravel(), threshold=16) if x.ndim else x!s}"
        for name, x in zip(names, fields, strict=True)
    )


@compiled()
def _state(found: FoundStates, index: Array) -> list[Array]:
    codes = jnp.broadcast_to(found._first, (*index.shape, len(found._first)))
    codes = codes.at[..., found._varying].set(take(found._codes, inputs.indices(index)))
    parts = jnp.split(codes, list(itertools.accumulate(map(math.prod, found._shapes)))[:-1], axis=-1)
    known = ((index >= 0) & (index < found.size))[..., None]
    fields = (blank_unless(known, take(levels, part)) for levels, part in zip(found._levels, parts, strict=True))
    return [x.reshape(index.shape + shape) for x, shape in zip(fields, found._shapes, strict=True)]


@compiled()
def _index(found: FoundStates, fields: list[Array]) -> Array:
    def one(*fields: Array) -> Array:
        places = [axes.nearest(levels, x) for levels, x in zip(found._levels, fields, strict=True)]
        codes = jnp.concatenate([place.point for place in places])
        wanted = codes[found._varying]

        def at_most(rank: Array) -> Array:
            row = found._codes[found._order[rank]]
            differs = first_largest(row != wanted)
            return row[differs] <= wanted[differs]

        index = found._order[axes.bisect(at_most, found.size, ())]
        same = codes == found._first.at[found._varying].set(found._codes[index])
        return jnp.where(same.all() & jnp.concatenate([place.found for place in places]).all(), index, -1)

    flat = [
        x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape))
        for x, shape in zip(fields, found._shapes, strict=True)
    ]
    batch = jnp.broadcast_shapes(*(x.shape[:-1] for x in flat))
    rows = (jnp.broadcast_to(x, (*batch, x.shape[-1])).reshape(math.prod(batch), x.shape[-1]) for x in flat)
    return jax.vmap(one)(*rows).reshape(batch)
