"""What a discount of 1 needs: which states can idle, and policies that are sure to end or idle.

Policy iteration is sound at a discount of 1 if it stays among such policies (Bertsekas and Tsitsiklis, 1991).
Idling becomes one more action, "stop", which ends the episode for nothing. It is the last column of the
tables here.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.graph import fixed_point, reach, strides
from jaxdp.models.policy import as_weights, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import is_nonzero, is_subnormal, least_payment, pick, roundoff
from jaxdp.solvers.problem import Criterion, Problem
from jaxdp.solvers.rules import Best, Given


class Ending(NamedTuple):
    ended: Array
    """The states whose value is fixed at 0."""
    unbounded: Array
    idle: Array | None = None
    """Where stopping is a choice: the actions that pay nothing and can go on so for ever."""
    mixed: Array | None = None
    """The actions that may lie on a cycle with rewards of both signs."""
    trapped: Array | None = None
    """The actions that were found never to leave their `region`."""
    region: Array | None = None
    """An even number for each state."""


def with_stop(table: Array, stop: Array | float) -> Array:
    """The table with a column for "stop"."""
    return jnp.column_stack([table, jnp.broadcast_to(stop, table.shape[:1]).astype(table.dtype)])


def with_exact_signs(problem: Problem) -> Problem:
    """At a discount of 1, a mean reward that counts as 0 is exactly 0, and a subnormal one is not."""
    prepared = problem.prepared
    if problem.criterion is not Criterion.TOTAL:
        return problem
    R = prepared.R
    # Whatever the discount, so that a batch of discounts still shares its rewards.
    R = jnp.where(is_subnormal(R), jnp.copysign(least_payment(R.dtype), R), R)
    error = jax.tree.map(lambda error: jnp.where(problem.episodic & (R == 0), 0, error), prepared.reward_error)
    return dataclasses.replace(problem, prepared=prepared._replace(R=R, reward_error=error))


def _endless(prepared: Prepared, allowed: Array, wanted: Array) -> Array:
    """The largest set of `allowed` pairs that lead only to states that have one, or none unless one is `wanted`."""

    def keep_inside(pairs: Array) -> Array:
        pairs &= prepared.chance(~pairs.any(1)) == 0
        return pairs & (pairs & wanted).any()

    return fixed_point(keep_inside, allowed, allowed.any())


def _recurring(prepared: Prepared, allowed: Array, wanted: Array) -> Array:
    """The largest set of `allowed` pairs with which a `wanted` one is sure to be taken again and again.

    It is empty unless an end component of allowed pairs holds a wanted one.
    """

    def prune(pairs: Array) -> Array:
        pairs = _endless(prepared, pairs, wanted)
        seed = (pairs & wanted).any(1)
        leads_there = fixed_point(
            lambda states: states | (pairs & (prepared.chance(states) > 0)).any(1), seed, (pairs.any(1) & ~seed).any()
        )
        return pairs & leads_there[:, None]

    return fixed_point(prune, allowed, allowed.any())


def find_endings(problem: Problem) -> Ending:
    """Finds where episodes can end. For a discount below 1 that is just the terminal states."""
    prepared, rule, active = problem.prepared, problem.rule, problem.episodic
    if problem.criterion is not Criterion.TOTAL:
        return Ending(prepared.terminal, jnp.array(False))
    R, live = prepared.R, prepared.live & active
    free, pays, costs = live & (R == 0), live & (R > 0), live & (R < 0)
    if isinstance(rule, Best):
        # A cycle that pays and never costs earns without limit, however rarely it pays.
        searches = jnp.stack([free, free | pays, live & costs.any()]), jnp.stack([free, pays, pays])
        idle, earning, mixed = lax.map(lambda pairs: _recurring(prepared, *pairs), searches)
        return Ending(prepared.terminal, earning.any(), idle, mixed, earning, 2 * earning.any(1).astype(jnp.int32))
    if isinstance(rule, Given):
        policy = rule.given
        used = is_nonzero(as_weights(policy, R))
        size = policy_mean(jnp.where(live, jnp.abs(R), 0), policy)
        cancels = (
            (used & pays).any(1) & (used & costs).any(1) & (jnp.abs(rule.value(R)) <= 4 * roundoff(R.dtype) * size)
        )
        quiet = cancels | ~(used & (pays | costs)).any(1)
    else:
        # Any choice earns entropy, so only a state with one action can idle.
        policy, used = prepared.live.astype(R.dtype), live
        quiet = (live.sum(1) == 1) & free.any(1)
    step = strides(problem.chain(policy, prepared.terminal))[0]
    ended = prepared.terminal | (active & ~reach(step, ~quiet | prepared.terminal, R.dtype, active))
    lost = active & ~reach(step, ended, R.dtype, active)
    trapped = used & (ended | lost)[:, None] & active
    if not isinstance(rule, Given):
        # Putting off the end at no cost earns entropy without limit.
        earning = _endless(prepared, (free | pays) & ~ended[:, None], live)
        lost |= earning.any(1)
        trapped |= earning
    return Ending(ended, lost.any(), None, None, trapped, jnp.where(lost, 4, jnp.where(ended, 0, 2)).astype(jnp.int32))


def make_proper(
    problem: Problem, proposed: Array, advantage: Array, allowed: Array, active: Array
) -> tuple[Array, Array]:
    """A policy that is sure to end and departs little from `proposed`, and whether there is one.

    States are joined to the ones that end, a layer at a time. When none can be, the loss of advantage that is
    tolerated goes up, so a tie or a gain that was only rounding is given up before a real gain.
    """
    prepared, dtype = problem.prepared, advantage.dtype
    tiny = float(jnp.finfo(dtype).tiny)
    is_stop = jnp.arange(advantage.shape[1])[None] == advantage.shape[1] - 1
    loss = jnp.maximum(pick(advantage, proposed)[:, None] - advantage, jnp.where(is_stop, tiny, 0))
    loss = jnp.where(allowed & (advantage > -jnp.inf), loss, jnp.inf)
    preference = 2 * as_weights(proposed, advantage)

    def join(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        policy, joined, tolerated = state
        into = with_stop(prepared.chance(joined), tiny)
        cost = jnp.where(~joined[:, None] & (into > 0), loss, jnp.inf)
        least = cost.min()
        tolerated = jnp.where(least <= tolerated, tolerated, 2 * least)
        options = (cost <= tolerated) & (cost < jnp.inf)
        choice = jnp.argmax(jnp.where(options, into + preference, -1), axis=1).astype(jnp.int32)
        return jnp.where(options.any(1), choice, policy), joined | options.any(1), tolerated

    joined, A = prepared.terminal | ~active, prepared.R.shape[1]
    if not prepared.model._fits_matrix:  # Most states end as proposed, which a search of that one chain finds sooner.
        joined |= proposed == A
        joined = reach(strides(problem.chain(jnp.minimum(proposed, A - 1), joined))[0], joined, dtype, active)
    start = (proposed, joined, jnp.zeros((), dtype))
    policy, joined, _ = lax.while_loop(lambda state: ~state[1].all() & (state[2] < jnp.inf), join, start)
    return policy, joined.all()


def without_stop(policy: Array, idle: Array, worthless: Array) -> Array:
    """Replaces "stop" by an action that idles.

    Idling can lead to other states that are worth nothing. They must idle too, or rewards that cancel could
    lead back, and the episode would neither end nor rest.
    """
    stops = policy == idle.shape[1]
    rests = stops | (stops.any() & worthless & idle.any(1) & ~pick(idle, policy))
    return jnp.where(rests, jnp.argmax(idle, axis=1).astype(jnp.int32), policy)
