"""Value iteration (Bellman, 1957): v <- T v, until the span of the change proves the values good enough."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxdp import bounds, plan
from jaxdp.methods import iterates
from jaxdp.methods.iterates import Iterate, Progress, Setting
from jaxdp.methods.problem import Estimate, Problem
from jaxdp.numerics import loop


def back_up(problem: Problem, v: Array, q: Array, progress: Progress) -> Iterate:
    """T v and the greedy policy, from the action values of v."""
    values, policy = problem.backup.apply(q)
    span = bounds.span(problem.prepared, problem.backup, v, q, values)
    return Iterate(v, q, values, policy, span, progress.after(problem, values, span))


def start(problem: Problem, setting: Setting) -> Array:
    return jnp.zeros_like(problem.prepared.R[:, 0]) if setting.init is None else setting.init


def init(problem: Problem, setting: Setting) -> Iterate:
    v = start(problem, setting)
    # The mean action values of zero are the rewards, which saves reading the model.
    known = setting.init is None and problem.backup.risk_neutral
    return back_up(problem, v, problem.prepared.R if known else problem.action_values(v), setting.progress)


def step(problem: Problem, last: Iterate) -> Iterate:
    # Subtracting a constant changes neither the policy nor the span, and keeps the values small (White, 1963).
    v = problem.centred(last.values)
    return back_up(problem, v, problem.action_values(v), last.progress)


def run(problem: Problem, setting: Setting) -> tuple[Estimate, Array]:
    """The estimate, and whether it is good enough to stop at."""
    first = init(problem, setting)
    stop = iterates.Stop(problem, setting, first.span, plan.MOST_BACKUPS, plan.FROZEN_BACKUPS)
    return stop.verdict(loop.iterate(partial(step, problem), first, until=stop))
