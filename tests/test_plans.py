"""Every plan, forced on models small enough for exact arithmetic. Large models get them by their size."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, plan
from jaxdp.models.band import Band
from tests.exact import distance, loss
from tests.models import KINDS, S, build
from tests.test_solver_table import random_case

# With no budget, policy iteration takes over from all but the quickest sweeps.
GENERAL = plan.Plan(tabulate=False, linear="krylov", sweep_budget=4, trial_sweeps=0, long_horizon=True, sharp=True)
# name: (what differs, the band, the largest discount that the plan is for)
PLANS = {
    "krylov": ({"trial_sweeps": 8}, None, 1),
    "sweeps before a matrix": ({"linear": "dense", "trial_sweeps": 32, "sweep_budget": 500}, None, 1),
    "band": ({"linear": "banded"}, Band(5), 1),
    # Some models keep to this one, and the others fall back on Krylov steps.
    "reordered band with a border": ({"linear": "banded"}, Band(3, np.int32(np.arange(S)[::-1]), np.int32([0, 8])), 1),
    "host": ({}, None, 1),
    "sweeps alone": ({"linear": "sweeps", "trial_sweeps": 400, "long_horizon": False, "sharp": False}, None, 0.9),
}


def solver(kind, band, optimises):
    def solve(arrays, policy, gamma, max_iter):
        mdp, options = build(kind, arrays), {"max_iter": max_iter, "allow_unconverged": True}
        mdp = mdp._with(_band=band, _checked=mdp._checked)
        return jaxdp.solve(mdp, gamma, **options) if optimises else jaxdp.evaluate(mdp, policy, gamma, **options)

    return solve


def plainly(solve):
    def run(arrays, policy, gamma, max_iter):
        try:
            return solve(arrays, policy, float(gamma), max_iter), None
        except jaxdp.SolveError as error:
            return error.solution, None

    return run


def with_gradient(solve):
    def first(R, arrays, *rest):
        solution = solve(arrays._replace(R=R), *rest)
        return solution.value[0], solution

    gradient = jax.jit(jax.grad(first, has_aux=True))
    return lambda arrays, *rest: gradient(jnp.nan_to_num(arrays.R), arrays, *rest)[::-1]


def entries():
    """By default each plan runs once. `--full` runs each plain and traced on each kind. The rest takes turns."""
    for i, name in enumerate(PLANS):
        for j, how in enumerate([plainly, with_gradient]):
            for k, kind in enumerate(KINDS):
                optimises, dtype = (i + j + k) % 3 > 0, ["float32", "float64"][(i + j + k // 2) % 2]
                chosen = j != i % 2 and k == (i + 1) % len(KINDS)
                if name == "host":
                    optimises, chosen = True, how is plainly and kind == "sparse"
                yield pytest.param(name, how, kind, optimises, dtype, marks=[] if chosen else [pytest.mark.full])


@pytest.mark.parametrize(("name", "how", "kind", "optimises", "dtype"), list(entries()), indirect=["dtype"])
def test_every_bound_holds(name, how, kind, optimises, dtype, monkeypatch):
    changes, band, largest = PLANS[name]
    monkeypatch.setattr(plan, "choose", lambda *_: dataclasses.replace(GENERAL, **changes))
    monkeypatch.setattr(plan, "suits_host", lambda _, structure: name == "host" and structure.entries is not None)
    monkeypatch.setattr(plan, "LEAST_FACTOR_SWEEPS", 0)
    run, accuracy = how(solver(kind, band, optimises)), 1e-3 if dtype == np.float32 else 1e-8
    for seed in range(25):
        for gamma in ([0, 0.5, 0.9, 0.999, 0.999999][seed % 5], 1):
            if gamma > largest:
                continue
            arrays, policy, exact, values = random_case(seed, gamma, dtype, optimises)
            for max_iter in (10**9, 1 + seed % 3):
                solution, slope = jax.device_get(run(arrays, policy, dtype.type(gamma), max_iter))
                case, bound = (seed, gamma, max_iter), float(solution.error_bound)
                if values is None:
                    assert bound == np.inf, case
                    assert solution.status == Status.UNBOUNDED or max_iter <= 3, case
                    continue
                assert distance(solution.value, values) <= bound, case
                if optimises and bound < np.inf:
                    assert loss(values, exact.evaluate(list(solution.policy))) <= 2 * bound, case
                # An operator's rounding is relative to the values, so float32 is too coarse for its long horizons.
                if max_iter <= 3 or (kind == "operator" and dtype == np.float32 and gamma > 0.9):
                    continue
                assert solution.status == Status.CONVERGED, case
                if slope is not None and values[0] == -np.inf:
                    assert not slope.any(), case
                elif slope is not None and np.isfinite(slope).all():
                    # Scaling the rewards scales the values.
                    R = np.nan_to_num(arrays.R)
                    size = np.abs(slope).sum() * np.abs(R).max()
                    assert abs((slope * R).sum() - float(values[0])) <= bound + accuracy * size, case
                elif slope is not None:  # The manual's limit for derivatives with no direct solve.
                    assert gamma == 0.999999, case
                    assert dtype == np.float32 or kind == "operator", case


def test_a_known_discount_leaves_out_only_what_it_cannot_need():
    general = plan.choose(10_000, plan.Structure(terms=5), None)
    short, long = (plan.for_horizon(general, horizon, np.float32, has_tol=False) for horizon in (10, 1e6))
    assert (short.linear, short.sharp, short.long_horizon) == ("sweeps", False, False)
    assert 0.9**short.trial_sweeps < np.finfo(np.float32).eps
    assert long == general
    assert plan.for_horizon(general, 10, np.float32, direct=True).linear == general.linear
