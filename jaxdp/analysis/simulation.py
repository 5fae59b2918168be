"""Sampled episodes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxdp.analysis.start import checked_start, normalised_start
from jaxdp.models import checks, inputs, shortlist
from jaxdp.models.base import Model
from jaxdp.models.policy import checked_policy, normalised, varies_in_time
from jaxdp.numerics.arrays import is_float, is_traced
from jaxdp.numerics.autodiff import nan_unless
from jaxdp.numerics.exporting import exportable
from jaxdp.numerics.memory import MAX_INDEX, require_memory
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import ONE_BACKUP

# The trajectory, and the keys with the counters that they are made from.
_BYTES_A_STEP = 48


@exportable
class Trajectory(NamedTuple):
    """One episode of T steps. `done[t]` says that `states[t + 1]` is terminal; it then stays and pays 0."""

    states: Int[Array, " T+1"]
    actions: Int[Array, " T"]
    rewards: Float[Array, " T"]
    done: Bool[Array, " T"]


def simulate(key: Array, mdp: Model, policy: ArrayLike, *, horizon: int, start: ArrayLike | None = None) -> Trajectory:
    """Samples one episode. For many, `vmap` over keys.

    Args:
        key: A JAX random key.
        mdp: Any kind of model but an `OperatorMDP`. If rewards depend on the outcome, the one that occurs is paid.
        policy: Actions `[S]` or probabilities `[S, A]`, with or without a leading time axis.
        horizon: T, the number of steps.
        start: As for `occupancy`.

    Returns:
        A `Trajectory`. For bad traced input its states and actions are -1 and its rewards NaN.

    Example:
        >>> jaxdp.simulate(jax.random.key(0), jaxdp.problems.forest(), [1, 1, 1], horizon=2, start=2).states
        Array([2, 0, 0], dtype=int32)
    """
    if isinstance(key, int):
        raise TypeError(f"key must be a JAX random key: pass jax.random.key({key}).")
    horizon = inputs.count("horizon", horizon, least=0)
    policy = checked_policy(mdp, policy, horizon)
    remedy = "Use a shorter horizon, or occupancy for exact means."
    require_memory(horizon * _BYTES_A_STEP, f"An episode of {horizon:,} steps", remedy, (mdp, key))
    if horizon > MAX_INDEX:
        raise ValueError(f"A horizon of {horizon:,} steps overflows int32. {remedy}")
    trajectory, valid = _simulate(key, mdp, mdp._checked, policy, checked_start(mdp, start), horizon=horizon)
    if not is_traced(trajectory, valid) and not valid:
        checks.check(mdp)
        raise ValueError("The model's `start` is no distribution.")
    return trajectory


def _draw(key: Array, prob: Array) -> Array:
    return jax.random.categorical(key, jnp.log(lax.stop_gradient(prob))).astype(jnp.int32)


@compiled("horizon")
def _simulate(
    key: Array, model: Model, checked: Any, policy: Array, start: Array | None, *, horizon: int
) -> tuple[Trajectory, Array]:
    prepared, policy = shortlist.for_policy(model, checked, ONE_BACKUP, policy)
    terminal, timed = prepared.terminal, varies_in_time(policy)
    start, valid = normalised_start(start, terminal, prepared.R.dtype)
    policy, allowed = jax.vmap(normalised, (0, None))(policy if timed else policy[None], prepared)
    valid &= allowed.all() & prepared.valid()

    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        t, key = inputs
        action_key, outcome_key = jax.random.split(key)
        choice = policy[t if timed else 0, state]
        action = _draw(action_key, choice) if is_float(choice) else choice
        row = prepared.model._outcomes(state, action)
        if row is None:
            raise ValueError(
                f"An {type(model).__name__} gives only expectations, so it cannot be sampled cheaply. Simulate "
                "jaxdp.to_sparse(mdp) or an EventMDP of the same model, or use occupancy for exact means."
            )
        outcome = _draw(outcome_key, row.prob)
        reward = prepared.R[state, action] if row.reward is None else row.reward[outcome]
        next_state = jnp.where(terminal[state], state, row.next_state[outcome]).astype(jnp.int32)
        if prepared.shortlist:
            action = jnp.where(terminal[state], 0, prepared.shortlist.actions[state, action])
        return next_state, (next_state, action, jnp.where(terminal[state], 0, reward))

    first_key, key = jax.random.split(key)
    first = _draw(first_key, start)
    states, actions, rewards = lax.scan(step, first, (jnp.arange(horizon), jax.random.split(key, horizon)))[1]
    visited = jnp.where(valid, jnp.concatenate([first[None], states]), -1)
    return Trajectory(visited, jnp.where(valid, actions, -1), nan_unless(valid, rewards), terminal[states]), valid
