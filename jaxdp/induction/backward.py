"""The values, from the last step to the first."""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdp import plan
from jaxdp.backups.base import Backup, ruled_out
from jaxdp.induction import accounts, derivative
from jaxdp.induction.accounts import Account
from jaxdp.induction.horizon import Given, Horizon, Stage, Step, Values, dead_ends, own_discount, rewards_of
from jaxdp.methods.problem import Blame, Cause
from jaxdp.models import shortlist
from jaxdp.models.discount import Discount, Survival
from jaxdp.models.timeline import Timeline
from jaxdp.numerics.arrays import first_largest, largest
from jaxdp.numerics.autodiff import finite, implicit
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.floats import two_sum
from jaxdp.solvers.solution import Solution, Status, blanked_unless


@compiled("horizon")
def run(
    timeline: Timeline, chosen: plan.Plan, backup: Backup, discount: Discount, given: Given, *, horizon: int
) -> tuple[Solution, Array, Blame]:
    """The solution; the first step and state with bad input, or -1; and the state to blame for any other failure."""
    model = timeline.at(-1)
    # Where tables fit, one model's rewards are computed once for all the steps.
    every_action = given.rewards is not None or not shortlist.spares_tables(model)
    chosen = dataclasses.replace(chosen, every_action=every_action, tabulate=chosen.tabulate and not timeline.stacked)
    discount, valid = discount.cast(model.dtype)
    moving = Horizon(timeline, backup, chosen, discount, given)
    problem, final = lax.stop_gradient(moving), moving.final()

    end = problem.at_the_end()
    first = end, jnp.zeros_like(end.offset)
    steps, actions, dead, table = problem.timeline.scan(
        problem.stage, partial(_step, problem), first, problem.given.rewards, horizon, reverse=True
    )[1]
    account = Account(*table.T)
    bad_state = jnp.append(
        account.bad_state(largest(end.centred)),
        jnp.where((final < jnp.inf).all(), -1, first_largest(~(final < jnp.inf))),
    )
    valid &= (bad_state < 0).all() & ~account.invalid.any()
    if not horizon:
        valid &= problem.stage(problem.timeline.model, problem.timeline.checked).valid
    by_state = partial(_error_by_state, problem, horizon) if _may_overstate_growth(problem) else None
    bound, accurate = accounts.bound(account, largest(end.centred), end.offset, by_state)
    ok = valid & accurate
    status = jnp.where(ok, Status.CONVERGED, jnp.where(valid, Status.PRECISION, Status.INVALID)).astype(jnp.int32)
    step = first_largest(bad_state >= 0)
    faults = jnp.where(bad_state[step] >= 0, jnp.stack([step, bad_state[step]]), -1)

    centred, offset, advantage, log_policy, _ = implicit(
        partial(derivative.tangent, horizon), moving, steps, (actions, dead)
    )
    value = centred + offset[:, None]
    value = jnp.concatenate([value if dead is None else jnp.where(dead, -jnp.inf, value), final[None]])
    policy = actions if log_policy is None else jnp.exp(log_policy)
    bound = jnp.where(valid, bound, jnp.inf)
    solution = Solution(value, policy, advantage, bound, jnp.int32(horizon), status, log_policy=log_policy)
    solution = solution._with(terminal=timeline.model.terminal)
    blame = Blame(first_largest(jnp.abs(finite(lax.stop_gradient(value[0])))), jnp.int32(Cause.ROUNDING))
    return blanked_unless(ok, solution, (discount.gamma, backup, finite(final))), faults, blame


def _step(
    problem: Horizon, carry: tuple[Values, Array], stage: Stage, survival: Survival | None, rewards: Array | None
) -> tuple[tuple[Values, Array], tuple]:
    now, backup, valid, own = stage
    later, offset_low = carry
    (gamma, complement), survival, in_range = own_discount(problem.discount, survival)
    if now.shortlist:
        marked = later.centred if later.dead is None else jnp.where(later.dead, -jnp.inf, later.centred)
        now = shortlist.greedy(now.whole._with(_survival=survival), shortlist.searchable(marked), gamma)
        survival = None
    now, future, mass = problem.with_future(now, backup, survival, gamma * later.centred)
    R = rewards_of(now, rewards)
    q, dead = R + future, None
    if later.dead is not None:
        doomed, dead = dead_ends(now, backup, R, later.dead & (gamma > 0))
        q = ruled_out(q, doomed, dead)
    if problem.timeline.stacked or now.shortlist or now.survival or rewards is not None:
        # Bad input is marked by +inf, so that it needs no pass of its own. A library's maximum could skip NaN.
        bad_row, bad_reward, _ = now.faults()
        q = jnp.where(bad_row | bad_reward | ~(R < jnp.inf), jnp.inf, q)
    choice = backup.choose(q)
    value = finite(choice.value) + (0 if own is None else own)
    now = now if rewards is None else now._replace(reward_error=None)
    account = accounts.of_step(now, backup, gamma, value, choice, valid & in_range)

    offset = later.offset
    if problem.relative is not None:
        # The offset is a long sum, so it is compensated, and discounted by way of 1 - gamma.
        shift = problem.shift(-account.depth, account.height, gamma * offset)
        offset, offset_low = two_sum(offset, shift - complement * offset + gamma * offset_low)
        value = value - shift
        account = account._replace(shift=shift, offset=offset, fading=complement * later.offset)
    value = value if dead is None else jnp.where(dead, 0, value)
    advantage = None if shortlist.spares_tables(now.whole) else q - choice.value[:, None]
    actions = None if choice.policy is None else shortlist.taken(now, choice.policy)
    found = Step(value, offset, advantage, choice.log_policy, mass), actions, dead, jnp.stack(account)
    return (Values(value, offset, dead), offset_low), found


def _may_overstate_growth(problem: Horizon) -> bool:
    """Whether a discount by state may exceed 1, and the transitions can show how often it is met."""
    survival = problem.timeline.survival
    by_state = survival is not None and survival.may_grow and survival.factor.shape[1:] != (1, 1)
    return by_state and problem.backup.risk_neutral and problem.plan.every_action


def _error_by_state(problem: Horizon, horizon: int, roundings: Array, at_end: Array) -> Array:
    """The greatest error, if each step's is carried back along the transitions."""

    def step(error: Array, stage: Stage, survival: Survival | None, rounding: Array) -> tuple[Array, Array]:
        now = stage.prepared.surviving(survival)
        error = accounts.carried(now, error, rounding)
        return error, largest(error)

    first = jnp.full(problem.timeline.model.n_states, at_end)
    return problem.timeline.scan(problem.stage, step, first, roundings, horizon, reverse=True)[1].max(initial=0)
