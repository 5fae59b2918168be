"""What the problems share: checks of their parameters, and assembly from lists of outcomes.

A problem is written once, against NumPy if its parameters are concrete and against JAX if any is traced.
NumPy compiles nothing, and works in float64, so that a float32 model is rounded only once.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.concrete import is_traced, to_host
from jaxdp.numerics.memory import require_indexable, require_memory


def arrays_for(*parameters: Any) -> Any:
    """`numpy`, or `jax.numpy` if anything is traced."""
    return jnp if is_traced(*parameters) else np


def special_for(*parameters: Any) -> Any:
    """`scipy.special`, or `jax.scipy.special` if anything is traced."""
    if is_traced(*parameters):
        return jax.scipy.special
    from scipy import special  # Slow to import, and seldom needed.

    return special


def floats(x: Any) -> Any:
    """An array of JAX's default float type."""
    return arrays_for(x).asarray(x, jnp.result_type(float))


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, open_below: bool = False) -> Any:
    """A scalar parameter, checked if it is concrete."""
    value = inputs.scalar(name, value, low, high, open_below=open_below)
    if is_traced(value):
        return floats(value)
    if math.isinf(value):
        raise ValueError(f"{name} must be finite, but is {value}.")
    return value


def reals(name: str, values: Any, ndim: int = 1, low: float = -math.inf) -> Any:
    """An array of parameters, checked if it is concrete."""
    values = inputs.as_array(name, values)
    if values.ndim != ndim or not values.size:
        kind = "vector" if ndim == 1 else "matrix"
        raise ValueError(f"{name} must be a {kind} that is not empty, but has shape {values.shape}.")
    if is_traced(values):
        return floats(values)
    values = to_host(values, float)
    if (bad := ~(np.isfinite(values) & (values >= low))).any():
        limit = "" if low == -math.inf else f" and at least {low:g}"
        raise ValueError(f"{name} must be finite{limit}, but holds {values[bad][0]}.")
    return values


def distribution(name: str, values: Any, ndim: int = 1) -> Any:
    """Probabilities that sum to 1 over the last axis, checked if they are concrete."""
    values = reals(name, values, ndim, low=0)
    if not is_traced(values):
        for mass in np.extract(~inputs.is_distribution(values, inputs.row_tolerance(values.shape[-1])), values.sum(-1)):
            rows = " in each row" * (ndim > 1)
            raise ValueError(f"{name} must sum to 1{rows}, but sums to {mass:.7g}. {inputs.row_remedy(mass)}")
    return values


def option(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raises ValueError unless `value` is one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but is {value!r}.")


def require_room(
    n_states: int,
    n_actions: int,
    stored: float,
    *,
    floats: float = 0,
    other: float = 0,
    earlier: float = 0,
    remedy: str = "Use a smaller model.",
) -> None:
    """Refuses a model that cannot be built, before any of it is.

    The host's peak is several times the model's own size, since NumPy's 8-byte temporaries, their cast, the device's
    copy and the constructor's checks overlap. Each caller's figures are its measured peak of resident memory.

    Args:
        n_states: S.
        n_actions: A.
        stored: How many numbers the device holds for each pair.
        floats: How many numbers of the model's float type the host holds for each pair.
        other: How many further bytes are held for each pair.
        earlier: The peak, in bytes, of a stage that is over before those are held.
        remedy: What to do instead.
    """
    require_indexable(n_states, n_actions)
    pairs, width = n_states * n_actions, jnp.result_type(float).itemsize
    what = f"Building a model of {n_states:,} states and {n_actions:,} actions"
    require_memory(pairs * stored * width, what, remedy, on_host=max(pairs * (floats * width + other), earlier))


def require_table(S: int, A: int, K: int, by_outcome: bool, remedy: str = "Use a smaller model.") -> None:
    """The same for a model that `as_dense` is to make from K outcomes for each pair."""
    # Rewards by outcome add two float64 tables, and a comparison of every two outcomes.
    other = 16 * S + 9 * K**2 + 56 * K if by_outcome else 16 * K
    require_room(S, A, S * (1 + by_outcome), floats=3 * S, other=other, remedy=remedy)


def as_sparse(next_state: np.ndarray, prob: Any, reward: Any, **keywords: Any) -> SparseMDP:
    """A model from the arguments of `SparseMDP`, with a `prob` that need only broadcast to `[S, A, K]`."""
    prob = arrays_for(prob).broadcast_to(floats(prob), next_state.shape)
    return SparseMDP(next_state, prob, floats(reward), **keywords)


def as_dense(next_state: np.ndarray, prob: Any, reward: Any, **keywords: Any) -> MDP:
    """The same as a table. Outcomes that share a successor pay their mean. Call `require_table` first."""
    S, A, _ = next_state.shape
    xp = arrays_for(prob)
    prob = xp.broadcast_to(prob, next_state.shape)
    where = np.arange(S)[:, None, None], np.arange(A)[None, :, None], next_state

    def table(entries: Any) -> Any:
        if is_traced(entries):
            return jnp.zeros((S, A, S), entries.dtype).at[where].add(entries)
        total = np.zeros((S, A, S))
        np.add.at(total, where, entries)
        return total

    if reward.ndim == 3:
        # A successor of probability 0 keeps its reward, which the derivative in that probability needs.
        same = next_state[..., :, None] == next_state[..., None, :]
        total = (same * prob[..., None, :]).sum(-1)
        share = xp.where(total > 0, prob / xp.where(total > 0, total, 1), 1 / same.sum(-1))
        reward = table(share * reward)
    P = table(prob)
    P /= inputs.merged_sums(P.sum(-1), prob.sum(-1), prob.shape[-1])[..., None]
    return MDP(floats(P), floats(reward), **keywords)
