"""The long-run share of time in each state."""

import dataclasses
from typing import Any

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
from jaxdp.analysis.start import checked_start
from jaxdp.graph import chains
from jaxdp.linear import regeneration
from jaxdp.linear.chain import Chain
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy_checks import checked_policy
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import select
from jaxdp.numerics.autodiff import nan_unless, overwrite
from jaxdp.numerics.compiling import compiled
from jaxdp.plan import STATIONARY_KRYLOV_STEPS, Plan, linear_accuracy
from jaxdp.solvers.solution import Status


def stationary_distribution(
    mdp: Model,
    policy: ArrayLike,
    *,
    start: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
) -> Float[Array, " S"]:
    """The long-run share of time in each state, the limit of `(1 / T) sum_t Pr(s_t = s)`.

    Periodic chains work. With several closed classes, each gets the chance of reaching it from `start`.
    A terminal state keeps what reaches it. The arguments are those of `occupancy`.

    Examples:
        >>> (100 * jaxdp.stationary_distribution(jaxdp.problems.forest(), [0, 0, 0])).round()
        Array([10.,  9., 81.], dtype=float32)
    """
    arguments = (checked_policy(mdp, policy), checked_start(mdp, start), checked_options(mdp, tol, max_iter, init))
    return unless_failed(_stationary, mdp, *arguments)


def _classes(chain: Chain, options: Options, valid: Array) -> tuple[Array, Options, Array | bool]:
    """The recurrent classes; the options with what finding them showed; and whether their `init` is now the answer."""
    if chain.plan.linear != "krylov":  # With a direct solve, the general way is as fast.
        return chains.recurrent_classes(chain, valid), options, False
    tol, max_iter, init = options
    dtype = chain.dtype
    tried = valid & ~chain.ended.any()
    # Float32 cannot meet this default, so its answer goes on to be refined.
    acceptable = jnp.asarray(linear_accuracy(jnp.float64) if tol is None else tol, dtype)
    # Getting home is likely to take about as many steps as there are states.
    aim = 0 * acceptable if tol is None else acceptable / len(chain.ended)
    most = jnp.minimum(max_iter, STATIONARY_KRYLOV_STEPS if chain.plan.host else chain.plan.sweep_budget)
    singular = chain.changed(relative=jnp.array(True), singular=True)
    first = None if init is None else init.astype(dtype)
    found = regeneration.stationary(singular, first, acceptable, aim, tried * most.astype(jnp.int32))
    single = found.error < jnp.inf
    one = jnp.where(chains.Search(chain).reached_from(found.recurrent, single), 0, -1).astype(jnp.int32)
    classes = loop.when(valid & ~single, lambda _: chains.recurrent_classes(chain, valid & ~single), one)
    start = jnp.where(tried, found.x, jnp.nan if init is None else init)  # NaN is a cold start.
    return classes, Options(tol, max_iter - found.steps, start), found.error <= acceptable


@compiled()
def _stationary(
    model: Model, checked: Any, plan: Plan, policy: Array, start: Array | None, options: Options
) -> Outcome:
    chain, start, valid = chain_of(model, checked, plan, policy, start, Discount.one(model.dtype))
    terminal = chain.ended
    classes, options, solved = _classes(*lax.stop_gradient((chain, options)), valid)
    recurrent = classes >= 0
    # With one class the start is irrelevant. Keeping its transient states in lets derivatives flow to them.
    single = ~terminal.any() & chains.is_single(classes)
    inside = single | recurrent
    entry = solve_flow(chain.changed(ended=inside), start, start, options._replace(init=None), valid)
    arrivals, covered = entry.result, inside & ~terminal
    if chain.plan.host and chain.plan.linear == "krylov":  # Krylov steps have been tried, so sweeps would be in vain.
        chain = chain.changed(prepared=chain.prepared._replace(plan=dataclasses.replace(chain.plan, trial_sweeps=0)))
    within = chain.changed(
        ended=~covered,
        relative=jnp.array(True),
        singular=True,
        classes=jnp.where(covered, jnp.where(single, 0, classes), -1),
    )
    flow = solve_flow(within, jnp.zeros_like(start), jnp.where(covered, arrivals, 0), options, valid, solved)
    shares = overwrite(jnp.where(terminal, arrivals, flow.result), ~recurrent, 0.0)
    leaking = leaking_states(lax.stop_gradient(chain), classes, valid & ~single)
    _, status, state = failing(select(entry.status > flow.status, entry, flow), leaking, Status.PRECISION)
    return Outcome(nan_unless(status == Status.CONVERGED, shares, (chain.prepared.mass, policy, start)), status, state)
