"""A row may miss 1 by float32's rounding, and by no more: the rest could be a chance of ending."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp
from jaxdp import problems
from tests.models import KINDS, Arrays, build

SURVIVAL = 0.99991


def one_state(mass, dtype, n_outcomes=1):
    prob, flags = jnp.full((1, 1, n_outcomes), mass / n_outcomes, dtype), np.ones((1, 1), bool)
    return Arrays(np.zeros(prob.shape, np.int32), prob, np.ones((1, 1), dtype), flags, ~flags[0])


def backed_up(mdp):
    return jaxdp.bellman_optimality(mdp, jnp.ones(mdp.n_states), 0.5)


@pytest.mark.parametrize("kind", [*KINDS, "grid"])
def test_the_limit_is_the_same_traced_or_not(kind, dtype):
    traced = jax.jit(lambda mass: backed_up(build(kind, one_state(mass, dtype)))[0])
    for mass in (SURVIVAL, 1 - 3e-6, 1 + 3e-6):
        with pytest.raises(ValueError, match=f"to {mass}, not 1.*rounded.*divide the row by its sum") as error:
            build(kind, one_state(mass, dtype))
        assert ("a discount by state" in str(error.value)) == (mass < 1)
        assert np.isnan(traced(mass))
    for mass in (1 - 1.5e-6, 1 + 1.5e-6):
        assert_allclose([traced(mass), backed_up(build(kind, one_state(mass, dtype)))[0]], 1.5, rtol=2e-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jaxdp.MDP(0.99999 * np.eye(2000)[:, None], np.ones((2000, 1))),
        lambda: jaxdp.Markov([0.0], [[SURVIVAL]]),
        lambda: jaxdp.from_transitions([("alive", "eat", "alive", SURVIVAL, 1)]),
        lambda: jaxdp.from_step(lambda _, x, a, e: (x, SURVIVAL, 1.0, False), None, 0, n_actions=1, n_events=1),
        lambda: jaxdp.from_toolbox([[[SURVIVAL]]], [1]),
        lambda: problems.inventory(demand=[0.5, SURVIVAL - 0.5]),
    ],
    ids=["a wide table", "Markov", "from_transitions", "from_step", "from_toolbox", "a problem"],
)
def test_a_daily_chance_of_death_is_not_rounding(make):
    with pytest.raises(ValueError, match=r"to 0\.9999.*rounded.*a discount by state"):
        make()


def test_the_remedy_gives_the_mortal_value():
    value = jaxdp.solve(jaxdp.MDP([[[1]]], [[1]]), 0.9999 * np.array([SURVIVAL])[:, None]).value[0]
    assert_allclose(value, 1 / (1 - 0.9999 * SURVIVAL), rtol=1e-5)


@pytest.mark.parametrize("n", [3, 60, 2000])
def test_rounded_rows_are_accepted(n, dtype):
    rng = np.random.default_rng(n)
    logits, weights = rng.normal(size=(n, n)).astype("f"), np.asfortranarray(rng.random((n, n), "f"))
    rows = [jax.nn.softmax(5 * logits), np.full((n, n), 1 / n, "f"), weights / weights.sum(1, keepdims=True)]
    P, R = np.stack(rows, 1).astype(dtype), np.ones((n, 3), dtype)
    next_state = np.broadcast_to(np.arange(n), P.shape)
    for make in (jaxdp.MDP, lambda P, R: jaxdp.SparseMDP(next_state, P, R)):
        assert_allclose(backed_up(make(P, R)), 1.5, rtol=1e-5)
        assert_allclose(jax.jit(lambda P, make=make: backed_up(make(P, R)))(P), 1.5, rtol=1e-5)


def test_a_long_row_is_accepted_in_a_stack_too():
    """A product with ones would lose each of these small entries."""
    row = np.r_[1 - 3999 * 2.9e-8, np.full(3999, 2.9e-8)].astype("f")
    mdp = jaxdp.MDP(np.broadcast_to(row, (4000, 1, 4000)), np.ones((4000, 1)))
    assert_allclose(jaxdp.backward_induction([mdp], horizon=1).value[0], 1)


def test_merging_many_outcomes_keeps_a_row_valid():
    assert_allclose(jaxdp.to_dense(build("sparse", one_state(1, np.float32, 3000))).P, 1, rtol=1e-6)
    assert jaxdp.to_sparse(jaxdp.MDP(0.999995 * np.eye(600)[:, None], np.ones((600, 1)))).prob.min() == 1
    assert np.isnan(jax.jit(lambda mass: backed_up(jaxdp.to_dense(build("sparse", one_state(mass, np.float32)))))(0.9))


def test_keeping_rows_valid_takes_no_second_table():
    mdp = jax.device_put(problems.garnet(0, 1000, 4), jax.devices("cpu")[0])
    memory = jax.jit(jaxdp.to_dense).lower(mdp).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 10


@pytest.mark.parametrize(
    ("make", "parameter"),
    [
        (lambda rate: problems.car_rental(25, 0, requests=(rate, rate), returns=(rate, 2)), 18.0),
        (lambda p: problems.access_control(150, p_free=p), 0.3),
        (lambda p: problems.inventory(3, jnp.full(1500, p)), 1 / 1500),
        (lambda mean: problems.perishable(max_demand=400, mean_demand=mean), 30.0),
        (lambda rho: jaxdp.MDP(jaxdp.rouwenhorst(60, rho, 1).transition[:, None], np.ones((60, 1))), 0.9),
    ],
    ids=["car_rental", "access_control", "inventory", "perishable", "rouwenhorst"],
)
def test_problems_that_are_traced_in_float32_are_valid(make, parameter):
    assert_allclose(jax.jit(lambda x: backed_up(make(x)))(parameter), backed_up(make(parameter)), rtol=1e-3, atol=1e-3)


def test_a_policy_and_a_start_may_be_typed_with_four_decimals():
    mdp = jaxdp.MDP(np.ones((3, 3, 3)) / 3, np.ones((3, 3)), start=[0.3333, 0.3333, 0.33335])
    assert_allclose(jaxdp.bellman_expectation(mdp, [[0.3333, 0.3333, 0.33335]] * 3, np.ones(3), 0.5), 1.5, rtol=1e-6)
