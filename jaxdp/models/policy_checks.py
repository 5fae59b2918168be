"""Checks of a user's policy, with messages that name the first bad state."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.checks import require_model
from jaxdp.models.policy import bad_states
from jaxdp.models.shortlist import for_policy
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host
from jaxdp.numerics.floats import is_float
from jaxdp.plan import ONE_BACKUP


def as_policy(policy: Any, shape: tuple[int, int], horizon: int | None = None) -> Array:
    """Checks a policy's shape. With a horizon it may have a leading time axis."""
    S, A = shape
    policy = inputs.read("policy", policy)
    steps = [()] if horizon is None else [(), (horizon,)]
    integer = jnp.issubdtype(policy.dtype, jnp.integer)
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
    row = to_host(policy)[(step, s) if timed else s]
    name = f"policy[{step}, {s}]" if timed else f"policy[{s}]"
    if row.ndim == 0 and not 0 <= row < len(available):
        raise ValueError(f"{name} is action {row}, but the actions are 0 to {len(available) - 1}.")
    if row.ndim == 1 and not inputs.is_distribution(row):
        raise ValueError(
            f"{name} is no distribution: it sums to {row.sum():.6g} and its least entry is {row.min():.6g}."
        )
    action = row if row.ndim == 0 else np.argmax((row > 0) & ~to_host(available))
    raise ValueError(
        f"{name} uses action {action}, which is unavailable in {name_of(s)}. jaxdp.uniform_policy(mdp) is "
        "positive on just the available actions."
    )
