"""Spaces, what a `GridMDP` says about a wrong step, discretised processes, and tables and pictures by axis."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxdp
from jaxdp import GridMDP, Markov, Space, Status
from tests import grids, reference

CHAIN = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]]
AXES = {"z": 2, "price": [0.1, 0.3, 0.7], "mood": ([2.0, -1.0, 0.5], CHAIN), "lot": [-5, 10]}


def test_states_are_numbered_in_row_major_order_as_given(dtype):
    space, listed = grids.space(AXES), grids.points(AXES)
    columns = {name: np.array([point[name] for point in listed]) for name in AXES}
    assert (space.size, space.shape, space.names) == (36, (2, 3, 3, 2), tuple(AXES))
    state = jax.jit(Space.state)(space, np.arange(36))
    for name in AXES:
        assert_allclose(state[name], columns[name], rtol=1e-6)
    assert_array_equal(space.index(columns), np.arange(36))
    assert_array_equal(
        space.index({"z": [[0], [1]], "price": 0.1 + 0.2, "mood": 2, "lot": [-5, 10]}), [[6, 7], [24, 25]]
    )


@pytest.mark.parametrize("wrong", [{"z": 2}, {"z": -1}, {"z": 0.5}, {"price": 0.31}, {"mood": np.nan}, {"lot": 0}])
def test_a_state_outside_the_space_raises_or_gives_minus_one(wrong):
    space, state = grids.space(AXES), {"z": 1, "price": 0.7, "mood": 0.5, "lot": 10} | wrong
    with pytest.raises(ValueError, match=f"{min(wrong)}=.* is not in the space"):
        space.index(state)
    assert jax.jit(space.index)(state) == -1


def test_an_index_out_of_range_names_no_state():
    with pytest.raises(ValueError, match="36 is out of the range 0 to 35"):
        grids.space(AXES).state([0, 36])
    blank = jax.jit(grids.space(AXES).state)(-1)
    assert np.isnan(blank["price"]) and blank["z"] == -1


def stock(change=lambda *result: result, scale=1.0, **keywords):
    def step(scale, state, action, event):
        after = {
            "stock": jnp.clip(state["stock"] + action["order"] - event["sold"], 0, 3),
            "cash": scale * state["cash"],
        }
        return change(after, 0.5, 1.0 * event["sold"], state, action)[:3]

    states = Space(stock=4, cash=[0.0, 0.5, 1.0], season=Markov(2, [[0, 1], [1, 0]]))
    return GridMDP(
        step, scale, **{"states": states, "actions": Space(order=[0, 2]), "events": Space(sold=2)} | keywords
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Space(), "needs an axis"),
        (lambda: Space(x=0), "count of the axis x"),
        (lambda: Space(x=[[1.0]]), "must be a count or a vector"),
        (lambda: Space(x=[0.0, 2.0, 1.0]), "its point 2 is 1, after 2"),
        (lambda: Space(x=[1, 1 + 1e-9]), "in float32 its point 1 is 1, after 1"),
        (lambda: Space(x=[0, np.inf]), "must be finite"),
        (lambda: Space(x=10**5, y=10**5), "overflows int32"),
        (lambda: Markov([1, 2], [[0.9, 0.2], [0.1, 0.8]]), "Row 0 .* sums to 1.1, not 1. Its columns do"),
        (lambda: Markov([1, 2], [[1.5, -0.5], [0, 1]]), r"transition\[0, 1\] is -0.5"),
        (lambda: Markov([1, 2, 3], np.eye(2)), "must have shape"),
        (lambda: jaxdp.tauchen(5, 1.0, 0.1), "strictly between"),
        (lambda: stock(actions=Space(order=Markov(1, [[1]]))), "only states can have"),
        (
            lambda: stock(scale=1.5),
            r"state \(stock=0, cash=1, season=0\), action \(order=0\), event \(sold=0\), step gives the next cash 1.5, "
            "which is beyond the ends of that axis, with its 3 points from 0 to 1",
        ),
        (
            lambda: stock(lambda x, p, r, s, a: (x | {"stock": s["stock"] + a["order"]}, p, r)),
            r"stock=2, cash=0, season=0\), action \(order=2\).* next stock 4, which is not on that axis",
        ),
        (lambda: stock(lambda x, p, r, s, a: (x | {"stock": s["stock"] / 2}, p, r)), "next stock 0.5, which is not on"),
        (lambda: stock(scale=np.nan), "next cash nan"),
        (lambda: stock(lambda x, p, r, s, a: (x, 0.4, r)), r"\(order=0\), the probabilities .* sum to 0.8, not 1"),
        (lambda: stock(lambda x, p, r, s, a: (x, 2 * r - 0.5, r)), r"\(sold=0\), step gives the probability -0.5"),
        (lambda: stock(lambda x, p, r, s, a: (x, p, jnp.sqrt(0.7 - s["cash"]))), "cash=1, .* gives the reward nan"),
        (lambda: stock(lambda x, p, r, s, a: (x, p, jnp.log(s["cash"]))), r"State \(stock=0, cash=0, .* no available"),
        (lambda: stock(lambda x, p, r, s, a: (x | {"season": 0}, p, r)), "'season', which moves by its own"),
        (lambda: stock(lambda x, p, r, s, a: (x | {"Cash": 0}, p, r)), "'Cash', which is no axis"),
        (lambda: stock(lambda x, p, r, s, a: ({"cash": 0}, p, r)), "no next 'stock'"),
        (lambda: stock(lambda x, p, r, s, a: (x, r)), r"must return \(next, prob, reward\)"),
        (lambda: stock(lambda x, p, r, s, a: (x, p, r * jnp.ones(2))), "reward as a scalar"),
        (lambda: jaxdp.evaluate(grids.build(grids.saver(110)), np.full(330, 109), 0.9), r"in state \(wealth=0, income"),
        (lambda: jaxdp.evaluate(grids.build(grids.saver(110)), np.full(330, 110), 0.9), "the actions are 0 to 109"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_wrong_key_is_told_the_right_ones():
    with pytest.raises(KeyError, match=r"'action': \['order'\]"):
        stock(lambda x, p, r, s, a: (x, p, a["Order"]))


def test_bad_traced_input_is_invalid():
    @jax.jit
    def backup(scale, cash, season):
        mdp = stock(scale=scale, states=Space(stock=4, cash=cash, season=Markov(2, season)))
        return jaxdp.bellman_optimality(mdp, jnp.zeros(24), 0.9)

    good = 1.0, np.array([0, 0.5, 1]), np.eye(2)
    assert_allclose(backup(*good), 0.5)
    for place, bad in enumerate([1.5, np.array([0, 1.5, 1]), np.array([[1.5, -0.5], [0, 1]])]):
        assert np.isnan(backup(*good[:place], bad, *good[place + 1 :])).all()


def test_an_unavailable_action_may_have_any_probabilities():
    def no_orders(after, prob, reward, _, action):
        return after, jnp.where(action["order"] > 0, jnp.nan, prob), jnp.where(action["order"] > 0, -jnp.inf, reward)

    assert_array_equal(jaxdp.to_sparse(stock(no_orders)).R, [[0.5, -np.inf]] * 24)


def test_the_rounding_of_a_wide_grid_is_not_that_of_its_largest_point():
    states = Space(w=np.r_[0, np.geomspace(0.01, 1e6, 60)])
    with pytest.raises(ValueError, match=r"next w -0\.001, which is beyond"):
        GridMDP(lambda _, s, a: ({"w": s["w"] - 0.001}, 0.0), None, states=states, actions=Space(a=1))
    assert jax.jit(Space(w=[0, 1, 1e6]).index)({"w": 1.2}) == -1


def test_a_move_of_a_few_roundoffs_counts_if_it_is_a_share_of_the_gap():
    grid = np.float32([1000, 1000.001])
    mdp = GridMDP(lambda d, s, a: ({"w": grid[0] + d}, 0.0), 2e-4, states=Space(w=grid), actions=Space(a=1))
    assert_allclose(jaxdp.to_dense(mdp).P[0, 0, 1], (grid[0] + np.float32(2e-4) - grid[0]) / (grid[1] - grid[0]))


def test_slopes_that_are_not_used_spoil_no_gradient(x64):
    """Eating nothing has an infinite slope, and with no cake the odds are 0 / 0."""

    def step(p, state, action, event):
        left, odds = state["cake"] - action["eat"], state["cake"] / (2 * state["cake"])
        reward = jnp.where(left >= 0, jnp.sqrt(p * action["eat"]) * (1 + event["treat"]), -jnp.inf)
        return {"cake": p * left}, odds, reward

    def backed_up(p):
        spaces = {"states": Space(cake=[0.0, 1, 2]), "actions": Space(eat=3), "events": Space(treat=2)}
        return jaxdp.bellman_optimality(GridMDP(step, p, **spaces, terminal=[True, False, False]), [0, 1, 1.5], 0.9)

    # The best is to eat 1: with a cake of 2, that leaves p, which is worth p.
    assert_allclose(jax.jit(jax.jacrev(backed_up))(0.81), [0, 0.75 / 0.9, 0.75 / 0.9 + 0.9])


def test_rounding_is_no_move(dtype):
    """Steps of 0.1 miss the points by rounding, and the last goes just past the end."""
    grid = np.arange(8) / 10

    def step(_, state, action):
        return {"x": state["x"] + 0.1}, jnp.where(state["x"] < 0.65, 0.0, -jnp.inf)

    mdp = GridMDP(step, None, states=Space(x=grid), actions=Space(go=1), terminal=grid > 0.65)
    assert_array_equal(jaxdp.to_dense(mdp).P[:-1, 0], np.eye(8)[1:])


def test_a_budget_that_is_spent_exactly_is_judged_as_numpy_does(x64):
    """A fused multiply-add would round differently in a search, in a shortlist and in a table."""
    grid, income = np.arange(200) / 10, np.array([0, 0.1, 0.3])

    def step(R, state, action):
        c = R * state["w"] + state["y"] - action["s"]
        return {"w": action["s"]}, jnp.where(c >= 0, action["s"], -jnp.inf)

    for rate in (1.02, 1.2):
        mdp = GridMDP(step, rate, states=Space(w=grid, y=Markov(income, CHAIN)), actions=Space(s=grid))
        R = np.where((rate * grid[:, None] + income).reshape(-1, 1) - grid >= 0, grid, -np.inf)
        assert_array_equal(mdp.R, R)
        assert_array_equal(jaxdp.greedy(mdp, np.zeros(600), 0.9), R.argmax(1))


def test_tauchen(x64):
    chain, levels = jaxdp.tauchen(9, 0.95, 0.1, 0.05, 4), 1 + np.linspace(-4, 4, 9) * 0.1 / (1 - 0.95**2) ** 0.5
    borders = np.r_[-np.inf, (levels[1:] + levels[:-1]) / 2, np.inf]
    assert_allclose(chain.values, levels)
    for i, j in itertools.product(range(9), repeat=2):
        shock = stats.norm(0.05 + 0.95 * levels[i], 0.1)
        chance = -np.diff(shock.sf(borders[j : j + 2])) if j > i else np.diff(shock.cdf(borders[j : j + 2]))
        assert_allclose(chain.transition[i, j], chance[0], rtol=1e-9)


def test_rouwenhorst_has_the_moments_of_the_process(x64):
    chain = jaxdp.rouwenhorst(11, 0.98, 0.1, 0.04)
    y, Q = np.asarray(chain.values), np.asarray(chain.transition)
    assert_allclose(stats.binom(10, 0.5).pmf(np.arange(11)), reference.limit(Q)[0])
    assert_allclose(Q @ y, 0.04 + 0.98 * y)
    assert_allclose(Q @ y**2 - (Q @ y) ** 2, 0.1**2)


@pytest.mark.parametrize("method", [jaxdp.tauchen, jaxdp.rouwenhorst])
def test_a_discretised_process_has_derivatives(x64, method):
    def numbers(x):
        chain = method(6, x[0], x[1], x[2])
        return jnp.concatenate([chain.values, chain.transition.ravel()])

    at = np.array([0.8, 0.3, 0.1])
    assert_allclose(jax.jit(jax.jacrev(numbers))(at), reference.derivative(numbers, at), atol=1e-8)


def by_hand(policy, **fields):
    value = np.arange(len(policy), dtype=float)
    fields = {"value": value, "advantage": np.zeros((len(policy), 4)), "status": np.int32(0)} | fields
    return jaxdp.Solution(policy=np.array(policy), error_bound=0.0, iterations=1, **fields)


STATES, ACTIONS = Space(stock=3, price=Markov([2.0, 0.5], np.eye(2))), Space(price=[1.5, 2.5], order=2)
SOLVED = by_hand([0, 1, 2, 3, 0, 3])


def test_to_frame():
    assert jaxdp.to_frame(SOLVED, STATES, ACTIONS).to_dict("list") == {
        "stock": [0, 0, 1, 1, 2, 2],
        "price": [2, 0.5] * 3,
        "value": [0, 1, 2, 3, 4, 5],
        "action_price": [1.5, 1.5, 2.5, 2.5, 1.5, 2.5],
        "order": [0, 1, 0, 1, 0, 1],
    }
    soft = by_hand([[0.1, 0.6, 0.3, 0], [1.0, 0, 0, 0]])
    frame = jaxdp.to_frame(soft, ["007", (1, 2)], ["a", "1", "c", "d"])
    assert frame.to_dict("list") == {
        "state": ["007", (1, 2)],
        "value": [0, 1],
        "action": ["1", "a"],
        "probability": [0.6, 1],
    }
    timed = by_hand([[0, 1], [2, 3]], value=np.arange(6.0).reshape(3, 2), advantage=np.zeros((2, 2, 4)))
    assert jaxdp.to_frame(timed).to_numpy().tolist() == [[0, 0, 0, 0], [0, 1, 1, 1], [1, 0, 2, 2], [1, 1, 3, 3]]
    failed = by_hand([-1], value=np.array([np.nan]), status=np.int32(Status.INVALID))
    for arguments, message in [
        ((SOLVED, ACTIONS), "of 6 states"),
        ((SOLVED, STATES, STATES), "has 6"),
        ((failed,), "INVALID"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxdp.to_frame(*arguments)


def test_plots_take_a_space():
    ax = jaxdp.plot.line(SOLVED, STATES)
    assert [(x.get_label(), list(x.get_ydata())) for x in ax.lines] == [
        ("price = 0.5", [1, 3, 5]),
        ("price = 2", [0, 2, 4]),
    ]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("stock", "value")
    ax = jaxdp.plot.line(SOLVED, STATES, actions=ACTIONS, choice="price", along="price", at={"stock": 2})
    assert [x.get_xydata().tolist() for x in ax.lines] == [[[0.5, 2.5], [2, 1.5]]]
    ax = jaxdp.plot.line(np.eye(6, 4, dtype=bool), STATES, at={"price": 2})
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, 2]]
    ax = jaxdp.plot.plane(SOLVED.policy, STATES, actions=ACTIONS, choice="order")
    assert ax.collections[0].get_array().tolist() == [[1, 0]] * 3
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.figure.axes[1].get_ylabel()) == ("price", "stock", "order")
    ax = jaxdp.plot.line(np.arange(40.0), Space(x=2, y=20))
    assert len(ax.lines) == 20 and ax.get_legend() is None and ax.figure.axes[1].get_ylabel() == "y"
    with pytest.raises(ValueError, match="Fix others by at="):
        jaxdp.plot.line(np.zeros(36), grids.space(AXES))
    with pytest.raises(ValueError, match="`choice` must be one of"):
        jaxdp.plot.line(SOLVED, STATES, actions=ACTIONS)
    pytest.importorskip("matplotlib.pyplot").close("all")


def _stay(params, state, action):
    return state, params["pay"][state["x"]]


def _world(params=None, **keywords):
    keywords = {"states": jaxdp.Space(x=2, y=3), "actions": jaxdp.Space(a=1)} | keywords
    return jaxdp.GridMDP(_stay, params or {"pay": np.ones(2)}, **keywords)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: _world(terminal={"x": 1}), "states.state"),
        (lambda: _world(terminal=np.zeros((2, 3), bool)), "ravel"),
        (lambda: jaxdp.backward_induction(_world(), horizon=2, final_value=np.zeros((2, 3))), "ravel"),
        (lambda: jaxdp.backward_induction(_world(), horizon=2, terminal_value=np.zeros(6)), "final_value"),
        (lambda: _world({"pay": [1.0, 2.0]}), "a list there stays a list"),
        (lambda: _world({"wage": 1.0}), "has the keys ..wage"),
        (lambda: _world(states=jaxdp.Space(x=[0.5, 1.5])), "make the axis a count"),
        (lambda: jaxdp.Space(a=["reject", "accept"]), "the count 2"),
        (lambda: jaxdp.plot.line(np.zeros(6), _world()), "`.states`"),
    ],
)
def test_a_newcomers_mistake_gets_its_remedy(mistake, remedy):
    with pytest.raises((ValueError, TypeError, KeyError), match=remedy):
        mistake()


def test_a_repeated_level_names_no_state():
    space = Space(x=Markov([0.0, 1.0, 0.0, 1.0, 0.5], np.eye(5)))
    for i in range(4):
        with pytest.raises(ValueError, match="repeats the level"):
            space.index(space.state(i))
    assert jax.jit(lambda i: space.index(space.state(i)))(np.arange(5)).tolist() == [-1, -1, -1, -1, 4]
