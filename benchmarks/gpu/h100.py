"""Compiles jaxdp and the hand-written loop for an H100, and counts what they would launch. No card is needed.

It needs the packages in `h100-requirements.txt`, and a process in which JAX has not yet started.
"""

import functools
import os
import sysconfig
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxdp
from benchmarks import markdown, rival
from benchmarks.gpu.hlo import Program
from benchmarks.workloads import WORKLOADS, Case

# NVIDIA's figures for the H100 SXM, as XLA's `GpuTargetConfigProto`.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
}
_TARGET = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  {" ".join(f"{name}: {limit}" for name, limit in _LIMITS.items())}
}}"""


@functools.cache
def _card() -> jax.Device:
    # Tuning would run kernels, so the libraries' defaults stand in.
    toolkit = os.path.join(sysconfig.get_path("purelib"), "nvidia", "cu13")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    return topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1").devices[0]


def array(*shape: int, dtype: Any = jnp.float64) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.make_single_device_sharding(_card()))


def compiled(function: Callable, *arguments: Any) -> Program:
    """Only the shapes of the arguments are read."""
    on_card = jax.tree.map(lambda x: array(*jnp.shape(x), dtype=jnp.result_type(x)), arguments)
    return Program(jax.jit(function).lower(*on_card).compile())


def dense(n_states: int, n_actions: int, *batch: int) -> jaxdp.MDP:
    tables = array(*batch, n_states, n_actions, n_states), array(*batch, n_states, n_actions)
    return jax.eval_shape(jax.vmap(jaxdp.MDP) if batch else jaxdp.MDP, *tables)


def sparse(*shape: int, bandwidth: int | None = None) -> jaxdp.SparseMDP:
    tables = array(*shape, dtype=jnp.int32), array(*shape), array(*shape[:2])
    return jax.eval_shape(functools.partial(jaxdp.SparseMDP, bandwidth=bandwidth), *tables)


def cases() -> dict[str, Case]:
    """The stored workloads, at about the sizes at which `python -m benchmarks.gpu` runs them on this card."""
    return {
        "dense": Case(dense(13_000, 10), 0.999),
        "discount_sweep": Case(dense(6_300, 10), array(256)),
        "policy_batch": Case(dense(4_500, 10), 0.99, array(1024, 4_500, 10)),
        "many_small": Case(dense(32, 4, 25_000), 0.99, stacked=True),
        "garnet": Case(sparse(19_000_000, 10, 5), 0.999),
        "grid": Case(sparse(1_800_000, 4, 3), 0.999),
        "queue": Case(sparse(400_000, 8, 3, bandwidth=1), 0.9999),
    }


def entries(model: jaxdp.Model) -> int:
    return (model.P if isinstance(model, jaxdp.MDP) else model.prob).size


def _row(name: str, case: Case) -> list[str]:
    ours = compiled(case.program(), *case.arguments)
    by_hand = compiled(rival.program(case, WORKLOADS[name].sweeps[0]), *case.arguments, 1)
    sides = [(len(x.kernels()), *x.round(entries(case.model)), markdown.size(x.temp)) for x in (ours, by_hand)]
    return [name, *(f"{a} / {b}" for a, b in zip(*sides, strict=True))]


def main() -> None:
    header = ["Workload", "Kernels", "Launches a round", "Of which read the model", "Launches a sweep"]
    print("Compiled, not run. Each cell is jaxdp's count, and then the loop's.\n")
    print(markdown.table([*header, "Sweeps between tests", "Working memory"], []))
    for name, case in cases().items():
        print(markdown.line(_row(name, case)), flush=True)


if __name__ == "__main__":
    main()
