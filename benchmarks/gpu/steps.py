"""The steps of the check. Each returns the cells of one table row, and raises on a wrong answer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdp
from benchmarks import machine, rival
from benchmarks.gpu import reference
from benchmarks.markdown import seconds, size, target
from benchmarks.measure import Row, timed
from benchmarks.workloads import WORKLOADS, Case

_LOOP_SECONDS = 3
# The scale at which the host checks a workload in about a second, the scale for `--small`, and the scale for
# each GB of device memory. Stored models take about a sixth of the memory, and those that a batch shares far
# less. The slow chains and De Moor's model are sized by the time that they take.
_SCALES = {
    "dense": (0.1, 1e-4, 0.23),
    "discount_sweep": (0.25, 1e-3, 2.0),
    "policy_batch": (0.1, 1e-3, 1.0),
    "many_small": (0.1, 1e-3, 1.0),
    "grid_sweep": (0.1, 1e-3, 0.25),
    "garnet": (0.005, 1e-4, 1.2),
    "grid": (0.02, 1e-3, 0.25),
    "queue": (0.1, 2e-3, 0.25),
    "perishable": (0.1, 0.01, 0.2),
    "perishable_events": (0.1, 0.01, 0.2),
}


class Step(NamedTuple):
    part: str
    name: str
    dtype: str
    run: Callable[[str, bool], list[str]]
    """Takes the name, and whether this is the small setting."""

    @property
    def label(self) -> str:
        return f"{self.part}/{self.name}/{self.dtype}"


def _memory() -> float:
    """The device's memory. A CPU counts as a small card."""
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 4e9)


def _build(name: str, scale: float) -> Case:
    case = WORKLOADS[name].build(0, scale)
    # Float32 cannot reach the workloads' tolerances, so it runs at the default.
    return case if jax.config.jax_enable_x64 else case._replace(tol=None)


def _checkable(name: str, small: bool) -> Case:
    return _build(name, _SCALES[name][1 if small else 0])


def _require(condition: Array | bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def answer(name: str, small: bool) -> list[str]:
    case = _checkable(name, small)
    solution = case.solve()
    _require(solution.converged.all(), repr(solution))
    exact = reference.values(reference.on_host(case.tables()))
    error = np.abs(np.asarray(solution.value, np.float64) - exact).max(1)
    bound, largest = np.asarray(solution.error_bound), np.abs(exact).max(1)
    # The reference is rounded too. The second limit keeps a loose bound from excusing a poor answer.
    slack = 1e-14 * largest / (1 - np.asarray(case.gamma, np.float64))
    message = f"error {error.max():.1e}, bound {bound.max():.1e}"
    _require((error <= bound + slack).all() and (error <= 1e-5 * largest).all(), message)
    return [f"{error.max():.1e}", f"{bound.max():.1e}"]


def gradient(name: str, small: bool) -> list[str]:
    case = _checkable("dense", small)

    def mean_value(R: Array, model: jaxdp.Model) -> Array:
        return jaxdp.solve(model.replace(R=R), case.gamma).value.mean()

    exact = reference.gradient(reference.on_host(case.tables()))
    error = np.abs(jax.jit(jax.grad(mean_value))(case.model.R, case.model) - exact).max()
    _require(error <= (1e-9 if jax.config.jax_enable_x64 else 1e-4) * exact.max(), f"error {error:.1e}")
    return [f"{error:.1e}", ""]


@partial(jax.jit, static_argnums=2)
def _backups(model: jaxdp.Model, v: Array, count: int) -> Array:
    for _ in range(count):
        v = jaxdp.bellman_optimality(model, v, 0.9)
    return v


def backup(name: str, small: bool) -> list[str]:
    dense, extra = name == "dense", 1 if small else 4
    # A dense model stays under 2**31 entries.
    n_bytes = 1e5 if small else min(_memory() / 3, 8.4e9)
    copying = machine.copy_bandwidth(int(min(n_bytes, 4e9)))
    S = int((n_bytes / 40) ** 0.5 if dense else n_bytes / 440)
    draw = jaxdp.problems.random_dense if dense else jaxdp.problems.garnet
    model = jax.jit(draw, static_argnums=(1, 2))(0, S, 10)
    stored = sum(x.nbytes for x in jax.tree.leaves(model))
    v = jnp.linspace(0, 1, S)
    # The difference leaves out the one pass that checks a traced model.
    one, more = (machine.best_time(_backups, model, v, count) for count in (1, 1 + extra))
    _require(jnp.isfinite(_backups(model, v, 1)).all(), "the backup is not finite")
    time = max(more - one, 1e-9) / extra
    share, goal = stored / time / copying, 0.8 if dense else 0.5
    verdict = target(f"{goal:.0%}", share >= goal) if stored >= 8e9 else f"{goal:.0%} at 8 GB"
    return [size(stored), seconds(time), f"{size(copying)}/s", f"{share:.0%}", verdict]


def workload(name: str, small: bool) -> list[str]:
    # Beyond 100 GB, a dense model would pass 2**31 entries.
    case = _checkable(name, small) if small else _build(name, _SCALES[name][2] * min(_memory() / 1e9, 100))
    first, solution = timed(case.solve)
    _require(solution.converged.all(), repr(solution))
    residual, shape = reference.residuals(case.tables(), solution.value).max(), solution.value.shape
    _require(residual <= 2 * case.tol, f"the Bellman residual is {residual:.1e}")
    del solution
    sweeps = WORKLOADS[name].sweeps[: 1 if small else None]
    time, by_hand = rival.compare(case, sweeps, case.solve, _LOOP_SECONDS, 0.6 * _memory())
    return [" x ".join(f"{n:,}" for n in shape), seconds(time), seconds(first), *rival.cells(by_hand, time)]


def plan(small: bool) -> list[Step]:
    """The steps, the most important first.

    Compiling takes most of the time. So the small setting has few programs, and uses them twice.
    """
    batches = ["many_small"] if small else ["discount_sweep", "policy_batch", "many_small", "grid_sweep"]
    models = ["garnet"] if small else [name for name in _SCALES if name not in batches]
    in_float32 = [] if small else ["discount_sweep", "policy_batch", "many_small", "garnet", "queue"]
    # The other workloads are checked at full size, by their residuals and against the loop.
    in_float64 = batches + models if small else ["discount_sweep", "garnet", "queue", "perishable"]
    return [
        *(Step("answers", name, "float32", answer) for name in in_float32),
        *(Step("answers", name, "float64", answer) for name in in_float64),
        Step("answers", "gradient", "float32", gradient),
        *(Step("batches", name, "float64", workload) for name in batches),
        *(Step("backups", name, "float32", backup) for name in ("dense", "sparse")),
        *(Step("models", name, "float64", workload) for name in models),
    ]


def run(steps: list[Step], small: bool) -> Iterator[Row]:
    yield {"description": machine.describe(), "platform": jax.default_backend()}
    for step in steps:
        with jax.enable_x64(step.dtype == "float64"):
            try:
                yield {"cells": step.run(step.name, small)}
            except AssertionError as error:
                yield {"failure": f"**wrong**: {error}"}
