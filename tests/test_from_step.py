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
