"""A step function on pytrees, run on batches of states that are packed into bytes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt8

from jaxdp.convert.found import field_names
from jaxdp.models import inputs
from jaxdp.models.functions import as_given, as_params
from jaxdp.models.tracing import trace

Packed = UInt8[Array, "... bytes"]


class Step(NamedTuple):
    next: Packed
    prob: Array
    reward: Array


class Stepper:
    """A state is one row of bytes, so equal states are equal keys. The first byte is 1, and a row of zeros is none."""

    structure: Any

    def __init__(self, step: Callable, params: Any, first: Any, n_actions: int, n_events: int | None) -> None:
        self.step = step
        self.params = as_params(params)
        self.has_events = n_events is not None
        self.shape = n_actions, n_events or 1
        self.indices = [jax.ShapeDtypeStruct((), jnp.result_type(int))] * 2
        leaves, self.structure = jax.tree.flatten(first)
        self.names = field_names(first)
        leaves = list(map(_as_field, self.names, leaves))
        self.types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        # A field may start as 0 and go on as a float, which can then widen another.
        while (wider := self._widened()) != self.types:
            self.types = wider
        self.first = np.asarray(jax.jit(self._pack)(leaves)).tobytes()
        self.width = len(self.first)
        self.successors = functools.partial(jax.jit(self._successors), self.params)
        self.payments = functools.partial(jax.jit(self._payments), self.params)
        self.walks = functools.partial(jax.jit(self._walks, static_argnums=2), self.params)

    def draws(self) -> bool:
        """Whether any result of the step is computed from a random key."""
        return trace(self._call, self.params, self.types, *self.indices, orders=0)[0].draws()

    def rows(self, keys: list[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), self.width)

    def keys(self, rows: Any) -> list[bytes]:
        return np.asarray(rows).view(f"V{self.width}").ravel().tolist()

    def fields(self, rows: Any) -> list[Any]:
        """The leaves of the states in these rows, on the host or traced."""
        fields, end = [], 1
        for kind in self.types:
            start, end = end, end + math.prod(kind.shape) * kind.dtype.itemsize
            part = rows[..., start:end].copy()
            fields.append(
                (part != 0 if kind.dtype == bool else part.view(kind.dtype)).reshape(*rows.shape[:-1], *kind.shape)
            )
        return fields

    def _pack(self, leaves: list[Array]) -> Packed:
        parts = [jnp.ones(1, jnp.uint8)]
        for x, kind in zip(leaves, self.types, strict=True):
            x = jnp.asarray(x, kind.dtype).ravel()
            # 0.0 and -0.0 are one state.
            parts.append(x.astype(jnp.uint8) if x.dtype == bool else jnp.where(x == 0, 0, x).view(jnp.uint8))
        return jnp.concatenate(parts)

    def _call(self, params: Any, leaves: list[Array], action: Array, event: Array) -> tuple[Any, Any, Any, Any]:
        state = self.structure.unflatten(leaves)
        names = ("next", "prob", "reward", "done")
        result = self.step(as_given(params), state, action, *[event] * self.has_events)
        if not isinstance(result, tuple | list) or len(result) != 3 + self.has_events:
            expected = ", ".join(name for name in names if self.has_events or name != "prob")
            raise ValueError(
                f"step must return ({expected}), but returns the shapes {jax.tree.map(jnp.shape, result)}."
            )
        after, prob, reward, done = result if self.has_events else (result[0], 1.0, *result[1:])
        for name, x in zip(names[1:], (prob, reward, done), strict=True):
            if jnp.shape(x):
                raise ValueError(f"step must give {name} as a scalar, but gives the shape {jnp.shape(x)}.")
        if self.structure != jax.tree.structure(after):
            raise ValueError(
                f"step gives a next state like {jax.tree.structure(after)}, but first is {self.structure}."
            )
        return jax.tree.leaves(after), prob, reward, done

    def _widened(self) -> list[jax.ShapeDtypeStruct]:
        wider = []
        results = jax.eval_shape(self._call, self.params, self.types, *self.indices)[0]
        for name, old, new in zip(self.names, self.types, results, strict=True):
            if old.shape != new.shape:
                raise ValueError(f"The field {name} has the shape {old.shape} in first, but {new.shape} after a step.")
            if jnp.result_type(old, new) == jnp.int32 and jnp.uint32 in (old.dtype, new.dtype):  # It would wrap round.
                raise ValueError(f"The field {name} is {old.dtype} in first, but {new.dtype} after a step. Use one.")
            wider.append(jax.ShapeDtypeStruct(old.shape, jnp.result_type(old, new)))
        return wider

    def _every_step(self, params: Any, row: Packed) -> Step:
        """`[A, E]`. A step that ends the episode, is unavailable or cannot occur has no next state."""

        def one(action: Array, event: Array) -> tuple[Array, ...]:
            after, *rest = self._call(params, self.fields(row), action, event)
            return self._pack(after), *map(jnp.asarray, rest)

        after, prob, reward, done = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(*map(jnp.arange, self.shape))
        available = ~((reward == -jnp.inf) & (prob > 0)).any(1, keepdims=True)
        return Step(jnp.where((available & (prob > 0) & (done == 0))[..., None], after, 0), prob, reward)

    def _successors(self, params: Any, rows: Packed) -> Packed:
        return jax.vmap(self._every_step, (None, 0))(params, rows).next

    def _payments(self, params: Any, rows: Packed) -> tuple[Array, Array]:
        return jax.vmap(self._every_step, (None, 0))(params, rows)[1:]

    def _walks(self, params: Any, row: Packed, length: int) -> Packed:
        """The states that follow from repeating each action with each event."""

        def walk(action: Array, event: Array) -> Packed:
            def on(here: Packed, _: None) -> tuple[Packed, Packed]:
                there = self._every_step(params, here).next[action, event]
                return jnp.where(there[0] == 1, there, here), there

            return lax.scan(on, row, length=length)[1]

        return jax.vmap(walk)(*(x.ravel() for x in jnp.indices(self.shape)))


def _as_field(name: str, x: Any) -> Array:
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise ValueError(f"The field {name} is a random key, so no state would recur. State chance by `n_events`.")
    if dataclasses.is_dataclass(x):
        raise ValueError(f"{type(x).__name__} is no pytree. Decorate it with jax.tree_util.register_dataclass.")
    return inputs.exactly(f"The field {name}", inputs.read(f"The field {name}", x))
