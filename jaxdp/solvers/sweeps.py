"""The fast phase: backups of centred values with cheap sweeps in between, for as long as they pay."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.base import Model
from jaxdp.models.chain import sweep_budget
from jaxdp.models.policy import Policy
from jaxdp.numerics.arrays import shapes_of
from jaxdp.numerics.batching import knowing_batch
from jaxdp.solvers.correction import correct, for_sweeps
from jaxdp.solvers.log import Log
from jaxdp.solvers.problem import Estimate, Limits, Method, Problem
from jaxdp.solvers.rules import Soft
from jaxdp.solvers.spans import Backup, answer_and_bound, as_estimate, assess, at_full_accuracy, centre, noise_span

# Value iteration that has not finished by now never will in good time, so Newton steps take over.
_MOST_BACKUPS = 100_000
_SWEEPS_A_HALVING = 24
# One model this small is solved as fast by Newton steps alone, and the program compiles sooner.
_TINY = 32


class _State(NamedTuple):
    backup: Backup
    policy: Policy
    """The policy that the last sweeps followed."""
    work: Array
    least_span: Array
    since_least: Array
    log: Log


def _run(
    method: Method,
    batched: Any,
    problem: Problem,
    coarse: Model,
    limits: Limits,
    init: Array | None,
    log: Log,
    active: Array,
) -> tuple[Estimate, Array]:
    prepared, rule = problem.prepared, problem.rule
    S, A = prepared.R.shape
    if method is Method.AUTO and batched is None and S <= _TINY:
        method = Method.NEWTON
    shared = batched is not None and prepared.model._shared_by(batched[0].prepared.model)

    def back_up(centred: Array) -> Backup:
        return assess(problem, centred, prepared.action_values(centred, problem.gamma))

    if init is not None:
        first = back_up(centre(init, problem.closed))
    elif shared and method is Method.AUTO and not any(jax.tree.leaves((batched[0].prepared, batched[0].rule))):
        # Only the discount varies. Undiscounted backups are done once for the whole batch, and come closest for
        # the discounts near 1, which need the most digits.
        def undiscounted(_: Array, v: Array) -> Array:
            return centre(rule.value(prepared.action_values(v, 1)), ~prepared.terminal.any())

        first = back_up(lax.fori_loop(0, 6, undiscounted, jnp.zeros(S, prepared.R.dtype)))
    else:
        first = assess(problem, jnp.zeros(S, prepared.R.dtype), prepared.R)

    budget = sweep_budget(prepared.model) if method is Method.AUTO else _MOST_BACKUPS
    # Soft policies change at every round, so sweeps of them soon lose to Newton steps.
    most_rounds = jnp.minimum(limits.max_iter, 5) if isinstance(rule, Soft) else limits.max_iter

    def finished(state: _State) -> Array:
        backup = state.backup
        done = backup.span <= noise_span(backup)
        if limits.tol is not None:
            done |= answer_and_bound(problem, backup)[1] <= limits.tol
        patience = jnp.where(backup.span > 4 * backup.rounding, S + 16, 1 if method is Method.AUTO else 8)
        return done | (state.since_least >= patience) | ~jnp.isfinite(backup.span)

    def unfinished(state: _State) -> Array:
        # Each halving of the span earns more sweeps, so that a solve that is going well is not interrupted.
        earned = _SWEEPS_A_HALVING * jnp.maximum(jnp.log2(first.span / state.backup.span), 0)
        return active & ~finished(state) & (state.work < budget + earned) & (state.log.iterations < most_rounds)

    def one_round(state: _State) -> _State:
        if method is Method.BACKUPS:
            values, policy, count = state.backup.value, state.policy, jnp.int32(0)
        else:
            values, policy, count = correct(
                problem, limits, method, coarse, shared, state.backup, state.policy, state.work == 0
            )
        backup = back_up(centre(values, problem.closed))
        since_least = jnp.where(backup.span < state.least_span, 0, state.since_least + 1)
        work = state.work + (count + A if method is Method.AUTO else count + 1)
        log = state.log.record(*answer_and_bound(problem, backup))
        return _State(backup, policy, work, jnp.minimum(backup.span, state.least_span), since_least, log)

    if method is Method.NEWTON:
        return as_estimate(problem, first, log)._replace(bound=jnp.full_like(first.span, jnp.inf)), jnp.array(False)
    log = log.record(*answer_and_bound(problem, first))
    state = _State(first, rule.policy(first.q), jnp.int32(0), first.span, jnp.int32(0), log)
    state = lax.while_loop(unfinished, one_round, state)
    estimate = as_estimate(problem, state.backup, state.log)
    good = at_full_accuracy(problem, state.backup, estimate) if limits.tol is None else estimate.bound <= limits.tol
    cut_short = ~good & ~finished(state) & (state.log.iterations >= limits.max_iter)
    return estimate._replace(cut_short=cut_short), good


def iterate(
    problem: Problem, limits: Limits, method: Method, init: Array | None, log: Log, active: Array
) -> tuple[Estimate, Array]:
    """Runs backups while they pay. Returns the estimate, and whether it is good enough to stop at."""
    model, R = shapes_of(problem.prepared.model), problem.prepared.R
    table_bytes, itemsize = 3 * R.nbytes, R.itemsize

    def member_bytes(batched: Any) -> int:
        if model._shared_by(batched[0].prepared.model):
            # The product needs some hundreds of columns to run at full speed.
            return min(table_bytes, 2**15)
        return table_bytes + model._stored_entries * itemsize

    arguments = (problem, for_sweeps(problem.prepared.model, method), limits, init, log, active)
    return knowing_batch(partial(_run, method), *arguments, member_bytes=member_bytes)
