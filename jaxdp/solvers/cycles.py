"""At a discount of 1, the cycles that neither the graph nor the first pass of Newton steps can judge.

A cycle with rewards of both signs may gain too little to show beside the values, as when a large payoff waits at the
exit. But replacing rewards by advantages changes no cycle's gain, and leaves nothing large. So one more pass solves
the problem that pays each action its advantage, less its own rounding, and may stop anywhere.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.graph import fixed_point
from jaxdp.models.policy import as_weights, policy_mean
from jaxdp.numerics.arrays import largest, roundoff
from jaxdp.solvers.episodic import Ending, with_stop
from jaxdp.solvers.newton import Pass, Round
from jaxdp.solvers.problem import Estimate, Problem

# In units of roundoff times a step's reward and change in value, the gain that counts as 0. It leaves a margin
# over the rounding of the rewards, of the probabilities and of the search itself.
_NO_GAIN = 32


class Staying(NamedTuple):
    """Actions that were taken to move by at most one place, because nothing else showed."""

    pairs: Array
    place: Array


class Cycles(NamedTuple):
    """What the passes leave for judging cycles."""

    surplus: Array
    """The advantage beyond all rounding, or -inf for an action on no cycle of mixed signs."""
    allowance: Array
    idling: Staying
    circling: Staying

    @classmethod
    def blank(cls, R: Array) -> "Cycles":
        nothing = Staying(jnp.zeros(R.shape, bool), jnp.zeros_like(R[:, 0]))
        return cls(jnp.zeros_like(R), jnp.zeros_like(R), nothing, nothing)


def _level(result: Round, unit: Array) -> Array:
    values = result.values.high
    return (values - values.min()) / jnp.where(unit > 0, unit, 1)


def _unseen(result: Round) -> Array:
    """The gain for which a Newton step does not change to a free move."""
    return 4 * roundoff(result.residual.dtype) ** 1.5 * largest(result.values.high)


def note(problem: Problem, ending: Ending, first: Round) -> Cycles:
    assert ending.idle is not None and ending.mixed is not None
    R, u = problem.prepared.R, roundoff(first.residual.dtype)
    advantage, rounding, _, spread = (x[:, :-1] for x in first.found)
    size, reward = largest(first.values.high), jnp.where(ending.mixed, jnp.abs(R), 0)
    # A shaped reward is a difference of potentials, and carries their rounding. They can be as large as the values,
    # but may cost the state's own rewards, penalties aside, no more than the last third of their digits.
    own = jnp.where(advantage >= -reward / 2, reward, 0).max(1, keepdims=True)
    shaping = jnp.where(reward > 0, jnp.minimum(4 * u * size, u**0.7 * own), 0)
    allowance = _NO_GAIN * u * (reward + spread) + shaping
    surplus = jnp.where(ending.mixed, advantage - rounding - allowance, -jnp.inf)
    # Two such units are within the least bound, that of `final_rounding`.
    level = _level(first, 2 * u * size)
    # Repeating an action that loses on the whole gains nothing, so it matters only if it is the policy's.
    matters = (advantage + rounding >= 0) | (as_weights(first.policy, R) > 0)
    idling = Staying(ending.idle & (spread <= _unseen(first)) & matters, level)
    return Cycles.blank(R)._replace(surplus=surplus, allowance=allowance, idling=idling)


def search(cycles: Cycles, task: Pass, active: Array) -> Pass:
    """The pass that is unbounded if a cycle gains. It starts by stopping everywhere."""
    blank = jax.tree.map(jnp.zeros_like, task._replace(log=None))._replace(log=task.log)  # type: ignore[arg-type]
    stop = jnp.full_like(task.policy, cycles.surplus.shape[1])
    return blank._replace(R=with_stop(cycles.surplus, 0), policy=stop, active=active & (cycles.surplus > 0).any())


def judge(cycles: Cycles, estimate: Estimate, result: Round) -> tuple[Cycles, Estimate]:
    """The estimate is unbounded if the search closed a cycle, and has no bound if it could not finish."""
    advantage, _, own_noise, spread = (x[:, :-1] for x in result.found)
    noise = _NO_GAIN * policy_mean(result.found.noise, result.policy).max() + _unseen(result)
    settled = (advantage <= cycles.allowance + 4 * own_noise + noise).all()
    # A mean change within the noise hides one a thousand times as large only if that is rare.
    quiet = (cycles.surplus > -jnp.inf) & (jnp.maximum(spread, cycles.allowance) <= noise)
    bound, unbounded = jnp.where(settled, estimate.bound, jnp.inf), estimate.unbounded | result.unbounded
    circling = Staying(quiet, _level(result, 1024 * noise))
    return cycles._replace(circling=circling), estimate._replace(bound=bound, unbounded=unbounded)


def unless_left_rarely(problem: Problem, ending: Ending, cycles: Cycles | None, estimate: Estimate) -> Estimate:
    """Withdraws a verdict that rests on staying somewhere for ever, if there is a way out too unlikely to compute with.

    Any chance at all is taken in the end, but a CPU takes a subnormal one for 0, a graph search takes an
    operator's smallest for rounding, and a Newton step overlooks one of about the roundoff squared.
    The status is then `PRECISION`.
    """
    if ending.trapped is None or ending.region is None:
        return estimate
    prepared, rarely = problem.prepared, roundoff(estimate.centred.dtype) ** 0.5

    def is_broken(claim: Staying) -> Array:
        # Actions that are soon left for others cannot be repeated often enough for a rare move to count.
        lasting = fixed_point(
            lambda pairs: pairs & (prepared.chance(~pairs.any(1)) <= rarely), claim.pairs, claim.pairs.any()
        )
        return prepared.jumps(claim.place, lasting)

    claims = [Staying(ending.trapped, ending.region.astype(estimate.centred.dtype))]
    if cycles is not None:
        claims += [
            claim._replace(pairs=claim.pairs & ~estimate.unbounded) for claim in (cycles.idling, cycles.circling)
        ]
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *claims)
    leaves = lax.map(is_broken, stacked).any()
    return estimate._replace(unbounded=estimate.unbounded & ~leaves, bound=jnp.where(leaves, jnp.inf, estimate.bound))
