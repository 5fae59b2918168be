"""The states that the graph settles in a problem with a goal, and the solution with those put back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.graph import reachability
from jaxdp.graph.chains import States
from jaxdp.graph.reachability import Pairs
from jaxdp.models.base import Model, RowSums, row_sums
from jaxdp.models.policy import as_weights
from jaxdp.models.prepared import Prepared, prepare
from jaxdp.numerics.arrays import first_largest
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.numerics.compiling import compiled
from jaxdp.plan import Plan
from jaxdp.solvers.solution import Solution, Status, blanked_unless


class Settled(NamedTuple):
    states: States
    stopped: States
    """Those of them that end the episode."""
    dead: States
    """Those from which the goal is not sure, where it has to be."""
    terminal_value: Array
    """What they are worth to the other states, or NaN if the model is bad."""
    policy: Array
    sums: RowSums
    """With the rewards to maximise in the other states."""
    suspect: Array
    """A state where any of that may rest on taking an operator's weight for noise, or -1."""


@compiled("chance", "sign")
def settle(
    model: Model, checked: Any, plan: Plan, goal: States, avoid: States | None, *, chance: bool, sign: int
) -> Settled:
    """For the `chance` of the goal, or else the total until then. A `sign` of -1 minimises."""
    sums = checked or row_sums(model)
    prepared = prepare(model, sums, plan)
    graph, R = lax.stop_gradient(prepared), prepared.R
    valid = graph.valid()
    stopped = graph.terminal | goal | (False if avoid is None else avoid)
    pairs = graph.live & ~stopped[:, None]
    policy = first_largest(R != -jnp.inf, axis=1)
    if chance:
        never, surely, policy = (_most_likely if sign > 0 else _least_likely)(graph, pairs, goal, policy, valid)
        states = never | surely
        dead = jnp.zeros_like(goal)
        worth = sign * surely
        paid = jnp.zeros_like(R)
        relied_on = (surely if sign < 0 else never)[:, None] | (states[:, None] & (as_weights(policy, R) > 0))
        unsure = graph.may_leave(never + 2 * surely, pairs & relied_on)
    else:
        sure = reachability.sure_pairs(graph, pairs, goal, valid)
        states = ~sure.any(1)
        worth = jnp.zeros_like(R[:, 0])
        paid = sign * finite(R)
        dead = states & ~goal
        unsure = graph.may_leave(dead, sure | (pairs & dead[:, None] & ~graph.can_enter(~dead)))
        pairs = sure
    sums = sums._replace(reward=jnp.where(pairs, paid, -jnp.inf), reward_error=None if chance else sums.reward_error)
    suspect = jnp.where(unsure.any(), first_largest(unsure), -1)
    return Settled(states, stopped, dead, jnp.where(valid, worth, jnp.nan).astype(R.dtype), policy, sums, suspect)


def _most_likely(graph: Prepared, pairs: Pairs, goal: States, policy: Array, active: Array) -> tuple[Array, ...]:
    """The states whose best chance is 0, those where it is 1, and the policy with the actions that this takes."""
    never = ~reachability.leading_to(graph, pairs, goal, active)
    sure = reachability.sure_pairs(graph, pairs & ~never[:, None], goal, active)
    onward = reachability.routes(graph, sure, goal, sure.any()).actions(graph)
    return never, goal | sure.any(1), jnp.where(sure.any(1), onward, policy)


def _least_likely(graph: Prepared, pairs: Pairs, goal: States, policy: Array, active: Array) -> tuple[Array, ...]:
    """The same for the least chance."""
    missed = ~pairs.any(1) & ~goal
    away = reachability.closed_pairs(graph, pairs, active, safe=missed)
    never = away.any(1) | missed
    surely = ~reachability.leading_to(graph, pairs, never, active)
    return never, surely, jnp.where(away.any(1), first_largest(away, axis=1), policy)


@compiled("chance", "sign")
def restored(
    model: Model, checked: Any, settled: Settled, keep_last: Any, solution: Solution, *, chance: bool, sign: int
) -> Solution:
    """From the solution for the other states, that of the whole model with the user's sign."""
    prepared = prepare(model, checked)
    known = settled.states & (solution.policy >= 0)

    def whole(value: Array) -> Array:
        value = sign * jnp.where(settled.dead & ~jnp.isnan(value), -jnp.inf, value)
        # Rounding can take a chance just past 0 or 1, and the sign leaves zeros negative.
        return overwrite(value, (value == 0) | (chance & ((value < 0) | (value > 1))), value > 0)

    own = prepared.mean(solution.value) - solution.value[:, None] if chance else 0
    own = jnp.where(prepared.R == -jnp.inf, -jnp.inf, jnp.where(settled.stopped[:, None], 0, own))
    advantage, history = vars(solution)["advantage"], solution.history  # A large `GridMDP` has no advantages.
    withdrawn = (settled.suspect >= 0) & (solution.status != Status.INVALID)
    solution = solution._with(
        value=whole(solution.value),
        policy=jnp.where(known, settled.policy, solution.policy),
        advantage=None if advantage is None else sign * jnp.where(known[:, None], own, advantage),
        history=history and history._replace(value=jax.vmap(whole)(history.value)),
        terminal=settled.stopped,
        error_bound=jnp.where(withdrawn, jnp.inf, solution.error_bound),
        status=jnp.where(withdrawn, jnp.int32(Status.PRECISION), solution.status),
    )
    return blanked_unless(~withdrawn | keep_last, solution, ())
