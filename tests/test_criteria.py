"""The soft, finite-horizon and average criteria, the analysis functions, and the identities between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests import reference
from tests.models import KINDS, A, S, awkward, build, by_default, padded, random_policy


def endless(seed, dtype, restart=False):
    """An awkward model with no terminal state, and its arrays as the reference takes them."""
    arrays = awkward(seed)
    if arrays.terminal.any():
        return endless(seed + 1000, dtype, restart)
    if restart:  # Makes the chain mix well.
        arrays = arrays._replace(next_state=arrays.next_state * [1, 1, 0], prob=arrays.prob / 2 + [0, 0, 0.5])
    arrays = arrays._replace(R=arrays.R / (np.nanmax(np.abs(arrays.R)) or 1)).astype(dtype)
    P = np.nan_to_num(arrays.dense().astype(float))
    P /= np.where(arrays.mask, P.sum(-1), 1)[..., None]
    return arrays, P, np.where(arrays.mask, arrays.R.astype(float), -np.inf)


def kinds(*default):
    return by_default(KINDS, *default)


@pytest.mark.parametrize("kind", kinds("event"))
def test_soft(kind, dtype):
    run = jax.jit(lambda arrays, gamma, t: jaxdp.solve_soft(build(kind, arrays), gamma, temperature=t))
    eps = float(np.finfo(dtype).eps)
    for seed in range(24):
        arrays, P, R = endless(seed, dtype)
        gamma, t = dtype.type([0.5, 0.99, 0.9999][seed % 3]), dtype.type([1, 0.1, 10, 1e-3][seed % 4])
        solution = run(arrays, gamma, t)
        v, log_policy = reference.soft(P, R, float(gamma), float(t))
        assert solution.converged
        assert solution.iterations <= 20
        assert np.abs(solution.value - v).max() <= solution.error_bound + 1e-11 * np.abs(v).max()
        np.testing.assert_allclose(solution.log_policy, log_policy, 1e-4, (1e-9 + 20 * eps * np.ptp(v) + 20 * eps) / t)
        cold = run(arrays, gamma, dtype.type(1e-12))
        np.testing.assert_allclose(cold.value, reference.optimum(P, R, float(gamma)), 1e-5, 1e-6)

    def first(states, gamma, t=1.0):
        solution = run(padded(states).astype(dtype), dtype.type(gamma), dtype.type(t))
        return float(solution.value[0]), solution.status

    assert first([[(10, {0: 1})] * 2], 0.99)[0] == pytest.approx(1069.314718056, rel=1e-11 + 100 * eps)
    # At a discount of 1, v = log(exp(v - 1) + exp(-2)).
    for end in (None, [(0, {1: 1})]):
        assert first([[(-1, {0: 1}), (-2, {1: 1})], end], 1)[0] == pytest.approx(
            -2 - np.log(1 - np.exp(-1)), rel=10 * eps
        )
    for stays in ([(0, {0: 1})], [(-0.5, {0: 1})] * 2, [(1, {0: 1})]):
        assert first([[*stays, (-2, {1: 1})], None], 1)[1] == Status.UNBOUNDED
    assert first([[(0, {0: 1})]], 0.9, -1.0)[1] == Status.INVALID


def test_soft_derivatives_with_a_mask():
    def value(R, temperature):
        return jaxdp.solve_soft(jaxdp.MDP([[[1], [1], [jnp.nan]]], R), 0.9, temperature=temperature).value[0]

    v, (by_reward, by_temperature) = jax.value_and_grad(value, (0, 1))(jnp.array([[0, 0, -jnp.inf]]), 1.0)
    np.testing.assert_allclose([v, by_temperature], 6.931471806, rtol=1e-6)
    np.testing.assert_allclose(by_reward, [[5, 5, 0]], rtol=1e-6)


@pytest.mark.parametrize("kind", kinds("sparse", "operator"))
def test_average(kind, dtype):
    run, differing = jax.jit(lambda arrays: jaxdp.solve_average(build(kind, arrays))), 0
    for seed in range(60):
        arrays, P, R = endless(seed, dtype)
        solution, (gain, _) = run(arrays), reference.gain_and_bias(P, R)
        differing += np.ptp(gain) > 2e-3
        assert solution.converged, seed
        assert np.abs(solution.gain - gain).max() <= solution.error_bound + 1e-12, seed
        M, reward = reference.chain(P, np.eye(A)[solution.policy]), R[np.arange(S), solution.policy]
        assert (gain - reference.limit(M) @ reward).max() <= 2 * solution.error_bound + 1e-12, seed
        tolerance = 100 * np.finfo(dtype).eps * (1 + np.ptp(solution.bias))
        np.testing.assert_allclose(gain + solution.bias, reward + M @ solution.bias, atol=tolerance, err_msg=seed)
    assert differing > 10
    forked = run(padded([[(0, {1: 0.25, 2: 0.75})], [(4, {1: 1})], [(0, {2: 1})]]).astype(dtype))
    np.testing.assert_allclose([forked.gain[:3], forked.bias[:3]], [[1, 4, 0], [0, 1, 1]], rtol=1e-6)
    periodic = run(padded([[(1, {0: 1}), (0, {1: 1})], [(3, {0: 1})]]).astype(dtype))
    np.testing.assert_allclose(periodic.gain, 1.5, rtol=1e-6)
    np.testing.assert_allclose(periodic.bias[:2], [0, 1.5], rtol=1e-5)
    ending = run(padded([[(1, {0: 0.5, 1: 0.5})], None]).astype(dtype))
    np.testing.assert_allclose([ending.gain[0], ending.bias[1]], [0, -2], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("temperature", [None, 0.5])
def test_backward_induction(kind, temperature):
    arrays, P, R = endless(3, np.dtype("float32"), restart=True)
    rng = np.random.default_rng(0)
    rewards, final = (
        (arrays.R + rng.random((2000, S, A))).astype(np.float32),
        rng.random(S).astype(np.float32),
    )
    options = {"horizon": 2000, "rewards": rewards, "final_value": final, "temperature": temperature}
    solution = jaxdp.backward_induction(build(kind, arrays), 0.9999, **options)
    rewards = np.where(R > -np.inf, rewards, -np.inf)
    values = reference.induction(P, rewards, 0.9999, final.astype(float), temperature)
    assert np.abs(solution.value - values).max() <= min(solution.error_bound, 1e-6 * values.max())
    q = rewards[-1] + 0.9999 * P @ final
    np.testing.assert_allclose(solution.q[-1], q, rtol=1e-5)
    expected = q.argmax(1) if temperature is None else np.exp((q - values[-2][:, None]) / temperature)
    np.testing.assert_allclose(solution.policy[-1], expected, atol=1e-5)


@pytest.mark.parametrize("kind", kinds("dense"))
def test_occupancy_and_stationary_distribution(kind, dtype):
    @jax.jit
    def run(arrays, policy, gamma, start):
        mdp = build(kind, arrays, start=start)
        return jaxdp.occupancy(mdp, policy, gamma), jaxdp.stationary_distribution(mdp, policy)

    for seed in range(60):
        arrays = awkward(seed).astype(dtype)
        policy, start = (
            random_policy(arrays, seed),
            np.random.default_rng(seed).dirichlet(np.ones(S)).astype(dtype),
        )
        gamma = dtype.type([0, 0.9, 0.9999, 0.999999][seed % 4])
        visits, shares = run(arrays, policy, gamma, start)
        P = np.nan_to_num(arrays.dense().astype(float))
        P /= np.maximum(P.sum(-1, keepdims=True), 1e-9)
        weights = policy / np.maximum(policy.sum(1, keepdims=True, dtype=float), 1e-9) * ~arrays.terminal[:, None]
        expected = reference.occupancy(P, weights, float(gamma), start)
        tolerance = 2e-5 if dtype == np.float32 else 1e-9
        assert np.abs(visits - expected).sum() <= tolerance * expected.sum(), seed
        long_run = start @ reference.limit(reference.chain(P, weights) + np.diag(arrays.terminal))
        np.testing.assert_allclose(shares, long_run, atol=tolerance, err_msg=seed)


def test_a_horizon_too_long_for_float32_is_refused():
    """Beside a terminal state the values have no common offset, and adding 0.1 to them loses digits."""
    mdp = jaxdp.MDP(np.eye(2)[:, None], [[0.1], [0]], terminal=[False, True])
    with pytest.raises(jaxdp.SolveError, match="so long a horizon"):
        jaxdp.backward_induction(mdp, horizon=1_000_000)


def test_occupancy_conventions():
    swap = jaxdp.MDP([[[0, 1]], [[1, 0]]], [[0], [0]])
    np.testing.assert_allclose(jaxdp.occupancy(swap, [0, 0], 0.5, start=0)[:, 0], [4 / 3, 2 / 3], rtol=1e-6)
    np.testing.assert_allclose(jaxdp.occupancy(swap, [0, 0], 0.5, start=0, horizon=3)[:, 0], [1.25, 0.5])
    with pytest.raises(jaxdp.SolveError, match="visited for ever"):
        jaxdp.occupancy(swap, [0, 0], 1, start=0)
    leaky = swap.replace(P=[[[0.75, 0.25]], [[0, 1]]], R=[[1], [0]])
    np.testing.assert_allclose(jaxdp.occupancy(leaky, [0, 0], 1, start=0)[:, 0], [4, 0], rtol=1e-6)


@pytest.mark.parametrize("kind", kinds("sparse"))
def test_the_criteria_agree(kind, x64):
    arrays, _, _ = endless(7, np.dtype("float64"), restart=True)
    mdp = build(kind, arrays, start=np.full(S, 1 / S))

    def soft_return(R):
        solution = jaxdp.solve_soft(mdp.replace(R=R), 0.9)
        return solution.value.mean(), solution.policy

    slope, policy = jax.jit(jax.grad(soft_return, has_aux=True))(mdp.R)
    np.testing.assert_allclose(slope, jaxdp.occupancy(mdp, policy, 0.9), atol=1e-12)
    np.testing.assert_allclose(
        jaxdp.backward_induction(mdp, 0.9, horizon=300).value[0], jaxdp.solve(mdp, 0.9).value, atol=1e-11
    )
    np.testing.assert_allclose(2**-30 * jaxdp.solve(mdp, 1 - 2**-30).value, jaxdp.solve_average(mdp).gain, atol=1e-8)

    def finite_return(R):
        solution = jaxdp.backward_induction(mdp.replace(R=R), horizon=5, temperature=0.3)
        return solution.value[0].mean(), solution.policy

    slope, policies = jax.jit(jax.grad(finite_return, has_aux=True))(mdp.R)
    np.testing.assert_allclose(slope, jaxdp.occupancy(mdp, policies, 1, horizon=5), atol=1e-12)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_simulated_returns_match_the_value(kind):
    arrays = padded([[(1, {0: 0.5, 1: 0.5}), (2, {1: 0.7, 2: 0.3})], [(-1, {0: 0.8, 2: 0.2})], None])
    mdp, policy = build(kind, arrays.astype(np.float32)), random_policy(arrays, 1)
    keys = jax.random.split(jax.random.key(0), 20_000)
    states, actions, rewards, done = jax.device_get(
        jax.vmap(lambda key: jaxdp.simulate(key, mdp, policy, horizon=60, start=0))(keys)
    )
    returns = rewards @ 0.9 ** np.arange(60)
    weights = policy * ~arrays.terminal[:, None]
    value = reference.evaluate(np.nan_to_num(arrays.dense()), np.nan_to_num(arrays.R), weights, 0.9)[0]
    assert abs(returns.mean() - value) < 4 * returns.std() / len(keys) ** 0.5
    assert (done == (states[:, 1:] == 2)).all()
    assert not rewards[:, 1:][done[:, :-1]].any()
    assert (arrays.mask | arrays.terminal[:, None])[states[:, :-1], actions].all()


def test_simulate_pays_the_reward_that_occurred():
    mdp = jaxdp.MDP(np.full((2, 1, 2), 0.5), [[[0, 4]], [[0, 4]]])
    episode = jaxdp.simulate(jax.random.key(0), mdp, [0, 0], horizon=50)
    assert episode.rewards.tolist() == (4 * episode.states[1:]).tolist()
    with pytest.raises(ValueError, match="cannot be sampled"):
        jaxdp.simulate(jax.random.key(0), jaxdp.OperatorMDP(lambda _, v: v[:, None], (), [[0]]), [0], horizon=1)
