"""Policy iteration (Howard, 1960): evaluate the policy by a linear solve, and improve it, until it is stable.

Each evaluation solves for the correction that the policy's residual calls for. So evaluating one policy again refines
its values, and the method is Newton's on T v - v.
"""

from functools import partial

import jax.numpy as jnp

from jaxdp import bounds
from jaxdp.bounds import Advantages
from jaxdp.linear.proposal import propose
from jaxdp.methods import rounds
from jaxdp.methods.problem import Problem
from jaxdp.methods.rounds import Progress, Round, Task
from jaxdp.numerics import loop


def init(problem: Problem, task: Task) -> Round:
    """With no residual yet, the first step only takes advantages. That way they are compiled once."""
    zeros, table = jnp.zeros_like(task.values.high), jnp.zeros_like(task.R)
    found = Advantages(table, table, table, zeros[0])
    return Round(task.values, task.policy, found, zeros, zeros, zeros > 0, Progress.none(problem, task))


def step(problem: Problem, task: Task, last: Round) -> Round:
    # Policy evaluation: (I - gamma P) correction = residual.
    chain = problem.regular_chain(last.policy, last.values.high, fresh=last.progress.excess == jnp.inf)
    correction = propose(chain, last.residual, last.progress.target)
    values = rounds.corrected(problem, task, last, correction)

    # Policy improvement.
    found = problem.advantages(task.R, task.reward_error, values)
    evaluation = rounds.assess(problem, task, last, correction, found)
    choice = problem.improve(values, found, last.policy, evaluation.doubt)

    # The new policy's residual, and what it proves.
    residual = jnp.where(problem.ended, 0, problem.backup.earned(found.advantage, choice.policy))
    proved = jnp.where(problem.ended, 0, bounds.residual_bounds(problem.backup, found, choice.policy))
    progress = last.progress.after(problem, task, values, found, evaluation, choice, proved)
    return Round(values, choice.policy, found, residual, proved, choice.refused, progress)


def run(problem: Problem, task: Task) -> Round:
    return loop.iterate(partial(step, problem, task), init(problem, task), until=lambda last: last.progress.done)
