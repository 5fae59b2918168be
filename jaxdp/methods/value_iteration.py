"""Value iteration (Bellman, 1957): v <- T v, until the span of the change proves the values good enough."""

from functools import partial

from jax import Array, lax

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


def init(problem: Problem, setting: Setting) -> Iterate:
    v = problem.starting_values(setting.init)
    # The mean action values of zero are the rewards, which saves reading the model.
    known = setting.init is None and problem.backup.risk_neutral
    return back_up(problem, v, problem.prepared.R if known else problem.action_values(v), setting.progress)


def step(problem: Problem, last: Iterate) -> Iterate:
    # Subtracting a constant changes neither the policy nor the span, and keeps the values small (White, 1963).
    v = problem.centred(last.values)
    # XLA would otherwise store what follows from these two tables outside the loop, and each backup would read more.
    v, R, mass = lax.optimization_barrier((v, problem.prepared.R, problem.prepared.mass))
    problem = problem.changed(prepared=problem.prepared._replace(R=R, mass=mass))
    return back_up(problem, v, problem.action_values(v), last.progress)


def run(problem: Problem, setting: Setting) -> tuple[Estimate, Array]:
    """The estimate, and whether it is good enough to stop at."""
    first = init(problem, setting)
    stop = iterates.Stop(problem, setting, first.span, plan.MOST_BACKUPS, plan.FROZEN_BACKUPS)
    return stop.verdict(loop.iterate(partial(step, problem), first, until=stop))
