"""Backward induction, with a bound on its rounding.

The pass that finds the values sees no tangents. A derivative is a second pass, with no maximum or check in it, which
reads the values and the policy from the first.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxdp import plan
from jaxdp.backups.base import Backup, ruled_out
from jaxdp.methods.problem import Blame, Cause
from jaxdp.models import shortlist, terminal_values
from jaxdp.models.base import Model, RowSums
from jaxdp.models.discount import Discount, Survival
from jaxdp.models.prepared import Prepared
from jaxdp.models.timeline import Timeline
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import extremes, first_largest, largest, two_sum
from jaxdp.numerics.autodiff import Pushforward, finite, implicit, standing_for
from jaxdp.numerics.sharding import compiled
from jaxdp.solvers import accounts
from jaxdp.solvers.accounts import Account
from jaxdp.solvers.solution import Solution, Status, blanked_unless


class Given(NamedTuple):
    rewards: Float[Array, "T S A"] | None
    final_value: Float[Array, " S"] | None
    terminal_value: Float[Array, " S"] | None


class _Horizon(NamedTuple):
    timeline: Timeline
    backup: Backup
    plan: plan.Plan
    discount: Discount
    given: Given

    @property
    def relative(self) -> Array | None:
        """Whether the values have a common offset to keep apart, or None if they are known to have none."""
        terminal = self.timeline.model.terminal
        return None if self.timeline.survival else jnp.array(True) if terminal is None else ~terminal.any()

    def shift(self, low: Array, high: Array, offset: Array | int) -> Array:
        """What to move from values in this range into the offset, so that it is the one nearest 0 and swamps none."""
        return jnp.zeros_like(low) if self.relative is None else self.relative * jnp.clip(-offset, low, high)

    def final(self) -> Float[Array, " S"]:
        model, (_, final, paid) = self.timeline.at(-1), self.given
        final = jnp.zeros(model.n_states, model.dtype) if final is None else final.astype(model.dtype)
        if model.terminal is None:
            return final
        return jnp.where(model.terminal, 0 if paid is None else terminal_values.own(model, paid), final)

    def stage(self, model: Model, checked: RowSums | None) -> "_Stage":
        if self.given.rewards is not None and not self.backup.risk_neutral:  # No outcome has a reward of its own.
            model = model._with(_reward=(checked or model._row_sums()).reward)
        prepared, backup = self.backup.prepare(model, checked, self.plan)
        (backup, valid), paid = backup.bind(prepared), self.given.terminal_value
        own = None if paid is None else terminal_values.own(model, paid)
        return _Stage(prepared, backup, valid & terminal_values.valid(model, paid), own)


class _Stage(NamedTuple):
    """One step's model and backup."""

    prepared: Prepared
    backup: Backup
    valid: Array
    own: Array | None
    """What its terminal states are worth."""


class _Values(NamedTuple):
    """`centred + offset`, or -inf where they are `dead`."""

    centred: Float[Array, " S"]
    offset: Array
    dead: Bool[Array, " S"] | None


class _Step(NamedTuple):
    centred: Float[Array, " S"]
    offset: Array
    advantage: Float[Array, "S A"] | None
    log_policy: Float[Array, "S A"] | None
    mass: Float[Array, "S A"] | None
    """The row sums, if they are dearer to compute again than to keep."""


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
    moving = _Horizon(timeline, backup, chosen, discount, given)
    problem, final = lax.stop_gradient(moving), moving.final()

    end = _at_the_end(problem)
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
        valid &= (stage := problem.stage(problem.timeline.model, None)).valid & stage.prepared.valid()
    by_state = partial(_error_by_state, problem, horizon) if _may_overstate_growth(problem) else None
    bound, accurate = accounts.bound(account, largest(end.centred), end.offset, by_state)
    ok = valid & accurate
    status = jnp.where(ok, Status.CONVERGED, jnp.where(valid, Status.PRECISION, Status.INVALID)).astype(jnp.int32)
    step = first_largest(bad_state >= 0)
    faults = jnp.where(bad_state[step] >= 0, jnp.stack([step, bad_state[step]]), -1)

    centred, offset, advantage, log_policy, _ = implicit(partial(_tangent, horizon), moving, steps, (actions, dead))
    value = centred + offset[:, None]
    value = jnp.concatenate([value if dead is None else jnp.where(dead, -jnp.inf, value), final[None]])
    policy, bound = actions if log_policy is None else jnp.exp(log_policy), jnp.where(valid, bound, jnp.inf)
    solution = Solution(value, policy, advantage, bound, jnp.int32(horizon), status, log_policy=log_policy)
    blame = Blame(first_largest(jnp.abs(finite(lax.stop_gradient(value[0])))), jnp.int32(Cause.ROUNDING))
    return blanked_unless(ok, solution, (discount.gamma, backup, finite(final))), faults, blame


def _at_the_end(problem: _Horizon) -> _Values:
    final = problem.final()
    last = jnp.where(final == -jnp.inf, 0, finite(final))
    offset = problem.shift(*extremes(lax.stop_gradient(last)), 0)
    return _Values(last - offset, offset, None if problem.given.final_value is None else final == -jnp.inf)


def _own_discount(discount: Discount, survival: Survival | None) -> tuple[Discount, Survival | None, Array | bool]:
    """A survival that is one number is the step's discount. Also whether that is valid."""
    if survival is None or survival.factor.size > 1:
        return discount, survival, True
    factor, loss = survival.factor[0, 0], survival.loss[0, 0]
    return Discount(finite(factor), finite(loss)), None, ~jnp.isnan(factor)


def _rewards(now: Prepared, given: Array | None) -> Array:
    if given is None:
        return now.R
    return jnp.where(now.live, given.astype(now.R.dtype), jnp.where(now.terminal[:, None], 0, -jnp.inf))


def _with_future(
    problem: _Horizon, now: Prepared, backup: Backup, survival: Survival | None, v: Array, mass: Array | None = None
) -> tuple[Prepared, Array, Array | None]:
    """The model with its survival, the future of discounted values, and any row sums that came with that.

    With the discount taken first, its derivative needs no table of means.
    """
    model = now.model if mass is None else now.model._cleaned()
    if not (problem.timeline.stacked and backup.risk_neutral and (both := model._expect_with_mass(v))):
        now = now.surviving(survival)
        return now, backup.future(now, Discount(1.0, 0.0), v), None
    sums, mass = both[0], both[1] if mass is None else standing_for(both[1], mass)
    now = now._replace(mass=mass).surviving(survival)
    return now, now.normalise(sums), mass


def _step(
    problem: _Horizon, carry: tuple[_Values, Array], stage: _Stage, survival: Survival | None, rewards: Array | None
) -> tuple[tuple[_Values, Array], tuple]:
    (now, backup, valid, own), (later, offset_low) = stage, carry
    (gamma, complement), survival, in_range = _own_discount(problem.discount, survival)
    if now.shortlist:
        marked = later.centred if later.dead is None else jnp.where(later.dead, -jnp.inf, later.centred)
        now = shortlist.greedy(now.whole._with(_survival=survival), shortlist.searchable(marked), gamma)
        survival = None
    now, future, mass = _with_future(problem, now, backup, survival, gamma * later.centred)
    (bad_row, bad_reward, _), R = now.faults(), _rewards(now, rewards)
    q, dead = R + future, None
    if later.dead is not None:
        doomed, dead = _dead_ends(now, backup, R, later.dead & (gamma > 0))
        q = ruled_out(q, doomed, dead)
    # Bad input is marked by NaN, so that it needs no pass of its own.
    choice = backup.choose(jnp.where(bad_row | bad_reward | ~(R < jnp.inf), jnp.nan, q))
    value = finite(choice.value) + (0 if own is None else own)
    now = now if rewards is None else now._replace(reward_error=None)
    account = accounts.of_step(now, backup, gamma, value, choice, valid & in_range)

    offset = later.offset
    if problem.relative is not None:
        # The offset is a long sum, so it is compensated, and discounted by way of 1 - gamma.
        shift = problem.shift(-account.depth, account.height, gamma * offset)
        offset, offset_low = two_sum(offset, shift - complement * offset + gamma * offset_low)
        value, account = value - shift, account._replace(shift=shift, offset=offset, fading=complement * later.offset)
    value = value if dead is None else jnp.where(dead, 0, value)
    advantage = None if shortlist.spares_tables(now.whole) else q - choice.value[:, None]
    actions = None if choice.policy is None else shortlist.taken(now, choice.policy)
    found = _Step(value, offset, advantage, choice.log_policy, mass), actions, dead, jnp.stack(account)
    return (_Values(value, offset, dead), offset_low), found


def _dead_ends(now: Prepared, backup: Backup, R: Array, dead_later: Array) -> tuple[Array, Array]:
    """The pairs that can lead to a state worth -inf, and the states that have no other."""

    def search(_: Any) -> tuple[Array, Array]:
        doomed = now.live & now.can_enter(dead_later)
        return doomed, backup.dead_ends(R, doomed)

    return loop.when(dead_later.any(), search, (jnp.zeros(R.shape, bool), jnp.zeros_like(dead_later)))


def _tangent(horizon: int, _: _Horizon, steps: _Step, aux: tuple, push: Pushforward) -> _Step:
    def again(problem: _Horizon) -> _Step:
        end = _at_the_end(problem)._replace(dead=None)
        known = problem.given.rewards, steps, *aux
        return problem.timeline.scan(problem.stage, partial(_step_again, problem), end, known, horizon, reverse=True)[1]

    return push(again)


def _step_again(
    problem: _Horizon, later: _Values, stage: _Stage, survival: Survival | None, known: tuple
) -> tuple[_Values, _Step]:
    """The same results, which are looked up, so that only their derivatives are computed."""
    (now, backup, _, own), (rewards, step, actions, dead) = stage, known
    (gamma, _), survival, _ = _own_discount(problem.discount, survival)
    if now.shortlist:
        now = shortlist.narrow(now.whole._with(_survival=survival), actions[:, None])
        actions, survival = jnp.zeros_like(actions), None
    if step.log_policy is not None and backup.risk_neutral:
        # It shows which actions are available, so the rewards need not be computed for that.
        now = now._replace(R=standing_for(now.R, step.log_policy))
    now, future, mass = _with_future(problem, now, backup, survival, gamma * later.centred, step.mass)
    q = _rewards(now, rewards) + future
    q = q if dead is None else jnp.where(dead[:, None], 0, q)
    value, log_policy = backup.choose_again(q, actions, step.log_policy)
    advantage = step.advantage
    if advantage is not None:
        advantage = standing_for(jnp.where(advantage == -jnp.inf, 0, q - value[:, None]), advantage)
    centred = standing_for(value if own is None else value + own, step.centred)
    offset = standing_for(gamma * later.offset, finite(step.offset))
    return _Values(centred, offset, None), _Step(centred, offset, advantage, log_policy, mass)


def _may_overstate_growth(problem: _Horizon) -> bool:
    """Whether a discount by state may exceed 1, and the transitions can show how often it is met."""
    survival = problem.timeline.survival
    by_state = survival is not None and survival.may_grow and survival.factor.shape[1:] != (1, 1)
    return by_state and problem.backup.risk_neutral and problem.plan.every_action


def _error_by_state(problem: _Horizon, horizon: int, roundings: Array, at_end: Array) -> Array:
    """The greatest error, if each step's is carried back along the transitions."""

    def step(error: Array, stage: _Stage, survival: Survival | None, rounding: Array) -> tuple[Array, Array]:
        now = stage.prepared.surviving(survival)
        error = accounts.carried(now, error, rounding)
        return error, largest(error)

    first = jnp.full(problem.timeline.model.n_states, at_end)
    return problem.timeline.scan(problem.stage, step, first, roundings, horizon, reverse=True)[1].max(initial=0)
