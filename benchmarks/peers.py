"""Other solvers, and the search for each one's fastest settings."""

import contextlib
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import Row, median_time, peak_memory, timed
from benchmarks.tables import Tables

_UNCAPPED = 10**9


class Task(NamedTuple):
    problem: Tables | dict[str, Any]
    """Arrays, or the arguments of De Moor's model with its `gamma`."""
    tol: float
    value: np.ndarray
    """jaxdp's answer, `[members, S]`."""


class Runner(NamedTuple):
    run: Callable[[], Any]
    """Returns the values. Only this is timed."""
    reset: Callable[[], Any] = lambda: None
    """Forgets the last solution, so that the next run starts cold."""


def quantecon(task: Task, **settings: Any) -> Runner:
    from quantecon.markov import DiscreteDP

    def build(one: Tables) -> DiscreteDP:
        S, A = one.R.shape
        if one.next_state is None and not settings.get("pairs"):
            return DiscreteDP(one.R, one.prob, one.gamma)
        Q = one.prob.reshape(S * A, S) if one.next_state is None else one.matrix()
        return DiscreteDP(one.R.ravel(), Q, one.gamma, *np.divmod(np.arange(S * A), A))

    models = [build(one) for one in task.problem.members()]
    options = {"epsilon": 2 * task.tol, "max_iter": _UNCAPPED, "k": settings.get("k")}
    return Runner(lambda: [model.solve(settings["method"], **options).v for model in models])


def numpy(task: Task, method: str) -> Runner:
    members = list(task.problem.members())
    return Runner(lambda: [one.evaluate_by_lu() for one in members])


def mdpsolver(task: Task, **settings: Any) -> Runner:
    import mdpsolver

    one, model = task.problem, mdpsolver.model()
    matrix, (S, A) = one.matrix(), one.R.shape
    ends = matrix.indptr.tolist()

    def nested(entries: list) -> list:
        return [[entries[ends[i] : ends[i + 1]] for i in range(s * A, s * A + A)] for s in range(S)]

    lists = {"tranMatProbs": nested(matrix.data.tolist()), "tranMatColumns": nested(matrix.indices.tolist())}

    def reset() -> None:
        model.initialize()
        model.mdp(discount=float(one.gamma), rewards=one.R.tolist(), **lists)

    def run() -> list[float]:
        model.solve(tolerance=2 * task.tol, makeFinalCheck=False, **settings)
        return model.getValueVector()

    return Runner(run, reset)


def mdpax(task: Task, method: str, **settings: Any) -> Runner:
    import jax

    # mdpax turns this on too, but only after it has rounded the discount.
    jax.config.update("jax_enable_x64", True)
    from mdpax.solvers import PolicyIteration, ValueIteration

    from benchmarks.mdpax_problems import problem_of

    problem, gamma = problem_of(task.problem)
    kind = {"vi": ValueIteration, "pi": PolicyIteration}[method]
    solver = kind(problem, gamma=gamma, epsilon=2 * task.tol, verbose=0, **settings)
    cold = {"values": solver.values, "policy": solver.policy, "iteration": 0}
    return Runner(lambda: jax.block_until_ready(solver.solve(_UNCAPPED)).values, lambda: vars(solver).update(cold))


PEERS = {"quantecon": quantecon, "numpy": numpy, "mdpsolver": mdpsolver, "mdpax": mdpax}


def search(peer: str, candidates: list[Row], task_file: Path, limit: float) -> Iterator[Row]:
    """Times each of a peer's settings that gives jaxdp's answer. One that falls far behind is cut short."""
    task = pickle.loads(task_file.read_bytes())
    start, best = time.perf_counter(), limit
    # The first call of a process may compile, and mdpax compiles for each setting.
    compiling = limit
    for settings in candidates:
        if time.perf_counter() - start > 2 * limit:
            return
        runner = PEERS[peer](task, **settings)
        runner.reset()
        allowed = min(limit, 1.5 * best + compiling)
        compiling = 3 if peer == "mdpax" else 0.5
        # An alarm cannot interrupt compiled code, so the parent ends this process if it stays silent.
        yield {"settings": settings, "note": f"over {limit:.3g} s", "patience": limit + 1}
        try:
            with _alarm(allowed):
                first, value = timed(runner.run)
        except TimeoutError:
            yield {"settings": settings, "note": f"over {allowed:.3g} s"}
            if allowed == limit:
                return
            continue
        difference = np.reshape(value, task.value.shape) - task.value
        # mdpax stops on the span and leaves the constant off. It is not held to that constant.
        error = float(np.ptp(difference) / 2 if peer == "mdpax" else np.abs(difference).max())
        if not error <= 2 * task.tol:
            yield {"settings": settings, "note": f"differs by {error:.1e}", "error": error}
            continue
        yield {"settings": settings, "note": "agrees"}
        seconds = median_time(*runner)
        best = min(best, seconds)
        yield {"settings": settings, "time": seconds, "first": first, "error": error, "peak": peak_memory()}


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: Any) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
