"""Every function of a `GridMDP`, by tables and by shortlists, against tables filled by NumPy loops."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import Status, plan
from tests import grids, reference
from tests.grids import firm, saver, tables
from tests.models import by_default, dtype_by_default

MODELS = {"few": (firm, 2), "many": (firm, 32), "saver": (saver, 110), "tiny": (saver, 7)}
GAMMA = 0.95


def models(*chosen):
    return pytest.mark.parametrize("name", by_default(MODELS, *chosen))


def case(name, **keywords):
    model, size = MODELS[name]
    return grids.build(model(size), **keywords), *tables(model, size)


def some_policy(R, seed=0):
    return (np.random.default_rng(seed).random(R.shape) * (R > -np.inf)).argmax(1)


def weights(policy, R):
    return np.eye(R.shape[1])[policy]


@models("many")
def test_operators(x64, name):
    mdp, P, R = case(name)
    v, policy = np.random.default_rng(0).normal(size=len(R)), some_policy(R)
    q = R + GAMMA * P @ v
    assert (mdp.n_states, mdp.n_actions) == R.shape and (R == -np.inf).any()
    assert_allclose(mdp.R, R, atol=1e-12)
    assert_allclose(jaxdp.action_values(mdp, v, GAMMA), q, atol=1e-12)
    assert_allclose(jaxdp.bellman_optimality(mdp, v, GAMMA), q.max(1), atol=1e-12)
    assert_array_equal(jaxdp.greedy(mdp, v, GAMMA), q.argmax(1))
    assert_allclose(jaxdp.bellman_expectation(mdp, policy, v, GAMMA), q[np.arange(len(q)), policy], atol=1e-12)
    assert_allclose(jaxdp.error_bound(mdp, v, GAMMA), np.abs(q.max(1) - v).max() / (1 - GAMMA), rtol=1e-9)
    assert max(leaf.size for leaf in jax.tree.leaves(mdp)) <= mdp.n_states
    assert mdp._checked is None


@models("few")
def test_conversions_and_chains(x64, name):
    mdp, P, R = case(name)
    for converted in (jaxdp.to_dense(mdp), jaxdp.to_dense(jaxdp.to_sparse(mdp))):
        assert_allclose(np.asarray(converted.P)[R > -np.inf], P[R > -np.inf], atol=1e-12)
        assert_allclose(converted.R, R, atol=1e-12)
    for policy in (some_policy(R), np.asarray(jaxdp.uniform_policy(mdp))):
        mixed = weights(policy, R) if policy.ndim == 1 else policy
        chain = jaxdp.under_policy(mdp, policy)
        assert_allclose(jaxdp.to_dense(chain).P[:, 0], reference.chain(P, mixed), atol=1e-12)
        assert_allclose(chain.replace(R=2 * chain.R).R[:, 0], 2 * (mixed * np.where(mixed > 0, R, 0)).sum(1))


@models("many")
@dtype_by_default("float64")
def test_solve(name, dtype):
    mdp, P, R = case(name)
    # In float32 the model's own rewards and weights are rounded.
    slack = 1e-11 if dtype == np.float64 else 2e-4
    for gamma, tol in ((GAMMA, None), (0.999, None), (0.0, None), *[(GAMMA, 1e-2)] * (name == "saver")):
        exact, solution = reference.optimum(P, R, gamma), jaxdp.solve(mdp, gamma, tol=tol)
        error = solution.error_bound + slack * max(1, np.abs(exact).max())
        assert solution.error_bound <= (tol or slack * 5 * np.abs(exact).max())
        assert_allclose(solution.value, exact, rtol=0, atol=error)
        assert_allclose(solution.q, R + gamma * P @ exact, rtol=slack * 10, atol=2 * error)
        assert_allclose(reference.evaluate(P, R, weights(solution.policy, R), gamma), exact, rtol=0, atol=2 * error)


SOLVERS = {
    "value iteration": lambda mdp, R: jaxdp.value_iteration(mdp, 0.8, history=400),
    "policy iteration": lambda mdp, R: jaxdp.policy_iteration(mdp, 0.8, history=400),
    "from a policy": lambda mdp, R: jaxdp.policy_iteration(mdp, 0.8, init_policy=some_policy(R), history=400),
    "counted sweeps": lambda mdp, R: jaxdp.policy_iteration(
        mdp, 0.8, sweeps=4, init_policy=some_policy(R), history=400
    ),
    "from a mixture": lambda mdp, R: jaxdp.policy_iteration(
        mdp, 0.8, init_policy=jaxdp.uniform_policy(mdp), history=400
    ),
    "warm": lambda mdp, R: jaxdp.solve(mdp, 0.8, init=R.max(1), history=400),
}


@models("saver")
@pytest.mark.parametrize("solver", by_default(SOLVERS, "value iteration"))
def test_every_method_and_its_history(x64, name, solver):
    mdp, P, R = case(name)
    exact, solution = reference.optimum(P, R, 0.8), SOLVERS[solver](mdp, R)
    assert_allclose(solution.value, exact, atol=1e-10)
    values, bounds = (np.asarray(x)[: solution.iterations] for x in solution.history)
    assert (np.abs(values - exact).max(1) <= bounds + 1e-12).all() and bounds[-1] < 1e-9


@models("saver")
def test_evaluation_and_visits(x64, name):
    mdp, P, R = case(name)
    policy, start = some_policy(R), np.eye(len(R))[3]
    exact, solution = reference.evaluate(P, R, weights(policy, R), GAMMA), jaxdp.evaluate(mdp, policy, GAMMA)
    assert_allclose(solution.value, exact, atol=1e-10)
    assert_allclose(solution.q, R + GAMMA * P @ exact, atol=1e-10)
    assert_array_equal(solution.policy, policy)
    visits = reference.occupancy(P, weights(policy, R), GAMMA, start)
    assert_allclose(jaxdp.occupancy(mdp, policy, GAMMA, start=3), visits, atol=1e-10)
    shares = reference.limit(reference.chain(P, weights(policy, R)))[3]
    assert_allclose(jaxdp.stationary_distribution(mdp, policy, start=3), shares, atol=1e-10)
    assert_array_equal(jaxdp.stationary_distribution(mdp, policy, start=3) > 0, shares > 1e-30)

    timed, expected = np.stack([some_policy(R, seed) for seed in range(3)]), 0
    for t, actions in enumerate(timed):
        expected += GAMMA**t * start[:, None] * weights(actions, R)
        start = start @ reference.chain(P, weights(actions, R))
    assert_allclose(jaxdp.occupancy(mdp, timed, GAMMA, start=3, horizon=3), expected, atol=1e-12)


@models("tiny")
def test_other_criteria(x64, name):
    mdp, P, R = case(name)
    values, log_policy = reference.soft(P, R, GAMMA, 0.1)
    soft = jaxdp.solve_soft(mdp, GAMMA, temperature=0.1)
    assert_allclose(soft.value, values, atol=1e-9)
    assert_allclose(soft.policy, np.exp(log_policy), atol=1e-9)
    shares = reference.limit(reference.chain(P, np.exp(log_policy))).mean(0)
    assert_allclose(jaxdp.stationary_distribution(mdp, soft.policy), shares, atol=1e-9)
    assert_allclose(jaxdp.solve_average(mdp).gain, reference.gain_and_bias(P, R)[0], atol=1e-9)
    induced = reference.induction(P, [R] * 4, GAMMA, values)
    assert_allclose(jaxdp.backward_induction(mdp, GAMMA, horizon=4, final_value=values).value, induced, atol=1e-10)


@models("saver")
@pytest.mark.parametrize("traced", by_default([False, True]))
def test_terminal_states_masks_and_other_rewards(x64, name, traced):
    """Each model comes to a terminal state, since they are those with the last level of a Markov axis."""
    mdp, P, R = case(name)
    terminal = np.asarray(mdp.states.state(np.arange(len(R)))[mdp.states.names[-1]]) > 1.2
    mask = (np.random.default_rng(0).random(R.shape) < 0.7) | (np.arange(R.shape[1]) == 0)
    other = np.where(R > -np.inf, np.sin(np.arange(R.size)).reshape(R.shape), -np.inf)
    mdp = mdp.replace(terminal=terminal, mask=mask, R=other)
    P, other = P * ~terminal[:, None, None], np.where(terminal[:, None], 0, np.where(mask, other, -np.inf))
    gammas = np.array([0.9, 1.0])
    solutions = jax.vmap(jaxdp.solve, (None, 0))(mdp, gammas) if traced else [jaxdp.solve(mdp, g) for g in gammas]
    for gamma, solution in zip(gammas, solutions, strict=True):
        exact = reference.optimum(P, other, gamma)
        assert_allclose(solution.value, exact, atol=1e-10)
        assert_allclose(solution.q, other + gamma * P @ exact, atol=1e-10)


@models("many")
def test_simulation_draws_from_the_tables(x64, name):
    mdp, P, R = case(name)
    policy, n = np.stack([some_policy(R, seed) for seed in range(2)]), 20_000
    episodes = jax.vmap(lambda key: jaxdp.simulate(key, mdp, policy, horizon=2, start=11))(
        jax.random.split(jax.random.key(0), n)
    )
    states, row = np.asarray(episodes.states), P[11, policy[0, 11]]
    assert_array_equal(episodes.actions, policy[np.arange(2), states[:, :2]])
    assert (np.abs(np.bincount(states[:, 1], minlength=len(R)) / n - row) <= 5 * np.sqrt(row / n)).all()
    rewards = np.asarray(episodes.rewards[:, 0])
    assert abs(rewards.mean() - R[11, policy[0, 11]]) <= 5 * rewards.std() / n**0.5 + 1e-12


def value_and_visits(mdp, gamma):
    solution = jaxdp.solve(mdp, gamma)
    shares = jaxdp.stationary_distribution(mdp, solution.policy)
    return jnp.stack([solution.value.mean(), solution.q[5, 0], shares @ jnp.cos(jnp.arange(mdp.n_states))])


@models("saver")
@pytest.mark.parametrize("mode", by_default(["forward", "reverse"], "reverse"))
def test_derivatives_in_parameters_grids_and_matrices(x64, name, mode):
    (model, size), (_, P, R) = MODELS[name], case(name)
    policy = reference.best_policy(P, R, GAMMA)

    def exact(x):
        P, R = tables.__wrapped__(model, size, x)
        v, shares = reference.evaluate(P, R, policy, GAMMA), reference.limit(reference.chain(P, policy)).mean(0)
        return np.array([v.mean(), R[5, 0] + GAMMA * P[5, 0] @ v, shares @ np.cos(np.arange(len(P)))])

    differentiate = jax.jacfwd if mode == "forward" else jax.jacrev
    slopes = jax.jit(differentiate(lambda x: value_and_visits(grids.build(model(size, x)), GAMMA)))(0.0)
    assert_allclose(slopes, (exact(1e-6) - exact(-1e-6)) / 2e-6, rtol=1e-6, atol=1e-7)


@models()
def test_second_derivatives_of_a_soft_solve(x64, name):
    model, size = MODELS[name]

    def exact(x):
        return reference.soft(*tables.__wrapped__(model, size, x), 0.8, 0.5)[0].mean()

    def ours(x):
        return jaxdp.solve_soft(grids.build(model(size, x)), 0.8, temperature=0.5).value.mean()

    slope, curvature = jax.jit(lambda x: jax.jvp(jax.grad(ours), (x,), (1.0,)))(0.0)
    assert_allclose(slope, (exact(1e-7) - exact(-1e-7)) / 2e-7, rtol=1e-6)
    assert_allclose(curvature, (exact(2e-5) - 2 * exact(0) + exact(-2e-5)) / 4e-10, rtol=1e-3)


@models("saver")
def test_a_batch_of_models_with_a_bad_member(x64, name):
    model, size = MODELS[name]
    # The last makes a probability negative, or leaves a state nothing to consume.
    stack = jax.vmap(lambda x: grids.build(model(size, x)))(jnp.array([0.0, 0.05, -0.5]))
    assert "batch (3,)" in repr(stack)
    solutions = jax.vmap(jaxdp.solve, (0, None))(stack, GAMMA)
    assert solutions.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.INVALID]
    for member, x in enumerate([0.0, 0.05]):
        assert_allclose(solutions.value[member], reference.optimum(*tables(model, size, x), GAMMA), atol=1e-10)
    assert np.isnan(solutions.value[2]).all()


def test_replace_and_pickle(x64):
    mdp = grids.build(saver(7), start={"wealth": 0, "income": 0.7})
    _, params, states, actions, _ = saver(7, 0.05)
    moved = pickle.loads(pickle.dumps(mdp)).replace(
        params=params, states=grids.space(states), actions=grids.space(actions)
    )
    assert_allclose(moved.R, tables(saver, 7, 0.05)[1])
    assert moved.start.argmax() == 1


def test_an_integer_axis_that_is_replaced_by_floats_is_traced_again():
    mdp = jaxdp.GridMDP(lambda _, s, a: (s, s["x"]), None, states=jaxdp.Space(x=2), actions=jaxdp.Space(a=1))
    assert_array_equal(mdp.replace(states=jaxdp.Space(x=[0.25, 0.5])).R[:, 0], [0.25, 0.5])


@pytest.mark.parametrize("stored", by_default([True, False]))
def test_a_slow_chain_with_many_events(x64, stored, monkeypatch):
    """Its transitions are stored and have a band, or else are computed for every product."""
    if not stored:
        monkeypatch.setattr(plan, "TABLE_ENTRIES", 0)
        monkeypatch.setattr(plan, "CHAIN_ENTRIES", 0)
    mdp, (P, R) = grids.build(grids.queue(4 + stored)), tables(grids.queue, 4 + stored)
    assert (mdp._band is not None) == stored
    solution, policy = jaxdp.solve(mdp, 0.9999), reference.best_policy(P, R, 0.9999)
    assert_allclose(solution.value, reference.evaluate(P, R, policy, 0.9999), rtol=1e-10)
    shares = reference.limit(reference.chain(P, policy))[0]
    assert_allclose(jaxdp.stationary_distribution(mdp, solution.policy), shares, atol=1e-9)
    if not stored:
        uniform = np.asarray(jaxdp.uniform_policy(mdp))
        chain = jaxdp.under_policy(mdp, uniform)
        assert_allclose(jaxdp.to_dense(chain).P[:, 0], reference.chain(P, uniform), atol=1e-12)
        assert_allclose(jaxdp.solve(chain, 0.9).value, reference.evaluate(P, R, uniform, 0.9))
        states = jaxdp.simulate(jax.random.key(0), chain, np.zeros(400, int), horizon=50).states
        assert (reference.chain(P, uniform)[states[:-1], states[1:]] > 0).all()
