"""Models from Gymnasium, against reference values and against play in the real environments."""

import copy
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from tests.models import dtype_by_default

gym = pytest.importorskip("gymnasium")

# The optimal value at discounts of 1 and 0.99, averaged over `initial_state_distrib`, and computed
# independently in float64 from the tables of Gymnasium 1.4.
OPTIMA = {
    "FrozenLake-v1": (0.8235294117647091, 0.5420259320004736),
    "FrozenLake8x8-v1": (1.000000000000003, 0.4146403617999881),
    "Taxi-v4": (7.930000000000001, 6.327464314919365),
    "CliffWalking-v1": (-13.0, -12.247897700103199),
}
# The same within each time limit. They round to the optima in Gymnasium's registry.
TIME_LIMITED = {"FrozenLake-v1": 0.7441902878292697, "FrozenLake8x8-v1": 0.9132201502016296}


@functools.cache
def solved(dtype):
    """The optima of all four, from one model that holds them side by side so that it compiles once."""
    models = [jaxdp.from_gymnasium(gym.make(name)) for name in OPTIMA]
    assert all(mdp.dtype == dtype for mdp in models)
    edges = np.cumsum([0] + [mdp.n_states for mdp in models])

    def joined(arrays):
        return np.concatenate([np.pad(x, [(0, 0), (0, 6 - x.shape[1]), (0, 3 - x.shape[2])]) for x in arrays])

    prob = joined(mdp.prob for mdp in models)
    union = jaxdp.SparseMDP(
        joined(np.asarray(mdp.next_state) + first for mdp, first in zip(models, edges, strict=False)),
        prob,
        joined(mdp._reward for mdp in models),
        mask=prob.any(-1),
        terminal=np.concatenate([mdp.terminal for mdp in models]),
    )
    # Under `jit`, both discounts share one program.
    results, solve = {}, jax.jit(jaxdp.solve)
    for gamma in (1.0, 0.99):
        solution = jax.device_get(solve(union, gamma))
        for name, mdp, first, last in zip(OPTIMA, models, edges, edges[1:], strict=False):
            results[name, gamma] = np.dot(mdp.start, solution.value[first:last]), solution.policy[first:last]
    return results


def returns(env, act, episodes, gamma=1.0):
    env.reset(seed=0)
    totals = np.zeros(episodes)
    for episode in range(episodes):
        (observation, _), t, done = env.reset(), 0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(int(act(t, observation)))
            totals[episode] += gamma**t * reward
            t, done = t + 1, terminated or truncated
    return totals


def assert_mean(samples, expected):
    assert abs(samples.mean() - expected) < 4 * samples.std() / len(samples) ** 0.5


@dtype_by_default("float64")
@pytest.mark.parametrize("name", OPTIMA)
def test_optimal_values(name, dtype):
    found = [solved(dtype)[name, gamma][0] for gamma in (1.0, 0.99)]
    assert_allclose(found, OPTIMA[name], rtol=0, atol=1e-9 if dtype == np.float64 else 1e-5)


@pytest.mark.parametrize("name", TIME_LIMITED)
def test_time_limited_values(name, dtype):
    env = gym.make(name)
    mdp = jaxdp.from_gymnasium(env)
    solution = jax.device_get(jaxdp.backward_induction(mdp, horizon=env.spec.max_episode_steps))
    predicted = np.dot(mdp.start, solution.value[0])
    assert_allclose(predicted, TIME_LIMITED[name], rtol=0, atol=1e-9 if dtype == np.float64 else 1e-5)
    if dtype == np.float32 and name == "FrozenLake-v1":
        assert_mean(returns(env, lambda t, s: solution.policy[t, s], 500), predicted)


@pytest.mark.parametrize(
    ("name", "gamma"),
    [("FrozenLake-v1", 0.99), ("FrozenLake-v1", 1.0), pytest.param("Taxi-v4", 1.0, marks=pytest.mark.full)],
)
def test_policy_earns_its_value_in_the_environment(name, gamma):
    predicted, policy = solved(np.dtype("float32"))[name, gamma]
    env = gym.make(name, max_episode_steps=10_000)
    assert_mean(returns(env, lambda t, s: policy[s], 500, gamma), predicted)


def test_repeated_successors_keep_their_rewards():
    table = {0: {0: [(0.25, 0, 0, False), (0.25, 0, 3, False), (0.5, 0, 0, True)]}}
    mdp = jaxdp.from_gymnasium(SimpleNamespace(P=table))
    assert mdp.start is None
    # The value is 15 / 11, so it is the fixed point of one backup.
    assert_allclose(jaxdp.bellman_optimality(mdp, np.array([15 / 11, 0]), 0.9), [15 / 11, 0], rtol=1e-6)
    assert_array_equal(mdp._reward[0, 0], [0, 3, 0])


def test_missing_actions_are_unavailable():
    mdp = jaxdp.from_gymnasium(SimpleNamespace(P=[{1: [(1, 1, 0, False)]}, [[(1, None, 2, True)], []]]))
    assert_array_equal(mdp.mask[:2], [[False, True], [True, False]])


def test_harmless_wrappers_are_accepted():
    class Named(gym.Wrapper):
        name = "lake"

    assert jaxdp.from_gymnasium(Named(gym.wrappers.RecordEpisodeStatistics(gym.make("FrozenLake-v1"))))


@pytest.mark.parametrize("name", ["P", "initial_state_distrib"])
def test_a_wrapper_with_its_own_table_or_start(name):
    inner = gym.Wrapper(gym.make("FrozenLake-v1"))
    env, own = gym.wrappers.TimeLimit(inner, 10), copy.deepcopy(getattr(inner.unwrapped, name))
    setattr(inner, name, own)
    assert jaxdp.from_gymnasium(env).start[0] == 1
    if name == "P":
        own[0][0] = [(1.0, 0, 7.0, False)]
    else:
        own[:2] = 0, 1
    with pytest.raises(ValueError, match=f"Wrapper has its own `{name}`"):
        jaxdp.from_gymnasium(env)
    setattr(env.unwrapped, name, own)
    mdp = jaxdp.from_gymnasium(env.unwrapped)
    assert (mdp.R[0, 0], mdp.start[1]) == ((7, 0) if name == "P" else (0, 1))


def test_a_step_patched_onto_a_wrapper_is_refused():
    env = gym.make("FrozenLake-v1")
    env.step = lambda action: (0, 1.0, True, False, {})
    with pytest.raises(ValueError, match="may change"):
        jaxdp.from_gymnasium(env)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Blackjack-v1"), "BlackjackEnv has no transition table"),
        (lambda: gym.make_vec("FrozenLake-v1", 2), "pass a single one"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs), "TransformReward"),
        (lambda: gym.wrappers.StickyAction(gym.make("FrozenLake-v1"), 0.5), "StickyAction"),
        (lambda: gym.wrappers.FlattenObservation(gym.make("FrozenLake-v1")), "env.unwrapped"),
        (lambda: SimpleNamespace(P={0: {0: [(1, 1, 0, False)]}}), "leads to 1"),
        (lambda: SimpleNamespace(P={0: {0: [(1, 0, 0)]}}), "must be a list of"),
        (lambda: SimpleNamespace(P={"a": {}}), "from_transitions"),
        (lambda: SimpleNamespace(P={}), "no transitions"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_gymnasium(make())
