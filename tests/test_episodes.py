"""Dead ends, reaching, shortest paths and differing gains, against a search over all policies."""

from functools import cache

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, plan
from tests.every_policy import Chains, tangled
from tests.models import KINDS, S, build


def total(arrays, goal, avoid, worth):
    chains = Chains(arrays)
    best = chains.total().max(0)
    dead = best == -np.inf
    unbounded = (
        chains.gaining().any() or (chains.cancelling() & dead).any() or (dead.any() and (dead | chains.stop).all())
    )
    return None if unbounded else best, lambda policy: Chains(arrays, policies=[policy]).total()[0]


def with_terminal_values(arrays, goal, avoid, worth):
    own = np.where(arrays.terminal, worth, 0)
    P = arrays.dense().astype(float)
    best, earned = total(arrays._replace(R=arrays.R + P @ own / P.sum(-1)), goal, avoid, worth)
    return None if best is None else best + own, lambda policy: earned(policy) + own


def reach(sign):
    def expected(arrays, goal, avoid, worth):
        def chances(policies=None):
            return sign * Chains(arrays, goal | avoid, policies).chance(goal)

        return chances().max(0), lambda policy: chances([policy])[0]

    return expected


def shortest_path(arrays, goal, avoid, worth):
    chains = Chains(arrays, goal)
    best = chains.until(goal).max(0)
    unbounded = (chains.gaining() & (best > -np.inf)).any()
    return None if unbounded else best, lambda policy: Chains(arrays, goal, [policy]).until(goal)[0]


def average(arrays, goal, avoid, worth):
    return Chains(arrays).gain.max(0), lambda policy: Chains(arrays, policies=[policy]).gain[0]


# name: (the call, the sign of what it maximises, the best values and a policy's in that sign)
CRITERIA = {
    "total": (lambda mdp, goal, avoid, worth: jaxdp.solve(mdp, 1.0), 1, total),
    "terminal values": (
        lambda mdp, goal, avoid, worth: jaxdp.policy_iteration(mdp, 1.0, terminal_value=worth),
        1,
        with_terminal_values,
    ),
    "most likely": (lambda mdp, goal, avoid, worth: jaxdp.solve_reach(mdp, goal, avoid=avoid), 1, reach(1)),
    "least likely": (
        lambda mdp, goal, avoid, worth: jaxdp.solve_reach(mdp, goal, avoid=avoid, minimize=True),
        -1,
        reach(-1),
    ),
    "longest": (lambda mdp, goal, avoid, worth: jaxdp.solve_shortest_path(mdp, goal), 1, shortest_path),
    "cheapest": (
        lambda mdp, goal, avoid, worth: jaxdp.solve_shortest_path(mdp.replace(R=-mdp.R), goal, minimize=True),
        -1,
        shortest_path,
    ),
    "average": (lambda mdp, goal, avoid, worth: jaxdp.solve_average(mdp), 1, average),
}


@cache
def case(name, seed, dtype):
    rng, arrays = np.random.default_rng(seed), tangled(seed).astype(dtype)
    given = np.arange(S) == rng.integers(S), rng.random(S) < 0.15, rng.integers(-3, 4, S).astype(dtype)
    return arrays, given, *CRITERIA[name][2](arrays, *given)


def entries():
    """By default each criterion runs once, and the ways to call and the dtypes take turns."""
    for i, name in enumerate(CRITERIA):
        for j, how in enumerate(["traced", "on the host", "plain"]):
            for k, dtype in enumerate(["float32", "float64"]):
                kind = "sparse" if how == "on the host" else [*KINDS, "grid"][(i + j + k) % 5]
                chosen = j == i % 3 and k == i % 2
                yield pytest.param(name, how, kind, dtype, marks=[] if chosen else [pytest.mark.full])


@pytest.mark.parametrize(("name", "how", "kind", "dtype"), list(entries()), indirect=["dtype"])
def test_no_policy_does_better(name, how, kind, dtype, monkeypatch):
    solver, sign, _ = CRITERIA[name]
    if how == "on the host":
        monkeypatch.setattr(plan, "MATRIX_STATES", 2)

    def solve(arrays, given):
        try:
            return solver(build(kind, arrays)._with(_band=None), *given)
        except jaxdp.SolveError as error:
            return error.solution

    run, solved, infinite = jax.jit(solve) if how == "traced" else solve, 0, 0
    for seed in range(100):
        arrays, given, best, earned = case(name, seed, dtype)
        solution = jax.device_get(run(arrays, given))
        assert solution.status == (Status.UNBOUNDED if best is None else Status.CONVERGED), seed
        if best is None:
            continue
        solved, infinite = solved + 1, infinite + np.isinf(best).any()
        bound, rows = float(solution.error_bound) + 1e-12, (np.arange(S), solution.policy)
        answer = sign * (solution.value if solution.gain is None else solution.gain)
        np.testing.assert_allclose(answer, best, rtol=0, atol=bound, err_msg=seed)
        np.testing.assert_allclose(earned(solution.policy), best, rtol=0, atol=2 * bound, err_msg=seed)
        assert (arrays.mask[rows] | arrays.terminal).all(), seed
        np.testing.assert_allclose(solution.q[rows], solution.value, rtol=1e-5, atol=2 * bound, err_msg=seed)
        if solution.gain is None:
            np.testing.assert_allclose((sign * solution.q).max(1), answer, rtol=1e-5, atol=2 * bound, err_msg=seed)
        else:
            chain, bias = Chains(arrays, policies=[solution.policy]), solution.bias.astype(float)
            tolerance = 100 * np.finfo(dtype).eps * (1 + np.ptp(bias))
            np.testing.assert_allclose(answer + bias, chain.r[0] + chain.P[0] @ bias, atol=tolerance, err_msg=seed)
    assert solved > 40
    assert infinite > 10 or "likely" in name or name == "average"
