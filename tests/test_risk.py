"""Risk measures, against linear programs, decimal arithmetic and NumPy in extended precision."""

import itertools
from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxdp
from jaxdp import Status, plan
from jaxdp.risk import CVaR, Entropic, L1Ball
from tests import grids, reference
from tests.lotteries import Lotteries, error
from tests.models import A, K, S, awkward, build, by_default, dtype_by_default, random_policy
from tests.test_discounts import PAID, corridor, mixing

LEVELS = {"Entropic": [0.7, 0, -0.4, 30, 1e-6], "CVaR": [0.3, 1, 0.5, 0.01, 0.9], "L1Ball": [0.4, 0, 1, 2.5, 1e-3]}


def one_step(prob, x, risk):
    """The measure of each row, as the action values of a model with one state."""
    mdp = jaxdp.SparseMDP(np.zeros((1, *prob.shape), np.int32), prob[None], x[None])
    return jaxdp.action_values(mdp, [0], 0.9, risk=risk)[0]


def test_the_tails_solve_their_linear_programs(dtype):
    rng = np.random.default_rng(0)
    prob = rng.dirichlet(np.full(12, 0.5), 20) * (rng.random((20, 12)) < 0.8)
    prob, x = (prob / prob.sum(1, keepdims=True)).astype(dtype), rng.integers(-5, 5, (20, 12)).astype(dtype)
    eye, ones, accuracy = np.eye(12), np.ones((1, 12)), 1e-4 if dtype == np.float32 else 1e-8
    for alpha, radius in zip(LEVELS["CVaR"], LEVELS["L1Ball"], strict=True):
        found = one_step(prob, x, CVaR(alpha)), one_step(prob, x, L1Ball(radius))
        for row, p, ours, robust in zip(x, prob / prob.sum(1, keepdims=True, dtype=float), *found, strict=True):
            assert abs(ours - linprog(row, A_eq=ones, b_eq=1, bounds=np.c_[0 * p, p / alpha]).fun) < accuracy
            # The variables are the distribution, and its distance from p in each outcome.
            limits = np.block([[eye, -eye], [-eye, -eye], [0 * ones, ones]]), np.r_[p, -p, radius]
            ranges = np.c_[np.zeros(24), np.r_[p > 0, ones[0]]]
            assert abs(robust - linprog(np.r_[row, 0 * p], *limits, np.c_[ones, 0 * ones], 1, ranges).fun) < accuracy


def test_entropic_is_accurate_at_any_theta(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    prob = np.array([[0.3, 0.5, 0.2, 0], [1e-9, 0.5, 0.5, 0], [8 * tiny, 0.25, 0.75, 8 * tiny], [0, 1, 0, 0]], dtype)
    x = np.array([[-1, 0.5, 3, -1e9], [-40, 1, 2, 1e9], [-2, 1, 2, 5], [1e9, 0.1, 0, -1e9]], dtype)
    both = jax.jit(lambda theta: jax.jvp(lambda t: one_step(prob, x, Entropic(t)), (theta,), (jnp.ones_like(theta),)))

    def exact(p, x, theta):
        terms = [(Decimal(float(p)), Decimal(float(x))) for p, x in zip(p, x, strict=True) if p > 0]
        mean = sum(p * (-theta * x).exp() for p, x in terms) / sum(p for p, _ in terms)
        return -mean.ln() / theta

    with localcontext(prec=120, Emax=10**15, Emin=-(10**15)):
        for theta in [0, *(sign * size for sign in (1, -1) for size in (1e-20, 1e-7, 1e-3, 0.2, 0.6, 3, 9, 100, 1e8))]:
            theta, step = dtype.type(theta), Decimal("1e-35")
            for row, value, slope in zip(zip(prob, x, strict=True), *both(theta), strict=True):
                low, high = (exact(*row, Decimal(float(theta)) + d) for d in (-step, step))
                size = np.abs(row[1][row[0] > 0]).max()
                assert abs(value - float(low / 2 + high / 2)) <= 4 * np.finfo(dtype).eps * size, (theta, row)
                expected = float((high - low) / (2 * step))
                allowed = 100 * np.finfo(dtype).eps * (abs(expected) + size / max(abs(theta), 1 / size))
                assert abs(slope - expected) <= allowed, (theta, row)


def paying(kind, arrays, paid):
    """The model with a reward for each outcome."""
    next_state, prob, _, mask, terminal = arrays
    if kind == "sparse":
        return jaxdp.SparseMDP(next_state, prob, paid, mask=mask, terminal=terminal)
    if kind == "dense":
        R = jnp.zeros((S, A, S), paid.dtype).at[*np.indices(prob.shape)[:2], next_state].set(paid)
        return jaxdp.MDP(build(kind, arrays).P, R, mask=mask, terminal=terminal)
    params, ends = (next_state, prob, paid), {"mask": mask, "terminal": terminal}
    if kind == "event":
        return jaxdp.EventMDP(_look_up, params, n_states=S, n_actions=A, n_events=K, **ends)
    spaces = {"states": jaxdp.Space(s=S), "actions": jaxdp.Space(a=A), "events": jaxdp.Space(e=K)}
    return jaxdp.GridMDP(_look_up_by_name, params, **spaces, **ends)


def _look_up(params, s, a, e):
    return tuple(table[s, a, e] for table in params)


def _look_up_by_name(params, state, action, event):
    next_state, prob, reward = _look_up(params, state["s"], action["a"], event["e"])
    return {"s": next_state}, prob, reward


LISTING = ["dense", "sparse", "event", "grid"]
TABLE = by_default(
    list(itertools.product(LISTING, LEVELS, ["best", "policy"], [True, False], ["float32", "float64"])),
    ("sparse", "CVaR", "best", True, "float32"),
    ("dense", "Entropic", "best", False, "float64"),
    ("event", "L1Ball", "policy", False, "float32"),
)


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_every_bound_holds(case):
    kind, name, how, traced, dtype = case

    def solve(arrays, paid, policy, gamma, level, worth, max_iter):
        options = {"risk": getattr(jaxdp.risk, name)(level), "terminal_value": worth, "max_iter": max_iter}
        given = (policy,) if how == "policy" else ()
        solve = jaxdp.evaluate if given else jaxdp.solve
        return solve(paying(kind, arrays, paid), *given, gamma, allow_unconverged=True, **options)

    run = jax.jit(solve) if traced else solve
    for seed in range(60):
        arrays, rng = awkward(seed).astype(dtype), np.random.default_rng(seed)
        scale = np.nanmax(np.abs(arrays.R), initial=0) or 1.0
        paid = (arrays.R[..., None] + seed % 2 * scale * rng.integers(-1, 2, (S, A, K))).astype(dtype)
        level = np.dtype(dtype).type(LEVELS[name][seed % 5] / (scale if name == "Entropic" else 1))
        gamma, worth = np.dtype(dtype).type([0.9, 0, 0.99, 0.9999][seed % 4]), (scale * PAID * (seed % 3)).astype(dtype)
        policy, model = random_policy(arrays, seed), Lotteries.of(*arrays._replace(R=paid))
        exact = model.solve(gamma, (name, level), policy if how == "policy" else None, terminal_value=worth)
        slack = 4e-18 * max(np.abs(exact).max(), scale) / (1 - gamma)  # The reference's own error.
        for max_iter in (10**9, 1 + seed % 3):
            with jax.enable_x64(dtype == "float64"):
                solution = jax.device_get(run(arrays, paid, policy, gamma, level, worth, max_iter))
            assert solution.converged or max_iter <= 3, seed
            assert error(solution.value, exact) <= solution.error_bound + slack, seed
            if how == "best":
                earned = model.solve(gamma, (name, level), solution.policy, terminal_value=worth)
                assert (exact - earned).max() <= 2 * (solution.error_bound + slack), seed


DERIVATIVES = list(itertools.product(LISTING, LEVELS, ["best", "soft", "policy"], ["float32", "float64"]))


@pytest.mark.parametrize("case", by_default(DERIVATIVES, ("sparse", "Entropic", "soft", "float64")), ids=str)
def test_derivatives(case):
    """In the measure's parameter and in all else, with a discount by pair, under `vmap`, with one bad member."""
    (kind, name, how, dtype), arrays, rng = case, mixing(1), np.random.default_rng(0)
    arrays = arrays._replace(next_state=np.argsort(rng.random((S, A, S)))[..., :K].astype(np.int32))
    policy, (paid, tilt), gammas = (
        random_policy(arrays, 0),
        rng.normal(size=(2, S, A, K)),
        rng.uniform(0.6, 0.9, (S, A)),
    )

    def at(x):
        prob = arrays.prob * (1 + x[1] * tilt)
        return arrays._replace(prob=prob / prob.sum(-1, keepdims=True)), paid + x[2] * tilt, gammas + x[3]

    def ours(x):
        moved, R, gamma = at(x)
        options = {"risk": getattr(jaxdp.risk, name)(x[0]), "terminal_value": PAID * (1 + x[4])}
        solve = {"best": jaxdp.solve, "soft": jaxdp.solve_soft, "policy": jaxdp.evaluate}[how]
        solution = solve(paying(kind, moved, R), *[policy] * (how == "policy"), gamma, **options)
        return solution.value.sum() + solution.q[0, 1], solution.status

    def exact(x):
        moved, R, gamma = at(x)
        model, choice = Lotteries.of(*moved._replace(R=R)), {"soft": {"temperature": 1}, "policy": {"policy": policy}}
        v = model.solve(gamma, (name, x[0]), terminal_value=PAID * (1 + x[4]), **choice.get(how, {}))
        return v.sum() + model.q(v, gamma, (name, x[0]))[0, 1]

    points = np.array([[0.55, 0, 0, 0, 0], [np.nan, 0, 0, 0, 0], [0.55, 0, 0, 0.3, 0]], dtype)
    with jax.enable_x64(dtype == "float64"):
        (value, status), slope = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(ours, has_aux=True)))(points))
    assert status.tolist() == [Status.CONVERGED, Status.INVALID, Status.INVALID] and np.isnan(slope[1:, 0]).all()
    x, accuracy = points[0].astype(float), 2e-4 if dtype == "float32" else 1e-9
    assert_allclose(value[0], float(exact(x)), rtol=accuracy)
    # Moved in float64, the rewards would round by 1e-10 of so short a step.
    assert_allclose(slope[0], reference.derivative(exact, x.astype(np.longdouble), 1e-6).astype(float), rtol=accuracy)


@pytest.mark.parametrize("name", by_default(list(LEVELS)))
def test_second_derivatives_with_no_end(name, x64):
    arrays = mixing(2)._replace(terminal=np.zeros(S, bool))
    mdp, model = build("sparse", arrays), Lotteries.of(*arrays)

    def exact(x):
        return model.solve(x[1], (name, x[0])).sum()

    def ours(x):
        return jaxdp.solve(mdp, x[1], risk=getattr(jaxdp.risk, name)(x[0])).value.sum()

    x = np.array([0 if name == "Entropic" else 0.45, 0.9])
    expected = reference.derivative(lambda x: reference.derivative(exact, x, 1e-5), x, 1e-5)
    assert_allclose(jax.jit(jax.hessian(ours))(x), expected.astype(float), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", by_default(list(LEVELS), "CVaR"))
@dtype_by_default("float32")
def test_a_discount_of_one(name, dtype):
    cliff, level = jaxdp.problems.cliff(slip=0.1), {"Entropic": 0.01, "CVaR": 0.5, "L1Ball": 0.2}[name]
    model = Lotteries.of(None, cliff.P, cliff._reward, True, cliff.terminal)
    solution = jaxdp.solve(cliff, 1.0, risk=getattr(jaxdp.risk, name)(level))
    assert error(solution.value, model.solve(1, (name, level), sweeps=300)) <= solution.error_bound
    # With all the weight on the slips, no policy gets anywhere.
    with pytest.raises(jaxdp.SolveError, match="under this risk measure, an episode from state"):
        jaxdp.solve(cliff, 1.0, risk=getattr(jaxdp.risk, name)({"Entropic": 5, "CVaR": 0.02, "L1Ball": 2}[name]))


@pytest.mark.parametrize("prize", by_default(["reward", "terminal value"], "reward"))
def test_a_prize_that_the_measure_ignores_is_worth_zero(prize):
    """On a slippery lake, the worst third of every move leads away from the goal. The model closes over its prize."""
    lake = jaxdp.problems.grid(["S..", ".H.", "..G"], rewards={"G": 1.0 * (prize == "reward")}, goals="GH", slip=2 / 3)
    worth = np.eye(9)[8] * (prize != "reward")
    solve = jax.jit(jax.vmap(lambda alpha: jaxdp.solve(lake, 0.99, risk=CVaR(alpha), terminal_value=worth)))
    model, alphas = Lotteries.of(None, lake.P, lake._reward, True, lake.terminal), np.float32([0.1, 1 / 3, 0.5, 0.9])
    for alpha, solution in zip(alphas, solve(alphas), strict=True):
        exact = model.solve(0.99, ("CVaR", alpha), terminal_value=worth)
        assert error(solution.value, exact) <= solution.error_bound < 1e-3 and (alpha > 0.2 or not exact[:8].any())


@pytest.mark.full
@pytest.mark.parametrize("risk", [("Entropic", 0), ("Entropic", 1e-5), ("CVaR", 0.9), ("L1Ball", 0)], ids=str)
def test_a_rare_catastrophe_in_float32(risk):
    """The bound must weigh each outcome's rounding by its probability."""
    prob, R = np.float32([[[1e-5, 1 - 1e-5]]]), np.float32([[[-1e5, 2]]])
    solution = jaxdp.solve(jaxdp.SparseMDP([[[0, 0]]], prob, R), 0.999, risk=getattr(jaxdp.risk, risk[0])(risk[1]))
    assert error(solution.value, Lotteries.of(np.zeros(2, int), prob, R).solve(0.999, risk)) <= solution.error_bound


@pytest.mark.parametrize(
    "case", by_default([*itertools.product(["band", "tangle", "ragged"], LEVELS)], ("ragged", "CVaR")), ids=str
)
@dtype_by_default("float64")
def test_chains_too_large_for_a_matrix(case, dtype):
    (shape, name), n = case, 1100 if case[0] == "ragged" else 400
    next_state, prob, R = corridor(n)
    if shape != "band":
        next_state[:, :, 1] = np.random.default_rng(0).integers(n, size=(n, 2))
    prob, R, level = prob.astype(dtype), R.astype(dtype), LEVELS[name][0]
    mdp, model = jaxdp.SparseMDP(next_state, prob, R), Lotteries.of(next_state, prob, R)
    if shape == "ragged":
        P = scipy.sparse.lil_array(np.asarray(jaxdp.to_dense(mdp).P).reshape(2 * n, n))
        P[0] = 1 / n
        mdp, model = jaxdp.from_scipy(P, R), Lotteries.of(None, P.toarray().reshape(n, 2, n), R)
        assert isinstance(mdp, jaxdp.RaggedMDP)
    solution = jaxdp.solve(mdp, 0.999, risk=getattr(jaxdp.risk, name)(level))
    # With a discount, the residual shows the error, and needs no solve of the reference.
    v = np.asarray(solution.value, np.longdouble)
    residual = error(v, model.q(v, 0.999, (name, level)).max(1))
    assert residual <= 2 * solution.error_bound and residual <= 20 * np.finfo(dtype).eps * np.abs(v).max()


@pytest.mark.parametrize(
    "case", by_default([(grids.saver, 110), (grids.firm, 2), (grids.saver, 8)], (grids.saver, 110))
)
def test_markov_axes_and_interpolation_are_outcomes(case, x64, monkeypatch):
    monkeypatch.setattr("jaxdp.models.rows.ROW_BLOCK_ENTRIES", 999)
    step, params, states, actions, events = case[0](case[1])
    P, R = grids.tables(*case)
    mdp = grids.build((step, params, states, actions, events), **({"R": R} if events else {}))
    gamma = np.linspace(0.8, 0.9, len(R))[:, None] if case[1] == 8 else 0.9
    solution = jaxdp.solve(mdp, gamma, risk=CVaR(0.4))
    order = np.argsort(-P, -1)[..., : (P > 0).sum(-1).max()]
    model = Lotteries.of(order, np.take_along_axis(P, order, -1), R)
    exact = model.solve(gamma, ("CVaR", 0.4), sweeps=2)
    assert error(solution.value, exact) <= solution.error_bound + 1e-12 < 1e-8
    assert_allclose(solution.q, model.q(exact, gamma, ("CVaR", 0.4)).astype(float), rtol=1e-9, atol=1e-9)


@pytest.mark.full
@pytest.mark.parametrize("solve", [jaxdp.value_iteration, jaxdp.policy_iteration])
def test_the_other_methods(solve, x64, monkeypatch):
    monkeypatch.setattr(plan, "NEWTON_ROUNDS", 0)
    for seed in range(10):
        arrays = mixing(seed)
        mdp, exact = build("sparse", arrays), Lotteries.of(*arrays).solve(0.99, ("CVaR", 0.4))
        first = {"init_policy": random_policy(arrays, 0)} if solve is jaxdp.policy_iteration and seed % 2 else {}
        solution = solve(mdp, 0.99, risk=CVaR(0.4), **first)
        assert error(solution.value, exact) <= solution.error_bound < 1e-9
        assert 0.5 <= jaxdp.error_bound(mdp, solution.value + 0.5, 0.99, risk=CVaR(0.4)) < 60


@pytest.mark.parametrize("kind", by_default(LISTING, "dense", "grid"))
def test_operators(kind):
    arrays, rng = awkward(3).astype(np.float32), np.random.default_rng(0)
    paid, v = rng.normal(size=(S, A, K)).astype(np.float32), np.where(arrays.terminal, 0, rng.normal(size=S))
    mdp, model, policy = paying(kind, arrays, paid), Lotteries.of(*arrays._replace(R=paid)), random_policy(arrays, 0)
    q = model.q(v, 0.9, ("L1Ball", 0.5)).astype(float)
    assert_allclose(jaxdp.action_values(mdp, v, 0.9, risk=L1Ball(0.5)), q, atol=1e-5)
    assert jaxdp.greedy(mdp, v, 0.9, risk=L1Ball(0.5)).tolist() == q.argmax(1).tolist()
    earned = jaxdp.bellman_expectation(mdp, policy, v, 0.9, risk=L1Ball(0.5))
    assert_allclose(earned, model.combined(q, policy)[0].astype(float), atol=1e-5)
    # The rows that are ignored hold NaN.
    slope = jax.grad(lambda paid: jaxdp.bellman_optimality(paying(kind, arrays, paid), v, 0.9, risk=L1Ball(0.5)).sum())
    assert_allclose(slope(paid).sum((1, 2)), ~arrays.terminal, atol=1e-5)


def test_what_cannot_be_measured_is_refused():
    arrays = mixing(0).astype(np.float32)
    mdp = build("dense", arrays)
    for call, message in [
        (lambda: CVaR(0), r"alpha must be in \(0, 1\]"),
        (lambda: CVaR(95), "but is 95"),
        (lambda: L1Ball(-0.1), "radius must be finite and not negative"),
        (lambda: Entropic(np.inf), "theta must be finite"),
        (lambda: jaxdp.solve(mdp, 0.9, risk=CVaR([0.1, 0.2])), "alpha must be a scalar.*vmap"),
        (lambda: jaxdp.solve(build("operator", arrays), 0.9, risk=CVaR(0.1)), "outcomes.*to_sparse"),
        (lambda: jaxdp.solve(mdp, np.full((S, 1), 1.01), risk=CVaR(0.1)), "With a risk measure no discount may exceed"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="risk must be a measure"):
        jaxdp.solve(mdp, 0.9, risk=0.1)
