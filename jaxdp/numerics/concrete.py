"""What is known of arrays while a program is traced, and work on those that already have values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.numerics.modes import plain_modes


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def spans_hosts(x: Any) -> bool:
    """Whether another process holds a part of a concrete array that this one lacks."""
    return isinstance(x, jax.Array) and not (is_traced(x) or x.is_fully_addressable or x.is_fully_replicated)


def to_host(x: Any, dtype: Any = None) -> np.ndarray:
    """`np.asarray`, also for an array that is divided among hosts. Every process must then make the call."""
    if spans_hosts(x):
        from jax.experimental.multihost_utils import process_allgather  # Slow to import, and seldom needed.

        with jax.core.eval_context():
            x = process_allgather(x, tiled=True)
    return np.asarray(jax.device_get(x) if isinstance(x, jax.Array) else x, dtype)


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
