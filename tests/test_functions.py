"""A model is what its user built: its function's globals, its compiled programs, and every route to a copy."""

import copy
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import sparse

import jaxdp
from tests.exact import Exact, distance
from tests.models import KINDS, A, S, awkward, build

SETTING = {}


def by_key(params):
    return params[SETTING["value"]]


def by_power(params):
    return params["high"] ** SETTING["value"]


def by_inner_jit(params):
    return jax.jit(lambda x: (x * SETTING["value"]).sum())(params["high"])


def by_loop(params):
    return lax.fori_loop(0, SETTING["value"], lambda _, x: x * params["high"], 1.0)


def by_zero(params):
    return jnp.copysign(params["low"], SETTING["value"] * params["low"])


def by_order(params):
    first, second = (params[name] for name in SETTING["value"])
    return first / second


# Each reward has two settings of a global, and what it then is.
REWARDS = {
    by_key: [("low", 1), ("high", 2)],
    by_power: [(-1, 0.5), (-2, 0.25)],
    by_inner_jit: [(np.float32([1, 2]), 6), (np.float32([1, 3]), 8)],
    by_loop: [(2, 4), (3, 8)],
    by_zero: [(0.0, 1), (-0.0, -1)],
    by_order: [(("low", "high"), 0.5), (("high", "low"), 2)],
}
PARAMS = {"low": 1.0, "high": 2.0}


def paying(reward, params, s, a, e):
    return s, 1.0, reward(params)


def moving(reward, params, v):
    chance = (reward(params) + 2) / 16
    return (chance * v[0] + (1 - chance) * v[1]) * jnp.ones((2, 1))


def model(kind, reward, params=PARAMS):
    if kind == "event":
        return jaxdp.EventMDP(functools.partial(paying, reward), params, n_states=1, n_actions=1, n_events=1)
    return jaxdp.OperatorMDP(functools.partial(moving, reward), params, [[-2], [-2]])


def measured(mdp):
    """The reward that a model was built with."""
    return jaxdp.action_values(mdp, np.array([32, 0])[-mdp.n_states :], 0.5)[0, 0]


@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize("kind", ["event", "operator"])
def test_a_model_keeps_what_its_function_read(kind, reward):
    models, pickles = [], []
    for SETTING["value"], _ in REWARDS[reward]:
        models.append(model(kind, reward))
        pickles.append(pickle.dumps(models[-1]))
    SETTING.clear()
    for mdp, pickled, (_, expected) in zip(models, pickles, REWARDS[reward], strict=True):
        loaded = pickle.loads(pickled)
        assert jax.tree.structure(loaded) == jax.tree.structure(mdp)
        for same in (mdp, loaded, copy.deepcopy(mdp), mdp.replace(start=0), mdp.replace(params=PARAMS)):
            assert measured(same) == expected


def test_solves_follow_a_changed_global():
    for SETTING["value"], expected in (("low", 10), ("high", 20)):
        assert jaxdp.solve(model("event", by_key), 0.9).value[0] == pytest.approx(expected)


def test_a_pickle_keeps_its_values_in_another_process(tmp_path):
    SETTING["value"] = 3
    (tmp_path / "models").write_bytes(pickle.dumps([model("event", by_loop), jaxdp.problems.savings()]))
    script = (
        "import pickle, sys, jaxdp; loop, savings = pickle.load(open(sys.argv[1], 'rb')); "
        "print(float(loop.R[0, 0]), float(jaxdp.bellman_optimality(savings, savings.R[:, 0], 0.5)[7]))"
    )
    command = [sys.executable, "-c", script, tmp_path / "models"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    savings = jaxdp.problems.savings()
    expected = [8, jaxdp.bellman_optimality(savings, savings.R[:, 0], 0.5)[7]]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, rtol=1e-6)


def test_an_array_that_changes_later_does_not_change_the_model():
    SETTING["value"] = np.float32([1, 2])
    mdp = model("event", by_inner_jit)
    SETTING["value"][1] = 5
    assert (measured(mdp), measured(model("event", by_inner_jit))) == (6, 12)


@pytest.mark.parametrize("custom", [jax.custom_jvp, jax.custom_vjp])
def test_a_derivative_rule_is_part_of_the_function(custom):
    def with_slope():
        same = custom(lambda x: x)
        if custom is jax.custom_jvp:
            same.defjvp(lambda x, dx: (same(*x), SETTING["value"] * dx[0]))
        else:
            same.defvjp(lambda x: (x, None), lambda _, dy: (SETTING["value"] * dy,))
        return model("event", lambda params: same(params["low"]))

    models = []
    for SETTING["value"] in (3.0, 5.0, 3.0):
        models.append(with_slope())
    SETTING.clear()
    slope = jax.jit(jax.grad(measured))
    assert [slope(mdp).params["low"] for mdp in models] == [3, 5, 3]
    assert jax.tree.structure(models[0]) == jax.tree.structure(models[2])


@pytest.mark.parametrize("kind", ["event", "operator"])
def test_equal_functions_share_one_program(kind, caplog):
    def fresh(params=PARAMS):
        table = np.float32([1, 2])
        return model(kind, lambda p: jax.nn.softplus(jax.jit(lambda x: (x * table).sum())(p["low"])), params)

    first = fresh()
    measured(first)
    with jax.log_compiles():
        for _ in range(30):
            assert measured(fresh()) == pytest.approx(np.logaddexp(0, 3), rel=1e-5)
    assert not [record for record in caplog.records if "ompil" in record.message]
    assert jax.tree.structure(fresh(jax.tree.map(np.float32, PARAMS))) == jax.tree.structure(first)


def test_parameters_of_another_dtype_trace_the_function_again(x64):
    SETTING["value"] = -1
    narrow = model("event", by_power, {"high": np.float32(3)})
    wide = jax.tree.map(lambda x: x.astype(float), narrow)
    assert narrow.dtype == np.float32
    assert wide.R[0, 0] == narrow.replace(params={"high": 3.0}).R[0, 0] == 1 / 3
    SETTING["value"] = -2
    with pytest.raises(ValueError, match="has changed since the model was built"):
        narrow.replace(params={"high": 3.0})
    assert narrow.replace(step=narrow.step, params={"high": 3.0}).R[0, 0] == pytest.approx(1 / 9)


def test_functions_that_agree_for_one_shape_only():
    def first(params, s, a, e):
        return s, 1.0, 3 * params[0]

    def last(params, s, a, e):
        return s, 1.0, 3 * params[len(params) - 1]

    @jax.jit
    def longer(mdp):
        return mdp.replace(params=np.float32([1, 2])).R[0, 0]

    build = functools.partial(jaxdp.EventMDP, params=np.ones(1), n_states=1, n_actions=1, n_events=1)
    assert [longer(build(step)) for step in (first, last)] == [3, 6]
    # These two have met, so either may be the other's copy out of a cache.
    same = jax.jit(lambda mdp: mdp)
    copies = [same(build(step)) for step in (first, last)]
    with pytest.raises(ValueError, match="Pass the function that is meant"):
        copies[1].replace(params=np.float32([1, 2]))


def test_a_function_with_a_callback_is_traced_again():
    def reward(p):
        return p * jax.pure_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), np.float32))

    assert model("event", reward, 1).replace(params=1.5).R[0, 0] == 3


def test_a_deleted_array_harms_no_model():
    for _ in range(2):
        SETTING["value"] = jnp.array([1.0, 2.0])
        mdp = model("event", by_inner_jit)
        SETTING["value"].delete()
        assert measured(mdp) == 6


@pytest.mark.parametrize("kind", ["event", "operator"])
def test_an_equinox_module_as_params(kind):
    equinox = pytest.importorskip("equinox")
    network = equinox.nn.MLP(1, "scalar", 4, 1, activation=jnp.tanh, key=jax.random.key(0))

    def output(network):
        return network(jnp.ones(1))

    mdp = model(kind, output, network)
    assert measured(mdp) == pytest.approx(float(output(mdp.params)), abs=1e-6)
    found = equinox.filter_jit(equinox.filter_grad(lambda network: measured(mdp.replace(params=network))))(network)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, equinox.filter_grad(output)(network))), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def routes(kind, arrays):
    """The same model, made in every way that gives its kind."""
    mdp, other = build(kind, arrays), build(kind, awkward(1).astype(np.float32))
    names = {"dense": ["P"], "sparse": ["next_state", "prob"]}.get(kind, ["params"])
    changes = {name: getattr(mdp, name) for name in (*names, "R", "mask", "terminal")}
    yield mdp
    yield other.replace(**changes)
    yield _replaced(other, changes)
    yield _built(kind, arrays)
    yield jax.tree.map(lambda x, y: jnp.stack([x, y])[1], other, mdp)
    yield pickle.loads(pickle.dumps(mdp))
    yield jaxdp.to_dense(mdp)
    yield _densified(mdp)


def converted(arrays):
    """The same model from each format, in the one structure for which `solve` is compiled."""
    P, live = np.nan_to_num(arrays.dense()), arrays.mask & ~arrays.terminal[:, None]
    R, keywords = np.nan_to_num(arrays.R), {"mask": arrays.mask, "terminal": arrays.terminal}
    yield jaxdp.from_toolbox(P.transpose(1, 0, 2), R, **keywords)
    yield jaxdp.from_scipy(sparse.csr_array(P.reshape(S * A, S)), R, **keywords)
    yield jaxdp.to_sparse(build("operator", arrays))
    if live.any(0).all():
        rows = [(s, a, t, P[s, a, t], R[s, a]) for s, a in np.argwhere(live) for t in range(S)]
        yield jaxdp.from_transitions(rows, terminal=np.flatnonzero(arrays.terminal))[0]


_replaced = jax.jit(lambda mdp, changes: mdp.replace(**changes))
_built = jax.jit(build, static_argnums=0)
_densified = jax.jit(jaxdp.to_dense)


@pytest.mark.full
def test_every_route_to_a_model_gives_one_answer():
    inside = jax.jit(lambda kind, arrays: jaxdp.solve(build(kind, arrays), 0.875), static_argnums=0)
    for seed in range(6):
        arrays = awkward(seed).astype(np.float32)
        values = Exact(arrays.dense(), arrays.R, arrays.mask, arrays.terminal, 0.875).optimum()
        tables = [jaxdp.to_dense(mdp) for mdp in converted(arrays)]
        models = [jaxdp.MDP(mdp.P, mdp.R, mask=arrays.mask, terminal=arrays.terminal) for mdp in tables]
        models += [mdp for kind in KINDS for mdp in routes(kind, arrays)]
        solutions = [inside(kind, arrays) for kind in KINDS] + [jaxdp.solve(mdp, 0.875) for mdp in models]
        for route, solution in enumerate(solutions):
            assert solution.converged, (seed, route)
            # A converter may round each probability and mean reward once more.
            assert distance(solution.value, values) <= 2 * float(solution.error_bound), (seed, route)


SIZES = {"n_states": 2, "n_actions": 1, "n_events": 1}
AXES = {"states": jaxdp.Space(x=2), "actions": jaxdp.Space(a=1)}
# Each reads `number(params)`. Where that is 1, it stays in its state and pays 1.
USING = {
    "EventMDP": lambda number, params: jaxdp.EventMDP(lambda p, s, a, e: (s, 1.0, number(p)), params, **SIZES),
    "GridMDP": lambda number, params: jaxdp.GridMDP(lambda p, state, _: (state, number(p)), params, **AXES),
    "OperatorMDP": lambda number, params: jaxdp.OperatorMDP(
        lambda p, v: jnp.where(number(p) > 0.5, v, v[::-1])[:, None], params, np.ones((2, 1))
    ),
}


@pytest.mark.parametrize("kind", USING)
def test_a_draw_is_not_taken_for_a_sure_thing(kind):
    def build(key):
        return USING[kind](jax.random.uniform, key)

    for call in (build, jax.jit(build), lambda key: USING[kind](lambda _: jax.random.uniform(key), None)):
        with pytest.raises(ValueError, match=r"random key.*events.*params"):
            call(jax.random.key(0))


@pytest.mark.parametrize("kind", USING)
def test_a_draw_that_is_unused_or_made_beforehand_is_accepted(kind):
    observed = jax.jit(lambda x: (x, x + jax.random.normal(jax.random.key(0))))

    @jax.jit
    def beforehand(key):
        drawn = 1.0 * jax.random.randint(key, (), 1, 2)
        return USING[kind](lambda _: drawn, None)

    for mdp in (USING[kind](lambda x: observed(x)[0], 1.0), beforehand(jax.random.key(0))):
        np.testing.assert_allclose(jaxdp.solve(mdp, 0.5).value, 2, rtol=1e-6)
