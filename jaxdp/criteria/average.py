"""The best long-run reward a step.

Every policy comes to stay in an end component, and the states of one share their best gain. So with several, each is
solved by itself, and choosing where to stay is a problem of total reward (Ashok and others, 2017).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.backups.maximum import Maximum
from jaxdp.bounds import Values
from jaxdp.criteria.total import Total
from jaxdp.criteria.unichain import Unichain
from jaxdp.episodes import proper
from jaxdp.episodes.survey import Cycles
from jaxdp.graph.chains import is_single, recurrent_classes
from jaxdp.graph.components import Components, end_components
from jaxdp.methods import policy_iteration
from jaxdp.methods.problem import Estimate, Limits
from jaxdp.methods.rounds import Task
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy import as_weights
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import extremes, pick, select
from jaxdp.numerics.memory import MAX_INDEX
from jaxdp.solvers import call
from jaxdp.solvers.call import Options
from jaxdp.solvers.solution import Solution


class _Homes(NamedTuple):
    """Where a policy can stay for ever."""

    components: Components
    classes: Array
    """The labels of the components, and -1 outside them."""
    several: Array
    """Whether there is more than one, if the terminal states count as one."""


class _Turn(NamedTuple):
    ended: Array
    classes: Array
    task: Task
    estimate: Estimate
    differ: Array
    """Whether the gains were found to."""


class Average(Unichain):
    simpler = Unichain

    def take_survey(self, active: Array) -> _Homes:
        components = end_components(self.prepared, self.prepared.live & active)
        classes = jnp.where(components.pairs.any(1), components.label, -1)
        return _Homes(components, classes, components.pairs.any() & (self.prepared.has_terminal | ~is_single(classes)))

    def finish_unless_episodic(self, limits: Limits, start: Estimate, active: Array) -> Estimate:
        return super().finish(limits, start, active)

    def finish(self, limits: Limits, start: Estimate, active: Array) -> Estimate:
        """Two runs of policy iteration: within the components if there are several, and then over all the states."""
        homes, whole = self.take_survey(active), Task.first(self, limits, start, active)
        (_, pairs), outside = homes.components, homes.classes < 0
        values = Values(jnp.where(outside, 0, whole.values.high), whole.values.low, 0 * whole.values.gain)
        R = jnp.where(pairs | outside[:, None], whole.R, -jnp.inf)
        policy = jnp.where(pick(R, start.policy) > -jnp.inf, start.policy, self.backup.policy(R))
        within = whole._replace(R=R, values=values, policy=policy, active=homes.several)
        one_gain = _Turn(
            self.ended, jnp.full_like(homes.classes, jnp.where(self.relative, 0, -1)), whole, start, jnp.array(False)
        )

        def run(turn: _Turn) -> Estimate:
            problem = self.changed(ended=turn.ended, classes=turn.classes)
            return policy_iteration.run(problem, turn.task).estimate(problem)

        def choose(_: _Turn, own: Estimate) -> _Turn:
            return loop.when(homes.several, lambda turn: _after_choosing(self, homes, turn, own), one_gain)

        def conclude(turn: _Turn, solved: Estimate) -> _Turn:
            advantage = self.action_values(solved.values) - (solved.values + turn.estimate.gain)[:, None]
            advantage -= pick(advantage, turn.estimate.policy)[:, None]
            with_bias = turn.estimate._replace(values=solved.values, low=solved.low, advantage=advantage)
            return turn._replace(estimate=select(turn.differ, with_bias, solved))

        first = one_gain._replace(ended=outside, classes=homes.classes, task=within)
        return loop.in_turn(run, [choose, conclude], first).estimate


def _after_choosing(problem: Average, homes: _Homes, one_gain: _Turn, own: Estimate) -> _Turn:
    """Finds where best to stay, given each component's `own` gain. The next run is for the bias."""
    prepared, task, no = problem.prepared, one_gain.task, jnp.array(False)
    unpaid = prepared._replace(
        R=jnp.where(prepared.R == -jnp.inf, -jnp.inf, jnp.zeros_like(prepared.R)), reward_error=None
    )
    total = Total(unpaid, problem.backup, problem.discount, problem.ended)
    # Backups have weighed the bias too, so among tied actions their policy is the one to keep.
    start = one_gain.estimate._replace(values=own.gain, gain=own.gain[0], log=own.log.muted())
    cycles = Cycles(homes.components, jnp.zeros_like(homes.components.pairs), no)
    best, stays = proper.finish(total, cycles, own.gain, Limits(None, jnp.int32(MAX_INDEX)), start, homes.several)
    gain, policy, bound = best.values, jnp.where(stays, own.policy, best.policy), own.bound + best.bound
    log = own.log.revised(bound, since=task.log.iterations)
    estimate = own._replace(
        gain=gain, policy=policy, bound=bound, log=log, blame=select(best.bound > own.bound, best.blame, own.blame)
    )

    # The bias of each recurrent class averages 0, and the other states' follows from that.
    chain = problem.chain(policy, gain)
    chain = chain.changed(classes=recurrent_classes(chain, homes.several))
    bias = jnp.where(stays, own.values - chain.average(own.values), 0)
    only = jnp.where(as_weights(policy, task.R) > 0, task.R, -jnp.inf)
    evaluation = task.next(only, policy, homes.several)._replace(values=Values(bias, 0 * bias, gain))
    low, high = extremes(gain)
    differing = _Turn(
        chain.classes >= 0, jnp.full_like(homes.classes, -1), evaluation._replace(log=log.muted()), estimate, ~no
    )
    # Gains that all agree have one optimality equation, whose bias is the better.
    return select(high - low <= bound, one_gain._replace(task=task._replace(log=log)), differing)


def solve_average(
    mdp: Model,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    history: int = 0,
    progress: bool = False,
    allow_unconverged: bool = False,
) -> Solution:
    """The best average reward: gain + bias(s) = max_a R(s, a) + E[bias(s')].

    The gain lies between the least and the greatest change that a backup makes (Odoni, 1969). Periodic chains
    work. A terminal state has a gain of 0. Where the best gain differs between states, each gets its own, the policy
    earns them all, and the bias is that policy's.

    The arguments are those of `solve`, with `tol` and `history` for the gain and `init` for the bias.

    Returns:
        A `Solution` with `gain[S]`, `bias[S]` (0 at state 0) and `policy`. Its bound is on the gain.

    Example:
        >>> round(float(jaxdp.solve_average(jaxdp.problems.forest()).gain[0]), 2)
        3.24
    """
    options = Options(tol, max_iter, init, history, progress, allow_unconverged)
    return call.run(Average, mdp, Maximum(), Discount.of(1.0), options)
