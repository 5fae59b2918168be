"""Anderson's mix removes slow modes, leaves other iterations alone, and changes no answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.methods import anderson
from tests import reference
from tests.models import by_default


def iterated(Q, b, steps, most_weight=np.inf):
    x, memory = jnp.zeros(len(b)), anderson.Memory.empty(jnp.zeros(len(b)))
    for _ in range(steps):
        result = b + Q @ x
        x, memory = anderson.mix(memory, anderson.Step(result, result - x), most_weight)
    return x


def plainly(Q, b, steps):
    return sum(np.linalg.matrix_power(Q, k) @ b for k in range(steps))


def test_a_slow_cycle_is_gone_after_three_steps(x64):
    turn = np.array([[np.cos(2), np.sin(2)], [-np.sin(2), np.cos(2)]])
    Q, b = 0.999 * np.kron(np.eye(10), turn), np.random.default_rng(0).normal(size=20)
    np.testing.assert_allclose(iterated(Q, b, 3), np.linalg.solve(np.eye(20) - Q, b), atol=1e-12)


def test_no_mix_is_taken_that_promises_little_or_goes_too_far(x64):
    corridor, b = np.eye(20, k=1), np.eye(20)[-1]
    np.testing.assert_allclose(iterated(corridor, b, 8), plainly(corridor, b, 8))
    slow = 0.999 * np.eye(20)
    np.testing.assert_allclose(iterated(slow, b, 3, most_weight=100), plainly(slow, b, 3))
    np.testing.assert_array_equal(iterated(slow, 0 * b, 3), 0)


def seasons(kind, dtype):
    """Three seasons of 100 states follow each other, and the first pays most. Returns P and R too."""
    rng, season = np.random.default_rng(0), np.arange(300)[:, None, None] // 100
    next_state = (season + 1) % 3 * 100 + rng.integers(100, size=(300, 2, 16))
    P, R = np.zeros((300, 2, 300)), (rng.random((300, 2)) + (season[:, 0] == 0)).astype(dtype)
    np.add.at(P, (*np.indices(next_state.shape)[:2], next_state), 1 / 16)
    if kind == "sparse":
        return jaxdp.SparseMDP(next_state, np.full(next_state.shape, 1 / 16, dtype), R), P, R.astype(float)
    mdp = jaxdp.OperatorMDP(jnp.matmul, P.astype(dtype), R) if kind == "operator" else jaxdp.MDP(P.astype(dtype), R)
    return mdp, P, R.astype(float)


@pytest.mark.parametrize("kind", ["operator", "sparse"])
def test_seasons_take_few_rounds(kind, dtype):
    """Their cycle settles only as fast as the discount, and a stride of sweeps can hide it."""
    mdp, P, R = seasons(kind, dtype)
    solution = jaxdp.solve(mdp, 0.999, tol=1e-6 if dtype == np.float64 else 0.5)
    assert np.abs(solution.value - reference.optimum(P, R, 0.999)).max() <= solution.error_bound + 1e-10
    assert solution.iterations <= 6


@pytest.mark.parametrize("kind", by_default(["dense", "operator"], "dense"))
def test_each_member_of_a_batch_has_its_own_mix(kind, x64):
    (mdp, P, R), gammas = seasons(kind, np.float64), np.array([0.0, 0.5, 0.99, 0.999])
    batch = jax.vmap(lambda gamma: jaxdp.solve(mdp, gamma, tol=1e-6))(gammas)
    np.testing.assert_allclose(batch.value, [reference.optimum(P, R, gamma) for gamma in gammas], rtol=0, atol=1e-6)
