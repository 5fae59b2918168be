"""The derivative of a solution, by the implicit function theorem.

At the solution the residual is zero, and stays so to first order if the values move by the solution of one
linear system in the policy's chain. A maximum moves as its best action does.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.graph import recurrent_classes
from jaxdp.models.policy import Policy
from jaxdp.numerics import linear
from jaxdp.numerics.arrays import is_float, pick
from jaxdp.numerics.autodiff import Pushforward, implicit
from jaxdp.solvers.problem import Criterion, Problem
from jaxdp.solvers.rules import Best


class Root(NamedTuple):
    centred: Array
    gain: Array
    """One for each state, all equal."""
    advantage: Array


def _tangent(problem: Problem, root: Root, aux: tuple[Policy, Array], push: Pushforward) -> Root:
    chosen, ok = aux
    prepared = problem.prepared
    policy = chosen if isinstance(problem.rule, Best) else problem.rule.policy(root.advantage)
    chain = problem.chain(policy, prepared.terminal).changed(undiscounted=problem.average)
    if problem.criterion is Criterion.TOTAL:
        # Idling counts as ending, but only where it goes on for ever: a state on the way there still moves.
        resting = recurrent_classes(lax.stop_gradient(chain), ok & problem.episodic) >= 0
        chain = chain.changed(ended=chain.ended | resting)

    q = push(lambda moved: jnp.where(prepared.live, moved.prepared.action_values(root.centred, moved.gamma), 0))
    own = push(lambda moved: moved.rule.earned(root.advantage, policy))
    mean = (policy * q).sum(1) if is_float(policy) else pick(q, policy)
    centred, gain = linear.inverse(chain, jnp.where(chain.ended, 0, mean + own), active=ok)
    future = jax.linearize(prepared.mean, root.centred)[1](centred)
    advantage = q + problem.gamma * future - (centred + gain)[:, None]
    return Root(centred, gain, jnp.where(prepared.live, advantage, 0))


def differentiable(problem: Problem, root: Root, policy: Policy, ok: Array) -> Root:
    """`root`, with its derivatives with respect to `problem`. They are finite and meaningless unless `ok`."""
    return implicit(_tangent, problem, root, (policy, ok))
