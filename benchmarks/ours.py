"""jaxdp's side of a comparison."""

import pickle
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxdp
from benchmarks import rival, workloads
from benchmarks.measure import Row, median_time, peak_memory, reset_peak_memory, timed
from benchmarks.peers import Task
from benchmarks.workloads import Answer, Case

# The loop may reserve this much. More could bring a small machine down.
_LOOP_BYTES = 6e9


def measure(case: Case) -> tuple[Row, Callable[[], Answer]]:
    """The first call and the memory of the jitted solver, and a call to time. Each checks the traced model again."""
    program, arguments = case.program(), case.arguments
    reset_peak_memory()
    compiling, compiled = timed(lambda: program.lower(*arguments).compile())

    def call() -> Answer:
        return jax.block_until_ready(compiled(*arguments))

    running, solution = timed(call)
    if not solution.converged.all():
        raise RuntimeError(f"jaxdp did not converge: {solution}")
    row = {
        "first": compiling + running,
        "peak": peak_memory(),
        "temp": compiled.memory_analysis().temp_size_in_bytes,
        "model_bytes": sum(x.nbytes for x in jax.tree.leaves(case.model)),
        "states": case.model.n_states,
        "iterations": float(solution.iterations.mean()),
    }
    return row, call


def _least_work(case: Case, solution: Answer) -> Row:
    """One whole pass over the model for each iteration of each member. Sweeps of a policy count as free."""
    model, passes = case.model, int(solution.iterations.sum())
    pairs = model.n_states * model.n_actions
    if isinstance(model, jaxdp.MDP):
        terms, n_bytes = model.n_states, model.P.nbytes + model.R.nbytes
    elif isinstance(model, jaxdp.SparseMDP):
        terms, n_bytes = model.prob.shape[-1], model.prob.nbytes + model.next_state.nbytes + model.R.nbytes
    else:
        terms, n_bytes = getattr(model, "n_events", 1), pairs * model.dtype.itemsize
    # A batch can share one read of its model, or keep each small model in the cache.
    return {"bytes": n_bytes * (1 if case.batched else passes), "operations": 2 * pairs * terms * passes}


def run(name: str, seed: int, scale: float, limit: float, task_file: Path | None) -> Row:
    """Measures a workload beside the loop, and leaves the problem and its answer in a file for the peers."""
    case = workloads.build(name, seed, scale)
    row, call = measure(case)
    solution = call()
    row["time"], row["loop"] = rival.compare(case, workloads.WORKLOADS[name].sweeps, call, limit, _LOOP_BYTES)

    def eager() -> jaxdp.Solution:
        return jax.block_until_ready(jaxdp.solve(case.model, case.gamma, tol=case.tol))

    if not case.batched:
        np.testing.assert_allclose(eager().value, solution.value, rtol=0, atol=2 * case.tol)
        row["eager"] = median_time(eager)
    if task_file:
        problem = case.de_moor | {"gamma": case.gamma} if case.de_moor else jax.device_get(case.tables())
        task = Task(problem, case.tol, np.atleast_2d(np.asarray(solution.value)))
        task_file.write_bytes(pickle.dumps(task))
    return row | _least_work(case, solution)
