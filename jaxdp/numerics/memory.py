"""Refusal of sizes that cannot fit, before anything is allocated."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax

from jaxdp.numerics.concrete import is_traced

MAX_INDEX = 2**31 - 1
# Less than JAX itself takes, so not worth the system calls.
_ALWAYS_FITS = 2**24
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _host_bytes() -> float:
    """The most that this process can allocate: the least of the machine's memory, its container's and its own limit."""
    if os.name != "posix":
        return math.inf
    import resource  # POSIX only.

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(Path(path).read_text()))
    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError):  # Linux says how many pages are taken already.
                limit -= page * int(Path("/proc/self/statm").read_text().split()[column])
            limits.append(limit)
    return min(limits)


def _bytes_of(device: Any) -> float:
    """A CPU device reports no memory of its own."""
    return (device.memory_stats() or {}).get("bytes_limit") or _host_bytes()


def device_bytes(beside: Any = ()) -> float:
    """The memory of the device on which a computation with these arrays will run."""
    if is_traced(beside):  # The device is chosen later.
        return max(_host_bytes(), _bytes_of(jax.local_devices()[0]))
    placed = [x for x in jax.tree.leaves(beside) if isinstance(x, jax.Array) and x.committed]
    if placed:
        return _bytes_of(placed[0].addressable_shards[0].device)
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _bytes_of(jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default)


def require_memory(n_bytes: float, what: str, remedy: str, beside: Any = (), *, on_host: float = 0) -> None:
    """Raises ValueError unless `n_bytes` fit on the device of the arrays `beside`, or else the default one.

    `on_host` is the peak of any work in NumPy, which has the host's limit. On a CPU it must count the device's too.
    """
    for size, place, limit in ((on_host, "host", _host_bytes), (n_bytes, "device", lambda: device_bytes(beside))):
        if size > _ALWAYS_FITS and size > (most := limit()):
            raise ValueError(f"{what} needs {size / 1e9:,.1f} GB, but the {place} has {most / 1e9:,.1f} GB. {remedy}")


def require_indexable(n_states: int, n_actions: int) -> None:
    """Raises ValueError if state-action pairs cannot be numbered in int32."""
    pairs = int(n_states) * int(n_actions)
    if pairs > MAX_INDEX:
        raise ValueError(
            f"{n_states:,} states and {n_actions:,} actions make {pairs:,} pairs, which overflows int32 "
            f"indices, and one float32 table of them takes {4 * pairs / 1e9:,.1f} GB. Use fewer states or "
            "actions, for example by splitting one decision into two steps."
        )
