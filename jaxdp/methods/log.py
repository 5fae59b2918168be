"""The record of a running solve: its count of iterations, its history and its progress bar."""

import dataclasses
import threading
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.numerics.host import has_host

_bars: list[Any] = []
_lock = threading.Lock()


def _show(iterations: Any, bound: Any, shown: Any, last: Any) -> None:
    from tqdm.auto import tqdm  # Only a solve with a bar pays for the import.

    if not shown:
        return
    with _lock:
        if not _bars:
            _bars.append(tqdm(desc="jaxdp", unit=" iterations"))
        _bars[0].set_postfix_str(f"error bound {float(bound):.2e}", refresh=False)
        _bars[0].update(int(iterations) - _bars[0].n)
        if last:
            _bars.pop().close()


def require_host() -> None:
    """Raises ValueError if JAX has no CPU device, through which a running program reports its progress."""
    if not has_host():
        raise ValueError(
            "progress=True needs JAX's CPU backend, which JAX_PLATFORMS leaves out. Add it, as in "
            "JAX_PLATFORMS=cuda,cpu, or use history=n instead."
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Log:
    iterations: Array
    history: tuple[Array, Array] | None
    """The values and the bound of each iteration."""
    kept: Array
    """False during the runs that only check a solution."""
    progress: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, length: int, like: Array, progress: bool) -> "Log":
        blank = (jnp.full((length, len(like)), jnp.nan, like.dtype), jnp.full(length, jnp.nan, like.dtype))
        return cls(jnp.int32(0), blank if length else None, jnp.array(True), progress)

    def muted(self) -> "Log":
        return dataclasses.replace(self, kept=jnp.array(False))

    def revised(self, bound: Array, since: Array) -> "Log":
        """Corrects the iterations after `since`, which were recorded with bounds that were not for the whole model."""
        if not self.history:
            return self
        values, bounds = self.history
        rows = jnp.arange(len(bounds))
        corrected = jnp.where(rows == self.iterations - 1, bound, jnp.inf)
        return dataclasses.replace(
            self, history=(values, jnp.where((rows >= since) & (rows < self.iterations), corrected, bounds))
        )

    def record(
        self,
        value: Array,
        bound: Array,
        *,
        new: Array | bool = True,
        keep: Array | bool = True,
        last: Array | bool = False,
    ) -> "Log":
        """Notes a new iteration, or else revises the latest. Does nothing unless `keep`."""
        keep &= self.kept
        iterations = self.iterations + (new & keep)
        history = self.history
        if history:
            row = jnp.where(keep & (iterations > 0), iterations - 1, len(history[0]))
            history = history[0].at[row].set(value, mode="drop"), history[1].at[row].set(bound, mode="drop")
        if self.progress:
            jax.debug.callback(_show, iterations, bound, keep, last)
        return Log(iterations, history, self.kept, self.progress)
