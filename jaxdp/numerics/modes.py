"""Keeping JAX's debugging modes for the user's own code."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """A context, or a decorator, inside which the package runs as it does with no debugging mode on.

    Its NaN and infinities are deliberate: they mark failed members, ignored rows and unavailable actions. And a
    solve is millions of operations, which `disable_jit` would dispatch one at a time. Derivative and batching
    rules need this too, since JAX traces them after the call that they belong to has returned.
    """
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False), jax.numpy_dtype_promotion("standard"):
        yield
