"""The Bellman residual to the accuracy of its own terms, with a bound on its rounding.

Values are a high and a low part, and the advantage is taken as

    R + gamma * E[v(s') - v(s)] - (1 - gamma) * v(s) - gain,

so rounding is relative to one step's reward and change in value, not to the value.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdp.models.policy import Policy
from jaxdp.numerics.arrays import extremes, largest, roundoff, two_sum
from jaxdp.solvers.episodic import with_stop
from jaxdp.solvers.problem import Problem
from jaxdp.solvers.rules import Rule


class Values(NamedTuple):
    high: Float[Array, " S"]
    low: Float[Array, " S"]
    gain: Array

    def plus(self, centred: Array, gain: Array) -> "Values":
        high, lost = two_sum(self.high, centred)
        return Values(*two_sum(high, self.low + lost), self.gain + gain)

    def rebased(self, leak: Array, active: Array) -> "Values":
        """The same values with the one nearest 0 as their offset, so that the offset swamps none of them."""
        low, high = extremes(self.high)
        gain = jnp.where(active, jnp.clip(0, self.gain + leak * low, self.gain + leak * high), self.gain)
        return self.plus(jnp.where(active, (self.gain - gain) / leak, 0), 0 * gain)._replace(gain=gain)


class Advantages(NamedTuple):
    advantage: Float[Array, "S A"]
    rounding: Float[Array, "S A"]
    """A bound on its error."""
    noise: Float[Array, "S A"]
    """The likely size of its error."""
    spread: Float[Array, "S A"]
    """The mean size of the change in value."""


def advantages(problem: Problem, R: Array, reward_error: Array | None, v: Values) -> Advantages:
    """The advantages of `v` for rewards `R`, which may have a column for "stop"."""
    prepared, u = problem.prepared, roundoff(R.dtype)
    drift, spread, error = (jnp.where(prepared.live, x, 0) for x in prepared.model._differences(v.high, v.low))
    change = problem.gamma * drift - (problem.leak * v.high + v.gain + problem.leak * v.low)[:, None]
    size = spread + (problem.leak * jnp.abs(v.high) + jnp.abs(v.gain))[:, None]
    if R.shape != drift.shape:
        change, size = with_stop(change, -v.high), with_stop(size, jnp.abs(v.high))
        spread, error = with_stop(spread, 0), with_stop(error, 0)
    advantage = R + change
    size += jnp.where(R == -jnp.inf, 0, jnp.abs(R))
    rounding = error + 5 * u * size + (0 if reward_error is None else reward_error)
    return Advantages(advantage, rounding, 2 * u * size + 16 * u * u * largest(v.high), spread)


def envelope(rule: Rule, found: Advantages, policy: Policy) -> Float[Array, " S"]:
    """A bound on the exact residual in each state, both of the rule and of the policy."""
    above = rule.value(found.advantage + found.rounding, policy)
    below = rule.earned(found.advantage - found.rounding, policy)
    return jnp.maximum(above, -below) + rule.rounding(found.advantage, above)
