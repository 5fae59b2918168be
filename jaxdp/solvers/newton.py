"""The careful phase: Newton steps on the accurate residual, and the bound that they can prove.

A step solves a linear system for the correction to the values. With a new policy that is policy iteration,
and with the same one it is iterative refinement.

The largest residual over 1 - gamma bounds the error, but is useless for long episodes. A sharp bound is any w
with w >= residual + rounding + gamma * P w for every action. That is the value of another MDP on the same
transitions, so a second pass of the same loop finds it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.policy import Policy, as_weights, policy_mean
from jaxdp.numerics import linear
from jaxdp.numerics.arrays import largest, pick, roundoff, select
from jaxdp.numerics.equation import least_leak
from jaxdp.solvers import episodic
from jaxdp.solvers.episodic import Ending
from jaxdp.solvers.log import Log
from jaxdp.solvers.problem import Criterion, Estimate, Limits, Problem
from jaxdp.solvers.residual import Advantages, Values, advantages, envelope
from jaxdp.solvers.rules import Rule, Soft

# How many rounds may change the policy for gains near rounding, which can go back and forth for ever.
_MOST_DOUBTFUL = 6


class _Pass(NamedTuple):
    """One problem for the loop: the user's, or the one that bounds its error."""

    R: Array
    reward_error: Array | None
    rule: Rule
    values: Values
    policy: Policy
    log: Log
    target: Array
    """The envelope at which to stop early."""
    margin: Array
    """What was added to each reward of the second pass."""
    floor: Array
    """Second-order rounding of the first pass, which the second ignores where it could repeat for ever."""
    is_first: Array
    active: Array


class _Round(NamedTuple):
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


def _step(problem: Problem, ending: Ending, state: _Round, target: Array, is_first: Array) -> linear.Result:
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
    return linear.solve(chain, residual, target=jnp.maximum(target, 1e-7 * largest(residual)))


def _bound(problem: Problem, values: Values, envelope: Array) -> tuple[Array, Array]:
    """The answer, and the simple bound on its error."""
    answer = problem.answer(values.high, values.gain)
    bound = jnp.where(problem.episodic, jnp.inf, problem.horizon * envelope.max())
    return answer, bound + _final_rounding(problem, values, answer)


def _final_rounding(problem: Problem, values: Values, answer: Array) -> Array:
    return (
        0 * values.gain
        if problem.average
        else 4 * roundoff(answer.dtype) * (largest(answer) + largest(values.high))
    )


def _converge(problem: Problem, ending: Ending, limits: Limits, task: _Pass) -> _Round:
    rule, S, u = task.rule, len(task.R), roundoff(task.R.dtype)

    def residual_of(found: Advantages, policy: Policy) -> tuple[Array, Array]:
        residual = jnp.where(ending.ended, 0, rule.earned(found.advantage, policy))
        return residual, policy_mean(found.noise, policy) + rule.rounding(found.advantage, residual) / 4

    def one_round(state: _Round) -> _Round:
        opening = state.rounds == 0  # The residual starts at zero, so this round only looks.
        negligible = u * largest(problem.answer(state.values.high, state.values.gain)) / problem.horizon
        negligible = jnp.maximum(negligible, task.floor)
        step = _step(problem, ending, state, jnp.maximum(negligible, task.target / 4), task.is_first)
        values = state.values.plus(step.x, step.gain[0])
        # A policy that earns nothing is worth exactly 0, which steps would approach but never reach.
        earns = jnp.where(ending.ended, 0, rule.earned(task.R, state.policy)).any()
        values = jax.tree.map(lambda x: jnp.where(earns | opening, x, 0), values)
        found = advantages(problem, task.R, task.reward_error, values)
        residual, noise = residual_of(found, state.policy)
        excess = jnp.max(jnp.abs(residual) - noise)

        # Gains smaller than what the next refinement will change cannot be believed yet.
        contraction = jnp.maximum(excess, 0) / largest(state.residual)
        unsure = jnp.where(contraction < 1 / 16, 2 * contraction * largest(step.x), 0)
        if ending.idle is not None:
            # Free moves would chase the last bit of a tie along ever longer routes.
            least = jnp.where(task.is_first, u**1.5 * largest(values.high), task.floor)
            unsure += least * episodic.with_stop(ending.idle, False)
        policy, gain = rule.improve(found.advantage, found.noise + unsure, state.policy)
        if not isinstance(rule, Soft):
            policy, gain = select(opening, (state.policy, 0 * gain), (policy, gain))
        refused, unbounded = state.refused, state.unbounded
        if ending.idle is not None:
            proposed = policy
            allowed = opening | (as_weights(proposed, task.R) + as_weights(state.policy, task.R) > 0)
            needed = problem.episodic & (opening | (gain > 0).any())
            policy, proper = episodic.make_proper(
                problem.prepared, proposed, found.advantage, allowed, needed
            )
            refused = jnp.where(~opening & (policy != proposed), proposed, -1)
            # A real gain that closes a cycle can be earned again and again.
            real = max(1024, 4 * S) * (largest(residual) + noise.max())
            unbounded |= ~proper | (task.is_first & (jnp.where(refused >= 0, gain, 0).max() > real))
            gain = jnp.where(refused >= 0, 0, gain)

        changed = (gain > 0).any()
        residual, new_noise = residual_of(found, policy)
        limit = jnp.where(ending.ended, 0, envelope(rule, found, policy))
        doubtful = state.doubtful + (changed & (gain.max() <= 32 * noise.max()))
        refining = (excess > negligible) & (excess < state.excess / 2)
        done = ~(opening | changed | refining) | (doubtful > _MOST_DOUBTFUL) | (limit.max() <= task.target)
        done |= unbounded | ~jnp.isfinite(excess) | (state.rounds > 1000 + S)
        log = state.log.record(
            *_bound(problem, values, limit), new=state.counts, keep=task.is_first & ~opening
        )
        counts = opening | changed
        cut_short = task.is_first & ~done & counts & (log.iterations >= limits.max_iter)
        excess = jnp.where(counts, jnp.inf, excess)
        return _Round(
            values, policy, found, residual, limit, refused, counts, state.rounds + 1, doubtful, excess, log,
            done | cut_short, cut_short, unbounded,
        )  # fmt: skip

    zeros, no = jnp.zeros_like(task.values.high), jnp.array(False)
    blank = Advantages(*[jnp.zeros_like(task.R)] * 4)
    start = _Round(
        task.values, task.policy, blank, zeros, zeros, jnp.full(S, -1, jnp.int32), no, jnp.int32(0), jnp.int32(0),
        zeros[0], task.log, ~task.active, no, no,
    )  # fmt: skip
    return lax.while_loop(lambda state: ~state.done, one_round, start)


def _error_problem(problem: Problem, ending: Ending, limits: Limits, task: _Pass, result: _Round) -> _Pass:
    """The second pass, whose value bounds the error of the first."""
    found, u = result.found, roundoff(task.R.dtype)
    R = task.rule.error_rewards(found.advantage, found.rounding, result.envelope, result.policy)
    R = jnp.where(as_weights(result.refused, R) > 0, found.rounding, R)
    R = jnp.where(ending.ended[:, None] & (R > -jnp.inf), 0, R)
    scale = policy_mean(R, result.policy).max()
    # With no discount, w must satisfy its inequalities outright, so it is solved for with a margin. That also
    # draws it to the longest episodes, over which gains too small to see could add up. Idling gets no margin:
    # it earns exactly nothing however long it lasts.
    margin = jnp.where(problem.episodic, scale / 32, 0)
    exempt = ending.ended[:, None] | (False if ending.idle is None else episodic.with_stop(ending.idle, True))
    answer, bound = _bound(problem, result.values, result.envelope)
    idles = ending.idle is not None and ending.idle.any()
    wanted = 1024 * u * largest(answer) if limits.tol is None else limits.tol
    return _Pass(
        R=R + jnp.where(exempt, 0, margin),
        reward_error=jax.tree.map(jnp.zeros_like, task.reward_error),
        rule=task.rule.error_rule(),
        values=jax.tree.map(jnp.zeros_like, task.values),
        policy=result.policy,
        log=result.log,
        target=jnp.where(problem.episodic, jnp.where(idles, 0, margin / 2), 4 * problem.leak * scale),
        floor=jnp.where(idles, 64 * u * u * largest(answer), 0),
        margin=margin,
        is_first=jnp.array(False),
        active=task.active & ~result.unbounded & (bound > wanted) & (problem.episodic | ~result.cut_short),
    )


def _sharp_bound(
    problem: Problem, ending: Ending, task: _Pass, first: _Round, second: _Round
) -> tuple[Array, Array]:
    """The bound from the second pass, and whether it shows a refused gain to be real."""
    w = jnp.abs(problem.answer(second.values.high, second.values.gain))
    curvature = problem.rule.error_curvature(first.found.advantage, second.found.advantage, first.policy)
    # A refused action closes a cycle whose gain is rounding noise, and that counts as no gain.
    leftover = jnp.where(second.refused >= 0, 0, second.envelope + curvature).max()
    proved = (leftover <= task.margin) & ~(first.cut_short & (second.refused >= 0).any())
    if ending.idle is not None:
        found = second.found
        exceeds = (found.advantage > 4 * (found.noise + found.rounding + task.floor))[:, :-1] & ending.idle
        proved &= ~(exceeds.any(1) & (second.refused < 0)).any()
    tail = jnp.where(problem.episodic, jnp.where(proved, 0, jnp.inf), leftover * problem.horizon)
    bound = w.max() + _final_rounding(problem, second.values, w) + tail

    gain = pick(first.found.advantage - first.found.rounding, first.refused)
    spread = pick(second.found.spread, first.refused)
    loops = (spread == 0) & (pick(problem.prepared.R, first.refused) > 0)
    real = (first.refused >= 0) & (gain > jnp.where(loops, 0, 4 * (spread + w)))
    return jnp.where(task.active, bound, jnp.inf), task.active & proved & real.any()


def finish(estimate: Estimate, inputs: tuple[Problem, Limits]) -> Estimate:
    """Takes an estimate to the solution, or as near as rounding and `max_iter` allow, and bounds its error."""
    problem, limits = inputs
    prepared, u = problem.prepared, roundoff(estimate.centred.dtype)
    ending = episodic.find_endings(problem)
    R, reward_error = prepared.R, prepared.reward_error
    if ending.idle is not None:
        R = episodic.with_stop(R, jnp.where(ending.idle.any(1), 0, -jnp.inf))
        reward_error = None if reward_error is None else episodic.with_stop(reward_error, 0)
    high = jnp.where(ending.ended, 0, estimate.centred)
    values = Values(high, jnp.zeros_like(high), jnp.where(problem.closed, estimate.gain, 0))
    values = jax.tree.map(lambda x: jnp.where(jnp.isfinite(high.sum() + values.gain), x, 0), values)
    zero = jnp.zeros_like(values.gain)
    target = zero if limits.tol is None else limits.tol / problem.horizon / 2
    task = _Pass(
        R, reward_error, problem.rule, values, estimate.policy, estimate.log, target, zero, zero, jnp.array(True),
        ~ending.unbounded,
    )  # fmt: skip

    if problem.average:
        result = _converge(problem, ending, limits, task)
        answer, bound = _bound(problem, result.values, result.envelope)
        unbounded = result.unbounded
    else:

        def one_pass(task: _Pass, _: None) -> tuple[_Pass, tuple[_Round, tuple]]:
            result = _converge(problem, ending, limits, task)
            return _error_problem(problem, ending, limits, task, result), (
                result,
                (task.margin, task.floor, task.active),
            )

        # A scan, so that the loop is compiled once for both passes.
        results, (margin, floor, active) = lax.scan(one_pass, task, length=2)[1]
        result, second = (jax.tree.map(lambda x, i=i: x[i], results) for i in range(2))
        answer, bound = _bound(problem, result.values, result.envelope)
        task = task._replace(margin=margin[1], floor=floor[1], active=active[1])
        sharp, unbounded = _sharp_bound(problem, ending, task, result, second)
        bound = jnp.fmin(bound, sharp + _final_rounding(problem, result.values, answer))
        unbounded |= ending.unbounded | result.unbounded
    if problem.criterion is Criterion.TOTAL and isinstance(problem.rule, Soft):
        # Only the extra discount of the steps is holding such values back.
        climbing = result.residual.max() > 64 * result.found.noise.min(1).max() + u * largest(answer) / 64
        unbounded |= problem.episodic & ~result.cut_short & (bound == jnp.inf) & climbing

    advantage, policy = result.found.advantage - result.residual[:, None], result.policy
    if ending.idle is not None:
        # Before the values settle, "stop" may not be what idling would earn.
        unsettled = result.cut_short & (policy == prepared.R.shape[1]).any()
        bound = jnp.where(unsettled, jnp.inf, bound)
        worthless = unsettled | (answer <= jnp.minimum(bound, 16 * u * largest(answer)))
        advantage, policy = advantage[:, :-1], episodic.without_stop(policy, ending.idle, worthless)
    return Estimate(
        result.values.high,
        result.values.gain,
        advantage,
        policy,
        bound,
        result.log,
        result.cut_short,
        unbounded,
    )
