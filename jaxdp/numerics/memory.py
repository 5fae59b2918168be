"""Refusal of sizes that cannot fit, before anything is allocated."""

import os

import jax

MAX_INDEX = 2**31 - 1


def device_bytes() -> float:
    """The memory of the default device. A CPU device reports none, so the host's is used."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else float("inf")


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Raises ValueError if `n_bytes` are more than the device has."""
    limit = device_bytes()
    if n_bytes > limit:
        raise ValueError(f"{what} needs {n_bytes / 1e9:,.1f} GB, but the device has {limit / 1e9:,.1f} GB. {remedy}")


def require_indexable(n_states: int, n_actions: int) -> None:
    """Raises ValueError if state-action pairs cannot be numbered in int32."""
    pairs = int(n_states) * int(n_actions)
    if pairs > MAX_INDEX:
        raise ValueError(
            f"{n_states:,} states and {n_actions:,} actions make {pairs:,} pairs, which overflows int32 "
            f"indices, and one float32 table of them takes {4 * pairs / 1e9:,.1f} GB. Use fewer states or "
            "actions, for example by splitting one decision into two steps."
        )
