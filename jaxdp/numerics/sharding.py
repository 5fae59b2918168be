"""Compilation that accepts arrays sharded over any kind of mesh."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.sharding import PartitionSpec

from jaxdp.numerics.memory import make_room_for_a_program
from jaxdp.numerics.modes import plain_modes

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(*static: str) -> Callable[[Function], Function]:
    """`jax.jit` with these static keywords, leaving it to the compiler to partition the work.

    On a mesh with explicit axes, every gather and product would have to state its result's sharding.
    """

    def decorate(fn: Function) -> Function:
        @functools.wraps(fn)
        def partitioned(*args: Any, **keywords: Any) -> Any:
            make_room_for_a_program()  # This line runs only when a new one is traced.
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return fn(*args, **keywords)
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(functools.partial(fn, **keywords), out_sharding=PartitionSpec())(*args)

        return cast(Function, plain_modes()(jax.jit(partitioned, static_argnames=static)))

    return decorate
