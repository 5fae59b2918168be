"""The Bellman operators on every kind of model, against their definitions."""

import jax
import numpy as np
import pytest

import jaxdp
from tests.exact import Exact, distance
from tests.models import KINDS, A, S, awkward, build, padded, random_policy


@pytest.mark.parametrize("kind", KINDS)
def test_operators_follow_their_definitions(kind, dtype):
    @jax.jit
    def run(arrays, policy, actions, v):
        mdp = build(kind, arrays)
        q = jaxdp.action_values(mdp, v, 0.9)
        means = [
            [
                jaxdp.bellman_expectation(mdp, choice, v, 0.9),
                jaxdp.state_values(q, choice),
                jaxdp.bellman_optimality(jaxdp.under_policy(mdp, choice), v, 0.9),
            ]
            for choice in (policy, actions)
        ]
        best = [jaxdp.bellman_optimality(mdp, v, 0.9), jaxdp.state_values(q)]
        slope = jax.grad(lambda v: jaxdp.bellman_expectation(mdp, policy, v, 0.9).sum())(v)
        return q, means, best, jaxdp.greedy(mdp, v, 0.9), jaxdp.uniform_policy(mdp), slope

    for seed in range(10):
        arrays = awkward(seed).astype(dtype)
        policy, scale = random_policy(arrays, seed), np.nanmax(np.abs(arrays.R), initial=0)
        v = (np.random.default_rng(seed).normal(size=S) * scale).astype(dtype)
        q, means, best, greedy, uniform, slope = jax.device_get(run(arrays, policy, policy.argmax(1), v))
        going = ~arrays.terminal
        expected = np.where(arrays.mask, arrays.R + 0.9 * arrays.dense() @ (v * going), -np.inf)
        expected[arrays.terminal] = 0
        tolerance = {"rtol": 0, "atol": 30 * np.finfo(dtype).eps * scale}
        np.testing.assert_allclose(q, expected, **tolerance)
        np.testing.assert_allclose(best, [expected.max(1)] * 2, **tolerance)
        for found, weights in zip(means, (policy, np.eye(A)[policy.argmax(1)]), strict=True):
            np.testing.assert_allclose(found, [(weights * np.where(weights > 0, expected, 0)).sum(1)] * 3, **tolerance)
        assert greedy.tolist() == q.argmax(1).tolist()
        np.testing.assert_allclose(uniform[going], (arrays.mask / arrays.mask.sum(1, keepdims=True))[going], rtol=1e-6)
        np.testing.assert_allclose(
            slope, 0.9 * np.einsum("sa,sat->t", policy, np.nan_to_num(arrays.dense())) * going, 1e-5
        )

    arrays = padded([[(1, {0: 0.9})]]).astype(dtype)
    q, means, best, greedy, *_ = run(arrays, random_policy(arrays, 0), np.zeros(S, int), v)
    assert np.isnan(q).all()
    assert np.isnan(np.array([*means[0], *means[1], *best])).all()
    assert (greedy == -1).all()


@pytest.mark.parametrize("with_policy", [False, True])
def test_error_bound_holds_for_any_values(with_policy):
    run = jax.jit(lambda arrays, v, gamma, policy: jaxdp.error_bound(build("sparse", arrays), v, gamma, policy=policy))
    for seed in range(40):
        arrays, gamma = awkward(seed).astype(np.float32), np.float32([0.5, 0.999, 1][seed % 3])
        policy = random_policy(arrays, seed) if with_policy else None
        exact = Exact(arrays.dense(), arrays.R, arrays.mask, arrays.terminal, gamma)
        values = exact.evaluate(policy) if with_policy else exact.optimum()
        if values is None:
            assert run(arrays, np.zeros(S, np.float32), gamma, policy) == np.inf
            continue
        for noise in (0, 1e-3, 1):
            v = np.array(values, np.float32) * np.abs(np.random.default_rng(seed).normal(1, noise, S), dtype=np.float32)
            bound, error = float(run(arrays, v, gamma, policy)), distance(v, values)
            size = np.abs(v[v > -np.inf]).max() + np.nanmax(np.abs(arrays.R), initial=0)
            assert error <= bound <= (2 * error + 1e-4 * size) / (1 - gamma if gamma < 1 else 1)


def test_a_zero_residual_is_no_proof():
    mdp, frozen = jaxdp.MDP([[[1]]], [[1]]), np.float32([9997])
    assert jaxdp.bellman_optimality(mdp, frozen, 0.9999) == frozen
    assert 3 <= jaxdp.error_bound(mdp, frozen, 0.9999) < 3.1
