"""A sparse model from a flat list of transitions, which is what the converters make."""

from typing import Any

import jax
import numpy as np

from jaxdp.models import band, inputs
from jaxdp.models.base import Outcomes
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.concrete import eagerly_if_concrete
from jaxdp.numerics.memory import require_indexable, require_memory

# Rows share a table if their lengths are within this factor, which bounds the padding.
_GROWTH = 4
# A padded table of up to this many entries is too small to be worth dividing.
_FREE_PADDING = 2**20


def from_entries(
    shape: tuple[int, int],
    pair: np.ndarray,
    next_state: np.ndarray,
    prob: np.ndarray,
    reward: np.ndarray,
    **keywords: Any,
) -> SparseMDP | RaggedMDP:
    """A sparse model from a flat list of transitions, in memory that follows their number.

    Args:
        shape: `(S, A)`.
        pair: `s * A + a` for each transition, in any order.
        next_state: Its successor. Repeats add up.
        prob: Its probability.
        reward: `[S, A]`, or one reward for each transition.
        **keywords: `mask`, `terminal` and `start`.
    """
    S, A = shape
    require_indexable(S, A)
    dtype = inputs.float_dtype(prob, reward)
    # Freed host memory is seldom given back, so temporaries are kept few and narrow.
    pair = pair.astype(np.int32, copy=False)
    if next_state.dtype != np.int32:
        next_state = next_state.astype(np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32)
    if (pair[1:] < pair[:-1]).any():
        order = np.argsort(pair, kind="stable")
        pair, next_state, prob = pair[order], next_state[order], prob[order]
        reward = reward[order] if reward.ndim == 1 else reward
    lengths = np.bincount(pair, minlength=S * A)

    def table(rows: np.ndarray) -> Outcomes:
        used = np.arange(max(1, lengths[rows].max(initial=0))) < lengths[rows, None]
        entries = np.repeat(np.bincount(rows, minlength=S * A) > 0, lengths)
        state = (rows // A).astype(np.int32)[:, None]

        def padded(values: np.ndarray, padding: np.ndarray) -> Any:
            full = np.broadcast_to(padding, used.shape).copy()
            full[used] = values[entries]
            return full

        zero = np.zeros((), dtype)
        paid = padded(reward, zero) if reward.ndim == 1 else None
        return Outcomes(state, padded(next_state, state), padded(prob, zero), paid)

    if S * A * lengths.max(initial=0) <= max(_FREE_PADDING, _GROWTH * max(len(pair), S * A)):
        whole = jax.tree.map(lambda x: x.reshape(S, A, x.shape[-1]), table(np.arange(S * A)))
        return SparseMDP(whole.next_state, whole.prob, whole.reward if reward.ndim == 1 else reward, **keywords)
    size_class = np.ceil(np.log(np.maximum(lengths, 2)) / np.log(_GROWTH))
    groups = [np.flatnonzero(size_class == size) for size in np.unique(size_class)]
    position = np.argsort(np.concatenate(groups)).astype(np.int32).reshape(S, A)
    tables, places = jax.tree.map(lambda x: inputs.cast(x, None), (tuple(map(table, groups)), position))
    with eagerly_if_concrete():
        found = band.bordered(pair // A, next_state.clip(0, S - 1), S)
    model = RaggedMDP(tables, places, None if reward.ndim == 1 else reward, **keywords)
    return model._with(_band=found, _checked=model._checked)


def require_pairs(n_states: int, n_actions: int, remedy: str) -> None:
    """Refuses a sparse model that has too many pairs to build, however few are listed."""
    require_indexable(n_states, n_actions)
    # The measured peak of laying out and checking rows that are all but empty: indices, and seven floats.
    pairs, floats = int(n_states) * int(n_actions), 7 * inputs.float_dtype().itemsize
    what = f"A model of {n_states:,} states and {n_actions:,} actions"
    require_memory(pairs * floats, what, remedy, on_host=pairs * (60 + floats))
