"""Occupancies and stationary distributions: the transposed linear system of a policy's chain."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxdp.analysis.start import checked_start, normalised_start
from jaxdp.graph import chains
from jaxdp.linear import checked as linear
from jaxdp.linear import regeneration
from jaxdp.linear.chain import Chain
from jaxdp.linear.corrections import Goal
from jaxdp.linear.sparse import keeping_factors
from jaxdp.models import checks, inputs, shortlist
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy import as_weights, checked_policy, normalised, policy_mean, varies_in_time
from jaxdp.models.prepared import is_plain, plain_plan, plan_for
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import first_largest, is_nonzero, select, two_sum
from jaxdp.numerics.autodiff import Pushforward, finite, implicit, nan_unless, overwrite, transpose
from jaxdp.numerics.memory import MAX_INDEX
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import STATIONARY_KRYLOV_STEPS, Plan, can_invert, linear_accuracy
from jaxdp.solvers.failure import more_precision
from jaxdp.solvers.solution import SolveError, Status


class _Options(NamedTuple):
    tol: Any = None
    max_iter: Any = MAX_INDEX
    init: Array | None = None


class _Outcome(NamedTuple):
    result: Array
    status: Array
    state: Array
    """The one to name if that is a failure."""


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
        return _unless_failed(run, mdp, *arguments, _options(mdp, tol, max_iter, init))
    if horizon > MAX_INDEX:
        raise ValueError(f"A horizon of {horizon:,} steps overflows int32. Leave it out to count every step.")
    return _unless_failed(partial(_finite_occupancy, horizon=horizon), mdp, *arguments)


def stationary_distribution(
    mdp: Model,
    policy: ArrayLike,
    *,
    start: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
) -> Float[Array, " S"]:
    """The long-run share of time in each state, the limit of (1 / T) sum_t Pr(s_t = s).

    Periodic chains work. With several closed classes, each gets the chance of reaching it from `start`.
    A terminal state keeps what reaches it. The arguments are those of `occupancy`.

    Example:
        >>> (100 * jaxdp.stationary_distribution(jaxdp.problems.forest(), [0, 0, 0])).round()
        Array([10.,  9., 81.], dtype=float32)
    """
    arguments = (checked_policy(mdp, policy), checked_start(mdp, start), _options(mdp, tol, max_iter, init))
    return _unless_failed(_stationary, mdp, *arguments)


def _options(mdp: Model, tol: Any, max_iter: Any, init: Any) -> _Options:
    if init is not None:
        init = inputs.as_array("init", init)
        init = inputs.values("init", init.sum(1) if init.ndim == 2 else init, mdp.n_states)
    tol = None if tol is None else inputs.scalar("tol", tol, 0, jnp.inf)
    return _Options(tol, MAX_INDEX if max_iter is None else inputs.limit("max_iter", max_iter), init)


def _unless_failed(run: Callable[..., _Outcome], mdp: Model, *arguments: Any) -> Array:
    """The result of `run`. A plain call raises if there is none."""
    if not is_plain(mdp, arguments):
        return run(mdp, mdp._checked, plan_for(mdp), *arguments).result
    plan = plain_plan(mdp)
    with keeping_factors():
        outcome = jax.block_until_ready(run(mdp, mdp._checked, plan, *arguments))
    if (
        outcome.status == Status.PRECISION
        and plan.linear == "krylov"
        and can_invert(mdp.n_states, mdp.n_actions, mdp._structure)
    ):
        outcome = run(mdp, mdp._checked, dataclasses.replace(plan, linear="dense"), *arguments)
    if (status := Status(int(outcome.status))) is Status.CONVERGED:
        return outcome.result
    checks.check(mdp)
    state, dtype = mdp._name(int(outcome.state)), outcome.result.dtype
    reason = {
        Status.MAX_ITER: f"the linear solve did not finish, and most of its mass is in {state}. Raise max_iter.",
        Status.PRECISION: f"leaving the region of {state} is too unlikely for {dtype} to compute with. "
        + more_precision(dtype, "Check for a move of tiny chance near there."),
        Status.UNBOUNDED: f"from {state}, some states are visited for ever. Give a horizon, or use "
        "stationary_distribution.",
        Status.INVALID: "the model's `start` is no distribution.",
    }
    raise SolveError(f"{status.name}: {reason[status]}")


def _flow_tangent(params: tuple[Chain, Array, Array], y: Array, ok: Array, push: Pushforward) -> Array:
    def inflow(moved: tuple[Chain, Array, Array]) -> tuple[Array, Array]:
        chain, source, mass = moved
        return source + chain.discount.gamma * transpose(chain.by_backup, y)(y), mass

    return linear.inverse(params[0], *push(inflow), transposed=True, active=ok)[0]


def _flow(
    chain: Chain, source: Array, mass: Array, options: _Options, valid: Array, solved: Array | bool = False
) -> _Outcome:
    """Solves y = source + gamma P^T y, with the total mass given if the chain is `relative`.

    If it is `solved` already, y is `options.init`.
    """
    constant, b, total, (tol, max_iter, init) = lax.stop_gradient((chain, source, mass, options))
    target, error = (0.0, jnp.inf) if tol is None else (tol * constant.discount.complement, tol)
    goal = Goal(jnp.asarray(target, b.dtype), jnp.asarray(error, b.dtype), jnp.where(solved, 0, valid * max_iter))
    result = linear.solve(constant, b, total, goal, None if init is None else init.astype(b.dtype), transposed=True)
    ok = valid & result.ok & (True if tol is None else (result.residual <= target) | (result.error <= tol))
    x, ok = (result.x, ok) if init is None else (jnp.where(solved, init, result.x), ok | solved)
    failure = jnp.where(result.steps >= max_iter, Status.MAX_ITER, Status.PRECISION)
    y = implicit(_flow_tangent, (chain, source, mass), jnp.where(ok, jnp.maximum(x, 0), 0), ok)
    status = jnp.where(ok, Status.CONVERGED, jnp.where(valid, failure, Status.INVALID))
    return _Outcome(y, status, first_largest(jnp.where(chain.ended, -1, jnp.abs(finite(result.x)))))


def _failing(outcome: _Outcome, states: Array, status: Status) -> _Outcome:
    """The outcome, with this status if any of the states has that fault, and there is no worse."""
    fails = states.any() & (outcome.status <= status)
    return _Outcome(outcome.result, *select(fails, (status, first_largest(states)), outcome[1:]))


def _chain(
    model: Model, checked: Any, plan: Plan, policy: Array, start: Array | None, discount: Discount
) -> tuple[Chain, Array, Array]:
    """The policy's chain, ending at terminal states; the start distribution; and whether all is valid."""
    prepared, policy = shortlist.for_policy(model, checked, plan, policy)
    dtype = prepared.R.dtype
    policy, allowed = normalised(policy, prepared)
    start, proper = normalised_start(start, prepared.terminal, dtype)
    discount, valid = discount.cast(dtype)
    chain = Chain(prepared, policy, prepared.terminal, discount, (discount.complement > 0) & ~prepared.has_terminal)
    return chain, start, valid & allowed & proper & prepared.valid()


def _leaking(chain: Chain, classes: Array, active: Array) -> Array:
    """The states of a class with a way out that the graph search missed, as too small to tell from rounding or 0."""
    pairs = is_nonzero(as_weights(chain.policy, chain.prepared.R)) & (classes >= 0)[:, None] & active
    return chain.prepared.far_pairs(2 * (classes + 1), pairs).any(1)


@compiled("may_be_one")
def _occupancy(
    model: Model,
    checked: Any,
    plan: Plan,
    policy: Array,
    start: Array | None,
    discount: Discount,
    options: _Options,
    *,
    may_be_one: bool,
) -> _Outcome:
    chain, start, valid = _chain(model, checked, plan, policy, start, discount)
    doomed = leaking = jnp.zeros_like(chain.ended)
    if may_be_one:
        constant, episodic = lax.stop_gradient(chain), valid & (chain.discount.complement == 0)
        classes = chains.recurrent_classes(constant, episodic)
        paying = policy_mean(chain.prepared.R, chain.policy) != 0
        alone = jax.ops.segment_sum(jnp.ones_like(classes), classes, len(classes)) == 1
        endless = (classes >= 0) & (paying | ~alone)
        doomed, leaking = (
            chains.Search(constant).leading_to(endless, endless.any()),
            _leaking(constant, classes, episodic),
        )
        chain = chain.changed(ended=chain.ended | (classes >= 0))
    flow = _flow(chain, start, start / jnp.where(chain.relative, chain.discount.complement, 1), options, valid)
    y, status, state = _failing(
        _failing(flow, doomed & (start > 0) & ~leaking.any(), Status.UNBOUNDED), leaking, Status.PRECISION
    )
    visits = jnp.where(chain.ended, 0, y)[:, None] * as_weights(chain.policy, chain.prepared.R)
    given = chain.prepared.mass, chain.discount.gamma, policy, start
    return _Outcome(
        nan_unless(status == Status.CONVERGED, shortlist.among_all(chain.prepared, visits), given), status, state
    )


@compiled("horizon")
def _finite_occupancy(
    model: Model, checked: Any, plan: Plan, policy: Array, start: Array | None, discount: Discount, *, horizon: int
) -> _Outcome:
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
    return _Outcome(visits, status, jnp.int32(0))


def _classes(chain: Chain, options: _Options, valid: Array) -> tuple[Array, _Options, Array | bool]:
    """The recurrent classes; the options with what finding them showed; and whether their `init` is now the answer."""
    if chain.plan.linear != "krylov":  # With a direct solve, the general way is as fast.
        return chains.recurrent_classes(chain, valid), options, False
    (tol, max_iter, init), dtype, tried = options, chain.dtype, valid & ~chain.ended.any()
    # Float32 cannot meet this default, so its answer goes on to be refined.
    acceptable = jnp.asarray(linear_accuracy(jnp.float64) if tol is None else tol, dtype)
    # Getting home is likely to take about as many steps as there are states.
    aim = 0 * acceptable if tol is None else acceptable / len(chain.ended)
    found = regeneration.stationary(
        chain.changed(relative=jnp.array(True), singular=True),
        None if init is None else init.astype(dtype),
        acceptable,
        aim,
        tried
        * jnp.minimum(max_iter, STATIONARY_KRYLOV_STEPS if chain.plan.host else chain.plan.sweep_budget).astype(
            jnp.int32
        ),
    )
    single = found.error < jnp.inf
    one = jnp.where(chains.Search(chain).reached_from(found.recurrent, single), 0, -1).astype(jnp.int32)
    classes = loop.when(valid & ~single, lambda _: chains.recurrent_classes(chain, valid & ~single), one)
    start = jnp.where(tried, found.x, jnp.nan if init is None else init)  # NaN is a cold start.
    return classes, _Options(tol, max_iter - found.steps, start), found.error <= acceptable


@compiled()
def _stationary(
    model: Model, checked: Any, plan: Plan, policy: Array, start: Array | None, options: _Options
) -> _Outcome:
    chain, start, valid = _chain(model, checked, plan, policy, start, Discount(jnp.array(1.0), jnp.array(0.0)))
    terminal = chain.ended
    classes, options, solved = _classes(*lax.stop_gradient((chain, options)), valid)
    recurrent = classes >= 0
    # With one class the start is irrelevant. Keeping its transient states in lets derivatives flow to them.
    single = ~terminal.any() & chains.is_single(classes)
    inside = single | recurrent
    entry = _flow(chain.changed(ended=inside), start, start, options._replace(init=None), valid)
    arrivals, covered = entry.result, inside & ~terminal
    within = chain.changed(
        ended=~covered,
        relative=jnp.array(True),
        singular=True,
        classes=jnp.where(covered, jnp.where(single, 0, classes), -1),
    )
    flow = _flow(within, jnp.zeros_like(start), jnp.where(covered, arrivals, 0), options, valid, solved)
    shares = overwrite(jnp.where(terminal, arrivals, flow.result), ~recurrent, 0.0)
    leaking = _leaking(lax.stop_gradient(chain), classes, valid & ~single)
    _, status, state = _failing(select(entry.status > flow.status, entry, flow), leaking, Status.PRECISION)
    return _Outcome(nan_unless(status == Status.CONVERGED, shares, (chain.prepared.mass, policy, start)), status, state)
