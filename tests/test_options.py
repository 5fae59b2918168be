"""Tolerances, limits, warm starts, history, progress and failure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdp
from jaxdp import Status
from tests import reference
from tests.models import build
from tests.test_large import chain

ARRAYS = chain("queue", 40)
P, R = ARRAYS.dense(), ARRAYS.R
EXACT = reference.optimum(P, R, 0.99)


@pytest.fixture
def mdp(x64):
    return build("dense", ARRAYS)


def test_tol_limits_the_error_and_saves_work(mdp):
    counts = []
    for tol in (1, 1e-3, 1e-9):
        solution = jaxdp.value_iteration(mdp, 0.99, tol=tol, max_iter=10_000, init=np.zeros(40))
        assert np.abs(solution.value - EXACT).max() <= solution.error_bound <= tol
        counts.append(int(solution.iterations))
    assert counts[0] < counts[1] < counts[2]
    with pytest.raises(jaxdp.SolveError, match="PRECISION") as caught:
        jaxdp.value_iteration(mdp, 0.99, tol=1e-20, init=np.zeros(40))
    assert caught.value.solution.iterations < 5000

    with pytest.raises(jaxdp.SolveError, match=r"MAX_ITER.*Raise max_iter") as caught:
        jaxdp.value_iteration(mdp, 0.99, tol=1e-9, max_iter=300, init=np.zeros(40))
    partial = caught.value.solution
    assert (partial.status, partial.iterations) == (Status.MAX_ITER, 300)
    assert 1e-9 < np.abs(partial.value - EXACT).max() <= partial.error_bound
    resumed = jaxdp.value_iteration(mdp, 0.99, tol=1e-9, init=partial.value)
    assert abs(resumed.iterations + 300 - counts[2]) <= 2
    assert repr(resumed).startswith("Solution(CONVERGED, value ")


def test_a_failure_under_jit_is_nan_even_if_all_inputs_are_concrete(mdp):
    solution = jax.jit(lambda: jaxdp.solve(mdp, 0.99, max_iter=1))()
    assert solution.status == Status.MAX_ITER
    assert np.isnan(solution.value).all()
    assert (solution.policy == -1).all()


def test_a_failure_does_not_spread_along_a_scan(mdp):
    def step(init, gamma):
        solution = jaxdp.solve(mdp, gamma, init=init)
        return solution.value, solution

    solutions = lax.scan(step, jnp.zeros(40), jnp.array([0.99, 0.99, 1, 0.99]))[1]
    assert solutions.converged.tolist() == [True, True, False, True]
    assert solutions.iterations[1] < solutions.iterations[0]
    np.testing.assert_allclose(solutions.value[3], EXACT, rtol=1e-12)
    assert "3 of 4 converged" in repr(solutions)


@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.policy_iteration])
def test_history_and_progress(mdp, solver, capfd):
    pytest.importorskip("tqdm")
    solution = solver(mdp, 0.99, history=30, progress=True)
    jax.effects_barrier()
    n, (values, bounds) = int(solution.iterations), solution.history
    assert (np.abs(values[:n] - EXACT[None]).max(1) <= bounds[:n] + 1e-12).all()
    assert np.isnan(values[n:]).all()
    np.testing.assert_array_equal(values[n - 1], solution.value)
    assert f"error bound {float(solution.error_bound):.2e}" in capfd.readouterr().err


def test_sweeps_are_textbook_backups(mdp):
    """Three iterations of two sweeps each, apart from the constant that the bounds add."""
    v = R.max(1) * 0
    for _ in range(2):
        policy = np.eye(2)[(R + 0.99 * P @ v).argmax(1)]
        for _ in range(2):
            v = (policy * (R + 0.99 * P @ v)).sum(1)
    solution = jaxdp.policy_iteration(mdp, 0.99, sweeps=2, max_iter=3, allow_unconverged=True)
    assert np.ptp(solution.value - (R + 0.99 * P @ v).max(1)) < 1e-11


@pytest.mark.parametrize(("sweeps", "first"), [(None, [0, 0]), (None, [[1.0, 0.0]] * 2), (3, [0, 0])])
def test_policy_iteration_from_a_policy_that_never_ends(sweeps, first):
    mdp = jaxdp.MDP([[[1, 0], [0, 1]]] * 2, [[-1, -2]] * 2, terminal=[False, True])
    assert jaxdp.policy_iteration(mdp, 1, sweeps=sweeps, init_policy=first).value.tolist() == [-2, 0]


def test_new_numbers_compile_nothing(mdp, caplog):
    jaxdp.solve(mdp, 0.9, tol=1e-3)
    other = mdp.replace(R=2 * R)
    with jax.log_compiles():
        jaxdp.solve(other, np.float64(0.5), tol=1e-6, max_iter=500, allow_unconverged=True)
    assert not caplog.records
