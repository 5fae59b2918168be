"""How the package compiles its programs: for arrays on any kind of mesh, and with room kept for more."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
from jax.sharding import PartitionSpec

from jaxdp.numerics.modes import plain_modes

Function = TypeVar("Function", bound=Callable[..., Any])

_MAPS = Path("/proc/self/maps")
_MOST_MAPS = Path("/proc/sys/vm/max_map_count")
# The rest is left for the next program, which may hold several solves.
_SHARE_OF_MAPS = 3 / 4
_jitted: list[Any] = []


def compiled(*static: str) -> Callable[[Function], Function]:
    """`jax.jit` with these static keywords, leaving it to the compiler to partition the work."""

    def decorate(fn: Function) -> Function:
        @functools.wraps(fn)
        def partitioned(*args: Any, **keywords: Any) -> Any:
            make_room_for_a_program()  # This line runs only when a new one is traced.
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return fn(*args, **keywords)
            with jax.sharding.use_abstract_mesh(mesh):
                return _with_automatic_axes(functools.partial(fn, **keywords), args)

        _jitted.append(jax.jit(partitioned, static_argnames=static))
        return cast(Function, plain_modes()(_jitted[-1]))

    return decorate


def _with_automatic_axes(fn: Callable[..., Any], args: tuple) -> Any:
    """`fn(*args)` on a mesh with explicit axes, where every gather and product would have to state its sharding.

    A table over the states comes out divided as the arguments are. A vector comes out whole, so that it can be indexed.
    """
    types = map(jax.typeof, jax.tree.leaves(args))
    divided = {x.shape[0]: x.sharding.spec[0] for x in types if x.ndim and x.sharding.spec[0]}

    def spec(result: Any) -> PartitionSpec:
        axis = next((k for k, n in enumerate(result.shape[:-1]) if n in divided), None)
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, divided[result.shape[axis]])

    automatic = functools.partial(jax.sharding.auto_axes(jax.jit(fn)), *args)  # With `jit` it is traced only once.
    results = jax.eval_shape(lambda: automatic(out_sharding=PartitionSpec()))
    return automatic(out_sharding=jax.tree.map(spec, results))


def make_room_for_a_program() -> None:
    """Drops the package's programs if the process is running out of memory maps. Those in use are compiled again.

    Each of a program's kernels takes three maps, JAX keeps thousands of programs, and the compiler crashes the process
    when it gets no map.
    """
    if _short_of_maps():
        for function in _jitted:
            function.clear_cache()
        gc.collect()
        # A solve inside a caller's `jit` is part of the caller's program, which JAX can drop only with all the others.
        if _short_of_maps():
            jax.clear_caches()
            gc.collect()


def _short_of_maps() -> bool:
    try:
        return _MAPS.read_bytes().count(b"\n") > _SHARE_OF_MAPS * int(_MOST_MAPS.read_text())
    except OSError:  # Only Linux has such a limit.
        return False
