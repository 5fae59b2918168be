"""Models from QuantEcon's `DiscreteDP`."""

from typing import Any

import numpy as np

from jaxdp.convert.entries import from_entries, require_pairs
from jaxdp.convert.matrices import is_sparse, nonzeros
from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.dense import MDP
from jaxdp.numerics.memory import require_memory

# Dense rows go into a full table unless the pairs that are not listed would multiply its size by more.
_PADDING = 4


def from_quantecon(ddp: Any) -> Model:
    """A model from a `quantecon.markov.DiscreteDP`, in product or state-action-pair form.

    States and actions keep their numbers. A pair that is not listed, or whose reward is `-inf`, is
    unavailable. The discount is no part of a model, so pass `ddp.beta` to the solver.

    Returns:
        A sparse model, as from `from_scipy`, if `ddp.Q` is sparse or lists under a quarter of all pairs.
        Otherwise an `MDP`.

    Examples:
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

    state, action = (np.asarray(inputs.read(x, getattr(ddp, x)), np.int64) for x in ("s_indices", "a_indices"))
    Q = ddp.Q if is_sparse(ddp.Q) else inputs.as_array("Q", ddp.Q)
    reward = inputs.as_array("R", ddp.R)
    S, A = Q.shape[1], int(action.max()) + 1
    require_pairs(S, A, "Number each state's actions from 0.")
    mask, R = np.zeros((S, A), bool), np.zeros((S, A), reward.dtype)
    mask[state, action], R[state, action] = True, reward
    if mask.sum() < len(state):
        s, a = divmod(int(np.bincount(state * A + action).argmax()), A)
        raise ValueError(f"State {s}, action {a} is listed more than once. Give each pair one row.")
    if is_sparse(Q) or _PADDING * len(state) < S * A:
        row, next_state, prob = nonzeros("Q", Q)
        return from_entries((S, A), (state * A + action)[row], next_state, prob, R, mask=mask)
    # The table is held on the host, and twice more as it is cast and moved to the device.
    size = S * A * S * inputs.float_dtype(Q, reward).itemsize
    what = f"A dense model of {S:,} states and {A:,} actions"
    require_memory(size, what, "Give DiscreteDP a sparse Q.", on_host=S * A * S * Q.dtype.itemsize + 2 * size)
    P = np.zeros((S, A, S), Q.dtype)
    P[state, action] = Q
    return MDP(P, R, mask=mask)
