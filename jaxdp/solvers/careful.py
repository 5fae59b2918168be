"""The careful phase: Newton steps to the solution, and then to a sharp bound on its error.

The largest residual over 1 - gamma bounds the error, but is useless for long episodes. A sharp bound is any w
with w >= residual + rounding + gamma * P w for every action. That is the value of another MDP on the same
transitions, so a second pass of the same loop finds it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.policy import as_weights, policy_mean
from jaxdp.numerics.arrays import largest, pick, roundoff, select
from jaxdp.solvers import cycles, episodic
from jaxdp.solvers.cycles import Cycles
from jaxdp.solvers.episodic import Ending
from jaxdp.solvers.newton import Pass, Round, converge, final_rounding, simple_bound
from jaxdp.solvers.problem import Estimate, Limits, Problem
from jaxdp.solvers.residual import Values
from jaxdp.solvers.rules import Soft


class _Notes(NamedTuple):
    """What the first pass leaves for judging the second."""

    margin: Array
    """What was added to each reward."""
    rounding: Array
    refused_gain: Array
    """The gain of the action that was refused in each state for closing a cycle, or 0."""
    refused: Array
    cycles: Cycles | None


def _estimate(problem: Problem, result: Round) -> Estimate:
    values, A = result.values, problem.prepared.R.shape[1]
    unbounded = result.unbounded
    if isinstance(problem.rule, Soft):
        # Only the extra discount of the steps is holding such values back.
        found, u = result.found, roundoff(values.high.dtype)
        noise = policy_mean(found.noise, result.policy) + problem.rule.rounding(found.advantage, result.residual)
        climbing = result.residual.max() > 4 * noise.max() + u * largest(values.high) / 64
        unbounded |= problem.episodic & ~result.cut_short & climbing
    advantage = result.found.advantage[:, :A] - result.residual[:, None]
    bound = simple_bound(problem, values, result.envelope)
    return Estimate(values.high, values.gain, advantage, result.policy, bound, result.log, result.cut_short, unbounded)


def _error_problem(
    problem: Problem, ending: Ending, limits: Limits, task: Pass, result: Round, first: Estimate
) -> tuple[Pass, _Notes]:
    """The second pass, whose value bounds the error of the first."""
    found, u = result.found, roundoff(task.R.dtype)
    R = task.rule.error_rewards(found.advantage, found.rounding, result.envelope, result.policy)
    R = jnp.where(as_weights(result.refused, R) > 0, found.rounding, R)
    R = jnp.where(ending.ended[:, None] & (R > -jnp.inf), 0, R)
    scale = policy_mean(R, result.policy).max()
    # With no discount, w must satisfy its inequalities outright, so it is solved for with a margin. That also
    # draws it to the longest episodes, over which gains too small to see could add up. Idling gets no margin:
    # it earns exactly nothing however long it lasts.
    # It also covers what underflows in each step, unless nothing is earned.
    underflow = jnp.where(task.rule.earned(task.R, result.policy).any(), 64 * jnp.finfo(R.dtype).tiny, 0)
    margin = jnp.where(problem.episodic, jnp.maximum(scale / 32, underflow), 0)
    exempt = ending.ended[:, None] | (False if ending.idle is None else episodic.with_stop(ending.idle, True))
    idles = ending.idle is not None and ending.idle.any()
    size = largest(problem.answer(first.centred, first.gain))
    loose = first.bound > (1024 * u * size if limits.tol is None else limits.tol)
    second = Pass(
        R=R + jnp.where(exempt, 0, margin),
        reward_error=jax.tree.map(jnp.zeros_like, task.reward_error),
        rule=task.rule.error_rule(),
        values=jax.tree.map(jnp.zeros_like, task.values),
        policy=result.policy,
        log=result.log,
        target=jnp.where(problem.episodic, jnp.where(idles, 0, margin / 2), 4 * problem.leak * scale),
        floor=jnp.where(idles, 64 * u * u * size, 0),
        is_first=jnp.array(False),
        bounds_error=jnp.array(True),
        active=task.is_first & loose & ~first.unbounded & (problem.episodic | ~first.cut_short),
    )
    gain = jnp.where(result.refused >= 0, pick(found.advantage - found.rounding, result.refused), 0)
    noted = None if ending.idle is None else cycles.note(problem, ending, result)
    return second, _Notes(margin, final_rounding(problem, result.values), gain, result.refused, noted)


def _sharpen(problem: Problem, ending: Ending, task: Pass, notes: _Notes, first: Estimate, second: Round) -> Estimate:
    """Gives the first pass's estimate the bound that the second proves."""
    found, unbounded = second.found, first.unbounded
    w = jnp.abs(problem.answer(second.values.high, second.values.gain))
    leftover = second.envelope + problem.rule.error_curvature(first.advantage, found.advantage, first.policy)
    if ending.idle is None:
        proved = largest(leftover) <= notes.margin
    else:
        # A refused action closes a cycle whose gain is rounding noise, and that counts as no gain. See `cycles.py`.
        counted = second.refused < 0
        gaining = (found.advantage > 4 * (found.noise + found.rounding + task.floor))[:, :-1] & ending.idle
        fails = ~(leftover <= notes.margin) | gaining.any(1)
        proved = ~jnp.where(counted, fails, first.cut_short).any()
        # A gain that the first pass refused is real if the error of the values cannot explain it.
        spread = pick(found.spread, notes.refused)
        unbounded |= proved & (notes.refused_gain > 4 * (spread + w)).any()
    tail = jnp.where(problem.episodic, jnp.where(proved, 0, jnp.inf), largest(leftover) * problem.horizon)
    sharp = largest(w) + final_rounding(problem, second.values) + tail + notes.rounding
    return first._replace(bound=jnp.fmin(first.bound, sharp), unbounded=unbounded)


def _first_pass(problem: Problem, ending: Ending, limits: Limits, estimate: Estimate) -> Pass:
    R, reward_error = problem.prepared.R, problem.prepared.reward_error
    if ending.idle is not None:
        R = episodic.with_stop(R, jnp.where(ending.idle.any(1), 0, -jnp.inf))
        reward_error = None if reward_error is None else episodic.with_stop(reward_error, 0)
    high = jnp.where(ending.ended | ~jnp.isfinite(estimate.centred), 0, estimate.centred)
    gain = jnp.where(problem.closed & jnp.isfinite(estimate.gain), estimate.gain, 0)
    zero = jnp.zeros_like(gain)
    return Pass(
        R=R,
        reward_error=reward_error,
        rule=problem.rule,
        values=Values(high, jnp.zeros_like(high), gain),
        policy=estimate.policy,
        log=estimate.log,
        target=zero if limits.tol is None else limits.tol / problem.horizon / 2,
        floor=zero,
        is_first=jnp.array(True),
        bounds_error=jnp.array(False),
        active=~ending.unbounded,
    )


def finish(estimate: Estimate, inputs: tuple[Problem, Limits]) -> Estimate:
    """Takes an estimate to the solution, or as near as rounding and `max_iter` allow, and bounds its error."""
    problem, limits = inputs
    ending = episodic.find_endings(problem)
    task = _first_pass(problem, ending, limits, estimate)
    if problem.average:
        return _estimate(problem, converge(problem, ending, limits, task))

    def one_pass(state: tuple[Pass, _Notes, Estimate]) -> tuple[Pass, _Notes, Estimate]:
        task, notes, estimate = state
        result = converge(problem, ending, limits, task)
        own = _estimate(problem, result)
        second, new_notes = _error_problem(problem, ending, limits, task, result, own)
        later, revised = second, _sharpen(problem, ending, task, notes, estimate, result)
        if notes.cycles is not None:
            later = cycles.search(notes.cycles, second, task.bounds_error & ~revised.unbounded)
            noted, revised = select(
                task.bounds_error, (notes.cycles, revised), cycles.judge(notes.cycles, estimate, result)
            )
            notes = notes._replace(cycles=noted)
        return select(task.is_first, (second, new_notes, own), (later, notes, revised))

    # A loop, so that the Newton steps are compiled once for all passes.
    zeros = task.values.low
    unnoted = None if ending.idle is None else Cycles.blank(problem.prepared.R)
    notes = _Notes(task.floor, task.floor, zeros, zeros.astype(jnp.int32), unnoted)
    start = (task, notes, estimate._replace(unbounded=ending.unbounded))
    _, notes, estimate = lax.while_loop(lambda state: state[0].active, one_pass, start)
    estimate = cycles.unless_left_rarely(problem, ending, notes.cycles, estimate)
    if ending.idle is None:
        return estimate
    # Before the values settle, "stop" may not be what idling would earn.
    unsettled = estimate.cut_short & (estimate.policy == ending.idle.shape[1]).any()
    negligible = jnp.minimum(estimate.bound, 16 * roundoff(zeros.dtype) * largest(estimate.centred))
    policy = episodic.without_stop(estimate.policy, ending.idle, unsettled | (estimate.centred <= negligible))
    return estimate._replace(policy=policy, bound=jnp.where(unsettled, jnp.inf, estimate.bound))
