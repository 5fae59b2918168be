"""The cheap sweeps between two backups, which make value iteration into modified policy iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.base import Model
from jaxdp.models.chain import follow, sweep_budget
from jaxdp.models.policy import Policy
from jaxdp.numerics.arrays import is_float, roundoff
from jaxdp.solvers.problem import Limits, Method, Problem
from jaxdp.solvers.rules import Given
from jaxdp.solvers.spans import (
    Backup,
    needed_span,
    span_of,
)

# For the average reward, part of each step is held back, or a periodic chain would oscillate for ever.
_DAMPING = 0.875


class _Inner(NamedTuple):
    correction: Array
    change: Array
    sweeps: Array
    done: Array


def for_sweeps(model: Model, method: Method) -> Model:
    """A correction needs few digits, so it is swept in float32 where that halves the memory traffic.

    The bound comes from the next full backup, and does not depend on it.
    """
    return model._roughly() if method is Method.AUTO else model


def _sweeper(
    problem: Problem, backup: Backup, policy: Policy, scale: Array, method: Method, whole: Model | None
) -> tuple[Callable[[Array], Array], Array]:
    """A sweep of the correction to `backup.centred`, in units of `scale`, and the correction to start from.

    It uses the `whole` model if that is given, and otherwise a copy of the policy's rows.
    """
    prepared = problem.prepared
    model = whole or for_sweeps(follow(prepared, policy, prepared.terminal), method)
    dtype = model.dtype
    shift = backup.centred + jnp.where(problem.closed, (backup.value - backup.centred).mean(), 0)
    residual, gamma = ((backup.value - shift) / scale).astype(dtype), problem.gamma.astype(dtype)
    if whole is None:
        onward = model._as_chain()
        return lambda d: residual + gamma * onward(d), residual
    rule = problem.rule if method is Method.AUTO else Given(policy)
    advantage = ((backup.q - shift[:, None]) / scale).astype(dtype)
    combine = rule.correction(advantage, residual, policy.astype(dtype) if is_float(policy) else policy)
    weight = prepared.normalise(problem.gamma).astype(dtype)
    return lambda d: combine(jnp.where(weight > 0, weight * model._expect(d), 0)), residual


def correct(
    problem: Problem,
    limits: Limits,
    method: Method,
    model: Model,
    shared: bool,
    backup: Backup,
    previous: Policy,
    first: Array,
) -> tuple[Array, Policy, Array]:
    """Sweeps from a backup, after a round that followed the policy `previous`, unless this is the `first`.

    Returns the new values, the policy followed and the number of sweeps.
    """
    policy = problem.rule.policy(backup.q)
    scale = jnp.maximum(backup.span, jnp.where(problem.closed, 0, jnp.abs(backup.middle)))
    scale = jnp.where(scale > 0, scale, 1)
    # A batch that shares its model does better with one matrix product than with rows copied for each member.
    gathered = not shared and model._follow_pays(not is_float(policy))
    sweep, start = _sweeper(problem, backup, policy, scale, method, None if gathered else model)

    def step(_: Any, d: Array) -> Array:
        return d + _DAMPING * (sweep(d) - d) if problem.average else sweep(d)

    if method is Method.SWEEPS:
        assert limits.sweeps is not None
        count = limits.sweeps - 1
        return backup.centred + scale * lax.fori_loop(0, count, step, start), policy, count

    # Evaluating a policy closely is wasted while it still changes, but so is a round for only a sweep or two.
    # Beside sweeps of short rows, a round is cheap and a test of convergence is dear.
    A, budget, short = backup.q.shape[1], sweep_budget(model), model._product_terms <= 10
    fewest, most = (budget, budget) if not gathered else (A // 3, 3 * A) if short else (2 * A, 8 * A)
    stride = 4 if gathered and model._product_terms <= 64 else 1
    moved = jnp.abs(policy - previous).sum(1) if is_float(policy) else policy != previous
    changing = jnp.where(first & (not isinstance(problem.rule, Given)), 1, moved.mean())
    limit = jnp.where(changing > 0, min(most, budget), budget)
    u = roundoff(start.dtype)
    needed = jnp.maximum(needed_span(problem, limits, backup) / scale, 16 * u)

    def some_sweeps(inner: _Inner) -> _Inner:
        length = jnp.where(inner.sweeps > 0, 2 * stride, stride) if short else stride
        new = lax.fori_loop(0, length, step, inner.correction)
        if not short:  # The rounding of a long sum grows with any constant that the correction picks up.
            new -= jnp.where(problem.closed, new.mean(), 0)
        # The change over the last sweep is at most the mean over the stride.
        change, count = span_of(new - inner.correction) / jnp.asarray(length, new.dtype), inner.sweeps + length
        done = (change <= needed) | ((change <= jnp.sqrt(changing) / 4) & (count >= fewest)) | (count >= limit)
        stalled = (change > 0.999 * inner.change) & (change < 256 * u * count)
        return _Inner(new, change, count, done | stalled | ~(change < jnp.inf))

    inner = _Inner(start, jnp.array(jnp.inf, start.dtype), jnp.int32(0), jnp.array(False))
    inner = lax.while_loop(lambda inner: ~inner.done, some_sweeps, inner)
    return backup.centred + scale * inner.correction.astype(scale.dtype), policy, inner.sweeps
