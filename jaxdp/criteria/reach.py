"""The chance of reaching a goal, and the best total on the way there.

The graph settles some states. What is left is total reward, in a model in which those are terminal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.backups.maximum import Maximum
from jaxdp.criteria.total import Total
from jaxdp.graph import reachability
from jaxdp.graph.chains import States
from jaxdp.models import checks, inputs
from jaxdp.models.base import Model, RowSums, row_sums
from jaxdp.models.discount import Discount
from jaxdp.models.prepared import Prepared, is_plain, plain_plan, plan_for, prepare
from jaxdp.numerics.arrays import eagerly_if_concrete, first_largest
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import Plan
from jaxdp.solvers import call
from jaxdp.solvers.call import Options
from jaxdp.solvers.solution import Solution, SolveError


class Arriving(Total):
    """Only policies that end count."""

    idles = False


class _Settled(NamedTuple):
    states: States
    value: Array
    """Theirs, or NaN if the model is bad."""
    policy: Array
    sums: RowSums
    """With the rewards to maximise in the other states."""


def solve_reach(
    mdp: Model,
    goal: ArrayLike,
    *,
    avoid: ArrayLike | None = None,
    minimize: bool = False,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    history: int = 0,
    progress: bool = False,
    allow_unconverged: bool = False,
) -> Solution:
    """The greatest probability of reaching the goal: v = 1 there, and elsewhere v(s) = max_a E[v(s')].

    Probabilities of exactly 0 and 1 are found from the graph (Baier and Katoen, 2008, section 10.6). Rewards are
    ignored, except that -inf marks an action unavailable. A terminal state outside the goal never reaches it.

    Args:
        goal: `[S]`, True in the states to reach.
        avoid: `[S]`, True in states that must not come first. One that is also in the goal counts as the goal.
        minimize: Whether to find the least probability instead.

    The other arguments are those of `solve`.

    Example:
        >>> bold = jaxdp.solve_reach(jaxdp.problems.gambler(p=0.4), jnp.arange(101) == 100)
        >>> round(float(bold.value[50]), 4)
        0.4
    """
    options = Options(tol, max_iter, init, history, progress, allow_unconverged)
    return _solve(Total, mdp, goal, avoid, bool(minimize), options)


def solve_shortest_path(
    mdp: Model,
    goal: ArrayLike,
    *,
    minimize: bool = False,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    history: int = 0,
    progress: bool = False,
    allow_unconverged: bool = False,
) -> Solution:
    """The greatest total reward until the goal, over the policies that are sure to reach it.

    This is the stochastic shortest path of Bertsekas and Tsitsiklis (1991). Waiting for ever does not count, even if it
    is free. The value is 0 in the goal, and -inf where no policy is sure to get there.

    Args:
        goal: `[S]`, True in the states to reach.
        minimize: Whether `R` holds costs. The value is then the least total, or inf. A cost of -inf still marks an
            action unavailable.

    The other arguments are those of `solve`.

    Example:
        >>> wait_or_go = jaxdp.MDP([[[1, 0], [0.5, 0.5]], [[0, 1], [0, 1]]], [[0, 3], [0, 0]])
        >>> jaxdp.solve_shortest_path(wait_or_go, [False, True], minimize=True).value
        Array([6., 0.], dtype=float32)
    """
    options = Options(tol, max_iter, init, history, progress, allow_unconverged)
    return _solve(Arriving, mdp, goal, None, bool(minimize), options)


def _solve(criterion: type[Total], mdp: Model, goal: Any, avoid: Any, minimize: bool, options: Options) -> Solution:
    checks.require_model(mdp)
    if goal is None:
        raise ValueError("goal must be a boolean array of shape [S], but is None.")
    goal, avoid = (inputs.flags(name, x, (mdp.n_states,), "[S]") for name, x in (("goal", goal), ("avoid", avoid)))
    plan = plain_plan(mdp) if is_plain(mdp, goal, avoid) else plan_for(mdp)
    static = {"chance": criterion is Total, "minimize": minimize}
    settled, ends = _settle(mdp, mdp._checked, plan, goal, avoid, **static)
    rest = mdp._with(_reward=settled.sums.reward, terminal=settled.states, _checked=settled.sums)
    if minimize and options.init is not None:
        with eagerly_if_concrete(options.init):
            options = options._replace(init=-1.0 * inputs.values("init", options.init, mdp.n_states))
    report: Callable[[Solution], Solution] = partial(_report, mdp, mdp._checked, settled, goal, avoid, **static)
    try:
        return report(call.run(criterion, rest, Maximum(), Discount.of(1.0), options._replace(terminal_value=ends)))
    except SolveError as error:
        error.solution = error.solution and report(error.solution)
        raise


def _sign(minimize: bool) -> int:
    return -1 if minimize else 1


def _stopped(prepared: Prepared, goal: States, avoid: States | None) -> States:
    return prepared.terminal | goal | (False if avoid is None else avoid)


@compiled("chance", "minimize")
def _settle(
    model: Model, checked: Any, plan: Plan, goal: States, avoid: States | None, *, chance: bool, minimize: bool
) -> tuple[_Settled, Array]:
    """What the graph decides, and the `terminal_value` for the rest."""
    sums = checked or row_sums(model)
    prepared = prepare(model, sums, plan)
    graph, R = lax.stop_gradient(prepared), prepared.R
    valid, stopped, policy = graph.valid(), _stopped(graph, goal, avoid), first_largest(R != -jnp.inf, axis=1)
    pairs = graph.live & ~stopped[:, None]
    if not chance:
        pairs = reachability.sure_pairs(graph, pairs, goal, valid)
        states, value = ~pairs.any(1), jnp.where(goal | pairs.any(1), 0, -jnp.inf)
    else:
        if minimize:
            away = reachability.closed_pairs(graph, pairs, valid, safe=stopped & ~goal)
            never, policy = away.any(1) | (stopped & ~goal), jnp.where(away.any(1), first_largest(away, axis=1), policy)
            surely = ~reachability.leading_to(graph, pairs, never, valid)
        else:
            never = ~reachability.leading_to(graph, pairs, goal, valid)
            sure = reachability.sure_pairs(graph, pairs & ~never[:, None], goal, valid)
            onward = reachability.routes(graph, sure, goal, sure.any()).actions(graph)
            surely, policy = goal | sure.any(1), jnp.where(sure.any(1), onward, policy)
        states, value = never | surely, jnp.where(surely, _sign(minimize), 0)
    value = jnp.where(valid, value, jnp.nan).astype(R.dtype)
    paid = jnp.where(pairs, jnp.zeros_like(R) if chance else _sign(minimize) * finite(R), -jnp.inf)
    sums = sums._replace(reward=paid, reward_error=None if chance else sums.reward_error)
    return _Settled(states, value, policy, sums), jnp.where(value == -jnp.inf, 0, value)


@compiled("chance", "minimize")
def _report(
    model: Model,
    checked: Any,
    settled: _Settled,
    goal: States,
    avoid: States | None,
    solution: Solution,
    *,
    chance: bool,
    minimize: bool,
) -> Solution:
    """The solution for the whole model, with the user's sign."""
    prepared, sign, failed = prepare(model, checked), _sign(minimize), solution.policy < 0

    def whole(value: Array) -> Array:
        value = sign * jnp.where((settled.value == -jnp.inf) & ~jnp.isnan(value), -jnp.inf, value)
        return overwrite(value, (value == 0) | (chance & ((value < 0) | (value > 1))), value > 0)

    own = jnp.zeros_like(prepared.R)
    if chance:
        change = prepared.mean(solution.value) - solution.value[:, None]
        own = jnp.where(_stopped(prepared, goal, avoid)[:, None], 0, change)
    own = jnp.where(prepared.R == -jnp.inf, -jnp.inf, own)
    advantage = vars(solution)["advantage"]  # A large `GridMDP` has none.
    if advantage is not None:
        advantage = sign * jnp.where((settled.states & ~failed)[:, None], own, advantage)
    history = solution.history and solution.history._replace(value=jax.vmap(whole)(solution.history.value))
    return solution._with(
        value=whole(solution.value),
        policy=jnp.where(settled.states & ~failed, settled.policy, solution.policy),
        advantage=advantage,
        history=history,
    )
