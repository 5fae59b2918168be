"""Discounts by state or pair, against exact arithmetic, every policy's spectral radius, and NumPy."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp
from jaxdp import Status
from tests import grids, reference
from tests.every_policy import tangled
from tests.exact import Exact, distance, loss
from tests.lotteries import Lotteries, error
from tests.models import KINDS, A, S, awkward, build, by_default, dtype_by_default, padded, random_policy


def discounts(seed, arrays):
    """A table with NaN where it is ignored. Every other one has entries of 1, and some have entries of 0."""
    rng = np.random.default_rng(seed)
    levels = [[0.5, 0.9, 0.95], [1, 1, 1, 0.5, 0], [0, 0.999, 0.9999], [1, 1, 0.99], [0.1, 0.3], [1] * 8 + [0.75]]
    gamma = np.broadcast_to(rng.choice(levels[seed % 6], [(S, 1), (S, A), (1, A), (S, A)][seed // 6 % 4]), (S, A))
    return np.where(arrays.mask & ~arrays.terminal[:, None], gamma, np.nan).astype(arrays.R.dtype)


def killed(arrays, gamma):
    """The same problem with no discount, in which what a discount takes goes to one more terminal state."""
    P, R, mask = np.pad(arrays.dense(), ((0, 1), (0, 0), (0, 1))), *(np.pad(x, ((0, 1), (0, 0))) for x in arrays[2:4])
    exact = Exact(P, R, mask, np.append(arrays.terminal, True), 1)
    for s, actions in enumerate(exact.rows):
        for a, (row, reward) in actions.items():
            kept = Fraction(float(gamma[s, a]))
            actions[a] = [kept * p for p in row[:-1]] + [1 - kept], reward
    return exact


def solver(kind, optimises, traced):
    def solve(arrays, policy, gamma, max_iter):
        mdp, options = build(kind, arrays), {"max_iter": max_iter, "allow_unconverged": True}
        try:
            return jaxdp.solve(mdp, gamma, **options) if optimises else jaxdp.evaluate(mdp, policy, gamma, **options)
        except jaxdp.SolveError as failure:
            return failure.solution

    run = jax.jit(solve) if traced else solve
    return lambda *arguments: jax.device_get(run(*arguments))


def radius(arrays, gamma, policy):
    """The greatest spectral radius of the policy's discounted matrix, or of any deterministic policy's."""
    live = arrays.mask & ~arrays.terminal[:, None]
    Q = np.where(live[..., None], np.asarray(gamma, float)[..., None] * arrays.dense(), 0)
    if policy is not None:
        return np.abs(np.linalg.eigvals((policy[..., None] * Q).sum(1))).max()
    policies = list(itertools.product(*(np.flatnonzero(row) if row.any() else [0] for row in live)))
    return np.abs(np.linalg.eigvals(Q[np.arange(S), np.array(policies)])).max()


TABLE = by_default(
    list(itertools.product([*KINDS, "grid"], [True, False], [True, False], ["float32", "float64"])),
    ("sparse", True, True, "float32"),
    ("dense", False, False, "float64"),
)


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_every_bound_holds(case):
    kind, optimises, traced, dtype = case
    with jax.enable_x64(dtype == "float64"):
        run = solver(kind, optimises, traced)
        for seed in range(48):
            check_up_to_one(run, (tangled if seed % 5 < 3 else awkward)(seed).astype(dtype), seed, optimises, kind)
        outcomes = [check_above_one(run, tangled(seed).astype(dtype), seed, optimises) for seed in range(40)]
    assert 8 <= sum(outcomes) <= 32


def check_up_to_one(run, arrays, seed, optimises, kind):
    gamma, policy = discounts(seed, arrays), random_policy(arrays, seed)
    exact = killed(arrays, gamma)
    values = exact.optimum() if optimises else exact.evaluate([*policy, None])
    for max_iter in (10**9, 1 + seed % 3):
        solution = run(arrays, policy, gamma, max_iter)
        bound = float(solution.error_bound)
        if values is None:
            assert bound == np.inf and (solution.status == Status.UNBOUNDED or max_iter <= 3), seed
            continue
        assert distance(solution.value, values[:S]) <= bound, seed
        if optimises and bound < np.inf:
            assert loss(values, exact.evaluate([*solution.policy, None])) <= 2 * bound, seed
        # An operator's rounding is relative to the values, so float32 is too coarse for its long horizons.
        assert solution.converged or max_iter <= 3 or (kind == "operator" and gamma.dtype == np.float32), seed


def check_above_one(run, arrays, seed, optimises):
    """Returns whether the visits are finite."""
    rng, policy = np.random.default_rng(seed), random_policy(arrays, seed)
    gamma = rng.choice([0.2, 0.9, 1, 1.3], (S, A)) / (1 + 9 * np.nan_to_num(np.einsum("sas->sa", arrays.dense())))
    given = None if optimises else policy
    gamma *= [0.9, 1.001, 0.995, 1.2, 0.5][seed % 5] / max(radius(arrays, gamma, given), 0.1)
    gamma = gamma.astype(arrays.R.dtype)
    used = arrays.mask & ~arrays.terminal[:, None] & (optimises or policy > 0)
    if not (gamma[used] > 1).any():
        return False
    solution = run(arrays, policy, gamma, 10**9)
    if radius(arrays, gamma, given) >= 1:
        assert solution.status == Status.UNBOUNDED, seed
        return False
    exact = Lotteries.of(*arrays).solve(gamma, policy=given)
    assert error(solution.value, exact) <= solution.error_bound + 1e-17 * abs(exact).max() < np.inf, seed
    assert solution.converged or (gamma.dtype == np.float32 and radius(arrays, gamma, given) > 0.99), seed  # A limit.
    return True


def mixing(seed, n=S):
    """A model in which every action is available and no two tie, with one terminal state."""
    rng = np.random.default_rng(seed)
    next_state, prob = rng.integers(n, size=(n, A, 3), dtype=np.int32), rng.dirichlet(np.ones(3), (n, A))
    arrays = awkward(0)._replace(next_state=next_state, prob=prob, R=rng.normal(size=(n, A)))
    return arrays._replace(mask=np.ones((n, A), bool), terminal=np.arange(n) == n - 1)


GROWING = np.where(np.arange(S)[:, None] + np.arange(A) == 3, 1.1, np.linspace(0, 0.85, S * A).reshape(S, A))
PAID = np.linspace(-1, 2, S)


@pytest.mark.parametrize(
    "case", by_default(list(itertools.product(KINDS, ["best", "soft", "policy"])), ("event", "soft")), ids=str
)
@dtype_by_default("float64")
def test_derivatives(case, dtype):
    """In the discounts, the rewards, the probabilities and a terminal value, under `vmap`, with one failed member."""
    (kind, how), arrays, rng = case, mixing(1), np.random.default_rng(0)
    policy, moves = random_policy(arrays, 0), [rng.random(x.shape) for x in (GROWING, arrays.R, arrays.prob)]

    def at(x):
        moved = arrays._replace(R=arrays.R + x[1] * moves[1], prob=arrays.prob * (1 + x[2] * moves[2]))
        return moved._replace(prob=moved.prob / moved.prob.sum(-1, keepdims=True)), GROWING + x[0] * moves[0]

    def ours(x):
        moved, gamma = at(x)
        mdp, options = build(kind, moved), {"terminal_value": PAID * (1 + x[3])}
        solve = {"best": jaxdp.solve, "soft": jaxdp.solve_soft}.get(how) or (
            lambda mdp, gamma, **options: jaxdp.evaluate(mdp, policy, gamma, **options)
        )
        solution = solve(mdp, gamma, **options)
        return solution.value.sum() + solution.q[0, 1], solution.status

    def exact(x):
        moved, gamma = at(x)
        model, choice = Lotteries.of(*moved), {"soft": {"temperature": 1}, "policy": {"policy": policy}}.get(how, {})
        v = model.solve(gamma, terminal_value=PAID * (1 + x[3]), **choice)
        return v.sum() + model.q(v, gamma)[0, 1]

    points = np.array([[0.01, 0, 0, 0], [3, 0, 0, 0], [-3, 0, 0, 0]], dtype)
    (value, status), slope = jax.jit(jax.vmap(jax.value_and_grad(ours, has_aux=True)))(points)
    assert status.tolist() == [Status.CONVERGED, Status.UNBOUNDED, Status.INVALID]
    assert np.isnan(slope[1:, 0]).all()
    x, accuracy = points[0].astype(float), 1e-4 if dtype == np.float32 else 1e-9
    assert_allclose(value[0], float(exact(x)), rtol=accuracy)
    assert_allclose(slope[0], reference.derivative(exact, x).astype(float), rtol=accuracy)


@pytest.mark.full
def test_second_derivatives_at_a_discount_of_zero(x64):
    arrays = mixing(2)
    mdp, model, shape = build("dense", arrays), Lotteries.of(*arrays), np.arange(S)[:, None] % 3 == np.arange(3)[None]

    def exact(x):
        return model.solve((shape @ x)[:, None], temperature=1).sum()

    x = np.array([0, 0.7, 1.05])
    hessian = jax.jit(jax.hessian(lambda x: jaxdp.solve_soft(mdp, (shape @ x)[:, None]).value.sum()))(x)
    assert_allclose(hessian, reference.derivative(lambda x: reference.derivative(exact, x), x).astype(float), rtol=1e-6)


@pytest.mark.parametrize("kind", by_default(KINDS, "operator"))
def test_operators_and_the_bound_of_any_values(kind, dtype):
    arrays = mixing(3).astype(dtype)
    mdp, model, policy = build(kind, arrays), Lotteries.of(*arrays), random_policy(arrays, 0)
    v = np.where(arrays.terminal, PAID, np.arange(S) - 2.5)
    q, close = model.q(v, GROWING), {"rtol": 100 * np.finfo(dtype).eps, "atol": 100 * np.finfo(dtype).eps}
    assert_allclose(jaxdp.action_values(mdp, v, GROWING, terminal_value=PAID), q.astype(float), **close)
    assert jaxdp.greedy(mdp, v, GROWING, terminal_value=PAID).tolist() == q.argmax(1).tolist()
    earned = jaxdp.bellman_expectation(mdp, policy, v, GROWING, terminal_value=PAID)
    assert_allclose(earned, model.combined(q, policy)[0].astype(float), **close)

    # Nothing after a discount of 0 counts, not even -inf.
    doomed = jaxdp.action_values(mdp, np.full(S, -np.inf), GROWING, terminal_value=PAID)
    assert doomed[0, 0] == arrays.R[0, 0] and doomed[1, 1] == -np.inf

    gamma = np.minimum(GROWING, 0.9)
    exact = model.solve(gamma)
    near = (exact + 1e-3 * np.cos(np.arange(S)) * ~arrays.terminal).astype(dtype)
    assert error(near, exact) <= jaxdp.error_bound(mdp, near, gamma) < 0.03


@pytest.mark.parametrize("kind", by_default(KINDS, "sparse"))
@dtype_by_default("float32")
def test_occupancy(kind, dtype):
    arrays = mixing(4).astype(dtype)
    mdp, policy, start = build(kind, arrays), random_policy(arrays, 0), np.eye(S)[1]

    def exact(scale):
        P = (scale[0] * GROWING)[..., None] * arrays.dense() * ~arrays.terminal[:, None, None]
        return reference.occupancy(P, policy, 1, start) * ~arrays.terminal[:, None]

    def visits(scale):
        return jaxdp.occupancy(mdp, policy, scale * GROWING, start=1)

    both = jax.jit(lambda scale: jax.jvp(visits, (scale,), (jnp.ones_like(scale),)))
    found, slope = both(dtype.type(1))
    assert_allclose(found, exact([1]), atol=1e-5)
    assert_allclose(slope, reference.derivative(exact, np.ones(1))[..., 0], atol=1e-4)
    assert np.isnan(both(dtype.type(3))[0]).all()


def corridor(n):
    """A slow walk with a band, or with none once `rng` has shuffled where a few moves go."""
    cells = np.arange(n)[:, None, None]
    next_state = np.clip(cells + np.array([[[-1, 0, 1]] * 2]), 0, n - 1)
    prob = np.broadcast_to([[0.4, 0.3, 0.3], [0.2, 0.3, 0.5]], next_state.shape)
    return next_state, prob, np.cos(cells[..., 0] / 9 + np.arange(2))


LARGE = [(shape, top, traced) for shape in ("band", "tangle") for top in (0.9999, 1, 1.01) for traced in (False, True)]


@pytest.mark.parametrize("case", by_default(LARGE, ("tangle", 1.01, False)), ids=str)
@dtype_by_default("float64")
def test_chains_too_large_for_a_matrix(case, dtype):
    (shape, top, traced), n = case, 400
    next_state, prob, R = corridor(n)
    if shape == "tangle":
        next_state[:, :, 1] = np.random.default_rng(0).integers(n, size=(n, 2))
    prob, R = prob.astype(dtype), R.astype(dtype)
    gamma = np.where(np.arange(n) % 4 == 0, top, 0.999 if top <= 1 else 0.98)[:, None].astype(dtype)
    mdp, model = jaxdp.SparseMDP(next_state, prob, R), Lotteries.of(next_state, prob, R)
    exact = model.solve(gamma, sweeps=1)

    def first(R, gamma):
        solution = jaxdp.solve(mdp.replace(R=R), gamma)
        return solution.value[0], solution

    if traced:
        visits, solution = jax.jit(jax.grad(first, has_aux=True))(R, gamma)
    else:
        solution = jaxdp.solve(mdp, gamma)
        visits = jaxdp.occupancy(mdp, solution.policy, gamma, start=0)
    assert solution.converged and error(solution.value, exact) <= solution.error_bound
    weights = np.eye(2)[solution.policy]
    expected = np.linalg.solve(np.eye(n) - model.matrix((gamma * weights)[..., None] * model.prob).T, np.eye(n)[0])
    assert (
        np.abs(visits - expected[:, None] * weights).sum() <= (1e-3 if dtype == np.float32 else 1e-8) * expected.sum()
    )
    if top > 1 and not traced:
        with pytest.raises(jaxdp.SolveError, match="UNBOUNDED: the discount exceeds 1 in state"):
            jaxdp.solve(mdp, gamma + 0.02)


@pytest.mark.parametrize("by", by_default(["state", "action", "pair", "growth"], "pair"))
def test_a_grid_with_many_actions(by, x64):
    mdp, (P, R) = grids.build(grids.saver(110)), grids.tables(grids.saver, 110)
    by_state, by_action = np.tile([0.99, 0.9, 0.8], 110)[:, None], np.linspace(1, 0.97, 110)[None]
    gamma = {"state": by_state, "action": 0.95 * by_action, "pair": by_state * by_action, "growth": 1.03 * by_state}[by]
    scaled = gamma[..., None] * P
    exact, solution = reference.optimum(scaled, R, 1), jaxdp.solve(mdp, gamma)
    assert error(solution.value, exact) <= solution.error_bound + 1e-12 < 1e-8
    assert_allclose(solution.q, R + scaled @ exact, rtol=1e-9)
    assert_allclose(jaxdp.evaluate(mdp, solution.policy, gamma).value, exact, rtol=1e-10)


@pytest.mark.full
def test_the_markov_axes_do_not_move_mass_that_has_ended(x64):
    """Krylov steps are checked by their net flows. The terminal states here are not closed under those axes."""
    mdp, (P, _) = grids.build(grids.firm(2)), grids.tables(grids.firm, 2)
    terminal, policy = np.arange(360) % 7 == 3, jaxdp.uniform_policy(mdp)
    gamma = np.linspace(0.99, 0.9999, 360)[:, None]
    for discount in (0.9999, gamma):
        visits = jax.jit(lambda m, g=discount: jaxdp.occupancy(m, policy, g, start=0))(mdp.replace(terminal=terminal))
        scaled = (discount * ~terminal[:, None])[..., None] * P
        expected = reference.occupancy(scaled, np.asarray(policy), 1, np.eye(360)[0]) * ~terminal[:, None]
        assert_allclose(visits, expected, atol=1e-9)


def test_a_float64_discount_keeps_its_digits_in_a_float32_model():
    swap, gamma = jaxdp.MDP([[[0, 1]], [[1, 0]]], [[1], [1]]), np.array([[1 - 1e-5], [1 - 3e-5]])
    solution = jaxdp.solve(swap, gamma)
    assert abs(solution.value[0] - (1 + gamma[0, 0]) / (1 - gamma.prod())) <= solution.error_bound < 1


@pytest.mark.full
def test_visits_too_many_to_count_one_by_one_are_still_finite(dtype):
    """Forty discounts of 2, one after another. That is beyond the longest episodes that float32 can bound."""
    n = 41
    chain = jaxdp.SparseMDP(np.arange(1, n + 1).clip(0, n - 1)[:, None, None], np.ones((n, 1, 1)), np.ones((n, 1)))
    solution = jaxdp.solve(chain, np.where(np.arange(n) < 40, 2, 0)[:, None], allow_unconverged=True)
    assert solution.converged or dtype == np.float32
    assert abs(float(solution.value[0]) - (2**41 - 1)) <= solution.error_bound


@pytest.mark.parametrize(
    ("gamma", "message"),
    [
        ([0.9] * S, r"gamma\[:, None\].*jax.vmap"),
        (np.ones((A, S)), r"broadcast to \[S, A\] = \(9, 4\)"),
        (np.ones((2, 1, 1)), "jax.vmap"),
        (np.where(np.arange(S) == 1, -0.1, 0.9)[:, None], r"gamma\[1, 0\] is -0.1"),
        ([[0.9, np.nan, 0.9, 0.9]], r"gamma\[0, 1\] is nan"),
        ([[np.inf]], r"gamma\[0, 0\] is inf"),
        (1.01, r"must lie in \[0, 1\]"),
    ],
)
def test_bad_discounts_are_refused(gamma, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.solve(build("dense", padded([[(1, {0: 1}), (1, {1: 1})], [(0, {0: 1})]]).astype(np.float32)), gamma)


def test_rows_that_hold_survival_point_to_a_discount_by_state():
    with pytest.raises(ValueError, match=r"sums to 0\.8, not 1.*a discount by state"):
        jaxdp.MDP([[[0.8]]], [[1]])
    with pytest.raises(ValueError, match=r"sum to 0\.99, not 1.*a discount by state"):
        jaxdp.from_transitions([("alive", "eat", "alive", 0.99, 1)])
    with pytest.raises(ValueError, match=r"sums to 1\.2, not 1") as failure:
        jaxdp.MDP([[[1.2]]], [[1]])
    assert "discount" not in str(failure.value)
