"""Two models from economics, beside the loops that an economist would write for them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks import loop, markdown
from benchmarks.markdown import ratio, seconds, target
from benchmarks.measure import Row, in_turn

TOL = 1e-6
# On `aiyagari` this leaves the loop an error of 5e-9, within the 1e-8 that jaxdp promises.
LEAST_CHANGE = 1e-10
SWEEPS = (20, 50, 100)
TARGETS = {"solve": 2, "stationary distribution": 1}


class Household(NamedTuple):
    wealth: np.ndarray
    log_income: jaxdp.Markov
    wage: float
    gross_return: float
    utility: Callable
    gamma: float
    with_distribution: bool


def _savings(side: float) -> Household:
    """From QuantEcon's JAX lectures, by Sargent and Stachurski."""
    wealth = np.linspace(0.01, 5, max(8, round(150 * side)))
    return Household(wealth, jaxdp.tauchen(100, 0.9, 0.1), 1.0, 1.01, lambda c: -1 / c, 0.98, False)


def _aiyagari(side: float) -> Household:
    """One of Aiyagari's (1994) income processes, at prices near those that clear the market."""
    assets = np.linspace(0, 50, max(8, round(1000 * side)))
    return Household(assets, jaxdp.rouwenhorst(7, 0.9, 0.2 * (1 - 0.9**2) ** 0.5), 1.2, 1.038, jnp.log, 0.96, True)


HOUSEHOLDS = {"savings": _savings, "aiyagari": _aiyagari}


def run(name: str, scale: float) -> Row:
    """The times of each task, in float64. Raises if the answers differ."""
    jax.config.update("jax_enable_x64", True)
    wealth, log_income, wage, gross_return, utility, gamma, with_distribution = HOUSEHOLDS[name](scale**0.5)
    income, Q = wage * jnp.exp(log_income.values), log_income.transition

    def step(gross_return: Any, state: Any, action: Any) -> tuple:
        c = gross_return * state["wealth"] + state["income"] - action["saving"]
        return {"wealth": action["saving"]}, jnp.where(c > 0, utility(c), -jnp.inf)

    states = jaxdp.Space(wealth=wealth, income=jaxdp.Markov(income, Q))
    mdp = jaxdp.GridMDP(step, gross_return, states=states, actions=jaxdp.Space(saving=wealth))

    @jax.jit
    def ours(mdp: jaxdp.GridMDP) -> tuple:
        solution = jaxdp.solve(mdp, gamma, tol=TOL)
        return solution.value, solution.policy

    by_hand = jax.jit(loop.solve_household, static_argnums=range(3, 8))
    arguments = states["wealth"], gross_return * states["wealth"][:, None] + income[None], Q, utility, gamma, TOL
    loops = {(m, blocks): functools.partial(by_hand, *arguments, m, blocks) for m in SWEEPS for blocks in (False, True)}
    times, results = in_turn({"jit": lambda: ours(mdp), "plain": lambda: jaxdp.solve(mdp, gamma, tol=TOL)} | loops)
    value, policy = results["jit"]
    for key in loops:
        np.testing.assert_allclose(results[key][0].ravel(), value, rtol=0, atol=2 * TOL)
    best = {label: min(times[m, blocks] for m in SWEEPS) for label, blocks in (("loop", False), ("tuned", True))}
    tasks = {"solve": {"jit": times["jit"], "plain": times["plain"], **best}}

    if with_distribution:
        compiled, forward = jax.jit(jaxdp.stationary_distribution), jax.jit(loop.household_distribution)
        calls = {
            "jit": lambda: compiled(mdp, policy),
            "plain": lambda: jaxdp.stationary_distribution(mdp, policy),
            "loop": functools.partial(forward, policy.reshape(states.shape), Q, LEAST_CHANGE),
        }
        tasks["stationary distribution"], results = in_turn(calls, repeats=21)
        np.testing.assert_array_less(np.abs(results["jit"] - results["loop"]).sum(), TOL)
    return {"tasks": tasks}


def report(results: dict[str, Row]) -> str:
    header = ["Workload", "jaxdp", "Outside jit", "The loop", "Ratio", "Target", "The loop, in blocks", "Ratio"]
    rows = [[name, f"**failed**: {row['failure']}", *[""] * 6] for name, row in results.items() if "failure" in row]
    for name, row in results.items():
        for task, times in row.get("tasks", {}).items():
            speedup, tuned = times["loop"] / times["jit"], times.get("tuned")
            against = [seconds(times["loop"]), ratio(speedup), target(f"{TARGETS[task]}x", speedup >= TARGETS[task])]
            expert = [seconds(tuned), ratio(tuned / times["jit"])] if tuned else ["", ""]
            rows.append([f"{name}, {task}", seconds(times["jit"]), seconds(times["plain"]), *against, *expert])
    return markdown.table(header, rows)
