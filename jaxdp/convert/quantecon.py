"""Models from QuantEcon's `DiscreteDP`."""

from typing import Any

import numpy as np

from jaxdp.convert.matrices import is_sparse, nonzeros
from jaxdp.models.base import Model
from jaxdp.models.dense import MDP
from jaxdp.models.ragged import from_entries
from jaxdp.numerics.memory import require_indexable, require_memory

# Dense rows go into a full table unless the pairs that are not listed would multiply its size by more.
_PADDING = 4


def from_quantecon(ddp: Any) -> Model:
    """A model from a `quantecon.markov.DiscreteDP`, in product or state-action-pair form.

    States and actions keep their numbers. A pair that is not listed, or whose reward is `-inf`, is
    unavailable. The discount is no part of a model, so pass `ddp.beta` to the solver.

    Returns:
        A sparse model, as from `from_scipy`, if `ddp.Q` is sparse or lists under a quarter of all pairs.
        Otherwise an `MDP`.

    Example:
        >>> from quantecon.markov import DiscreteDP
        >>> ddp = DiscreteDP([5, 10, -1], [[0.5, 0.5], [0, 1], [0, 1]], 0.95, [0, 0, 1], [0, 1, 0])
        >>> jaxdp.from_quantecon(ddp)
        MDP(2 states, 2 actions, float32, with mask)
    """
    if not all(hasattr(ddp, name) for name in ("R", "Q", "s_indices", "a_indices")):
        raise TypeError(
            f"Expected a quantecon.markov.DiscreteDP, but got {type(ddp).__name__}. For arrays R[s, a] and "
            "Q[s, a, s'], use jaxdp.MDP(Q, R)."
        )
    if ddp.s_indices is None:
        return MDP(ddp.Q, ddp.R)

    state, action = np.asarray(ddp.s_indices, np.int64), np.asarray(ddp.a_indices, np.int64)
    S, A = ddp.Q.shape[1], int(action.max()) + 1
    require_indexable(S, A)
    require_memory(24 * S * A, f"A model of {S:,} states and {A:,} actions", "Number each state's actions from 0.")
    mask, R = np.zeros((S, A), bool), np.zeros((S, A), ddp.R.dtype)
    mask[state, action], R[state, action] = True, ddp.R
    if mask.sum() < len(state):
        s, a = divmod(int(np.bincount(state * A + action).argmax()), A)
        raise ValueError(f"State {s}, action {a} is listed more than once. Give each pair one row.")
    if is_sparse(ddp.Q) or _PADDING * len(state) < S * A:
        row, next_state, prob = nonzeros("Q", ddp.Q)
        return from_entries((S, A), (state * A + action)[row], next_state, prob, R, mask=mask)
    P = np.zeros((S, A, S), ddp.Q.dtype)
    P[state, action] = ddp.Q
    return MDP(P, R, mask=mask)
