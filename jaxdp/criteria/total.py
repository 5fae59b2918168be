"""Total reward, for a discount that may be 1. A traced one may be either, so all of this also holds below 1."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp import graph, plan
from jaxdp.criteria import proper, rare_moves
from jaxdp.linear.chain import Chain
from jaxdp.methods import sharpening
from jaxdp.methods.problem import Estimate, Limits, Problem
from jaxdp.methods.rounds import Round, Task
from jaxdp.methods.sharpening import Turn
from jaxdp.models.policy import Policy, as_weights, mean_size, policy_mean
from jaxdp.numerics.arrays import is_float, is_nonzero, is_subnormal, least_payment, maxima, roundoff


class Total(Problem):
    """The value is that of the best policy that ends, or that stays for ever where nothing is paid."""

    may_be_episodic = True

    @property
    def episodic(self) -> Array:
        return self.discount.complement == 0

    def for_search(self) -> "Total":
        """At a discount of 1, a mean reward that counts as 0 is exactly 0, and a subnormal one is not."""
        R, error = self.prepared.R, self.prepared.reward_error
        # Whatever the discount, so that a batch of discounts still shares its rewards.
        R = jnp.where(is_subnormal(R), jnp.copysign(least_payment(R.dtype), R), R)
        error = jax.tree.map(lambda error: jnp.where(self.episodic & (R == 0), 0, error), error)
        return self.changed(prepared=self.prepared._replace(R=R, reward_error=error))

    def derivative_chain(self, policy: Policy, v: Array, active: Array) -> Chain:
        """Staying for ever counts as ending, but only in a recurrent class: a state on the way there still moves."""
        chain = self.chain(policy, v)
        recurrent = graph.recurrent_classes(lax.stop_gradient(chain), active & self.episodic) >= 0
        return chain.changed(ended=chain.ended | recurrent)

    def finish_unless_episodic(self, limits: Limits, start: Estimate, active: Array) -> Estimate:
        return sharpening.finish(self, limits, start, active)

    def finish(self, limits: Limits, start: Estimate, active: Array) -> Estimate:
        if self.backup.adapts and not is_float(start.policy):
            return proper.finish(self, limits, start, active)
        # The backup always uses the same actions, so the graph says before any arithmetic where episodes end.
        problem, trapped, unbounded = _with_ends(self, active & self.episodic)

        def after_solving(turn: Turn, solved: Round) -> Turn:
            found = unbounded | (problem.backup.regularised & _still_climbing(problem, solved))
            progress = solved.progress._replace(unbounded=found)
            return sharpening.pose(problem, limits, turn, solved._replace(progress=progress))

        first = Turn.first(Task.first(problem, limits, start, active & ~unbounded), start)
        estimate = sharpening.in_turn(problem, first, after_solving, partial(sharpening.sharpen, problem)).estimate
        return rare_moves.unless_left(problem, estimate, [trapped])


def _with_ends(problem: Total, active: Array) -> tuple[Total, rare_moves.Staying, Array]:
    """Ends the episode where nothing is ever paid again. Also says who is trapped, and whether that is fatal."""
    prepared, backup, R = problem.prepared, problem.backup, problem.prepared.R
    policy = prepared.live.astype(R.dtype) if backup.adapts else backup.policy(R)
    used = prepared.live & is_nonzero(as_weights(policy, R))
    pays, costs = (used & (R > 0)).any(1), (used & (R < 0)).any(1)
    fair = jnp.abs(backup.value(R)) <= plan.FAIR_BET * roundoff(R.dtype) * mean_size(R, backup.policy(R))
    unpaid = jnp.where(pays & costs, fair, ~pays & ~costs)
    if backup.regularised:  # Any choice earns entropy.
        unpaid &= used.sum(1) == 1

    search = graph.Search(Chain(prepared, policy, prepared.terminal, problem.discount, problem.relative))
    ended = prepared.terminal | (active & ~search.leading_to(~unpaid | prepared.terminal, active))
    endless = active & ~search.leading_to(ended, active)
    trapped = used & (ended | endless)[:, None] & active
    if backup.regularised:  # Putting off the end at no cost earns entropy without limit.
        earning = graph.closed_pairs(prepared, used & (R >= 0) & ~ended[:, None] & active, used)
        endless, trapped = endless | earning.any(1), trapped | earning
    region = jnp.where(endless, 2, jnp.where(ended, 0, 1))
    return problem.changed(ended=ended), rare_moves.Staying.within(trapped, region, R.dtype), endless.any()


def _still_climbing(problem: Total, solved: Round) -> Array:
    """Whether only the extra discount of `regular_chain` is holding the values back."""
    found, u = solved.found, roundoff(problem.dtype)
    noise = policy_mean(found.noise, solved.policy) + problem.backup.rounding(found.advantage, solved.residual)
    residual, noise = maxima(solved.residual, noise)
    return problem.episodic & ~solved.progress.cut_short & (residual > plan.climbing(u, noise, found.largest_value))
