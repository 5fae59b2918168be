"""How long a user waits for jaxdp to compile, beside the hand-written loop."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxdp
from benchmarks import loop
from benchmarks.markdown import ratio, seconds, target
from benchmarks.measure import Row, isolated, median_time, timed

# A short horizon at full accuracy leaves out the most of the solver, and a long one with a tolerance the least.
_SHORT, _LONG = {"gamma": 0.95}, {"gamma": 0.999, "tol": 1e-2}
_REPEATS = 3


class Program(NamedTuple):
    title: str
    function: Callable
    target: int


def _solve(options: Row) -> Callable:
    return lambda mdp: jaxdp.solve(mdp, **options)


def _gradient(options: Row) -> Callable:
    return lambda mdp: jax.grad(lambda R: jaxdp.solve(mdp.replace(R=R), **options).value[0])(mdp.R)


def _sweep(mdp: jaxdp.Model) -> jaxdp.Solution:
    return jax.vmap(jaxdp.solve, (None, 0))(mdp, jnp.linspace(0.5, 0.99, 16))


PROGRAMS = {
    "jit, short": Program("`solve` at 0.95", _solve(_SHORT), 6),
    "jit, long": Program("`solve` at 0.999 with a `tol`", _solve(_LONG), 6),
    "grad, short": Program("its `grad` at 0.95", _gradient(_SHORT), 10),
    "grad, long": Program("its `grad` at 0.999 with a `tol`", _gradient(_LONG), 10),
    "vmap": Program("its `vmap` over 16 discounts", _sweep, 12),
}


def model(kind: str) -> jaxdp.Model:
    return jaxdp.problems.random_dense(0, 300, 5) if kind == "dense" else jaxdp.problems.garnet(0, 2000, 5)


def _by_hand(gamma: float = 0.95, sweeps: int = 20) -> Callable[[jaxdp.Model], Array]:
    def solve(mdp: jaxdp.Model) -> Array:
        tables = (None, mdp.P) if isinstance(mdp, jaxdp.MDP) else (mdp.next_state, mdp.prob)
        return loop.solve(loop.stored(*tables), mdp.R, gamma, 1e-3 * 0.1 / (1 - gamma), sweeps)[0]

    return solve


def _cold(call: Callable[[], object]) -> float:
    jax.clear_caches()
    return timed(call)[0]


def _beside_the_loop(ours: Callable[[], object], mdp: jaxdp.Model) -> Row:
    """The medians of tracing and compiling each in turn."""
    pairs = [(_cold(ours), _cold(lambda: jax.jit(_by_hand()).lower(mdp).compile())) for _ in range(_REPEATS)]
    return dict(zip(("ours", "loop"), map(statistics.median, zip(*pairs, strict=True)), strict=True))


def _compiling(kind: str, name: str) -> Row:
    mdp = model(kind)
    return _beside_the_loop(lambda: jax.jit(PROGRAMS[name].function).lower(mdp).compile(), mdp)


def _first_call() -> Row:
    mdp = jaxdp.problems.gridworld()
    return _beside_the_loop(lambda: jaxdp.solve(mdp, 0.9), mdp)


def _tiny(gamma: float) -> Row:
    def warm(function: Callable) -> float:
        program = jax.jit(function)
        program(mdp)
        return median_time(lambda: [program(mdp).block_until_ready() for _ in range(100)]) / 100

    mdp = jaxdp.problems.gridworld()
    ours = warm(lambda mdp: jaxdp.solve(mdp, gamma, tol=1e-3 * 0.1 / (1 - gamma)).value)
    return {"ours": ours, "loop": min(warm(_by_hand(gamma, sweeps)) for sweeps in (10, 20, 50, 200))}


def _line(what: str, row: Row, most: float) -> tuple[str, str, str]:
    times = row["ours"] / row["loop"]
    measured = f"{ratio(times)} the loop ({seconds(row['ours'])} against {seconds(row['loop'])})"
    return what, measured, target(f"{most}x", times <= most)


def waiting(seed: int, scale: float) -> Iterator[tuple[str, str, str]]:
    for name, program in PROGRAMS.items():
        for kind in ("dense", "sparse"):
            yield _line(f"Compiling {program.title}, {kind}", isolated(_compiling, kind, name), program.target)
    yield _line("First plain `solve` of the 5x5 gridworld", isolated(_first_call), 4)
    for gamma in (0.9, 0.99):
        yield _line(f"The 5x5 gridworld under `jit` at {gamma}", isolated(_tiny, gamma), 1)
    # As a module it imports the checkout's jaxdp, as the other benchmarks do, and not an installed one.
    quickstart = [sys.executable, "-m", "examples.quickstart"]
    took = timed(lambda: subprocess.run(quickstart, check=True, stdout=subprocess.DEVNULL))[0]
    yield "`examples/quickstart.py`, start to finish", seconds(took), ""
