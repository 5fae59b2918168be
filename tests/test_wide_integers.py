"""Integers beyond 32 bits, which JAX would wrap round: amounts keep their size, and the rest are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp

BIG = 3_000_000_000
P = [[[0, 1]], [[0, 1]]]


def ending():
    return jaxdp.MDP(P, [[0], [0]], terminal=[False, True])


def going():
    return jaxdp.MDP(P, [[0], [0]])


# Each gives 0.9 times the second entry of the vector.
AMOUNTS = {
    "terminal_value": lambda x: jaxdp.solve(ending(), 0.9, terminal_value=x).value[0],
    "terminal_value in a backup": lambda x: jaxdp.action_values(ending(), [0, 0], 0.9, terminal_value=x)[0, 0],
    "final_value": lambda x: jaxdp.backward_induction(going(), 0.9, horizon=1, final_value=x).value[0, 0],
    "rewards": lambda x: jaxdp.backward_induction(going(), 0.9, horizon=2, rewards=[[[0], [0]], [[0], [x[1]]]]).value[
        0, 0
    ],
    "v": lambda x: jaxdp.bellman_optimality(going(), x, 0.9)[0],
    "R": lambda x: 0.9 * going().replace(R=np.reshape(x, (2, 1))).R[1, 0],
    "start_value": lambda x: jaxdp.start_value(going(), x, start=[0.1, 0.9]),
    "state_values": lambda x: jaxdp.state_values([x], [[0.1, 0.9]])[0],
    "beside a traced number": lambda x: jax.jit(lambda zero: jaxdp.bellman_optimality(going(), [zero, x[1]], 0.9)[0])(
        0
    ),
}


@pytest.mark.parametrize("name", AMOUNTS)
@pytest.mark.parametrize("vector", [[0, BIG], np.array([0, -BIG]), np.array([0, 2**63], np.uint64)], ids=str)
def test_an_amount_keeps_its_size(name, vector):
    assert_allclose(AMOUNTS[name](vector), 0.9 * float(vector[1]), rtol=1e-6)


def test_the_error_of_large_values_is_not_hidden():
    assert jaxdp.error_bound(going(), [2**32, 2**32], 0.5) >= 2.0**32


def pays(prices, s, a, e):
    return s, 1.0, 1.0 * prices[1]


def paying(prices):
    return jaxdp.EventMDP(pays, prices, n_states=1, n_actions=1, n_events=1)


def stays(_, state, action):
    return state, 1.0 * state, True


REFUSED = {
    "params": (lambda: paying(np.array([0, BIG])), "params holds integers from 0 to 3,000,000,000"),
    "a Python integer in params": (lambda: paying((0, BIG)), "do not fit in 32 bits"),
    "params of from_step": (lambda: jaxdp.from_step(stays, np.int64(BIG), 0, n_actions=1), "do not fit in 32 bits"),
    "first": (lambda: jaxdp.from_step(stays, None, BIG, n_actions=1), "field state holds integers"),
    "a field": (lambda: jaxdp.from_step(lambda _, x, a: (jnp.uint32(BIG), 0, 0), (), 0, n_actions=1), "but uint32"),
    "an axis": (lambda: jaxdp.Space(x=[0, BIG]), "finite in int32"),
    "a point": (lambda: jaxdp.Space(x=3).index({"x": 2**32 + 1}), "not in the space"),
    "an index": (lambda: jaxdp.Space(x=3).state(2**32 + 1), "out of the range"),
    "a found state": (lambda: jaxdp.from_step(stays, None, 1, n_actions=1)[1].index(2**32 + 1), "is not among"),
    "an action": (lambda: jaxdp.evaluate(going(), [0, 2**32], 0.9), "the actions are 0 to 0"),
    "a start": (lambda: going().replace(start=2**32), "the states are 0 to 1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_must_stay_an_integer_is_refused(name):
    call, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        call()


def test_the_remedies_work():
    assert paying(np.array([0.0, BIG])).R[0, 0] == float(BIG)
    with jax.enable_x64(True):
        assert paying(np.array([0, BIG + 1])).R[0, 0] == BIG + 1
        assert jaxdp.from_step(stays, None, BIG + 1, n_actions=1)[0].R[0, 0] == BIG + 1


def test_a_point_of_a_float_axis_may_be_given_as_an_integer():
    assert jaxdp.Space(x=[0.0, BIG]).index({"x": BIG}) == 1


def test_a_traced_limit_does_not_wrap(x64):
    solve = jax.jit(lambda most: jaxdp.value_iteration(jaxdp.problems.forest(), 0.9, max_iter=most))
    assert solve(jnp.int64(2**32 + 1)).converged
