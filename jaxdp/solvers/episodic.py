"""What a discount of 1 needs: which states can idle, and policies that are sure to end or idle.

Policy iteration is sound at a discount of 1 if it stays among such policies (Bertsekas and Tsitsiklis, 1991).
Idling becomes one more action, "stop", which ends the episode for nothing. It is the last column of the
tables here.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.graph import fixed_point, reach, stride
from jaxdp.models.policy import as_weights, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import pick, roundoff
from jaxdp.solvers.problem import Criterion, Problem
from jaxdp.solvers.rules import Best, Given


class Ending(NamedTuple):
    ended: Array
    """The states whose value is fixed at 0."""
    idle: Array | None
    """Where stopping is a choice: the actions that pay nothing and can go on so for ever."""
    unbounded: Array


def with_stop(table: Array, stop: Array | float) -> Array:
    """The table with a column for "stop"."""
    return jnp.column_stack([table, jnp.broadcast_to(stop, table.shape[:1]).astype(table.dtype)])


def exact_fair_bets(problem: Problem) -> Problem:
    """At a discount of 1, a mean reward that counts as 0 is exactly 0."""
    prepared = problem.prepared
    if problem.criterion is not Criterion.TOTAL or prepared.reward_error is None:
        return problem
    error = jnp.where(problem.episodic & (prepared.R == 0), 0, prepared.reward_error)
    return dataclasses.replace(problem, prepared=prepared._replace(reward_error=error))


def _endless(prepared: Prepared, free: Array, active: Array) -> Array:
    """The largest set of `free` pairs that lead only to states that have one."""

    def keep_inside(pairs: Array) -> Array:
        return pairs & (prepared.mean((~pairs.any(1)).astype(prepared.R.dtype)) == 0)

    return fixed_point(keep_inside, free & active, (free & active).any())


def find_endings(problem: Problem) -> Ending:
    """Finds where episodes can end. For a discount below 1 that is just the terminal states."""
    prepared, rule, active = problem.prepared, problem.rule, problem.episodic
    never = jnp.array(False)
    if problem.criterion is not Criterion.TOTAL:
        return Ending(prepared.terminal, None, never)
    free, dtype = prepared.live & (prepared.R == 0), prepared.R.dtype
    if isinstance(rule, Best):
        # Gains are otherwise found by policy iteration, which very long episodes could stall first.
        idle, earning = lax.map(lambda pairs: _endless(prepared, pairs, active), jnp.stack([free, prepared.R > 0]))
        return Ending(prepared.terminal, idle, earning.any())
    if isinstance(rule, Given):
        policy = rule.given
        size = policy_mean(jnp.where(prepared.live, jnp.abs(prepared.R), 0), policy)
        quiet = jnp.abs(rule.value(prepared.R)) <= 4 * roundoff(dtype) * size
    else:
        # Any choice earns entropy, so only a state with one action can idle.
        policy = prepared.live.astype(dtype)
        quiet = (prepared.live.sum(1) == 1) & free.any(1)
    step = stride(problem.chain(policy, prepared.terminal))
    ended = prepared.terminal | (active & ~reach(step, ~quiet | prepared.terminal, dtype, active))
    unbounded = active & ~reach(step, ended, dtype, active).all()
    if not isinstance(rule, Given):
        # Putting off the end at no cost earns entropy without limit.
        unbounded |= _endless(prepared, free & ~ended[:, None], active).any()
    return Ending(ended, None, unbounded)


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
        into = with_stop(prepared.mean(joined.astype(dtype)), tiny)
        cost = jnp.where(~joined[:, None] & (into > 0), loss, jnp.inf)
        least = cost.min()
        tolerated = jnp.where(least <= tolerated, tolerated, 2 * least)
        options = (cost <= tolerated) & (cost < jnp.inf)
        choice = jnp.argmax(jnp.where(options, into + preference, -1), axis=1).astype(jnp.int32)
        return jnp.where(options.any(1), choice, policy), joined | options.any(1), tolerated

    joined, A = prepared.terminal | ~active, prepared.R.shape[1]
    if not prepared.model._fits_matrix:  # Most states end as proposed, which a search of that one chain finds sooner.
        joined |= proposed == A
        joined = reach(stride(problem.chain(jnp.minimum(proposed, A - 1), joined)), joined, dtype, active)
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
