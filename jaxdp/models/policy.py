"""Policies: integer actions `[S]`, or probabilities `[S, A]`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.checks import require_model
from jaxdp.models.prepared import Prepared, is_usable, prepare
from jaxdp.numerics.arrays import eagerly_if_concrete, is_float, is_traced, pick
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.sharding import compiled

Policy = Int[Array, " S"] | Float[Array, "S A"]


def as_policy(policy: Any, shape: tuple[int, int], horizon: int | None = None) -> Array:
    """Checks a policy's shape. With a horizon it may have a leading time axis."""
    S, A = shape
    policy = inputs.as_array("policy", policy)
    steps = [()] if horizon is None else [(), (horizon,)]
    integer = jnp.issubdtype(policy.dtype, jnp.integer)
    with eagerly_if_concrete(policy):
        if integer and policy.shape in [(*t, S) for t in steps]:
            return inputs.indices(policy)
        if policy.shape in [(*t, S, A) for t in steps]:
            return inputs.probabilities(policy, inputs.float_dtype(policy))
    timed = "" if horizon is None else f", either with a leading time axis of {horizon}"
    raise ValueError(
        f"A policy is an integer array of shape [S] = {(S,)} or a float array of shape [S, A] = {shape}{timed}, "
        f"but this is {policy.dtype} of shape {policy.shape}."
    )


def varies_in_time(policy: Array) -> bool:
    """Whether a policy from `as_policy` has a time axis."""
    return policy.ndim > 1 + is_float(policy)


def bad_states(policy: Policy, available: Array, terminal: Array) -> Array:
    """The states in which a policy is no distribution over the available actions."""
    if is_float(policy):
        fine = inputs.is_distribution(policy) & ~((policy > 0) & ~available).any(1)
    else:
        fine = (policy >= 0) & (policy < available.shape[1]) & pick(available, policy)
    return ~fine & ~terminal


def normalised(policy: Policy, prepared: Prepared) -> tuple[Policy, Array]:
    """The policy with its rows divided by their sums and harmless in terminal states, and whether it is valid."""
    valid = ~(bad_states(policy, prepared.live, prepared.terminal)).any()
    if not is_float(policy):
        return jnp.where(prepared.terminal, 0, jnp.clip(policy, 0, prepared.R.shape[1] - 1)), valid
    weights = jnp.where(prepared.live, finite(policy.astype(prepared.R.dtype)), 0)
    weights = jnp.where(prepared.terminal[:, None], 1, weights)
    total = weights.sum(1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1), valid


def as_weights(policy: Policy, like: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """The probability of each action."""
    return policy if is_float(policy) else (policy[:, None] == jnp.arange(like.shape[1])[None]).astype(like.dtype)


def policy_mean(table: Float[Array, "S A"], policy: Policy) -> Float[Array, " S"]:
    """The mean of each row under the policy. An entry of -inf that is never chosen counts for nothing."""
    if not is_float(policy):
        return pick(table, policy)
    return (policy * jnp.where(table == -jnp.inf, 0, table)).sum(1)


def mean_size(table: Float[Array, "S A"], policy: Policy) -> Float[Array, " S"]:
    """The mean absolute value of each row under the policy."""
    return policy_mean(jnp.where(table == -jnp.inf, 0, jnp.abs(table)), policy)


def restricted(prepared: Prepared, policy: Policy, ended: Array) -> Model:
    """The one-action model of a policy, with normalised rows, and rows of zeros where it has `ended`."""
    if is_float(policy):
        return prepared.model._restricted(None, prepared.normalise(jnp.where(ended[:, None], 0, policy)))
    mass = pick(prepared.mass, policy)
    usable = ~ended & is_usable(mass)
    return prepared.model._restricted(policy, usable / jnp.where(usable, mass, 1))


@compiled()
def _available(model: Model, checked: Any) -> tuple[Array, Array]:
    prepared = prepare(model, checked)
    return prepared.live, prepared.terminal


def checked_policy(model: Model, policy: Any, horizon: int | None = None) -> Array:
    """`as_policy`, which also raises ValueError for whatever can be seen to be wrong before tracing."""
    require_model(model)
    policy = as_policy(policy, (model.n_states, model.n_actions), horizon)
    if is_traced(policy, model.terminal):
        return policy
    with eagerly_if_concrete():
        if is_traced(model):
            available = np.ones((model.n_states, model.n_actions), bool)
            terminal = np.zeros(model.n_states, bool) if model.terminal is None else model.terminal
        else:
            available, terminal = _available(model, model._checked)  # type: ignore[assignment]
        require_valid(policy, available, terminal)
    return policy


@compiled()
def _first_bad(policy: Array, available: Array, terminal: Array) -> Array:
    signature = "(s,a)->(s)" if is_float(policy) else "(s)->(s)"
    bad = jnp.vectorize(lambda step: bad_states(step, available, terminal), signature=signature)(policy).ravel()
    return jnp.where(bad.any(), jnp.argmax(bad), -1) if bad.size else jnp.array(-1)


def require_valid(policy: Array, available: Any, terminal: Any) -> None:
    """Raises ValueError, naming the first state in which a concrete policy is bad."""
    first = int(_first_bad(policy, available, terminal))
    if first < 0:
        return
    step, s = divmod(first, len(terminal))
    timed = varies_in_time(policy)
    row = np.asarray(policy[step, s] if timed else policy[s])
    name = f"policy[{step}, {s}]" if timed else f"policy[{s}]"
    if row.ndim == 0 and not 0 <= row < available.shape[1]:
        raise ValueError(f"{name} is action {row}, but the actions are 0 to {available.shape[1] - 1}.")
    if row.ndim == 1 and not inputs.is_distribution(row):
        raise ValueError(
            f"{name} is no distribution: it sums to {row.sum():.6g} and its least entry is {row.min():.6g}."
        )
    action = row if row.ndim == 0 else np.argmax((row > 0) & ~np.asarray(available[s]))
    raise ValueError(
        f"{name} uses action {action}, which is unavailable in state {s}. jaxdp.uniform_policy(mdp) is "
        "positive on just the available actions."
    )
