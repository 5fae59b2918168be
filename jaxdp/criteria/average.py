"""The best long-run reward a step."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp import plan
from jaxdp.backups.maximum import Maximum
from jaxdp.bounds import Span, Values
from jaxdp.linear.chain import Chain
from jaxdp.methods import policy_iteration
from jaxdp.methods.problem import Estimate, Limits, Problem
from jaxdp.methods.rounds import Task
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy import Policy
from jaxdp.numerics.arrays import roundoff, select
from jaxdp.solvers import call
from jaxdp.solvers.call import Options
from jaxdp.solvers.solution import Solution


class Average(Problem):
    """The discount is 1, and the answer is the gain. The relative values are the bias."""

    damping = plan.DAMPING

    @property
    def horizon(self) -> Array:
        return jnp.ones((), self.dtype)

    def finish(self, limits: Limits, start: Estimate, active: Array) -> Estimate:
        return policy_iteration.run(self, Task.first(self, limits, start, active)).estimate(self)

    def span_gain(self, span: Span) -> Array:
        """A terminal state has a gain of 0, so no other gain can fit every state."""
        return jnp.where(self.relative, span.middle, 0)

    def span_bound(self, span: Span) -> Array:
        farthest = jnp.maximum(span.rise, span.fall)
        return super().span_bound(select(self.relative, span, span._replace(rise=farthest, fall=farthest)))

    def drift(self, bound: Array) -> Array:
        """The bound says nothing of the bias."""
        return jnp.full_like(bound, jnp.inf)

    def offset(self, gain: Array) -> Array:
        return gain

    def answer(self, values: Array, gain: Array) -> Array:
        return jnp.broadcast_to(gain, values.shape)

    def answer_rounding(self, largest_value: Array, gain: Array) -> Array:
        return jnp.zeros_like(gain)

    def reported(self, values: Array, gain: Array) -> tuple[Array, Array]:
        return values - values[0], gain

    def unsplit(self, values: Array, gain: Array) -> tuple[Array, Array]:
        return values, gain

    def rebased(self, values: Values) -> Values:
        return values

    def regular_chain(self, policy: Policy, v: Array, fresh: Array) -> Chain:
        return self.chain(policy, v).changed(
            discount=self.discount.at_most(plan.average_complement(roundoff(self.dtype)))
        )

    def derivative_chain(self, policy: Policy, v: Array, active: Array) -> Chain:
        return self.chain(policy, v).changed(singular=True)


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
    work. A terminal state has a gain of 0. If the best gain differs between states, the solve fails.

    The arguments are those of `solve`, with `tol` and `history` for the gain and `init` for the bias.

    Returns:
        A `Solution` with `gain[S]`, `bias[S]` (0 at state 0) and `policy`. Its bound is on the gain.

    Example:
        >>> round(float(jaxdp.solve_average(jaxdp.problems.forest()).gain[0]), 2)
        3.24
    """
    options = Options(tol, max_iter, init, history, progress, allow_unconverged)
    return call.run(Average, mdp, Maximum(), Discount.of(1.0), options)
