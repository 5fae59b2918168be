"""Modified policy iteration (Puterman and Shin, 1978): cheap sweeps of the greedy policy between two backups."""

from functools import partial

import jax
from jax import Array, lax

from jaxdp import plan
from jaxdp.methods import iterates, partial_evaluation, value_iteration
from jaxdp.methods.iterates import Iterate, Setting
from jaxdp.methods.problem import Estimate, Problem
from jaxdp.numerics import loop


def step(problem: Problem, setting: Setting, last: Iterate) -> Iterate:
    if not problem.backup.adapts:  # A given policy need not be carried from round to round.
        last = last._replace(policy=problem.backup.policy(last.q))
    # Partial policy evaluation.
    values, sweeps = partial_evaluation.evaluate(problem, setting, last)
    # Policy improvement, which is one step of value iteration.
    new = value_iteration.step(problem, last._replace(values=values))
    policies = (last.policy, new.policy) if problem.backup.adapts else None
    return new._replace(progress=new.progress.with_sweeps(sweeps, policies))


def run(problem: Problem, setting: Setting) -> tuple[Estimate, Array]:
    """The estimate, and whether it is good enough to stop at."""
    first = value_iteration.init(problem, setting)
    if setting.limits.sweeps is None:  # Policy iteration takes over when it becomes the cheaper way to finish.
        stop = iterates.Stop(problem, setting, first.span, problem.prepared.plan.sweep_budget, patience=1)
    else:
        stop = iterates.Stop(problem, setting, first.span, plan.MOST_BACKUPS, plan.FROZEN_BACKUPS)

    def rounds(first: Iterate) -> Iterate:
        own = setting._replace(shared=setting.shared and setting.shared._approximate())
        with jax.named_scope("rounds"):  # For profiles.
            return loop.iterate(partial(step, problem, own), first, until=stop)

    if setting.shared is None:
        return stop.verdict(rounds(first))
    # After a head start, the copy of a shared matrix is seldom needed.
    return stop.verdict(lax.cond(loop.in_any_member(~stop(first)), rounds, lambda first: first, first))
