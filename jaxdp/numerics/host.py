"""Running NumPy and SciPy code from inside the program of a plain call."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Result = TypeVar("Result")

# Inside `jit` even a constant is traced, which shows that the call is not plain.
_constant = jax.jit(lambda: 0)


def inside_jit() -> bool:
    return isinstance(_constant(), jax.core.Tracer)


def has_host() -> bool:
    """Whether JAX has a CPU device, through which a running program calls back."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def on_host(active: Array, fn: Callable[..., Any], otherwise: Result, *args: Any) -> Result:
    """`fn(*args)` on NumPy arrays if `active`, and else `otherwise`, whose shapes and types the result takes."""
    like, given = (jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), x) for x in (otherwise, args))

    def call(*packed: Any) -> Any:
        result = fn(*jax.tree.map(lambda x, y: np.asarray(x).view(y.dtype).reshape(y.shape), packed, given))
        return jax.tree.map(lambda x, y: _packed(np.asarray(x, y.dtype)), result, like)

    def run() -> Result:
        packed = jax.pure_callback(call, jax.tree.map(_packed, otherwise), *jax.tree.map(_packed, args))
        return jax.tree.map(
            lambda x, y: x if x.dtype == y.dtype else lax.bitcast_convert_type(x, y.dtype), packed, like
        )

    return lax.cond(active, run, lambda: otherwise)


def _packed(x: Any) -> Any:
    """64-bit numbers as pairs of words. A callback runs in another thread, where `enable_x64` may not hold."""
    if x.dtype.itemsize < 8:
        return x
    return x[..., None].view(np.uint32) if isinstance(x, np.ndarray) else lax.bitcast_convert_type(x, jnp.uint32)
