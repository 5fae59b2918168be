"""Models on which rounding misleads solvers."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests import reference
from tests.exact import Exact, distance
from tests.models import build, by_default, dtype_by_default, padded


def haddad_monmege(n, way_out=None, steps=False):
    """Haddad and Monmege (2018). From the Quantitative Verification Benchmark Set (CC BY 4.0): state 0 is
    reached with probability 0.7, and the mean number of steps is 3 * 2^(n - 1) - 2."""
    states = [None] * (2 * n + 1)
    for s in range(1, 2 * n):
        moves = {n - 1: 0.7, n + 1: 0.3} if s == n else {s + (1 if s > n else -1): 0.5, n: 0.5}
        states[s] = [(1 if steps else moves.get(0, 0), moves)]
    if way_out is not None:
        states[n].append((way_out, {2 * n: 1}))
    return padded(states, (121, 2, 2))


@pytest.mark.parametrize("kind", by_default(["dense", "sparse"], "sparse"))
def test_very_long_episodes_are_right_or_refused(kind, dtype):
    def solved(n, **options):
        solution = jaxdp.solve(build(kind, haddad_monmege(n, **options).astype(dtype)), 1, allow_unconverged=True)
        return float(solution.value[n]), float(solution.error_bound), solution.status

    for n in (5, 20, 40, 60):
        for way_out in (None, 0.6):
            value, bound, status = solved(n, way_out=way_out)
            assert abs(value - 0.7) <= bound + 1e-7
            assert status == Status.PRECISION or (status == Status.CONVERGED and bound < 1e-3)
            if n == 5 or (n == 20 and dtype == np.float64):
                assert status == Status.CONVERGED
    if dtype == np.float64:
        assert solved(20)[0] == pytest.approx(0.7, abs=1e-9)
        assert solved(20, steps=True)[0] == pytest.approx(1572862, abs=1e-3)


@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.value_iteration, jaxdp.policy_iteration])
def test_python_discount_keeps_its_digits(solver):
    for gamma in (0.9999, 0.999999, 1 - 1e-9):
        solution = solver(jaxdp.MDP([[[1]]], [[1]]), gamma)
        assert solution.value.dtype == np.float32
        assert (
            distance(solution.value, [1 / (1 - Fraction(gamma))]) <= float(solution.error_bound) <= 1e-6 / (1 - gamma)
        )


def well_mixed(n, seed=0):
    rng = np.random.default_rng(seed)
    P = rng.random((n, 3, n)) ** 8
    return (P / P.sum(-1, keepdims=True)).astype(np.float32), rng.random((n, 3)).astype(np.float32)


def as_stored(P):
    return P.astype(float) / P.sum(-1, keepdims=True, dtype=float)


def test_well_mixed_float32_at_extreme_discounts():
    P, R = well_mixed(700)
    for gamma in (0.9, 0.9999, 0.999999):
        solution = jaxdp.solve(jaxdp.MDP(P, R), gamma)
        exact = reference.optimum(as_stored(P), R.astype(float), gamma)
        assert np.abs(solution.value - exact).max() <= min(solution.error_bound, 1e-6 / (1 - gamma))
        advantage = R + gamma * as_stored(P) @ (exact - exact.mean())
        np.testing.assert_allclose(solution.advantage, advantage - advantage.max(1, keepdims=True), atol=2e-6)


def test_rewards_that_cancel_in_a_large_model():
    signs = np.resize([1.0, -1.0], (700, 1)) * np.ones(3)
    solution = jaxdp.solve(jaxdp.MDP(np.full((700, 3, 700), 1 / 700), signs), 0.9999)
    assert np.abs(solution.value - signs[:, 0]).max() <= solution.error_bound


def test_gradient_through_softmax_at_an_extreme_discount():
    rng = np.random.default_rng(1)
    logits, direction = rng.normal(size=(2, 20, 1, 20)).astype(np.float32)
    R, gamma = rng.random((20, 1)).astype(np.float32), 0.999999

    def exact(x):
        P = np.exp(logits + x[0] * direction.astype(float))
        return reference.optimum(P / P.sum(-1, keepdims=True), R.astype(float), gamma)[0]

    def value(x):
        return jaxdp.solve(jaxdp.MDP(jax.nn.softmax(logits + x * direction), R), gamma).value[0]

    truth = reference.derivative(exact, np.zeros(1), 1e-2).item()
    for derivative in (jax.grad, jax.jacfwd):
        assert jax.jit(derivative(value))(0.0) == pytest.approx(truth, rel=2e-5)


def test_derivatives_with_unflagged_ends_at_an_extreme_discount():
    """The values are of order 1, so an error of order 1 / (1 - gamma) times rounding would show."""
    states = [[(0, {0: 1})], *([(s / 7, {s - 1: 0.6, s + 1: 0.4})] for s in range(1, 8)), [(0, {8: 1})]]
    arrays, gamma = padded(states).astype(np.float32), 0.999999
    exact = np.array(Exact(arrays.dense(), arrays.R, arrays.mask, arrays.terminal, gamma).optimum(), float)
    mdp, R = build("dense", arrays), np.nan_to_num(arrays.R)
    value, tangent = jax.jvp(lambda c: jaxdp.solve(mdp.replace(R=c * R), gamma).value, (1.0,), (1.0,))
    np.testing.assert_allclose(value, exact, atol=1e-5)
    np.testing.assert_allclose(tangent, exact, atol=1e-5)


def test_cotangents_of_any_scale():
    mdp = jaxdp.MDP([[[0.5, 0.5]], [[0.25, 0.75]]], [[1], [2]])
    gradient = jax.jit(jax.grad(lambda R, c: c * jaxdp.solve(mdp.replace(R=R), 0.9).value[0]))
    for c in (0.0, 1e-20, 1e-10, 1.0, 1e10, 1e20):
        np.testing.assert_allclose(gradient(mdp.R, c)[:, 0], c * np.array([4.193548387, 5.806451613]), rtol=1e-6)


def test_derivative_does_not_depend_on_init():
    mdp = jaxdp.MDP([[[1]]], [[1]])
    slope = jax.jacfwd(lambda gamma: jaxdp.value_iteration(mdp, gamma, init=[10]).value[0])(0.9)
    assert slope == pytest.approx(100, rel=1e-5)


def test_a_batch_of_discounts_may_include_0_and_1():
    solution = jax.vmap(lambda gamma: jaxdp.solve(jaxdp.MDP([[[1]]], [[1]]), gamma))(jnp.array([0, 0.5, 0.9, 1]))
    np.testing.assert_allclose(solution.value[:, 0], [1, 2, 10, np.nan], rtol=1e-6)
    assert solution.status.tolist() == [Status.CONVERGED] * 3 + [Status.UNBOUNDED]
    assert solution.policy[:, 0].tolist() == [0, 0, 0, -1]


@dtype_by_default("float32")
def test_gambler_who_may_stake_nothing(dtype):
    def value(p):
        return jaxdp.solve(jaxdp.problems.gambler(p, allow_zero=True), 1).value[50]

    assert jax.jit(jax.value_and_grad(value))(0.4) == pytest.approx((0.4, 1), rel=1e-5)


def test_idling_ends_a_derivative_only_where_it_lasts_for_ever():
    moves = [{1: 1}, {2: 1}, {3: 0.5, 5: 0.5}, {4: 1}, {3: 1}, {5: 1}]
    mdp = build("sparse", padded([[(-1.0 * (s == 0), row)] for s, row in enumerate(moves)], (6, 1, 2)))
    gradient = jax.grad(lambda R: jaxdp.solve(mdp.replace(R=R), 1).value[0])(mdp.R)
    np.testing.assert_allclose(gradient[:, 0], [1, 1, 1, 0, 0, 0], atol=1e-6)


def test_a_fair_bet_pays_nothing(dtype):
    """Its mean in floating point is not quite 0, and could be earned for ever."""
    P = np.array([[[0.1, 0.2, 0.7]]] * 3)
    solution = jaxdp.solve(jaxdp.MDP(P, np.array([[[3.0, 2.0, -1.0]]] * 3)), 1)
    assert solution.value.tolist() == [0, 0, 0]


def test_forest_hessian(x64):
    """The figures follow from the closed form of always waiting."""

    def value(x):
        reward, gamma, fire = x
        wait = fire * jnp.eye(3)[jnp.zeros(3, int)] + (1 - fire) * jnp.eye(3)[jnp.array([1, 2, 2])]
        P = jnp.stack([wait, jnp.eye(3)[jnp.zeros(3, int)]], 1)
        return jaxdp.solve(jaxdp.MDP(P, [[0, 0], [0, 1], [reward, 2]]), gamma).value[0]

    gradient, hessian = jax.jit(lambda x: (jax.grad(value)(x), jax.hessian(value)(x)))(jnp.array([4, 0.9, 0.1]))
    np.testing.assert_allclose(gradient, [6.561, 320.76, -58.32], rtol=1e-10)
    np.testing.assert_allclose(hessian, [[0, 80.19, -14.58], [80.19, 6480, -712.8], [-14.58, -712.8, 64.8]], atol=1e-8)


@pytest.mark.parametrize("n", [60, 400, 700])
def test_barely_linked_regions(n, on_accelerator):
    """Mass crosses between two halves with probability 1e-7 one way and 3e-7 the other. Equal terms round alike."""
    half = np.arange(n) >= n // 2
    cross = np.where(half, 3e-7, 1e-7)[:, None]
    P = (np.where(half[:, None] == half[None], 1 - cross, cross) / (n // 2))[:, None].astype(np.float32)
    mdp, policy = jaxdp.MDP(P, half[:, None]), np.zeros(n, int)
    # An accelerator squares whole matrices, and a product of n terms can round n times.
    rtol = max(1e-5, on_accelerator * n * 2.0**-24)
    shares = jaxdp.stationary_distribution(mdp, policy)
    np.testing.assert_allclose(shares, np.where(half, 0.25, 0.75) / (n // 2), rtol=rtol)
    visits = reference.occupancy(as_stored(P), np.ones((n, 1)), 0.999999, np.full(n, 1 / n))
    np.testing.assert_allclose(jaxdp.occupancy(mdp, policy, 0.999999), visits, rtol=rtol)


@pytest.mark.parametrize("chance", [1e-7, 1e-11, 1e-13])
def test_barely_linked_regions_of_a_float64_operator(chance, x64):
    """It has no residual with more digits than its own. The halves make a chain of two states."""
    half, gamma = np.arange(700) >= 350, 1 - chance
    there, back = 0.1 * chance, 0.3 * chance
    cross = np.where(half, back, there)[:, None]
    P = np.where(half[:, None] == half[None], 1 - cross, cross)[:, None] / 350
    mdp = jaxdp.OperatorMDP(jnp.matmul, P, 1.0 * half[:, None])
    share = ((1 - gamma) / 2 + gamma * back) / (1 - gamma + gamma * (there + back))
    visits = jaxdp.occupancy(mdp, np.zeros(700, int), gamma)
    np.testing.assert_allclose((1 - gamma) * visits[:, 0], np.where(half, 1 - share, share) / 350, rtol=1e-8)


def test_derivatives_across_barely_linked_regions_of_short_rows():
    rng, half = np.random.default_rng(0), np.arange(100) >= 50
    next_state = rng.integers(50, size=(100, 1, 7)) + 50 * (half[:, None, None] ^ (np.arange(7) == 6))
    prob = np.where(np.arange(7) == 6, 1e-4, rng.random((100, 1, 7)))
    mdp = jaxdp.SparseMDP(next_state, prob / prob.sum(-1, keepdims=True), np.ones((100, 1)))
    gammas, weights = 1 - 2.0 ** -np.array([17, 20, 23]), half - 0.5

    def contrast(R, gamma):
        return jaxdp.solve(mdp.replace(R=R), gamma).value @ weights

    found = jax.jit(jax.vmap(jax.grad(contrast), (None, 0)))(mdp.R, gammas)
    P = as_stored(np.asarray(jaxdp.to_dense(mdp).P))[:, 0]
    for gradient, gamma in zip(found, gammas, strict=True):
        exact = np.linalg.solve(np.eye(100) - gamma * P.T, weights)
        assert np.abs(gradient[:, 0] - exact).sum() <= 1e-4 * np.abs(exact).sum()


def test_gradients_across_barely_linked_regions_at_a_fixed_discount():
    """A known discount gets a leaner program, which must be as accurate."""
    rng, half, gamma = np.random.default_rng(0), np.arange(100) >= 50, 1 - 1 / 250_000
    crosses, weights = np.arange(15) == 14, half - 0.5
    gradient = jax.jit(jax.grad(lambda R, mdp: jaxdp.solve(mdp.replace(R=R), gamma).value @ weights))
    for chance in np.logspace(-5, -3, 60):
        next_state = rng.integers(50, size=(100, 1, 15)) + 50 * (half[:, None, None] ^ crosses)
        prob = np.broadcast_to(np.where(crosses, chance, (1 - chance) / 14), next_state.shape)
        mdp = jaxdp.SparseMDP(next_state, prob, np.ones((100, 1)))
        exact = np.linalg.solve(np.eye(100) - gamma * as_stored(np.asarray(jaxdp.to_dense(mdp).P))[:, 0].T, weights)
        assert np.abs(gradient(mdp.R, mdp)[:, 0] - exact).sum() <= 1e-4 * np.abs(exact).sum()


@pytest.mark.parametrize("n", [3, 40])
def test_a_heavy_penalty_costs_other_states_no_digits(n):
    P, R = well_mixed(n)
    P[..., 0] = [0, 0, 0.1]  # State 0 is reached by action 2 alone.
    P, R[0] = P / P.sum(-1, keepdims=True), -1e9
    mdp, exact = jaxdp.MDP(P, R), reference.optimum(as_stored(P[1:, :2, 1:]), R[1:, :2].astype(float), 0.9)
    for init in (np.zeros(n), np.eye(n)[1] * -1e12):
        np.testing.assert_allclose(jaxdp.solve(mdp, 0.9, init=init).value[1:], exact, rtol=1e-5)
    final = -1e9 * np.eye(n)[0]
    exact = reference.induction(as_stored(P), [R] * 5, 1, final)
    np.testing.assert_allclose(jaxdp.backward_induction(mdp, horizon=5, final_value=final).value, exact, rtol=1e-5)


@pytest.mark.full  # `test_slow_episodes.py` has lakes with the same ties.
def test_a_slippery_lake_where_every_move_ties(dtype):
    """Every policy that ends is optimal, and some take astronomically long."""
    n = 12
    cells = np.stack(np.divmod(np.arange(n * n), n), -1)[:, None, None]
    turns = (np.arange(4)[:, None] + np.array([0, 1, 3])) % 4
    next_state = np.clip(cells + np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])[turns], 0, n - 1) @ [n, 1]
    prob = np.broadcast_to([0.8, 0.1, 0.1], next_state.shape)
    mdp = jaxdp.SparseMDP(next_state, prob, 1.0 * (next_state == n * n - 1), terminal=np.arange(n * n) == n * n - 1)
    solution = jaxdp.solve(mdp, 1)
    assert np.abs(solution.value[:-1] - 1).max() <= solution.error_bound < 1e4 * np.finfo(dtype).eps
    steps = jaxdp.evaluate(mdp.replace(R=np.ones((n * n, 4))), solution.policy, 1).value
    assert steps.max() < 1e4


def test_slow_modes_at_a_discount_within_rounding_of_1():
    gamma, cross = 1 - 1e-7, np.float32(1e-6)
    apart = jaxdp.MDP(np.eye(2)[:, None], [[1], [1]])
    tangent = jax.jvp(lambda R: jaxdp.solve(apart.replace(R=R), gamma).value, (apart.R,), (jnp.eye(2, 1),))[1]
    np.testing.assert_allclose(tangent, [1e7, 0], atol=1e4)
    for chance in (cross, 1e3 * cross, 0.5):
        P = np.float32([[[1 - chance, chance]], [[chance, 1 - chance]]])
        exact = reference.occupancy(as_stored(P), np.ones((2, 1)), gamma, np.eye(2)[0])
        np.testing.assert_allclose(jaxdp.occupancy(apart.replace(P=P), [0, 0], gamma, start=0), exact, rtol=1e-3)


def test_one_large_reward_excuses_no_error():
    mdp = jaxdp.MDP(np.eye(3)[[0, 0, 2], None], [[0], [1e6], [1]], terminal=[True, False, False])
    solution = jaxdp.solve(mdp, 1 - 1e-8, allow_unconverged=True)
    assert abs(solution.value[2] - 1e8) <= (1e5 if solution.converged else solution.error_bound)


def test_the_gain_beside_a_terminal_state():
    mdp = jaxdp.MDP(np.eye(2)[:, None], [[0], [1.5e-3]], terminal=[True, False])
    for max_iter in (1, 100):
        solution = jaxdp.solve_average(mdp, tol=1e-3, max_iter=max_iter, allow_unconverged=True)
        assert np.abs(solution.gain - np.array([0, 1.5e-3])).max() <= solution.error_bound


def test_any_tolerance_at_a_discount_of_1():
    mdp = jaxdp.MDP(np.eye(2)[[1, 1], None], [[1], [0]], terminal=[False, True])
    assert jaxdp.solve(mdp, 1, tol=np.inf).value.tolist() == [1, 0]
