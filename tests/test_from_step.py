"""Models that are found by exploring, against a search in plain Python."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from tests.models import dtype_by_default


class Miner(NamedTuple):
    place: Any
    fuel: Any
    lit: Any
    walls: Any


FIRST = Miner(np.array([0, 0]), 2, False, np.array([[0, 0, 1], [0, 0, 0]]))


def dig(slip, state, action, event, xp=jnp):
    """Event 1 slips, and event 2 never occurs. Walls are unavailable, and the fuel starts as an integer."""
    target = xp.clip(state.place + xp.array([[1, 0], [0, 1], [0, -1]])[action], 0, xp.array([1, 2]))
    place = xp.where(event == 0, target, state.place + 7 * (event == 2))
    after = Miner(place, state.fuel - 0.5 * (action > 0), state.lit | (event == 1), state.walls)
    reward = xp.where(state.walls[target[0], target[1]] == 1, -xp.inf, place.sum() - 0.25 * state.lit)
    return after, xp.array([1 - slip, slip, 0])[event], reward, after.fuel <= 0


@dtype_by_default("float32")
def test_the_tables_are_those_of_a_plain_search(dtype):
    def key(state):
        return (*map(int, state.place), float(state.fuel), bool(state.lit))

    queue, rows = [FIRST], {}
    for state in queue:
        for action in range(3):
            steps = [dig(0.25, state, action, event, xp=np) for event in range(2)]
            rows[key(state), action] = steps
            for after, _, reward, done in steps:
                if reward > -np.inf and not done and key(after) not in map(key, queue):
                    queue.append(after)

    mdp, states = jaxdp.from_step(dig, 0.25, FIRST, n_actions=3, n_events=3)
    stacked = jax.tree.map(lambda *x: np.stack(x), *queue)
    numbers = dict(zip(map(key, queue), np.asarray(states.index(stacked)), strict=True))
    assert sorted(numbers.values()) == list(range(states.size)) and mdp.n_states == states.size + 1
    assert (mdp.dtype, mdp.start[0], numbers[key(FIRST)], mdp.terminal.nonzero()[0]) == (dtype, 1, 0, states.size)
    jax.tree.map(assert_array_equal, jax.jit(lambda found, x: found.state(found.index(x)))(states, stacked), stacked)

    P, R = np.asarray(jaxdp.to_dense(mdp).P), np.asarray(mdp.R)
    for (state, action), steps in rows.items():
        assert_allclose(R[numbers[state], action], sum(prob * reward for _, prob, reward, _ in steps))
        if steps[0][2] > -np.inf:
            row = sum(p * np.eye(len(P))[-1 if done else numbers[key(after)]] for after, p, _, done in steps)
            assert_allclose(P[numbers[state], action], row)

    for stranger in (
        FIRST._replace(fuel=2.25),
        FIRST._replace(walls=0 * FIRST.walls),
        FIRST._replace(place=np.array([0, 2])),
    ):
        assert jax.jit(states.index)(stranger) == -1
    with pytest.raises(ValueError, match=r"place=\[0 0\], fuel=2.25, .* is not among"):
        states.index(FIRST._replace(fuel=2.25))
    frame = jaxdp.to_frame(jaxdp.backward_induction(mdp, horizon=1), states, ["down", "right", "left"])
    assert list(frame) == ["time", "place[0]", "place[1]", "fuel", "lit", "value", "action"]
    assert_allclose(frame["value"], R.max(1)[:-1])


def test_a_long_corridor_and_a_wide_floor():
    mdp, states = jaxdp.from_step(lambda n, x, a: (x + 1, 1.0, x + 1 == n), 50_000, 0, n_actions=1)
    assert_array_equal(states.state(mdp.next_state[:-2, 0, 0]), states.state(np.arange(49_999)) + 1)

    def walk(_, xy, action):
        return jnp.minimum(xy + jnp.eye(2, dtype=int)[action], 299), -1.0, False

    mdp, states = jaxdp.from_step(walk, None, np.zeros(2, int), n_actions=2)
    places = np.asarray(states.state(np.arange(90_000)))
    assert states.size == len(np.unique(places, axis=0)) == 90_000
    assert_array_equal(places[mdp.next_state[:-1, :, 0]], np.minimum(places[:, None] + np.eye(2), 299))


def counting(_, state, action):
    return {"board": (state["board"] + action * jnp.arange(1, 41)) % 41, "clock": state["clock"] + 1}, 0.0, False


@pytest.mark.parametrize(
    ("step", "first", "events", "message"),
    [
        (counting, {"board": np.arange(40), "clock": 0}, None, "max_states=5,000 .* field clock takes the most values"),
        (
            lambda _, x, a: (x + 1, 0.0, False),
            0,
            None,
            "no reward, probability, `done` or other field reads",
        ),
        (lambda _, x, a: (x, 0.0), 0, None, r"must return \(next, reward, done\)"),
        (lambda _, x, a: ((x, x), 0.0, False), 0, None, "next state like"),
        (lambda _, x, a: (jnp.stack([x, x]), 0.0, False), 0, None, r"shape \(\) in first, but \(2,\)"),
        (lambda _, x, a: (x, 0.0, False), {"rng": jax.random.key(0)}, None, "rng is a random key"),
        (lambda _, x, a: (x / x, 0.0, False), 0.0, None, "holds NaN"),
        (lambda _, x, a: (1, jnp.log(1.0 - x), False), 0, None, r"\(state=1\), no action is available"),
        (lambda _, x, a, e: (1, 0.5 + x * a, 0.0, False), 0, 2, r"\(state=1\), action 1 has probabilities"),
    ],
)
def test_a_wrong_step_is_named(step, first, events, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_step(step, None, first, n_actions=2, n_events=events, max_states=5000)


KEY = jax.random.key(0)


def door(key, state, action):
    return state, -1.0, jax.random.bernoulli(key)


def coins(_, state, call):
    key, toss = jax.random.split(state["rng"])
    return {"rng": key, "n": state["n"] + 1}, 1.0 * (jax.random.bernoulli(toss) == call), state["n"] == 3


DRAWING = {
    "a key in params": (door, KEY, 0),
    "a raw key in params": (door, np.asarray(jax.random.PRNGKey(0)), 0),
    "a global key": (lambda _, x, a: door(KEY, x, a), None, 0),
    "a seed": (lambda _, x, a: door(jax.random.key(x, impl="rbg"), x, a), None, 0),
    "a raw key in the state": (coins, None, {"rng": jax.random.PRNGKey(0), "n": 0}),
    "in a branch": (lambda _, x, a: (x, jax.lax.cond(a > 0, jax.random.normal, lambda _: 0.0, KEY), True), None, 0),
    "in a loop": (lambda _, x, a: (x, jax.random.poisson(KEY, 2.0), True), None, 0),
    "under checkpoint": (lambda _, x, a: (x, jax.checkpoint(jax.random.normal)(KEY), True), None, 0),
}


@pytest.mark.parametrize("name", DRAWING)
def test_a_draw_is_not_taken_for_a_sure_thing(name):
    with pytest.raises(ValueError, match=r"random key.*n_events"):
        jaxdp.from_step(*DRAWING[name], n_actions=2)


def test_the_door_as_events():
    """It opens with chance 1/2, so v = -1 + v / 4."""
    mdp, _ = jaxdp.from_step(lambda _, x, a, opens: (x, 0.5, -1.0, opens), None, 0, n_actions=1, n_events=2)
    assert_allclose(jaxdp.solve(mdp, 0.5).value[0], -4 / 3, rtol=1e-6)


def test_draws_that_change_nothing():
    @jax.jit
    def environment(noise, x):
        return x + jax.random.normal(KEY), x + 1, -1 + noise * jax.random.normal(KEY)

    def unobserved(_, x, a):
        return environment(0.0, x)[1], -1.0, x == 2

    def noiseless(noise, x, a):
        return *environment(noise, x)[1:], x == 2

    for step, options in ((unobserved, {}), (noiseless, {"ignore_draws": True})):
        assert_array_equal(jaxdp.from_step(step, 0.0, 0, n_actions=1, **options)[0].R[:, 0], [-1, -1, -1, 0])


def test_a_counter_that_the_reward_reads_stays_in_the_state():
    def corridor(_, state, action):
        cell, t = state[0] + 1, state[1] + 1
        return (cell, t), jnp.where(cell == 3, 1 - t / 10, 0), cell == 3

    mdp, _ = jaxdp.from_step(corridor, None, (0, 0), n_actions=1)
    assert_allclose(jaxdp.backward_induction(mdp, horizon=3).value[0, 0], 0.7, rtol=1e-6)


@pytest.mark.parametrize(
    ("levels", "strangers"), [([1.0, 1e6], [1.2, 0.9, 2]), ([0.0, 1e6], [0.2]), ([1e-3, 1e3], [1.2e-3])]
)
def test_a_far_state_does_not_make_a_near_miss_count(levels, strangers):
    _, found = jaxdp.from_step(lambda _, x, a: (levels[1], 0.0, False), None, levels[0], n_actions=1)
    space = jaxdp.Space(x=levels)
    for index in (found.index, lambda x: space.index({"x": x})):
        assert index(np.nextafter(np.float32(levels), np.inf)).tolist() == [0, 1]
        for x in strangers:
            with pytest.raises(ValueError, match=r"is not (among|in the space)"):
                index(x)
