"""The grid builder, the problems that have no published answer, bad arguments, and traced parameters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxdp
from jaxdp import problems
from jaxdp.problems import grid

N, E, S, W, NE, SE, SW, NW = range(8)


def successors(mdp):
    """The next state of a deterministic model."""
    assert (np.asarray(mdp.P).max(-1) == 1).all()
    return np.asarray(mdp.P).argmax(-1)


def test_walls_edges_goals_and_starts():
    mdp = grid("S # G \n S . *", step_reward=-1, bump_reward=-2, rewards={"G": 10, "*": 3})
    assert_array_equal(successors(mdp)[[0, 3, 4, 5]], [[0, 0, 3, 0], [0, 4, 3, 3], [4, 5, 4, 3], [2, 5, 5, 4]])
    rewards = [[-3, -3, -1, -3], [-1, -1, -3, -3], [-3, 2, -3, -1], [9, 0, 0, -1]]
    assert_array_equal(np.asarray(mdp.R)[[0, 3, 4, 5]], rewards)
    assert_array_equal(mdp.terminal, [0, 1, 1, 0, 0, 0])
    assert_array_equal(mdp.start, [0.5, 0, 0, 0.5, 0, 0])
    assert_array_equal(grid(["S#G", "S.*"], goals="*").terminal, [0, 1, 0, 0, 0, 1])


def test_jumps_leave_a_cell_and_traps_divert_a_step_into_one():
    mdp = grid(["SJG", "T.t"], step_reward=-1, jumps={"J": ("t", 7)}, traps={"T": ("J", -50)})
    moves, rewards = successors(mdp), np.asarray(mdp.R)
    assert (moves[0, E], rewards[0, E]) == (1, -1)
    assert (moves[1] == 5).all() and (rewards[1] == 7).all()
    assert (moves[4, W], rewards[4, W]) == (1, -50)


def test_wind_is_that_of_the_column_left_and_stops_at_walls():
    moves = successors(grid(["...", ".#.", "...", "..."], wind=[1, 5, -1]))
    assert moves[9, E] == 7 and moves[10, W] == 0
    assert moves[9, S] == 9  # The move and the wind cancel before the edge counts.
    assert moves[10, N] == 7 and moves[7, N] == 7
    assert moves[2, W] == 1 and moves[2, S] == 8


def test_slips_turn_by_right_angles_and_keep_their_own_rewards():
    options = {"kings_moves": True, "slip": 0.25, "rewards": {"*": 8}, "bump_reward": -1}
    dense, sparse = (grid(["*..", "...", "..."], **options, sparse=flag) for flag in (False, True))
    P = np.asarray(dense.P)
    assert_array_equal(P[4, N], [0, 0.75, 0, 0.125, 0, 0.125, 0, 0, 0])
    assert_array_equal(P[4, NE], [0.125, 0, 0.75, 0, 0, 0, 0, 0, 0.125])
    assert_array_equal(np.asarray(dense.R)[4, [NE, SE, SW, NW]], [1, 0, 1, 6])
    assert isinstance(sparse, jaxdp.SparseMDP)
    assert_array_equal(np.einsum("sak,sakt->sat", sparse.prob, np.eye(9)[np.asarray(sparse.next_state)]), P)
    assert_allclose(sparse.R, dense.R, atol=1e-6)


def test_the_derivative_at_no_slip_sees_the_rewards_to_the_side():
    slope = jax.jit(jax.grad(lambda slip: grid(["*.", ".."], rewards={"*": 8}, slip=slip).R[1, S]))(0.0)
    assert slope == pytest.approx(4)


def test_the_cliff_returns_to_the_start():
    mdp = problems.cliff()
    assert (successors(mdp)[25:35, S] == 36).all() and (np.asarray(mdp.R)[25:35, S] == -100).all()
    assert np.asarray(mdp.start)[36] == 1


def test_random_dense_has_the_stated_distribution_for_any_kind_of_seed():
    mdp = problems.random_dense(3, 300, 4)  # More than one block of rows, and not a whole number of them.
    P = np.asarray(mdp.P).reshape(-1, 300)
    assert len(np.unique(P, axis=0)) == len(P)
    assert stats.kstest(((P / P.max(1, keepdims=True)) ** 0.125).ravel()[:5000], "uniform").pvalue > 1e-3
    assert stats.kstest(np.ravel(mdp.R), "uniform").pvalue > 1e-3
    assert_array_equal(problems.random_dense(jax.random.key(3), 300, 4).P, mdp.P)
    assert not np.array_equal(problems.random_dense(np.int32(4), 300, 4).P, mdp.P)


def test_garnet_has_the_stated_distribution_in_both_precisions():
    mdp = problems.garnet(0, 500, 4)
    assert_array_equal(np.unique(mdp.next_state), np.arange(500))
    assert stats.kstest(np.asarray(mdp.prob)[..., 0].ravel(), stats.beta(1, 4).cdf).pvalue > 1e-3
    with jax.enable_x64(True):
        wide = problems.garnet(0, 500, 4)
    assert (mdp.dtype, wide.dtype) == (np.float32, np.float64)
    assert_array_equal(wide.next_state, mdp.next_state)
    assert_allclose(wide.prob, mdp.prob, atol=1e-6)


def test_slippery_grid():
    mdp = problems.slippery_grid(jax.random.PRNGKey(0), 3)
    next_state, R = np.asarray(mdp.next_state), np.asarray(mdp.R)
    assert_array_equal(next_state[[4, 0], E], [[5, 1, 7], [1, 0, 3]])
    assert_allclose(np.asarray(mdp.prob)[4, E], [0.8, 0.1, 0.1])
    assert (next_state[8] == 8).all() and (R[8] == 0).all()
    assert (np.abs(R[:8] + 1.5) < 0.5).all() and len(np.unique(R)) == 9


def test_queue():
    mdp = problems.queue(400)
    assert_array_equal(np.asarray(mdp.next_state)[[0, 7, 399], 2], [[0, 0, 1], [6, 7, 8], [398, 399, 399]])
    assert_allclose(np.asarray(mdp.prob)[7, [0, 7]], [[0.2, 0.4, 0.4], [0.55, 0.05, 0.4]], rtol=1e-6)
    assert_allclose(np.asarray(mdp.R)[100, [0, 7]], [-2.5, -2.5 - 20 * 0.35**2], rtol=1e-6)
    assert mdp.bandwidth == 1
    assert np.asarray(problems.queue(400, 0.45).prob).min() == 0


@pytest.mark.parametrize("aversion", [1.0, 1.00001, 3.0])
def test_savings_follows_the_budget(x64, aversion):
    assets, income, chain = np.array([-0.5, 0, 2]), np.array([0.5, 2]), np.array([[0.7, 0.3], [0.1, 0.9]])
    mdp = problems.savings(0.1, 1.5, assets=assets, income=income, transition=chain, risk_aversion=aversion)
    v = np.arange(6.0) ** 2
    q = np.asarray(jaxdp.action_values(mdp, v, 0.9))
    for i, j, k in itertools.product(range(3), range(2), range(3)):
        c, expected = 1.1 * assets[i] + 1.5 * income[j] - assets[k], -np.inf
        if c > 0:
            utility = np.log(c) if aversion == 1 else (c ** (1 - aversion) - 1) / (1 - aversion)
            expected = utility + 0.9 * chain[j] @ v[2 * k : 2 * k + 2]
        assert q[2 * i + j, k] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("issuing", ["fifo", "lifo"])
def test_both_forms_of_perishable_follow_the_units_on_the_shelf(x64, issuing):
    demand = np.diff(np.r_[0, stats.gamma(4, scale=0.75).cdf(np.arange(9) + 0.5), 1])
    states = list(itertools.product(range(3), repeat=5))
    v, expected = np.random.default_rng(0).normal(size=243), np.zeros((243, 3))
    for (s, (transit, *stock)), order, d in itertools.product(enumerate(states), range(3), range(10)):
        ages = sorted(np.repeat(range(4), stock).tolist(), reverse=issuing == "fifo")
        *carried, wasted = (ages[d:].count(age) for age in range(4))
        cost = 3 * order + 5 * max(d - len(ages), 0) + 10 * wasted + sum(carried)
        expected[s, order] += demand[d] * (0.9 * v[states.index((order, transit, *carried))] - cost)
    for form in ("factored", "events"):
        mdp = problems.perishable(4, 2, issuing, 10, form, mean_demand=3, max_order=2, max_demand=9)
        assert_allclose(jaxdp.action_values(mdp, v, 0.9), expected, atol=1e-12)


def small_perishable(x, form):
    costs = {"order_cost": x, "shortage_cost": 2 * x, "holding_cost": x**2, "waste_cost": 3 * x}
    return problems.perishable(form=form, mean_demand=3 * x, demand_cv=x, max_order=2, max_demand=5, **costs)


# Every real-valued parameter of each problem, as a function of one number near 0.4.
TRACEABLE = {
    "grid": lambda x: grid(
        ["SJG", "T.t"], step_reward=x, bump_reward=2 * x, rewards={"G": x}, slip=x, jumps={"J": ("t", x)},
        traps={"T": ("S", -x)},
    ),
    "gridworld": lambda x: problems.gridworld(x, x**2),
    "gambler": lambda x: problems.gambler(x, 8),
    "forest": lambda x: problems.forest(3, x, 2 * x, x),
    "bus_engine": lambda x: problems.bus_engine(x, 2 * x, [x, 0.5, 0.5 - x], n_states=5),
    "savings": lambda x: problems.savings(
        x, 2 * x, assets=[0, x, 5 * x], income=[x, 1], transition=[[x, 1 - x], [0.5, 0.5]],
        risk_aversion=x / 0.4,
    ),
    "tandem": lambda x: problems.tandem(3, x / 2, rates=[x / 4, x / 2], holding_costs=[x, 1], service_cost=x),
    "queue": lambda x: problems.queue(5, x, rates=[x / 2, x], holding_cost=x, service_cost=x),
    "access_control": lambda x: problems.access_control(2, x, payments=[x, 1]),
    "inventory": lambda x: problems.inventory(
        2, [x, 1 - x], price=x, fixed_cost=x, unit_cost=x, holding_cost=x
    ),
    "car_rental": lambda x: problems.car_rental(2, 1, requests=(x, 2), returns=(1, x), price=x, move_cost=x),
    "slippery_grid": lambda x: problems.slippery_grid(0, 3, slip=x),
    "perishable_factored": lambda x: small_perishable(x, "factored"),
    "perishable_events": lambda x: small_perishable(x, "events"),
}  # fmt: skip


@pytest.mark.parametrize("name", TRACEABLE)
def test_traced_parameters_give_the_same_model_and_its_derivative(x64, name):
    build, step = TRACEABLE[name], 1e-6
    traced, tangent = jax.jit(lambda x: jax.jvp(build, (x,), (1.0,)))(0.4)
    concrete = [build(x) for x in (0.4, 0.4 - step, 0.4 + step)]
    # Equal structures mean that no solver is traced again for new parameters.
    assert len({jax.tree.structure(mdp) for mdp in (traced, *concrete)}) == 1
    assert traced.dtype == concrete[0].dtype == np.float64
    for leaves in zip(*map(jax.tree.leaves, (traced, tangent, *concrete)), strict=True):
        value, slope, middle, below, above = map(np.asarray, leaves)
        assert_allclose(value.astype(float), middle.astype(float), atol=1e-12)
        if value.dtype == np.float64:
            assert_allclose(slope, (above - below) / (2 * step), atol=1e-7)


def test_a_traced_float32_parameter_gives_the_default_type(x64):
    assert jax.eval_shape(problems.gambler, jnp.float32(0.4)).dtype == np.float64


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: grid(" \n"), "empty"),
        (lambda: grid(5), "string"),
        (lambda: grid(["...", ". ."]), "Row 1 .* has 2 cells, but row 0 has 3"),
        (lambda: grid("S.G", rewards={"g": 1}), "rewards names 'g', which is not on the map"),
        (lambda: grid("S#G", rewards={"#": -1}), "bump_reward"),
        (lambda: grid("S.G", goals="X"), "goals names 'X'"),
        (lambda: grid("A..", jumps={"A": (".", 1)}), "one cell, but 2"),
        (lambda: grid("A.b", jumps={"A": "b"}), r"pair \(target, reward\)"),
        (lambda: grid("S.G", wind=[0, 1]), "each of the 3 columns"),
        (lambda: grid("S.G", wind=[0, 0.5, 0]), "integer"),
        (lambda: grid("S.G", slip=1.5), r"slip must lie in \[0, 1\]"),
        (lambda: grid("S.G", step_reward=np.inf), "step_reward must be finite"),
        (lambda: grid(["." * 1000] * 1000), "sparse=True"),
        (lambda: problems.gambler(1.2), "p must lie in"),
        (lambda: problems.gambler([0.4, 0.5]), "jax.vmap"),
        (lambda: problems.gambler(goal=1), "goal must be an integer of at least 2"),
        (lambda: jax.jit(problems.forest)(3), "cannot be traced"),
        (lambda: problems.forest(2.5), "n_states must be an integer"),
        (lambda: problems.car_rental(requests=(1, 2, 3)), "requests must have shape"),
        (lambda: problems.car_rental(returns=(1, -2)), "returns must lie in"),
        (lambda: problems.inventory(demand=[0.5, 0.4]), "demand must sum to 1"),
        (lambda: problems.bus_engine(increments=[1.5, -0.5]), "increments must be finite and at least 0"),
        (lambda: problems.queue(10, 0.6), "0.6 [+] 0.55 is more than 1"),
        (lambda: problems.queue(10, rates=[]), "not empty"),
        (lambda: problems.savings(income=[1, 2, 3]), "transition must have shape"),
        (lambda: problems.perishable(issuing="random"), "issuing must be one of"),
        (lambda: problems.perishable(form="dense"), "form must be one of"),
        (lambda: problems.perishable(life=9), "overflows int32"),
        (lambda: problems.perishable(life=10**9), "overflows int32"),
        (lambda: problems.garnet(0.5, 10, 2), "key_or_seed"),
        (lambda: problems.garnet(0, 10, 2, 0), "n_successors"),
        (lambda: problems.random_dense(0, 10**6, 10), "GB"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_tandem():
    mdp = problems.tandem(5)
    assert_array_equal(np.asarray(mdp.next_state)[[0, 7, 24], 1], [[5, 0, 0, 0], [12, 3, 6, 7], [24, 24, 23, 24]])
    assert_allclose(np.asarray(mdp.prob)[7, 1], [0.25, 0.2, 0.35, 0.2], rtol=1e-6)
    assert_allclose(np.asarray(mdp.R)[7, [0, 3]], [-8, -8 - 200 * 0.15**2], rtol=1e-6)
