"""Every discounted solver on every kind of model in both dtypes: known traps, then random awkward models."""

from functools import cache, partial

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests.exact import Exact, distance, loss
from tests.models import KINDS, S, awkward, build, padded, random_policy

OPTIMISERS = {
    "solve": jaxdp.solve,
    "value_iteration": jaxdp.value_iteration,
    "policy_iteration": jaxdp.policy_iteration,
    "generalised": partial(jaxdp.policy_iteration, sweeps=3),
}
EVALUATORS = {name: partial(jaxdp.evaluate, method=name) for name in ("auto", "direct", "iterative")}

MIXING = [{0: 0.75, 1: 0.25}, {0: 0.25, 1: 0.75}]
LOOP = [[(1, {0: 1})]]
GAMBLER = [
    None,
    *([(0.4 * (s + a == 8), {s + a: 0.4, s - a: 0.6}) for a in range(1, min(s, 8 - s) + 1)] for s in range(1, 8)),
    None,
]


def stay_or_exit(stay, leave):
    return [[(stay, {0: 1}), (leave, {1: 1})], None]


# name: (states, discount, values or None if unbounded, first action)
TRAPS = {
    "span needs its shift": ([[(1, MIXING[0])], [(2, MIXING[1])]], 0.99, [149.00990099, 150.99009901], 0),
    "patience pays": ([[(500, {2: 1}), (0, {1: 1})], [(1, {1: 1})], None], 0.999, [999, 1000], 1),
    "equal rewards": ([[(1, row)] for row in MIXING], 0.9, [10, 10], 0),
    "no rewards": ([[(0, row)] for row in MIXING], 0.9, [0, 0], 0),
    "no discount": ([[(1, row)] for row in MIXING], 0.0, [1, 1], 0),
    "nothing at all": ([[(0, row)] for row in MIXING], 0.0, [0, 0], 0),
    "twins": (
        [[(0, {1: 1}), (0, {2: 1})], [(0.1, {0: 0.4, 1: 0.6})], [(0.1, {0: 0.4, 2: 0.6})]],
        0.9,
        [0.661764706, 0.735294118, 0.735294118],
        None,
    ),
    "gambler": (GAMBLER, 1.0, [0, 0.064, 0.16, 0.256, 0.4, 0.496, 0.64, 0.784], None),
    "idling ties with leaving": (stay_or_exit(0, 0.4), 1.0, [0.4], 1),
    "greedy never ends": (stay_or_exit(-1, -2), 1.0, [-2], 1),
    "idling is best": (stay_or_exit(0, -2), 1.0, [0], 0),
    "leaving pays 1": (stay_or_exit(0, 1), 1.0, [1], 1),
    "unflagged end": ([[(-1, {1: 1})], [(-1, {2: 1})], [(0, {2: 1})]], 1.0, [-2, -1, 0], 0),
    "paying cycle": ([[(1, {0: 1}), (0, {1: 1})], [(3, {0: 1})]], 1.0, None, None),
    "paying loop": (LOOP, 1.0, None, None),
    "tiny paying loop": ([[(1e-9, {0: 1}), (1, {1: 1})], None], 1.0, None, None),
    "no way out": ([[(-1, {0: 1})]], 1.0, None, None),
    "cycle that cancels": ([[(1, {1: 1}), (0, {2: 1})], [(-1, {0: 1}), (-3, {2: 1})], None], 1.0, [0, -1], 1),
    "terminal": ([[(1, {1: 1})], None], 0.9, [1, 0], 0),
    "unavailable": ([[(-1, {0: 1})]], 0.9, [-10], 0),
    "cycle": ([[(1, {1: 1})], [(0, {2: 1})], [(0, {0: 1})]], 0.9, [3.6900369, 2.98892989, 3.32103321], 0),
    "rewards cancel": ([[(r, {0: 0.5, 1: 0.5})] for r in (1, -1)], 0.9999, [1, -1], 0),
}


@cache
def program(kind, solver):
    def run(arrays, policy, gamma, max_iter, init):
        options = {"max_iter": max_iter, "init": init, "allow_unconverged": True}
        if solver in EVALUATORS:
            return EVALUATORS[solver](build(kind, arrays), policy, gamma, **options)
        return OPTIMISERS[solver](build(kind, arrays), gamma, **options)

    compiled = jax.jit(run)

    def call(arrays, policy, gamma, max_iter=10**9, init=np.nan):
        dtype = arrays.R.dtype
        return jax.device_get(compiled(arrays, policy, dtype.type(gamma), max_iter, np.full(S, init, dtype)))

    return call


def check_traps(run, dtype, optimises):
    for name, (states, gamma, values, action) in TRAPS.items():
        arrays = padded(states).astype(dtype)
        if not optimises and arrays.mask[:, 1].any():
            continue
        policy = random_policy(arrays, 0)
        penalised = arrays._replace(
            prob=np.nan_to_num(arrays.prob, nan=1 / 3),
            R=np.nan_to_num(arrays.R, nan=-1e9),
            mask=np.ones_like(arrays.mask),
        )
        for model, init in [(arrays, np.nan), (arrays, 5), *([(penalised, np.nan)] if values else [])]:
            solution = run(model, policy, gamma, init=init)
            if values is None:
                assert solution.status == Status.UNBOUNDED, name
                assert np.isnan(solution.value).all(), name
                continue
            assert solution.status == Status.CONVERGED, name
            if name == "rewards cancel":
                assert np.abs(solution.value[:2] - values).max() <= solution.error_bound, name
                continue
            # The published digits, and the effect of rounding a traced discount.
            tolerance = 1e-8 + 4 * np.finfo(dtype).eps / (1 - gamma if gamma < 1 else 1)
            np.testing.assert_allclose(solution.value[: len(values)], values, tolerance, 1e-12, err_msg=name)
            if optimises and action is not None:
                assert solution.policy[0] == action, name
            if name == "gambler":
                best = [set(np.flatnonzero(row > -1e-5) + 1) for row in solution.advantage[1:8]]
                assert best == [{1}, {2}, {1, 3}, {4}, {1, 3}, {2}, {1}]


def check_bad_input(run, dtype, kind):
    arrays = padded(TRAPS["twins"][0]).astype(dtype)
    policy = random_policy(arrays, 0)

    def changed(name, index, value):
        array = getattr(arrays, name).copy()
        array[index] = value
        return arrays._replace(**{name: array})

    bad = [changed("prob", (0, 0, 0), 0.99716), changed("R", (0, 0), np.nan), changed("R", (0, 0), np.inf)]
    bad += [changed("mask", 1, False), changed("prob", (1, 0), np.nan)]
    if kind != "operator":
        bad += [changed("prob", (1, 0), [1.5, -0.5, 0])]
    if kind in ("sparse", "event"):
        bad += [changed("next_state", (0, 0, 0), index) for index in (-1, S)]
    for model, gamma in [*((model, 0.9) for model in bad), *((arrays, g) for g in (-0.1, 1.1, np.nan))]:
        solution = run(model, policy, gamma)
        assert solution.status == Status.INVALID
        assert np.isnan(solution.value).all()
        assert np.all(np.isnan(solution.policy) | (solution.policy == -1))


@cache
def random_case(seed, gamma, dtype, optimises):
    arrays = awkward(seed).astype(dtype)
    policy = random_policy(arrays, seed)
    exact = Exact(arrays.dense(), arrays.R, arrays.mask, arrays.terminal, dtype.type(gamma))
    return arrays, policy, exact, exact.optimum() if optimises else exact.evaluate(policy)


def check_random(run, dtype, optimises, seeds):
    for seed in seeds:
        for gamma in ([0, 0.5, 0.9, 0.999, 0.999999][seed % 5], 1):
            arrays, policy, exact, values = random_case(seed, gamma, dtype, optimises)
            warm = np.random.default_rng(seed).normal(size=S) * 5 * np.nanmax(np.abs(arrays.R), initial=0)
            for max_iter, init in [(10**9, np.nan), (10**9, warm), (1 + seed % 3, warm * (seed % 2))]:
                solution, case = run(arrays, policy, gamma, max_iter, init), (seed, gamma, max_iter)
                if values is None:
                    assert solution.status == Status.UNBOUNDED or max_iter <= 3, case
                    assert solution.error_bound == np.inf, case
                    continue
                assert solution.status == Status.CONVERGED or max_iter <= 3, case
                assert solution.iterations <= max_iter, case
                bound = float(solution.error_bound)
                assert distance(solution.value, values) <= bound, case
                if optimises:
                    earned = exact.evaluate(list(solution.policy))
                    assert earned, case
                    assert loss(values, earned) <= 2 * bound, case


def entries():
    """By default `solve` meets every kind in both dtypes, and the other solvers take turns."""
    for i, solver in enumerate([*OPTIMISERS, *EVALUATORS]):
        for j, kind in enumerate(KINDS):
            for k, dtype in enumerate(["float32", "float64"]):
                chosen = solver == "solve" or (j == (i + k) % len(KINDS) and (solver == "auto" or k == i % 2))
                yield pytest.param(solver, kind, dtype, marks=[] if chosen else [pytest.mark.full])


@pytest.mark.parametrize(("solver", "kind", "dtype"), list(entries()), indirect=["dtype"])
def test_solver(solver, kind, dtype):
    run, optimises = program(kind, solver), solver in OPTIMISERS
    check_traps(run, dtype, optimises)
    check_bad_input(run, dtype, kind)
    check_random(run, dtype, optimises, range(60 if solver in ("solve", "auto") else 10))
