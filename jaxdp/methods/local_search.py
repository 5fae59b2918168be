"""The first stage for a model with many actions, where full backups are nearly all of the cost.

Between two of them, modified policy iteration runs on with backups that try only some actions near the current ones.
That assumes nothing of the model, since only a full backup gives a bound or ends the loop.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxdp import plan
from jaxdp.methods import iterates, partial_evaluation, value_iteration
from jaxdp.methods.iterates import Iterate, Progress, Setting
from jaxdp.methods.problem import Estimate, Problem
from jaxdp.models import shortlist
from jaxdp.models.prepared import Prepared
from jaxdp.numerics import loop


class Search(NamedTuple):
    actions: Array
    last: Iterate
    """Of the model that has only those actions."""


def _back_up(problem: Problem, narrowed: Prepared, v: Array, progress: Progress) -> Search:
    assert narrowed.shortlist
    problem = problem.changed(prepared=narrowed)
    last = value_iteration.back_up(problem, v, problem.action_values(v), progress)
    return Search(narrowed.shortlist.actions[:, 0], last)


def _among_all(problem: Problem, v: Array, _: Array) -> Prepared:
    return shortlist.greedy(problem.whole, v, problem.discount.gamma)


def _nearby(problem: Problem, v: Array, actions: Array) -> Prepared:
    return shortlist.narrow(problem.whole, shortlist.climb(problem.whole, v, problem.discount.gamma, actions)[:, None])


def _improved(problem: Problem, choose: Callable, values: Array, old: Search, sweeps: Array | int) -> Search:
    v = problem.centred(values)
    actions, last = _back_up(problem, choose(problem, v, old.actions), v, old.last.progress)
    return Search(actions, last._replace(progress=last.progress.with_sweeps(sweeps, (old.actions, actions))))


def _step(problem: Problem, setting: Setting, choose: Callable, old: Search) -> Search:
    """One round of modified policy iteration."""
    schedule = plan.shortlist_schedule(problem.prepared.plan)
    values, sweeps = partial_evaluation.evaluate(problem.listing(old.actions[:, None]), setting, old.last, schedule)
    return _improved(problem, choose, values, old, sweeps)


def _step_after_climbing(problem: Problem, setting: Setting, old: Search) -> Search:
    """Rounds among nearby actions until they settle, which are not logged, and then a full backup."""
    progress = old.last.progress
    unlogged = Progress.none(problem, progress.log.muted())._replace(work=progress.work, changing=progress.changing)
    stop = iterates.Stop(problem, setting, old.last.span, problem.prepared.plan.sweep_budget, patience=1)
    first = Search(old.actions, old.last._replace(progress=unlogged))
    actions, last = loop.iterate(partial(_step, problem, setting, _nearby), first, until=lambda new: stop(new.last))
    settled = Search(actions, last._replace(progress=progress._replace(work=last.progress.work)))
    return _improved(problem, _among_all, last.values, settled, 0)


def run(problem: Problem, setting: Setting, *, sweeps: bool) -> tuple[Estimate, Array]:
    """Modified policy iteration, or value iteration without `sweeps`.

    The problem must list the best actions for the starting values. The estimate's policy is of all the actions.
    """
    first = _back_up(problem, problem.prepared, problem.starting_values(setting.init), setting.progress)
    chosen_by_us = sweeps and setting.limits.sweeps is None

    def step(old: Search) -> Search:
        if chosen_by_us and plan.climbs(problem.whole._structure):
            return _step_after_climbing(problem, setting, old)
        if sweeps:
            return _step(problem, setting, _among_all, old)
        return _improved(problem, _among_all, old.last.values, old, 0)

    limits = (problem.prepared.plan.sweep_budget, 1) if chosen_by_us else (plan.MOST_BACKUPS, plan.FROZEN_BACKUPS)
    stop = iterates.Stop(problem, setting, first.last.span, *limits)
    actions, last = loop.iterate(step, first, until=lambda new: stop(new.last))
    estimate, good = dataclasses.replace(stop, problem=problem.listing(actions[:, None])).verdict(last)
    return estimate._replace(policy=actions), good
