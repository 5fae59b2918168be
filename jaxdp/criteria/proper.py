"""At a discount of 1, policy iteration among proper policies: those that are sure to end.

That keeps it sound (Bertsekas and Tsitsiklis, 1991). A state that can stay for ever where nothing is paid, in a
zero-reward end component, gets one more action, "stop", which ends the episode for nothing. It is the last column of
the tables here. The pairs that can stay so are called free.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jaxdp import graph, plan
from jaxdp.bounds import Advantages, Values
from jaxdp.criteria import cycles, rare_moves
from jaxdp.linear.chain import Chain
from jaxdp.methods import sharpening
from jaxdp.methods.problem import Choice, Doubt, Estimate, Limits, Problem
from jaxdp.methods.rounds import Round, Task
from jaxdp.methods.sharpening import Turn
from jaxdp.models.base import Differences
from jaxdp.models.policy import Policy, as_weights
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import first_largest, largest, maxima, pick, roundoff, with_column


class Stopping(Problem):
    """The problem with the action "stop"."""

    free: Bool[Array, "S A"]
    mixed: Bool[Array, "S A"]
    """The pairs that may lie on a cycle with rewards of both signs."""

    @property
    def episodic(self) -> Array:
        return self.discount.complement == 0

    @property
    def stop(self) -> int:
        return self.free.shape[1]

    def differences(self, values: Values) -> Differences:
        change, size, error = super().differences(values)
        change, size = with_column(change, -values.high), with_column(size, jnp.abs(values.high))
        return Differences(change, size, with_column(error, 0))

    def chain(self, policy: Policy, v: Array) -> Chain:
        return super().chain(jnp.minimum(policy, self.stop - 1), v).changed(ended=self.ended | (policy == self.stop))

    def improve(self, found: Advantages, policy: Policy, doubt: Doubt) -> Choice:
        tie = jnp.maximum(doubt.floor, plan.free_tie(roundoff(self.dtype)) * found.largest_value)
        noise = found.noise + tie * with_column(self.free, False)
        greedy, gain = self.backup.improve(found.advantage, noise, policy, doubt.unrefined)
        first, loss = doubt.unrefined == jnp.inf, _losses(found, policy, greedy, doubt)
        policy, exists = _made_proper(self, greedy, loss, first | (gain > 0).any(), doubt.after_backups)
        refused = ~first & (policy != greedy)
        # A real gain that closes a cycle can be earned again and again. On any other cycle it is the values' error.
        may_gain = refused & pick(with_column(self.mixed, False), greedy)
        repeats = (may_gain & (gain > plan.real_gain(len(gain)) * doubt.residual)).any()
        return Choice(policy, jnp.where(refused, 0, gain), refused, repeats | (~exists & (doubt.residual < jnp.inf)))


def finish(total: Problem, limits: Limits, start: Estimate, active: Array) -> Estimate:
    """Three runs of policy iteration: for the solution, for its sharp bound, and for cycles of mixed signs."""
    prepared, u = total.prepared, roundoff(total.dtype)
    R, live = prepared.R, prepared.live & total.episodic & active
    # A cycle that pays and never costs earns without limit, however rarely it pays.
    zero, pays = live & (R == 0), live & (R > 0)
    searches = jnp.stack([zero, zero | pays, live & (live & (R < 0)).any()]), jnp.stack([zero, pays, pays])
    free, earning, mixed = lax.map(lambda pairs: graph.recurring_pairs(prepared, *pairs), searches)
    has_free, unbounded = maxima(free, earning)
    problem = Stopping(prepared, total.backup, total.discount, total.ended, free, mixed)

    task = Task.first(problem, limits, start, active & ~unbounded)
    # The extra discount of `regular_chain` would favour putting the end off for free, unless values come from below.
    below = task.values.high - jnp.where(has_free & ~problem.ended, largest(task.values.high), 0)
    task = task._replace(
        R=with_column(R, jnp.where(free.any(1), 0, -jnp.inf)),
        reward_error=jax.tree.map(lambda error: with_column(error, 0), task.reward_error),
        values=task.values._replace(high=below),
    )

    def after_solving(turn: Turn, solved: Round) -> Turn:
        # Free moves get no margin: they earn exactly nothing however long they last.
        turn = sharpening.pose(problem, limits, turn, solved, exempt=with_column(free, True))
        floor = plan.second_order(u) * solved.found.largest_value
        task = turn.task._replace(target=jnp.where(has_free, 0, turn.task.target), floor=jnp.where(has_free, floor, 0))
        return turn._replace(task=task, notes=cycles.note(R, free, mixed, solved))

    def after_bounding(turn: Turn, error: Round) -> Turn:
        unseen = plan.NEAR_ROUNDING * (error.found.noise + error.found.rounding + turn.task.floor)
        gaining = (error.found.advantage > unseen) & with_column(free, False)
        proved = jnp.where(gaining.any(1), jnp.inf, error.residual_bounds)
        # A refused action closes a cycle, and the next run judges whether that gains.
        proved = jnp.where(error.refused, jnp.where(turn.estimate.cut_short, jnp.inf, 0), proved)
        return sharpening.sharpen(problem, turn, error, proved)._replace(task=cycles.task(turn))

    first = Turn.first(task, start, cycles.Notes.blank(R))
    last = sharpening.in_turn(problem, first, after_solving, after_bounding, cycles.judge)
    estimate = last.estimate._replace(unbounded=last.estimate.unbounded | unbounded)
    trapped = rare_moves.Staying.within(earning, earning.any(1), R.dtype)
    level = [claim._replace(pairs=claim.pairs & ~estimate.unbounded) for claim in last.notes.claims]
    return _without_stop(problem, rare_moves.unless_left(problem, estimate, [trapped, *level]))


def _losses(found: Advantages, old: Array, greedy: Array, doubt: Doubt) -> Array:
    """What each action loses beside the greedy one, or infinity if it may not take that one's place."""
    advantage, dtype = found.advantage, found.advantage.dtype
    tie = jnp.where(doubt.after_backups, plan.SWEPT_TIE * found.largest_value, 0)
    least = with_column(jnp.zeros_like(advantage[:, 1:]), float(jnp.finfo(dtype).tiny))  # "Stop" loses every tie.
    loss = jnp.maximum(pick(advantage, greedy)[:, None] - advantage - tie, least)
    # The first policy may be any. Later ones keep to the old and the greedy actions, so that no value falls.
    allowed = (doubt.unrefined == jnp.inf) | (as_weights(old, loss) + as_weights(greedy, loss) > 0)
    return jnp.where(allowed & (advantage > -jnp.inf), loss, jnp.inf)


def _made_proper(problem: Stopping, policy: Array, loss: Array, needed: Array, hasten: Array) -> tuple[Array, Array]:
    """A proper policy that departs little from this one, and whether there is one.

    States are joined to the ones that end, a layer at a time. When none can be, the loss that is tolerated goes up, so
    a tie or a gain that was only rounding is given up before a real gain. To `hasten` is to break ties in favour of
    the likeliest step towards the end, and not of the policy.
    """
    prepared, needed, tiny = problem.prepared, needed & problem.episodic, float(jnp.finfo(problem.dtype).tiny)
    preference = jnp.where(hasten, 0, 2 * as_weights(policy, loss))

    def join(state: tuple[Array, ...]) -> tuple[Array, ...]:
        policy, joined, tolerated, _ = state
        into = with_column(prepared.chance(joined), tiny)
        cost = jnp.where(~joined[:, None] & (into > 0), loss, jnp.inf)
        least = -maxima(-cost)[0]
        tolerated = jnp.where(least <= tolerated, tolerated, 2 * least)
        score = jnp.where((cost <= tolerated) & (cost < jnp.inf), into + preference, -1)
        choice = first_largest(score, axis=1)
        joins = pick(score, choice) > 0
        return jnp.where(joins, choice, policy), joined | joins, tolerated, (~(joined | joins)).any()

    joined = prepared.terminal | ~needed
    if prepared.plan.linear != "dense":  # Most states end as they are, which a search of that one chain finds sooner.
        chain = problem.chain(policy, jnp.zeros_like(loss[:, 0])).changed(prepared=prepared)
        joined = graph.Search(chain).leading_to(joined | chain.ended, needed)
    start: tuple[Array, ...] = (policy, joined, jnp.zeros((), problem.dtype), (~joined).any())
    policy, _, _, some_left = loop.iterate(join, start, until=lambda state: ~(state[3] & (state[2] < jnp.inf)))
    return policy, ~some_left


def _without_stop(problem: Stopping, estimate: Estimate) -> Estimate:
    """Replaces "stop" by a free action.

    That can lead to other states that are worth nothing. They must take free actions too, or rewards that cancel
    could lead back, and the episode would neither end nor rest.
    """
    policy, free = estimate.policy, problem.free
    stops, size = maxima(policy == problem.stop, jnp.abs(estimate.values))
    # Before the values settle, "stop" may not be what staying would earn.
    unsettled = estimate.cut_short & stops
    worthless = unsettled | (
        estimate.values <= jnp.minimum(estimate.bound, plan.WORTHLESS * roundoff(size.dtype) * size)
    )
    first_free = first_largest(free, axis=1)
    stays = (policy == problem.stop) | (stops & worthless & pick(free, first_free) & ~pick(free, policy))
    return estimate._replace(
        policy=jnp.where(stays, first_free, policy), bound=jnp.where(unsettled, jnp.inf, estimate.bound)
    )
