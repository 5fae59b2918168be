"""The measurements that need no peer: compilation, gradients, latency, large models and growth."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator

import jax
import numpy as np
import scipy.sparse
from jax import Array

import jaxdp
from benchmarks import markdown, ours, workloads
from benchmarks.markdown import ratio, seconds, size, target
from benchmarks.measure import Row, isolated, median_time, peak_memory, reset_peak_memory, timed
from benchmarks.waiting import waiting
from benchmarks.workloads import Case

# Life: the experiment's issuing rule, the value of the empty state, and the mean return. The model is that of
# De Moor, Gijsbrechts and Boute (2022), experiments 5 and 6. The returns are from a public transcription of
# Farrington, Wong, Li and Utley (2025), Table 3. The values were computed independently, not published.
_DE_MOOR = {
    2: ("lifo", -1615.069554, -1551),
    3: ("fifo", -1504.697999, -1435),
    4: ("fifo", -1501.964821, -1432),
    5: ("lifo", -1529.124726, -1463),
}

Lines = Iterator[tuple[str, str, str]]


def _solve(name: str, seed: int, scale: float) -> Row:
    jax.devices()
    idle = peak_memory()
    row, call = ours.measure(workloads.build(name, seed, scale))
    return row | {"idle": idle, "time": median_time(call)}


@functools.cache
def _solved(name: str, seed: int, scale: float) -> Row:
    return isolated(_solve, name, seed, scale)


def _differentiate(name: str, seed: int, scale: float) -> Row:
    case = workloads.build(name, seed, scale)

    def mean_value(R: Array, model: jaxdp.Model) -> Array:
        return jaxdp.solve(model.replace(R=R), case.gamma, tol=case.tol).value.mean()

    program, arguments = jax.jit(jax.value_and_grad(mean_value)), (case.model.R, case.model)
    reset_peak_memory()
    # The gradient is an occupancy, whose sum is known.
    np.testing.assert_allclose(program(*arguments)[1].sum(), 1 / (1 - case.gamma), rtol=1e-6)
    return {"peak": peak_memory(), "time": median_time(lambda: jax.block_until_ready(program(*arguments)))}


def gradient(seed: int, scale: float) -> Lines:
    for name in ("dense", "garnet", "queue"):
        solve, both = _solved(name, seed, scale)["time"], isolated(_differentiate, name, seed, scale)["time"]
        result = f"{ratio(both / solve)} the solve ({seconds(both)} against {seconds(solve)})"
        yield f"`value_and_grad` on `{name}`", result, target("2.5x", both <= 2.5 * solve)


def _gridworld() -> Row:
    building, model = timed(jaxdp.problems.gridworld)

    def call() -> jaxdp.Solution:
        return jax.block_until_ready(jaxdp.solve(model, 0.9))

    return {"building": building, "first": timed(call)[0], "later": median_time(call)}


def latency(seed: int, scale: float) -> Lines:
    row = isolated(_gridworld)
    first = f"{seconds(row['first'])}, after {seconds(row['building'])} to build it"
    yield "First `solve` of the 5x5 gridworld", first, target("3 s", row["first"] <= 3)
    yield "A later call, outside `jit`", seconds(row["later"]), target("1 ms", row["later"] <= 1e-3)


def large_garnet(seed: int, scale: float) -> Lines:
    small, large = _solved("garnet", seed, scale), _solved("garnet", seed, 10 * scale)
    memory, time = (large["peak"] - large["idle"]) / large["model_bytes"], large["time"] / small["time"]
    what = f"`garnet` at {large['states']:,} states"
    held = f"{ratio(memory)} the model's {size(large['model_bytes'])}"
    yield f"{what}: peak memory above an idle process", held, target("2.5x", memory <= 2.5)
    took = f"{seconds(large['time'])}, {ratio(time)} that at {small['states']:,}"
    yield f"{what}: time", took, target("20x", time <= 20)


def million(seed: int, scale: float) -> Lines:
    row = isolated(_differentiate, "garnet", seed, 5 * scale)
    what = f"`garnet` at {round(1e6 * scale):,} states, solved and differentiated"
    yield what, f"{seconds(row['time'])}, {size(row['peak'])}", target("2 GB", row["peak"] < 2e9)


def _de_moor(life: int) -> Row:
    jax.config.update("jax_enable_x64", True)
    building, case = timed(lambda: workloads.de_moor(life, _DE_MOOR[life][0]))
    solving, solution = timed(case.solve)
    row = {"time": building + solving, "peak": peak_memory(), "states": case.model.n_states}
    returns = _published_return(case.model, solution.policy, solution.value, case.gamma)
    return row | {"V_empty": float(solution.value[0]), "return": float(returns[0])}


@jax.jit
def _published_return(model: jaxdp.Model, policy: Array, value: Array, gamma: Array) -> Array:
    """The mean discounted reward of the 365 days that follow the first 100, from each state."""
    chain = jaxdp.under_policy(model, policy)

    def day(v: Array, _: None) -> tuple[Array, None]:
        return jaxdp.action_values(chain, v, 1.0)[:, 0] - chain.R[:, 0], None

    def later(v: Array, days: int) -> Array:
        return jax.lax.scan(day, v, length=days)[0]

    return later(value - gamma**365 * later(value, 365), 100)


def de_moor(seed: int, scale: float) -> Lines:
    for life in (4, 5) if scale >= 1 else (2,):
        row, (_, value, published) = isolated(_de_moor, life), _DE_MOOR[life]
        what = f"De Moor at {row['states']:,} states"
        goal = target("60 s, 4 GB", row["time"] <= 60 and row["peak"] <= 4e9)
        yield f"{what}: built, compiled and solved", f"{seconds(row['time'])}, {size(row['peak'])}", goal
        right = abs(row["V_empty"] - value) <= 1e-3 and abs(row["return"] - published) <= 1.5
        answer = f"{row['V_empty']:.4f}, {row['return']:.1f}"
        yield f"{what}: value when empty, return", answer, target(f"{value:.4f}, {published}", right)


def _long_row(seed: int, S: int, jitted: bool) -> Row:
    """Two actions with three random successors each, but for one pair that leads to every state."""
    jax.config.update("jax_enable_x64", True)
    rng, n_short = np.random.default_rng(seed), 3 * (2 * S - 1)
    prob = np.r_[np.full(S, 1 / S), np.full(n_short, 1 / 3)]
    successors = np.r_[np.arange(S), rng.integers(S, size=n_short)]
    P = scipy.sparse.csr_array((prob, successors, np.r_[0, S : S + n_short + 1 : 3]), shape=(2 * S, S))
    R = rng.random((S, 2))
    case = Case(jaxdp.from_scipy(P, R), 0.99)
    solve = case.solve if jitted else lambda: jaxdp.solve(case.model, case.gamma, tol=case.tol)
    value = np.asarray(solve().value)
    peak = peak_memory()
    np.testing.assert_allclose((R + 0.99 * (P @ value).reshape(S, 2)).max(1), value, rtol=0, atol=2e-6)
    return {"peak": peak, "time": median_time(solve)}


def long_row(seed: int, scale: float) -> Lines:
    S = max(4, round(200_000 * scale))
    for jitted in (False, True):
        row = isolated(_long_row, seed, S, jitted)
        what = f"`from_scipy` at {S:,} states, with one row that reaches them all" + ", under `jit`" * jitted
        yield what, f"{seconds(row['time'])}, {size(row['peak'])}", target("500 MB", row["peak"] < 500e6)


def growth(seed: int, scale: float) -> Lines:
    for name in ("dense", "garnet", "grid", "queue"):
        small, large = _solved(name, seed, scale), _solved(name, seed, 10 * scale)
        changes = [
            f"{show(small[key])} to {show(large[key])} ({ratio(large[key] / small[key])})"
            for key, show in (("time", seconds), ("peak", size))
        ]
        yield f"`{name}` from {small['states']:,} to {large['states']:,} states", "; ".join(changes), ""


def _plainly(name: str, seed: int, scale: float) -> Row:
    case = workloads.build(name, seed, scale)

    def solve() -> jaxdp.Solution:
        return jaxdp.solve(case.model, case.gamma, tol=case.tol)

    return {"states": len(solve().value), "time": median_time(solve)}


def plain_growth(seed: int, scale: float) -> Lines:
    rows = [isolated(_plainly, "grid", seed, factor * scale) for factor in (0.1, 1, 10)]
    for small, large in itertools.pairwise(rows):
        times, what = large["time"] / small["time"], f"`grid` from {small['states']:,} to {large['states']:,} states"
        measured = f"{seconds(small['time'])} to {seconds(large['time'])} ({ratio(times)})"
        yield f"{what}, as a plain call", measured, target("35x", times <= 35)


EXTRAS: dict[str, Callable[[int, float], Lines]] = {
    extra.__name__: extra
    for extra in (waiting, gradient, latency, large_garnet, million, de_moor, long_row, growth, plain_growth)
}


def run(names: list[str], seed: int, scale: float) -> dict[str, Row]:
    results: dict[str, Row] = {}
    for name in names:
        print(name, file=sys.stderr)
        row = results[name] = {"lines": []}
        try:
            row["lines"].extend(EXTRAS[name](seed, scale))
        except (TimeoutError, ChildProcessError) as error:
            row["failure"] = str(error)
            row["lines"].append((name, f"**failed**: {error}", ""))
    return results


def report(results: dict[str, Row]) -> str:
    lines = [line for row in results.values() for line in row["lines"]]
    return markdown.table(["Also", "Measured", "Target"], lines)
