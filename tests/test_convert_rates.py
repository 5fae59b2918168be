"""Models in continuous time, against their own equations, which have no clock in them."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp
from tests import reference
from tests.models import dtype_by_default

RNG = np.random.default_rng(0)
RATES, REWARD = RNG.exponential(size=(4, 2, 4)) * np.array([1, 30, 0.1, 2])[:, None, None], RNG.normal(size=(4, 2))


def every_policy(rates):
    """The generator and the reward rate of each."""
    for policy in itertools.product(range(2), repeat=4):
        jumps = rates[range(4), policy] * (1 - np.eye(4))
        yield jumps - np.diag(jumps.sum(1)), REWARD[range(4), policy]


def discounted(rates, rho):
    return np.max([np.linalg.solve(rho * np.eye(4) - G, r) for G, r in every_policy(rates)], 0)


@dtype_by_default("float32")
def test_values_and_gains_per_unit_of_time(dtype):
    mdp, clock = jaxdp.from_rates(np.where(np.eye(4)[:, None], np.nan, RATES), REWARD)
    accuracy = 1e-4 if dtype == np.float32 else 1e-10
    assert_allclose(mdp.R, REWARD, rtol=1e-7)
    assert_allclose(jaxdp.solve(mdp, clock / (clock + 0.05)).value / (clock + 0.05), discounted(RATES, 0.05), accuracy)
    gain = max(np.linalg.lstsq(np.r_[G.T, np.ones((1, 4))], np.eye(5)[4])[0] @ r for G, r in every_policy(RATES))
    assert_allclose(jaxdp.solve_average(mdp).gain, gain, accuracy)


@dtype_by_default("float64")
def test_derivatives_pass_through_the_clock(dtype):
    def value(rates):
        mdp, clock = jaxdp.from_rates(rates, REWARD)
        return jaxdp.backward_induction(mdp, clock / (clock + 20), horizon=300).value[0, 0] / (clock + 20)

    slope = jax.jit(jax.grad(value))
    exact = reference.derivative(lambda x: discounted(x.reshape(RATES.shape), 20)[0], RATES.ravel())
    assert_allclose(slope(RATES).ravel(), exact, atol=1e-7 if dtype == np.float32 else 1e-11)
    assert np.isnan(slope(np.where(RATES == RATES[0, 0, 1], -1, RATES))).any()


def test_rows_that_are_ignored_do_not_set_the_clock():
    rates = [[[-2, 2], [0, 1e9], [np.nan, -1]], [[np.inf, 0]] * 3]
    mdp, clock = jaxdp.from_rates(rates, [[1, -np.inf, 1], [0] * 3], mask=[[1, 1, 0], [1] * 3], terminal=[0, 1])
    assert clock == 2 and mdp.P[0, 0].tolist() == [0, 1]
    assert jaxdp.from_rates([[[0]]], [[1]])[1] == 1


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ([[[0, 1]], [[-3, 3]]], r"rates\[1, 0, 0\] is -3"),
        ([[[0, np.inf]], [[1, 0]]], r"rates\[0, 0, 1\] is inf"),
        ([[0, 1], [1, 0]], r"rates\[:, None, :\]"),
        (np.ones((2, 2, 2)), "reward_rate must have shape"),
    ],
)
def test_bad_rates_are_refused(rates, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_rates(rates, [[1], [0]])
