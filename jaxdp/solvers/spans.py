"""What one backup of centred values proves.

If it changes every value by between `low` and `high`, the solution lies between the backed-up values plus
gamma / (1 - gamma) times each (MacQueen, 1966; Porteus, 1971). The midpoint is returned. The span shrinks as fast as
the chain mixes, whatever the discount.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import extremes, largest, roundoff, typical
from jaxdp.solvers.log import Log
from jaxdp.solvers.problem import Estimate, Limits, Problem
from jaxdp.solvers.rules import Rule


class Backup(NamedTuple):
    """One backup of `centred`, and what it shows."""

    centred: Array
    q: Array
    value: Array
    middle: Array
    span: Array
    size: Array
    """The scale of the numbers that were rounded."""
    rounding: Array


def span_of(x: Array) -> Array:
    low, high = extremes(x)
    return high - low


def centre(x: Array, closed: Array) -> Array:
    low, high = extremes(x)
    return x - jnp.where(closed, low / 2 + high / 2, 0)


def backup_rounding(prepared: Prepared, rule: Rule, q: Array, value: Array, before: Array, after: Array) -> Array:
    """A bound on the rounding in one backup, through `q` to `value`, given the values' sizes before and after."""
    rounding = rule.rounding(q, value)
    if prepared.reward_error is not None:
        rounding += rule.value(q + 2 * prepared.reward_error) - value
    # Both the product and the row's sum are rounded.
    return largest(rounding) + roundoff(q.dtype) * ((2 * prepared.terms + 5) * before + 3 * after)


def assess(problem: Problem, centred: Array, q: Array) -> Backup:
    value = problem.rule.value(q)
    low, high = extremes(value - centred)
    before = largest(centred)
    after = before + jnp.maximum(high, -low)
    rounding = backup_rounding(problem.prepared, problem.rule, q, value, before, after)
    return Backup(centred, q, value, low / 2 + high / 2, high - low, before + after, rounding)


def _gain(problem: Problem, backup: Backup) -> Array:
    return jnp.where(problem.episodic, 0, problem.gamma * backup.middle)


def answer_and_bound(problem: Problem, backup: Backup) -> tuple[Array, Array]:
    gain, u = _gain(problem, backup), roundoff(backup.size.dtype)
    bound = problem.horizon * (problem.gamma * backup.span / 2 + backup.rounding + 4 * u * jnp.abs(gain))
    return problem.answer(backup.value, gain), jnp.where(problem.episodic, jnp.inf, bound + u * backup.size)


def noise_span(backup: Backup) -> Array:
    """The span that rounding is likely to leave."""
    return 8 * roundoff(backup.size.dtype) * backup.size


def needed_span(problem: Problem, limits: Limits, backup: Backup) -> Array:
    """The span at which to stop: what the tolerance needs, or else what rounding leaves."""
    floor = noise_span(backup)
    if limits.tol is None:
        return floor
    return jnp.maximum(floor, 2 * (limits.tol / problem.horizon - 3 * backup.rounding))


def as_estimate(problem: Problem, backup: Backup, log: Log) -> Estimate:
    advantage, policy, no = backup.q - backup.value[:, None], problem.rule.policy(backup.q), jnp.array(False)
    return Estimate(
        backup.value, _gain(problem, backup), advantage, policy, answer_and_bound(problem, backup)[1], log, no, no
    )


def at_full_accuracy(problem: Problem, backup: Backup, estimate: Estimate) -> Array:
    """Whether Newton steps could add little. This goes by the likely error, since the bound is pessimistic."""
    answer = problem.answer(estimate.centred, estimate.gain)
    u, size = roundoff(answer.dtype), largest(answer)
    likely = problem.horizon * (problem.gamma * backup.span / 2 + u * backup.size)
    # Where rewards cancel, their own rounding sets the error.
    inherent = jnp.minimum(32 * u * problem.horizon * problem.reward_scale(estimate.policy), 1024 * u * size)
    allowed = jnp.maximum(32 * u * size, jnp.where(problem.closed, inherent, 0))
    if not problem.prepared.model._fits_matrix:  # The last digits of float64 would cost several whole solves.
        allowed = jnp.maximum(allowed, 1e-12 * size)
    # A heavy penalty in a few states must not cost the others all their digits.
    allowed = jnp.minimum(allowed, max(4096 * u, 1e-11) * typical(answer))
    # Values that should be 0 shrink until they underflow, and only Newton steps make them exact.
    underflows = (size > 0) & (size < jnp.finfo(size.dtype).tiny / u**2)
    return (likely <= allowed) & (estimate.bound <= 1e-3 * size) & ~underflows
