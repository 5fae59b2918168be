"""Episodes that ties can make astronomically long, and chains that take as long to mix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.sparse.linalg import spsolve

import jaxdp
from tests import reference
from tests.models import by_default, dtype_by_default


def matrix(mdp, policy=None):
    """The transitions `[S * A, S]` of a sparse model, or those `[S, S]` of a policy."""
    index = np.s_[:] if policy is None else (np.arange(mdp.n_states), np.asarray(policy))
    next_state, prob = (np.asarray(x)[index].reshape(-1, x.shape[-1]) for x in (mdp.next_state, mdp.prob))
    prob = prob / np.maximum(prob.sum(1, keepdims=True, dtype=float), 0.5)
    rows = np.repeat(np.arange(len(prob)), prob.shape[1])
    return scipy.sparse.csr_array((prob.ravel(), (rows, next_state.ravel())), (len(prob), mdp.n_states))


def lake(size, frozen, seed):
    gymnasium = pytest.importorskip("gymnasium")
    from gymnasium.envs.toy_text.frozen_lake import generate_random_map

    return jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1", desc=generate_random_map(size, frozen, seed)))


def check_lake(mdp, solution):
    """The optimum is the least v with v >= R + P v. The policy must earn it, and not dawdle."""
    S, P, R = mdp.n_states, matrix(mdp), np.asarray(mdp.R, float)
    inequalities = P - scipy.sparse.kron(scipy.sparse.eye(S), np.ones((4, 1))), -R.ravel()
    best = linprog(np.ones(S), *inequalities, options={"primal_feasibility_tolerance": 1e-10}).x
    assert solution.converged
    assert np.abs(solution.value - best).max() <= solution.error_bound + 1e-6  # That tolerance, for 10,000 steps.
    system = scipy.sparse.eye(S) - (1 - 1e-13) * matrix(mdp, solution.policy)
    earned = spsolve(system.tocsc(), R[np.arange(S), solution.policy])
    assert np.abs(solution.value - earned).max() <= solution.error_bound + 1e-7


def test_frozen_lakes_where_hugging_a_wall_ties(dtype):
    def solve(mdp):
        return jaxdp.solve(mdp, 1.0)

    run = solve if dtype == np.float32 else jax.jit(solve)
    for seed in range(24):
        solution = run(mdp := lake(16, 0.9, seed))
        check_lake(mdp, solution)
        if seed in (1, 6):
            assert solution.value[0] == pytest.approx(1, abs=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("size", [8, 12, 20, 26, 32])
def test_a_hundred_frozen_lakes(size, dtype):
    for seed in range(20):
        mdp = lake(size, [0.8, 0.9][seed % 2], seed)
        check_lake(mdp, jaxdp.solve(mdp, 1.0))


def ladder(n):
    """Climbing slips back to the foot half the time, so the top takes 2^n steps. Giving up is a fair coin.

    From the top one can climb down, or win with a chance of 3 / 4. The last two states are winning and losing.
    """
    next_state = np.array([[[s + 1, 0], [n, n + 1]] for s in range(n + 2)]).clip(0, n + 1)
    prob = np.full((n + 2, 2, 2), 0.5)
    next_state[n - 1], prob[n - 1, 0] = [[n, n + 1], [0, 0]], [0.75, 0.25]
    return jaxdp.SparseMDP(next_state, prob, np.zeros((n + 2, 2)), terminal=np.arange(n + 2) >= n)


@pytest.mark.parametrize("traced", by_default([False, True], False))
@dtype_by_default("float32")
def test_a_prize_that_takes_exponentially_many_free_steps(traced, dtype):
    def solve(mdp, goal):
        return jaxdp.solve_reach(mdp, goal)

    mdp, run = ladder(400), jax.jit(solve) if traced else solve
    for goal, chance in ((np.arange(402) == 400, 0.75), (np.arange(402) == 399, 1)):
        solution = run(mdp, goal)
        assert np.abs(solution.value[:400] - chance).max() <= solution.error_bound < 1e-5
        assert not solution.policy[:399].any()


@pytest.mark.parametrize("criterion", by_default(["reach", "shortest path"], "reach"))
def test_batches_and_derivatives_of_a_gamblers_ruin(criterion, x64):
    """Feller (1968), chapter 14, has the chance of winning and the mean length of the game."""
    n, s = 8, np.arange(9)

    def exact(p):
        wins = (1 - ((1 - p) / p) ** 3) / (1 - ((1 - p) / p) ** n)
        return wins if criterion == "reach" else (3 - n * wins) / (1 - 2 * p)

    def solved(p):
        next_state = np.stack([np.c_[s + 1, s - 1], np.c_[s, s]], axis=1).clip(0, n)  # Bet, or wait for free.
        prob = jnp.broadcast_to(jnp.stack([p, 1 - p]), next_state.shape)
        mdp = jaxdp.SparseMDP(next_state, prob, [[1.0, 0.0]] * 9, terminal=s % n == 0)
        if criterion == "reach":
            return jaxdp.solve_reach(mdp, s == n).value[3]
        return jaxdp.solve_shortest_path(mdp, s % n == 0, minimize=True).value[3]

    p = np.array([0.3, 0.6, 1.5])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(solved)))(p)
    assert_allclose(values[:2], exact(p[:2]), rtol=1e-13)
    assert_allclose(slopes[:2], np.diag(reference.derivative(exact, p[:2])), rtol=1e-9)
    assert np.isnan([values[2], slopes[2]]).all()


@pytest.mark.full
def test_derivatives_of_gains_that_differ(x64):
    """State 0 waits, and then goes for good to a loop that pays x[1], or to a pair of states that pays x[2] in one."""

    def exact(x):
        p, loop, pay = x
        pair = pay / (1 + p)
        gain = p * loop + (1 - p) * pair
        inner = pair / 2  # The two biases differ by the gain, and average 0.
        return np.array([gain, loop, pair, 2 * gain - (1 - p) * inner + inner])

    def solved(x):
        p, loop, pay = x
        P = jnp.array([[0.5, p / 2, (1 - p) / 2, 0], [0, 1, 0, 0], [0, 0, 1 - p, p], [0, 0, 1, 0]])
        solution = jaxdp.solve_average(jaxdp.MDP(P[:, None], jnp.array([[0], [loop], [pay], [0]])))
        return jnp.append(solution.gain[:3], solution.bias[2])

    x = np.array([0.25, 4.0, 1.0])
    assert_allclose(jax.jit(solved)(x), exact(x), rtol=1e-12)
    for derivative in (jax.jacfwd, jax.jacrev):
        assert_allclose(jax.jit(derivative(solved))(x), reference.derivative(exact, x), atol=1e-9)


def two_wells(n, crossing, rng):
    """A birth and death chain that drifts to the nearer end, and crosses the middle with about this chance."""
    left, against = np.arange(n) < n // 2, 0.4 * crossing ** (2 / n) * rng.uniform(0.9, 1.1, n)
    P = np.diag(np.where(left, against, 0.4)[:-1], 1) + np.diag(np.where(left, 0.4, against)[1:], -1)
    return P + np.diag(1 - P.sum(1))


@pytest.mark.parametrize("n", by_default([27, 600], 27))
def test_two_wells(n, dtype):
    for seed, crossing in enumerate([1e-5, 1e-10, 1e-15, 1e-20, 1e-25, *[1e-100] * (dtype == np.float64)]):
        P = two_wells(n, crossing, np.random.default_rng(seed)).astype(dtype)
        mdp = jaxdp.MDP(P[:, None], np.zeros((n, 1), dtype))
        P = P / P.sum(1, keepdims=True, dtype=float)
        balance = np.exp(np.cumsum(np.r_[0, np.log(np.diag(P, 1) / np.diag(P, -1))]))
        shares = jaxdp.stationary_distribution(mdp if n == 27 else jaxdp.to_sparse(mdp), [0] * n)
        assert_allclose(shares, balance / balance.sum(), rtol=20 * n * np.finfo(dtype).eps)


def test_a_tandem_queue_in_plain_calls(x64):
    mdp, gamma = jaxdp.problems.tandem(200), 0.9999
    solution, S = jaxdp.solve(mdp, gamma, tol=1e-6), mdp.n_states
    q = mdp.R + gamma * (matrix(mdp) @ solution.value).reshape(S, 4)
    assert np.abs(q.max(1) - solution.value).max() < 1e-9
    for policy in (solution.policy, np.zeros(S, int)):
        shares = jaxdp.stationary_distribution(mdp, policy)
        home = np.eye(1, S, shares.argmax())[0]
        visits = spsolve((scipy.sparse.diags(1 + home) - matrix(mdp, policy).T).tocsc(), home)
        assert np.abs(shares - visits / visits.sum()).sum() < 1e-9


def test_no_transform_calls_the_host():
    mdp = jaxdp.problems.tandem(40)

    def calls(mdp):
        policy = jaxdp.solve_reach(mdp, np.arange(1600) == 0).policy
        return jaxdp.stationary_distribution(mdp, policy)

    assert "callback" not in str(jax.make_jaxpr(calls)(mdp))
