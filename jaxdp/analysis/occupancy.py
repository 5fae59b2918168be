"""Expected discounted visits to each pair."""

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
from jaxdp.analysis.start import checked_start, normalised_start
from jaxdp.graph import chains
from jaxdp.models import inputs, shortlist
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy import as_weights, checked_policy, normalised, policy_mean, varies_in_time
from jaxdp.numerics.arrays import two_sum
from jaxdp.numerics.autodiff import nan_unless, transpose
from jaxdp.numerics.memory import MAX_INDEX
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import Plan
from jaxdp.solvers.solution import Status


def occupancy(
    mdp: Model,
    policy: ArrayLike,
    gamma: ArrayLike,
    *,
    start: ArrayLike | None = None,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
) -> Float[Array, "S A"]:
    """Expected discounted visits, d(s, a) = sum_t gamma^t Pr(s_t = s, a_t = a). Not normalised.

    Terminal states get 0. At a discount of 1 so does an absorbing state that pays nothing; any other state
    that is visited for ever is a failure.

    Args:
        mdp: Any kind of model.
        policy: Actions `[S]` or probabilities `[S, A]`. With a horizon it may have a leading time axis.
        gamma: The discount, in [0, 1].
        start: A distribution or one state's index. The default is the model's, or else uniform over the states
            that are not terminal.
        horizon: The number of steps to count. The default is all of them.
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
    horizon = None if horizon is None else inputs.count("horizon", horizon, least=0)
    policy, discount = checked_policy(mdp, policy, horizon), Discount.of(gamma)
    arguments = policy, checked_start(mdp, start), discount
    if horizon is None:
        run = partial(_occupancy, may_be_one=discount.known_complement == 0)
        return unless_failed(run, mdp, *arguments, checked_options(mdp, tol, max_iter, init))
    if horizon > MAX_INDEX:
        raise ValueError(f"A horizon of {horizon:,} steps overflows int32. Leave it out to count every step.")
    return unless_failed(partial(_finite_occupancy, horizon=horizon), mdp, *arguments)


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
    doomed = leaking = jnp.zeros_like(chain.ended)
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
        chain = chain.changed(ended=chain.ended | (classes >= 0))
    flow = solve_flow(chain, start, start / jnp.where(chain.relative, chain.discount.complement, 1), options, valid)
    y, status, state = failing(
        failing(flow, doomed & (start > 0) & ~leaking.any(), Status.UNBOUNDED), leaking, Status.PRECISION
    )
    visits = jnp.where(chain.ended, 0, y)[:, None] * as_weights(chain.policy, chain.prepared.R)
    given = chain.prepared.mass, chain.discount.gamma, policy, start
    return Outcome(
        nan_unless(status == Status.CONVERGED, shortlist.among_all(chain.prepared, visits), given), status, state
    )


@compiled("horizon")
def _finite_occupancy(
    model: Model, checked: Any, plan: Plan, policy: Array, start: Array | None, discount: Discount, *, horizon: int
) -> Outcome:
    prepared, policy = shortlist.for_policy(model, checked, plan, policy)
    dtype = prepared.R.dtype
    start, valid = normalised_start(start, prepared.terminal, dtype)
    (gamma, complement), in_range = discount.cast(dtype)
    onward = transpose(prepared.mean, start)

    @jax.checkpoint
    def step(carry: tuple[Array, Array, Array], current: Array | None) -> tuple[tuple[Array, Array, Array], Array]:
        here, total, lost = carry
        choice, allowed = normalised(policy if current is None else current, prepared)
        visits = jnp.where(prepared.terminal, 0, here)[:, None] * as_weights(choice, prepared.R)
        arrived = onward(visits)
        # Near 1 the discount has lost digits that 1 - gamma still has.
        here = jnp.where(gamma < 0.5, gamma * arrived, arrived - complement * arrived)
        return (here, total + visits, lost + lax.stop_gradient(two_sum(total, visits)[1])), allowed

    zeros = jnp.zeros(prepared.R.shape, dtype)
    (_, total, lost), allowed = lax.scan(
        step, (start, zeros, zeros), policy if varies_in_time(policy) else None, horizon
    )
    valid &= in_range & allowed.all() & prepared.valid()
    status = jnp.where(valid, Status.CONVERGED, Status.INVALID)
    visits = nan_unless(valid, shortlist.among_all(prepared, total + lost), (prepared.mass, gamma, policy, start))
    return Outcome(visits, status, jnp.int32(0))
