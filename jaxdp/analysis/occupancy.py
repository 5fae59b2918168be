"""Expected discounted visits to each pair."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxdp.analysis.flows import (
    Options,
    Outcome,
    chain_of,
    checked_options,
    failing,
    leaking_states,
    solve_flow,
    unless_failed,
)
from jaxdp.analysis.following import follow, raise_invalid, timed_policy
from jaxdp.analysis.start import checked_start, normalised_start, terminal_of
from jaxdp.backups.expectation import Expectation
from jaxdp.episodes import visits
from jaxdp.graph import chains
from jaxdp.models import checks, inputs, shortlist, survival
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy import Policy, as_weights, checked_policy, policy_mean
from jaxdp.models.prepared import Prepared, plan_for
from jaxdp.models.timeline import Timeline
from jaxdp.numerics.arrays import is_traced, largest, two_sum
from jaxdp.numerics.autodiff import nan_unless, transpose
from jaxdp.numerics.memory import MAX_INDEX, require_memory
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import Plan
from jaxdp.solvers.solution import SolveError, Status


def occupancy(
    mdp: Model | Sequence[Model],
    policy: ArrayLike,
    gamma: ArrayLike,
    *,
    start: ArrayLike | None = None,
    horizon: int | None = None,
    by_time: bool = False,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
) -> Float[Array, "*T S A"]:
    """Expected discounted visits, d(s, a) = sum_t gamma^t Pr(s_t = s, a_t = a). Not normalised.

    Terminal states get 0. At a discount of 1 so does an absorbing state that pays nothing; any other state
    that is visited for ever is a failure.

    Args:
        mdp: Any kind of model. With a horizon it may be a stack or a list of one for each step.
        policy: Actions `[S]` or probabilities `[S, A]`. With a horizon it may have a leading time axis.
        gamma: The discount, as for `solve`, or with a horizon as for `backward_induction`. Where it varies, a
            visit counts for the product of the discounts on the way there.
        start: A distribution or one state's index. The default is the model's, or else uniform over the states
            that are not terminal.
        horizon: The number of steps to count. The default is all of them.
        by_time: Whether to give each step's visits, `[T, S, A]`, in place of their sum. It needs a horizon.
        tol: The error to accept, summed over all entries. The default goes as far as rounding allows.
        max_iter: The most steps of the linear solver.
        init: An earlier result to start from.

    Raises:
        SolveError: If the solve fails and nothing is traced. Under a transform the result is NaN.

    Example:
        >>> swap = jaxdp.MDP([[[0, 1]], [[1, 0]]], [[0], [0]])
        >>> jaxdp.occupancy(swap, [0, 0], 0.5, start=0, horizon=3)[:, 0]
        Array([1.25, 0.5 ], dtype=float32)
    """
    if horizon is not None:
        return _over_horizon(mdp, policy, gamma, start, inputs.count("horizon", horizon, least=0), bool(by_time))
    if by_time:
        raise ValueError("by_time=True needs a horizon, the number of steps to give.")
    mdp = checks.require_model(mdp)
    policy = checked_policy(mdp, policy)
    model, discount = survival.split(mdp, gamma)
    run, options = (
        partial(_occupancy, may_be_one=discount.known_complement == 0),
        checked_options(mdp, tol, max_iter, init),
    )
    return unless_failed(run, model, policy, checked_start(mdp, start), discount, options)


def _over_horizon(mdp: Any, policy: ArrayLike, gamma: ArrayLike, start: Any, horizon: int, by_time: bool) -> Array:
    timeline, discount = Timeline.of(mdp, horizon, gamma)
    first, followed = timeline.at(0), timed_policy(timeline, policy, horizon)
    if horizon > MAX_INDEX:
        raise ValueError(f"A horizon of {horizon:,} steps overflows int32. Leave it out to count every step.")
    size = by_time * horizon * first.n_states * first.n_actions * first.dtype.itemsize
    require_memory(size, f"The visits of each of {horizon:,} steps", "Leave by_time out for their sum.", first)
    arguments = timeline, plan_for(first), followed, checked_start(first, start), discount
    result, valid, finite = _finite_occupancy(*arguments, horizon=horizon, by_time=by_time)
    if not is_traced(result, valid) and not valid:
        raise_invalid(timeline, followed)
    if not is_traced(result, finite) and not finite:
        raise SolveError(f"PRECISION: discounts above 1 make the visits overflow {first.dtype}. Use fewer steps.")
    return result


@compiled("may_be_one")
def _occupancy(
    model: Model,
    checked: Any,
    plan: Plan,
    policy: Array,
    start: Array | None,
    discount: Discount,
    options: Options,
    *,
    may_be_one: bool,
) -> Outcome:
    chain, start, valid = chain_of(model, checked, plan, policy, start, discount)
    doomed = leaking = growing = jnp.zeros_like(chain.ended)
    if may_be_one:
        constant, episodic = lax.stop_gradient(chain), valid & (chain.discount.complement == 0)
        classes = chains.recurrent_classes(constant, episodic)
        paying = policy_mean(chain.prepared.R, chain.policy) != 0
        alone = jax.ops.segment_sum(jnp.ones_like(classes), classes, len(classes)) == 1
        endless = (classes >= 0) & (paying | ~alone)
        doomed, leaking = (
            chains.Search(constant).leading_to(endless, endless.any()),
            leaking_states(constant, classes, episodic),
        )
        if constant.prepared.survival and constant.prepared.survival.may_grow:
            growing = visits.growing(constant.prepared, Expectation(constant.policy), episodic)
        chain = chain.changed(ended=chain.ended | (classes >= 0))
    flow = solve_flow(chain, start, start / jnp.where(chain.relative, chain.discount.complement, 1), options, valid)
    flow = failing(flow, (doomed & (start > 0) & ~leaking.any()) | growing, Status.UNBOUNDED)
    y, status, state = failing(flow, leaking, Status.PRECISION)
    counted = jnp.where(chain.ended, 0, y)[:, None] * as_weights(chain.policy, chain.prepared.R)
    given = chain.prepared.mass, chain.prepared.survival, chain.discount.gamma, policy, start
    return Outcome(
        nan_unless(status == Status.CONVERGED, shortlist.among_all(chain.prepared, counted), given), status, state
    )


@compiled("horizon", "by_time")
def _finite_occupancy(
    timeline: Timeline,
    plan: Plan,
    policy: Array,
    start: Array | None,
    discount: Discount,
    *,
    horizon: int,
    by_time: bool,
) -> tuple[Array, Array, Array]:
    """The visits, whether the input is valid, and whether they are finite."""
    model = timeline.at(0)
    start, proper = normalised_start(start, terminal_of(model), model.dtype)
    (gamma, complement), in_range = discount.cast(model.dtype)

    def step(carry: tuple[Array, ...], prepared: Prepared, choice: Policy, _: None) -> tuple[tuple[Array, ...], Any]:
        here, total, lost = carry
        now = jnp.where(prepared.terminal, 0, here)[:, None] * as_weights(choice, prepared.R)
        arrived = transpose(prepared.mean, here)(now)
        # Near 1 the discount has lost digits that 1 - gamma still has.
        here = jnp.where(gamma < 0.5, gamma * arrived, arrived - complement * arrived)
        return (here, total + now, lost + lax.stop_gradient(two_sum(total, now)[1])), now if by_time else None

    def first(prepared: Prepared) -> tuple[Array, ...]:
        return start, jnp.zeros_like(prepared.R), jnp.zeros_like(prepared.R)

    prepared, (_, total, lost), each, valid = follow(timeline, plan, policy, step, first, None, horizon)
    among_all, valid = partial(shortlist.among_all, prepared), valid & proper & in_range
    result = jax.vmap(among_all)(each) if by_time else among_all(total + lost)
    finite = largest(lax.stop_gradient(total)) < jnp.inf
    return nan_unless(valid & finite, result, (prepared.mass, timeline.survival, gamma, policy, start)), valid, finite
