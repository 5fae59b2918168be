"""At a discount of 1, cycles with rewards of both signs, which the graph cannot judge.

Such a cycle may gain too little to show beside the values, as when a large payoff waits at the exit. But replacing
rewards by advantages changes no cycle's gain, and leaves nothing large. So one more run of policy iteration solves the
problem that pays each action its advantage, less its own rounding, and may stop anywhere.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp import plan
from jaxdp.criteria.rare_moves import Staying
from jaxdp.methods.rounds import Round, Task
from jaxdp.methods.sharpening import Turn
from jaxdp.models.policy import as_weights, policy_mean
from jaxdp.numerics.arrays import maxima, roundoff, with_column


class Notes(NamedTuple):
    """What the solution leaves for judging cycles."""

    surplus: Array
    """The advantage beyond all rounding, or -inf for an action on no cycle of mixed signs."""
    allowance: Array
    """The gain that counts as 0."""
    claims: tuple[Staying, Staying]
    """The free actions, and those on mixed cycles, that seemed to change no value."""

    @classmethod
    def blank(cls, R: Array) -> "Notes":
        nothing = Staying(jnp.zeros(R.shape, bool), jnp.zeros_like(R[:, 0]))
        return cls(jnp.zeros_like(R), jnp.zeros_like(R), (nothing, nothing))


def _level(result: Round, unit: Array) -> Array:
    """The values, as places that are not negative."""
    return (result.values.high + result.found.largest_value) / jnp.where(unit > 0, unit, 1)


def _unseen(result: Round) -> Array:
    """A gain for which improvement surely changes to a free move, with its tie on both sides."""
    return 4 * plan.free_tie(roundoff(result.residual.dtype)) * result.found.largest_value


def note(R: Array, free: Array, mixed: Array, solved: Round) -> Notes:
    u, largest_value = roundoff(R.dtype), solved.found.largest_value
    advantage, rounding, size = (x[:, :-1] for x in solved.found[:3])
    reward = jnp.where(mixed, jnp.abs(R), 0)
    # A shaped reward is a difference of potentials, and carries their rounding. They can be as large as the values,
    # but may explain only a small share of the state's own rewards. One that mostly goes as a loss is a penalty.
    own = jnp.where(advantage >= -reward / 2, reward, 0).max(1, keepdims=True)
    shaping = jnp.where(reward > 0, jnp.minimum(plan.FAIR_BET * u * largest_value, plan.shaping_share(u) * own), 0)
    allowance = plan.NO_GAIN * u * size + shaping
    # Repeating an action that loses on the whole gains nothing, so it matters only if it is the policy's.
    matters = (advantage + rounding >= 0) | (as_weights(solved.policy, R) > 0)
    # A move by one place, so by less than two units, is within `bounds.value_rounding`.
    staying = Staying(free & (size <= _unseen(solved)) & matters, _level(solved, 2 * u * largest_value))
    return Notes(jnp.where(mixed, advantage - rounding - allowance, -jnp.inf), allowance, (staying, staying))


def task(turn: Turn) -> Task:
    """The run that is unbounded if a cycle gains. It starts by stopping everywhere."""
    surplus = turn.notes.surplus
    stop = jnp.full_like(turn.task.policy, surplus.shape[1])
    active = turn.task.active & (surplus > 0).any()
    return turn.task.next(with_column(surplus, 0), stop, active)._replace(seeks_cycles=jnp.array(True))


def judge(turn: Turn, result: Round) -> Turn:
    """The estimate is unbounded if that run closed a cycle, and has no bound if it could not finish."""
    notes, estimate, active = turn.notes, turn.estimate, turn.task.active
    advantage, own_noise, size = (x[:, :-1] for x in (result.found.advantage, result.found.noise, result.found.size))
    noise = plan.NO_GAIN * maxima(policy_mean(result.found.noise, result.policy))[0] + _unseen(result)
    unsettled = active & (~(advantage <= notes.allowance + plan.NEAR_ROUNDING * own_noise + noise)).any()
    quiet = active & (notes.surplus > -jnp.inf) & (jnp.maximum(size - jnp.abs(notes.surplus), notes.allowance) <= noise)
    claims = notes.claims[0], Staying(quiet, _level(result, plan.RARE_JUMP * noise))
    bound, unbounded = jnp.where(unsettled, jnp.inf, estimate.bound), estimate.unbounded | result.progress.unbounded
    return turn._replace(
        estimate=estimate._replace(bound=bound, unbounded=unbounded), notes=notes._replace(claims=claims)
    )
