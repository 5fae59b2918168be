"""Newton steps on the accurate residual.

A step solves a linear system for the correction to the values. With a new policy that is policy iteration,
and with the same one it is iterative refinement.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.policy import Policy, as_weights, policy_mean
from jaxdp.numerics import linear
from jaxdp.numerics.arrays import extremes, largest, roundoff, select, typical
from jaxdp.numerics.equation import least_leak
from jaxdp.solvers import episodic
from jaxdp.solvers.episodic import Ending
from jaxdp.solvers.log import Log
from jaxdp.solvers.problem import Limits, Problem
from jaxdp.solvers.residual import Advantages, Values, advantages, envelope
from jaxdp.solvers.rules import Rule, Soft

# How many rounds may change the policy for gains near rounding, which can go back and forth for ever.
_MOST_DOUBTFUL = 6


class Pass(NamedTuple):
    """One problem for the loop: the user's, the one that bounds its error (`careful.py`), or `cycles.py`'s."""

    R: Array
    reward_error: Array | None
    rule: Rule
    values: Values
    policy: Policy
    log: Log
    target: Array
    """The envelope at which to stop early."""
    floor: Array
    """Second-order rounding of the first pass, which the second ignores where it could repeat for ever."""
    is_first: Array
    bounds_error: Array
    active: Array


class Round(NamedTuple):
    values: Values
    policy: Policy
    found: Advantages
    residual: Array
    envelope: Array
    refused: Array
    """The action that looks better in each state but would never end, or -1."""
    counts: Array
    """Whether the next step is for a new policy."""
    rounds: Array
    doubtful: Array
    excess: Array
    """How far the residual is above its noise."""
    log: Log
    done: Array
    cut_short: Array
    unbounded: Array


def _step(problem: Problem, ending: Ending, state: Round, target: Array, is_first: Array) -> linear.Result:
    A, dtype = problem.prepared.R.shape[1], state.residual.dtype
    policy, ended = state.policy, ending.ended
    if ending.idle is not None:
        policy, ended = jnp.minimum(policy, A - 1), ended | (policy == A)
    # A slight extra discount keeps the system regular for any policy. It slows refinement, and moves no root.
    leak = jnp.maximum(problem.leak, roundoff(dtype) ** 0.75 if problem.average else least_leak(dtype))
    chain = problem.chain(policy, ended).changed(gamma=jnp.minimum(problem.gamma, 1 - leak), leak=leak)
    residual = state.residual
    if ending.idle is not None:
        # From above, that discount would favour putting the end off for free. This is the step from far below.
        depth = jnp.where(is_first & (state.rounds == 1) & ending.idle.any(), largest(state.values.high), 0)
        residual -= jnp.where(ended, 0, leak * depth)
    return linear.solve(chain, residual, target=jnp.maximum(target, 1e-7 * largest(residual)), checked=False)


def final_rounding(problem: Problem, values: Values) -> Array:
    """A bound on what is lost when the parts of the values are added up."""
    if problem.average:
        return jnp.zeros_like(values.gain)
    size = largest(values.high) + jnp.abs(values.gain) / jnp.where(problem.leak > 0, problem.leak, 1)
    return 4 * roundoff(values.high.dtype) * size


def simple_bound(problem: Problem, values: Values, envelope: Array) -> Array:
    """The largest residual, earned at every step."""
    return jnp.where(problem.episodic, jnp.inf, problem.horizon * largest(envelope)) + final_rounding(problem, values)


def converge(problem: Problem, ending: Ending, limits: Limits, task: Pass) -> Round:
    """Takes steps until neither the policy nor the residual improves."""
    rule, S, u = task.rule, len(task.R), roundoff(task.R.dtype)

    def residual_of(found: Advantages, policy: Policy) -> tuple[Array, Array]:
        residual = jnp.where(ending.ended, 0, rule.earned(found.advantage, policy))
        return residual, policy_mean(found.noise, policy) + rule.rounding(found.advantage, residual) / 4

    def one_round(state: Round) -> Round:
        opening = state.rounds == 0  # The residual starts at zero, so this round only looks.
        negligible = u * typical(problem.answer(state.values.high, state.values.gain)) / problem.horizon
        negligible = jnp.maximum(negligible, task.floor)
        step = _step(problem, ending, state, jnp.maximum(negligible, task.target / 4), task.is_first)
        values = state.values.plus(step.x, step.gain[0])
        if not problem.average:
            values = values.rebased(problem.leak, problem.closed)
        # A policy that earns nothing is worth exactly 0, which steps would approach but never reach.
        earns = jnp.where(ending.ended, 0, rule.earned(task.R, state.policy)).any()
        values = jax.tree.map(lambda x: jnp.where(earns | opening, x, 0), values)
        found = advantages(problem, task.R, task.reward_error, values)
        residual, noise = residual_of(found, state.policy)
        excess = extremes(jnp.abs(residual) - noise)[1]

        # Gains smaller than what the next refinement will change cannot be believed yet.
        contraction = jnp.maximum(excess, 0) / largest(state.residual)
        unsure = jnp.where(contraction < 1 / 16, 2 * contraction * largest(step.x), 0)
        if ending.idle is not None:
            # Free moves would chase the last bit of a tie along ever longer routes.
            least = jnp.where(task.bounds_error, task.floor, u**1.5 * largest(values.high))
            unsure += least * episodic.with_stop(ending.idle, False)
        policy, gain = rule.improve(found.advantage, found.noise + unsure, state.policy)
        if not isinstance(rule, Soft):
            policy, gain = select(opening, (state.policy, 0 * gain), (policy, gain))
        refused, unbounded = state.refused, state.unbounded
        if ending.idle is not None:
            proposed = policy
            allowed = opening | (as_weights(proposed, task.R) + as_weights(state.policy, task.R) > 0)
            needed = problem.episodic & (opening | (gain > 0).any())
            policy, proper = episodic.make_proper(problem, proposed, found.advantage, allowed, needed)
            refused = jnp.where(~opening & (policy != proposed), proposed, -1)
            # A real gain that closes a cycle can be earned again and again.
            real = max(1024, 4 * S) * (largest(residual) + noise.max())
            unbounded |= (~proper & jnp.isfinite(excess)) | (
                ~task.bounds_error & (jnp.where(refused >= 0, gain, 0).max() > real)
            )
            gain = jnp.where(refused >= 0, 0, gain)

        changed = (gain > 0).any()
        residual, _ = residual_of(found, policy)
        limit = jnp.where(ending.ended, 0, envelope(rule, found, policy))
        doubtful = state.doubtful + (changed & (gain.max() <= 32 * noise.max()))
        refining = (excess > negligible) & (excess < state.excess / 2)
        done = ~(opening | changed | refining) | (doubtful > _MOST_DOUBTFUL) | (largest(limit) <= task.target)
        done |= unbounded | ~jnp.isfinite(excess) | (state.rounds > 1000 + S)
        answer, bound = problem.answer(values.high, values.gain), simple_bound(problem, values, limit)
        log = state.log.record(answer, bound, new=state.counts, keep=task.is_first & ~opening)
        counts = opening | changed
        cut_short = task.is_first & ~done & counts & (log.iterations >= limits.max_iter)
        excess = jnp.where(counts, jnp.inf, excess)
        return Round(
            values, policy, found, residual, limit, refused, counts, state.rounds + 1, doubtful, excess, log,
            done | cut_short, cut_short, unbounded,
        )  # fmt: skip

    zeros, no = jnp.zeros_like(task.values.high), jnp.array(False)
    blank = Advantages(*[jnp.zeros_like(task.R)] * 4)
    start = Round(
        task.values, task.policy, blank, zeros, zeros, jnp.full(S, -1, jnp.int32), no, jnp.int32(0), jnp.int32(0),
        zeros[0], task.log, no, no, no,
    )  # fmt: skip
    return lax.while_loop(lambda state: ~state.done, one_round, start)
