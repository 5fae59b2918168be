"""A head start only proposes values: it saves backups if its guess is right, and changes no answer if not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import plan
from tests import reference

S, A = 459, 20


def tables(name):
    """P, R, the mask and the terminal states."""
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(S), (S, A)), rng.random((S, A))
    mask, terminal = np.ones((S, A), bool), np.zeros(S, bool)
    if name == "the worst reward leads to a prize":
        P[:, 0], R[:, 0], R[7] = (P[:, 0] + np.eye(S)[7]) / 2, -1, 30
    elif name == "ties":
        R = np.broadcast_to(R[:, :1], R.shape)
    elif name == "slow":
        P = 0.97 * np.eye(S)[:, None] + 0.03 * P
    elif name == "ignored rows":
        mask[:, 1:] = rng.random((S, A - 1)) < 0.01  # Fewer pairs than there are contenders.
        terminal[::3] = True
    return P, R, mask, terminal


def model_and_optimum(name, dtype):
    P, R, mask, terminal = tables(name)
    P, R, live = P.astype(dtype), R.astype(dtype), (mask & ~terminal[:, None])[..., None]
    mdp = jaxdp.MDP(np.where(live, P, np.nan), R, mask=mask, terminal=terminal)
    P = live * (P / P.sum(-1, keepdims=True, dtype=float))
    R = np.where(terminal[:, None], 0, np.where(mask, R.astype(float), -np.inf))
    return mdp, lambda gamma: reference.optimum(P, R, gamma)


def assert_within_bound(solution, exact):
    assert solution.converged
    assert np.abs(solution.value - exact).max() <= solution.error_bound + 1e-13 * np.abs(exact).max()


@pytest.mark.parametrize("name", ["well mixed", "the worst reward leads to a prize", "ties", "slow", "ignored rows"])
def test_the_answer_is_within_its_bound(name, dtype):
    mdp, optimum = model_and_optimum(name, dtype)
    assert plan.contenders(S, A, mdp._structure, shared=False)
    for gamma in (0.0, 0.5, 0.99):
        assert_within_bound(jaxdp.solve(mdp, gamma), optimum(gamma))


def test_one_backup_is_left_of_a_well_mixed_model(x64):
    mdp, optimum = model_and_optimum("well mixed", np.float64)
    solution = jaxdp.solve(mdp, 0.999, tol=1e-6)
    assert_within_bound(solution, optimum(0.999))
    assert solution.iterations == 1


def test_a_batch_of_discounts_shares_its_contenders(x64):
    solve = jax.jit(jax.vmap(lambda mdp, gamma: jaxdp.solve(mdp, gamma, tol=1e-6), (None, 0)))
    for name, last in (("well mixed", 0.999), ("the worst reward leads to a prize", 0.999), ("ignored rows", 1.0)):
        (mdp, optimum), gammas = model_and_optimum(name, np.float64), [0.0, 0.9, last]
        batch = solve(mdp, jnp.array(gammas + [np.nan] * plan.WIDE_BATCH))
        for i, gamma in enumerate(gammas):
            assert_within_bound(batch[i], optimum(gamma))
        assert batch.status[-1] == jaxdp.Status.INVALID
        if name == "well mixed":
            assert batch.iterations[:3].max() == 1
