"""Policies: integer actions `[S]`, or probabilities `[S, A]`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.checks import require_model
from jaxdp.models.prepared import Prepared, is_usable
from jaxdp.models.shortlist import for_policy
from jaxdp.numerics.arrays import eagerly_if_concrete, is_float, is_traced, pick
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.by_row import row_sum
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import ONE_BACKUP, SHORT_ROW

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
    terms = policy * jnp.where(table == -jnp.inf, 0, table)
    return row_sum(terms) if terms.shape[1] <= SHORT_ROW else terms.sum(1)


def mean_size(table: Float[Array, "S A"], policy: Policy) -> Float[Array, " S"]:
    """The mean absolute value of each row under the policy."""
    return policy_mean(jnp.where(table == -jnp.inf, 0, jnp.abs(table)), policy)


def restricted(prepared: Prepared, policy: Policy, ended: Array) -> Model:
    """The one-action model of a policy, with normalised rows, and rows of zeros where it has `ended`."""
    if is_float(policy):
        return prepared.model._restricted(None, prepared.normalise(jnp.where(ended[:, None], 0, policy)))
    mass = pick(prepared.mass, policy)
    usable = ~ended & is_usable(mass)
    weights = usable / jnp.where(usable, mass, 1)
    if prepared.survival is not None:
        weights *= pick(prepared.by_pair(prepared.survival.factor), policy)
    return prepared.model._restricted(policy, weights)


def checked_policy(model: Model, policy: Any, horizon: int | None = None) -> Array:
    """`as_policy`, which also raises ValueError for whatever can be seen to be wrong before tracing."""
    require_model(model)
    S, A = model.n_states, model.n_actions
    policy = as_policy(policy, (S, A), horizon)
    if is_traced(policy, model.terminal):
        return policy
    with eagerly_if_concrete():
        if is_traced(model):
            terminal = np.zeros(S, bool) if model.terminal is None else model.terminal
            found = _first_bad_anywhere(policy, terminal, n_actions=A)
        else:
            found = _first_bad_in(model, model._checked, policy)
        _raise_if_bad(policy, *found, model._name)
    return policy


def require_valid(policy: Array, available: Any, terminal: Any) -> None:
    """Raises ValueError, naming the first state in which a concrete policy is bad."""
    _raise_if_bad(policy, *_first_bad(policy, available, terminal), "state {}".format)


@compiled()
def _first_bad(policy: Array, available: Array, terminal: Array) -> tuple[Array, Array]:
    """The first bad entry of the policy, counting through any time axis, or -1. Also what is available there."""
    signature = "(s,a)->(s)" if is_float(policy) else "(s)->(s)"
    bad = jnp.vectorize(lambda step: bad_states(step, available, terminal), signature=signature)(policy).ravel()
    first = jnp.where(bad.any(), jnp.argmax(bad), -1) if bad.size else jnp.array(-1)
    return first, available[first % len(terminal)]


@compiled("n_actions")
def _first_bad_anywhere(policy: Array, terminal: Any, *, n_actions: int) -> tuple[Array, Array]:
    """The same if every action is available."""
    if is_float(policy):
        return _first_bad(policy, jnp.ones((len(terminal), n_actions), bool), terminal)
    out_of_range = ((policy < 0) | (policy >= n_actions)).astype(jnp.int32)
    return _first_bad(out_of_range, jnp.ones((len(terminal), 1), bool), terminal)[0], jnp.ones(n_actions, bool)


@compiled()
def _first_bad_in(model: Model, checked: Any, policy: Array) -> tuple[Array, Array]:
    prepared, policy = for_policy(model, checked, ONE_BACKUP, policy)
    first, available = _first_bad(policy, prepared.live, prepared.terminal)
    return first, jnp.zeros(model.n_actions, bool) if prepared.shortlist else available


def _raise_if_bad(policy: Array, first: Array, available: Array, name_of: Callable[[int], str]) -> None:
    if int(first) < 0:
        return
    step, s = divmod(int(first), policy.shape[-1 - is_float(policy)])
    timed = varies_in_time(policy)
    row = np.asarray(policy[step, s] if timed else policy[s])
    name = f"policy[{step}, {s}]" if timed else f"policy[{s}]"
    if row.ndim == 0 and not 0 <= row < len(available):
        raise ValueError(f"{name} is action {row}, but the actions are 0 to {len(available) - 1}.")
    if row.ndim == 1 and not inputs.is_distribution(row):
        raise ValueError(
            f"{name} is no distribution: it sums to {row.sum():.6g} and its least entry is {row.min():.6g}."
        )
    action = row if row.ndim == 0 else np.argmax((row > 0) & ~np.asarray(available))
    raise ValueError(
        f"{name} uses action {action}, which is unavailable in {name_of(s)}. jaxdp.uniform_policy(mdp) is "
        "positive on just the available actions."
    )
