"""What this machine is, and what it can do."""

import contextlib
import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import Row, timed

_PACKAGES = ("jax", "numpy", "scipy", "quantecon", "numba", "mdpsolver", "mdpax")


def describe() -> str:
    """The hardware and the versions, in one line."""
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    device = jax.devices()[0].device_kind
    return f"{processor}, {cores} cores, {ram / 1e9:.0f} GB; JAX on {device}. {', '.join(versions)}."


def best_time(function: Callable[..., Any], *arguments: Any) -> float:
    """A machine's capability is its best effort, which also leaves out compilation."""
    return min(timed(lambda: jax.block_until_ready(function(*arguments)))[0] for _ in range(8))


def copy_bandwidth(n_bytes: int) -> float:
    """Bytes read and written in a second."""
    x = jnp.ones(n_bytes // 4, jnp.float32)
    return 2 * x.nbytes / best_time(jax.jit(lambda x: x + 1), x)


def rates(scale: float) -> Row:
    """Bytes read and float64 operations in a second: the better of JAX's and, on a CPU, NumPy's."""
    jax.config.update("jax_enable_x64", True)
    on_cpu = jax.default_backend() == "cpu"
    n = max(64, round((2048 if on_cpu else 4096) * min(1, scale) ** 0.5))
    tall, square, vector = np.ones((20 * n, n)), np.ones((n, n)), np.ones(n)

    def product_time(a: np.ndarray, b: np.ndarray) -> float:
        seconds = best_time(jax.jit(jnp.matmul), jnp.asarray(a), jnp.asarray(b))
        return min(seconds, best_time(np.matmul, a, b)) if on_cpu else seconds

    return {
        "description": describe(),
        "bandwidth": tall.nbytes / product_time(tall, vector),
        "matrix_rate": 2 * n**3 / product_time(square, square),
    }
