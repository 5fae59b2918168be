"""Finite horizons, by backward induction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp import bounds, plan
from jaxdp.backups.base import Backup
from jaxdp.backups.maximum import Maximum
from jaxdp.backups.soft import SoftMaximum
from jaxdp.methods.problem import Blame, Cause
from jaxdp.models import checks, inputs, shortlist, terminal_values
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.prepared import plan_for
from jaxdp.numerics.arrays import extremes, first_largest, is_traced, largest, roundoff, two_sum
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.numerics.memory import require_memory
from jaxdp.numerics.sharding import compiled
from jaxdp.solvers.failure import raise_if_failed
from jaxdp.solvers.solution import Solution, Status, blanked_unless


def backward_induction(
    mdp: Model,
    gamma: ArrayLike = 1.0,
    *,
    horizon: int,
    rewards: ArrayLike | None = None,
    final_value: ArrayLike | None = None,
    terminal_value: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
) -> Solution:
    """The optimum over T steps: v[t](s) = max_a rewards[t](s, a) + gamma * E[v[t + 1](s')].

    Args:
        mdp: Any kind of model.
        gamma: The discount, in [0, 1].
        horizon: T, the number of decisions.
        rewards: `[T, S, A]`, in place of the model's. Its unavailable actions stay so, and `-inf` adds more.
        final_value: `[S]`, what each state is worth at the end. The default is 0. -inf rules a state out, and
            so makes every state that cannot be sure to avoid it worth -inf.
        terminal_value: `[S]`, what each terminal state is worth at any time, in place of 0.
        temperature: If given, the maximum is soft, as in `solve_soft`.

    Returns:
        A `Solution` with `value[T + 1, S]`, `advantage[T, S, A]` and `policy[T, S]`. If soft, `policy` and
        `log_policy` are `[T, S, A]`. The bound is on the rounding of all the values. In float32, some tens of
        thousands of undiscounted steps can lose so much that the status is `PRECISION`.

    Example:
        >>> jaxdp.backward_induction(jaxdp.problems.forest(), 0.9, horizon=2).policy
        Array([[0, 0, 0],
               [0, 1, 0]], dtype=int32)
    """
    checks.require_model(mdp)
    T, S, A = inputs.count("horizon", horizon, least=0), mdp.n_states, mdp.n_actions
    # Under `jit` the tables over actions are dropped if nothing reads them.
    traced = is_traced(mdp, gamma, rewards, final_value, terminal_value, temperature)
    tables = 0 if traced else 1 if temperature is None else 3
    tables -= tables > 0 and shortlist.spares_tables(mdp)
    size = T * (S * (tables * A + 3) + 1) * mdp.dtype.itemsize
    require_memory(size, f"A solution for {T:,} steps of {S:,} states", "Use solve for a long horizon.", mdp)
    if rewards is not None:
        rewards = inputs.as_array("rewards", rewards)
        inputs.require_shape("rewards", rewards, (T, S, A), "[T, S, A]")
    if final_value is not None:
        final_value = inputs.values("final_value", final_value, S)
    backup = Maximum() if temperature is None else SoftMaximum.at(temperature)
    given = rewards, final_value, terminal_values.checked(mdp, terminal_value)
    solution, faults, blame = _induct(mdp, mdp._checked, plan_for(mdp), backup, Discount.of(gamma), *given, horizon=T)
    if not is_traced(faults):
        step, state = faults.tolist()
        if step == T:
            raise ValueError(f"final_value[{state}] is NaN or +inf. It must be finite, or -inf to rule the state out.")
        if step >= 0 and rewards is not None:
            raise ValueError(f"rewards[{step}, {state}] holds NaN or +inf, or leaves the state no available action.")
    raise_if_failed(solution, mdp, blame)
    return solution


@compiled("horizon")
def _induct(
    model: Model,
    checked: Any,
    chosen: plan.Plan,
    backup: Backup,
    discount: Discount,
    rewards: Array | None,
    final_value: Array | None,
    terminal_value: Array | None,
    *,
    horizon: int,
) -> tuple[Solution, Array, Blame]:
    spared = shortlist.spares_tables(model)
    # Where tables fit, rewards are computed once for all the steps.
    chosen = dataclasses.replace(chosen, every_action=rewards is not None or not spared)
    prepared, backup = backup.prepare(model, checked, chosen)
    searches = backup.searches(prepared)
    dtype, terminal = prepared.R.dtype, prepared.terminal
    u = roundoff(dtype)
    discount, valid = discount.cast(dtype)
    gamma, complement = discount
    backup, allowed = backup.bind(prepared)
    own = jnp.zeros(model.n_states, dtype) if terminal_value is None else terminal_values.own(model, terminal_value)
    final = jnp.where(terminal, own, 0 if final_value is None else final_value.astype(dtype))
    if rewards is not None:
        prepared = prepared._replace(reward_error=None)

    def centre(v: Array, offset: Array) -> Array:
        """What to move from v into the offset, so that this is the value nearest 0 and swamps none of them."""
        v, offset = lax.stop_gradient((v, offset))
        return jnp.where(terminal.any(), 0, jnp.clip(-offset, *extremes(v)))

    @jax.checkpoint
    def step(carry: tuple[Array, ...], R: Array | None) -> tuple[tuple[Array, ...], tuple]:
        centred, offset, offset_low, bound, dead = carry
        marked = jnp.where(dead, -jnp.inf, centred)
        now = shortlist.greedy(model, shortlist.searchable(marked), gamma) if searches else prepared
        R = now.R if R is None else jnp.where(now.live, R.astype(dtype), jnp.where(terminal[:, None], 0, -jnp.inf))
        bad = ~(R < jnp.inf).all(1) | (R == -jnp.inf).all(1) | (searches and ~now.valid())
        q = overwrite(R, bad[:, None], 0.0) + backup.future(now, discount, centred)
        if final_value is not None:
            q, dead = backup.avoiding(q, now.doomed(marked, gamma))
        policy = backup.policy(q)
        best = backup.earned(q, policy)
        value = best if terminal_value is None else best + own
        constant = lax.stop_gradient((now, backup, centred, q, best))
        rounding = bounds.backup_rounding(constant[0], bounds.span(*constant), after=largest(constant[-1]))
        shift = centre(value, gamma * offset)
        # The offset is a long sum, so it is compensated, and discounted by way of 1 - gamma.
        added = shift - complement * offset + gamma * offset_low
        rounding += 3 * u * lax.stop_gradient(jnp.abs(shift) + complement * jnp.abs(offset))
        total = offset + added
        low = lax.stop_gradient(two_sum(offset, added)[1])
        bound = lax.stop_gradient(gamma) * bound + rounding
        # What rewards that cancel within an action can add.
        noise = zero if now.reward_error is None else lax.stop_gradient(now.reward_error).max()
        answer = jnp.where(dead, -jnp.inf, value - shift + total)
        answers = answer, shortlist.taken(now, policy), None if spared else q - best[:, None]
        outputs = (*answers, backup.log_policy(q), bound, noise, bad)
        return (jnp.where(dead, 0, value - shift), total, low, bound, dead), outputs

    zero = jnp.zeros((), dtype)
    dead = final == -jnp.inf
    last = jnp.where(dead, 0, finite(final))
    offset = centre(last, zero)
    start = (last - offset, offset, zero, 2 * u * largest(lax.stop_gradient(last)), dead)
    value, policy, advantage, log_policy, errors, noise, bad = lax.scan(step, start, rewards, horizon, reverse=True)[1]
    value = jnp.concatenate([value, final[None]])
    bad = jnp.concatenate([bad, ~(final < jnp.inf)[None]])
    valid &= allowed & (searches or prepared.valid()) & ~bad.any() & terminal_values.valid(model, terminal_value)
    sizes = jnp.abs(jnp.where(value == -jnp.inf, 0, lax.stop_gradient(value)))
    size = largest(sizes)
    bound = bounds.rounded_up(
        errors.max(initial=0) + 4 * u * size, jnp.where(size > 0, float(horizon), 0).astype(dtype)
    )
    # The bound takes every sum at its worst, which would refuse healthy solves. This is the likely error: about one
    # roundoff a step, of those that `backup_rounding` counts.
    likely = bound / (2 * prepared.terms + 8)
    ok = valid & jnp.isfinite(bound) & (likely <= plan.ACCEPTABLE_INDUCTION * size + noise.sum())
    status = jnp.where(ok, Status.CONVERGED, jnp.where(valid, Status.PRECISION, Status.INVALID)).astype(jnp.int32)
    bound = jnp.where(valid, jnp.fmin(bound, jnp.inf), jnp.inf)
    solution = Solution(value, policy, advantage, bound, jnp.int32(horizon), status, log_policy=log_policy)
    first_bad = jnp.argmax(bad.any(1))
    faults = jnp.where(bad.any(), jnp.stack([first_bad, jnp.argmax(bad[first_bad])]), -1)
    blame = Blame(first_largest(sizes[0]), jnp.int32(Cause.ROUNDING))
    return blanked_unless(ok, solution, (prepared.inputs, gamma, backup, rewards, last)), faults, blame
