"""Models from the four-argument dynamics p(s', r | s, a)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.convert.merging import merge
from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host
from jaxdp.numerics.memory import require_memory


def from_dynamics(
    p: ArrayLike | list,
    rewards: ArrayLike | list,
    *,
    mask: ArrayLike | list | None = None,
    terminal: ArrayLike | list | None = None,
    start: ArrayLike | list | None = None,
) -> MDP:
    """A dense model from Sutton and Barto's table p(s', r | s, a). It works under any transform.

    `P[s, a, s'] = sum_r p(s', r | s, a)`, and the reward of each successor is the mean of r given s'.

    Args:
        p: `[S, N, S, A]`, indexed `p[s', r, s, a]`. Each `p[:, :, s, a]` sums to 1.
        rewards: `[N]`, the reward for each index `r`.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Examples:
        >>> p = jnp.array([0.25, 0.75]).reshape(1, 2, 1, 1)
        >>> jaxdp.from_dynamics(p, [0, 4]).R
        Array([[3.]], dtype=float32)
    """
    with eagerly_if_concrete(p, rewards, mask, terminal, start):
        dtype = inputs.float_dtype(p, rewards)
        table = inputs.as_array("p", p)
        if table.ndim != 4 or table.shape[0] != table.shape[2]:
            raise ValueError(
                f"p must have shape [S, N, S, A], indexed p[s', r, s, a], but has shape {table.shape}. "
                "Reorder its axes with jnp.transpose, or for P[s, a, s'] use jaxdp.MDP."
            )
        S, N, _, A = table.shape
        paid = inputs.shaped("rewards", rewards, (N,), "[N]")
        # The measured peak: copies of p, and of the tables that it is merged into.
        size = S * A * S * (7 * N + 4) * dtype.itemsize
        require_memory(size, f"Converting p of shape {table.shape}", "List its nonzeros for jaxdp.from_transitions.")
        rows = inputs.probabilities(table.transpose(2, 3, 0, 1).reshape(S, A, S * N), dtype)
        P, R = _tables(rows.reshape(S, A, S, N), inputs.cast(paid, dtype))
        if not is_traced(table, P):
            # A message about the negative entry says more than one about the NaN that stands for it.
            least = to_host(rows).reshape(S, A, S, N).min(-1, initial=0)
            P = jnp.where(least < 0, least, P) if (least < 0).any() else P
        return MDP(P, R, mask=mask, terminal=terminal, start=start)


@compiled()
def _tables(prob: Array, rewards: Array) -> tuple[Array, Array]:
    return merge(lambda term: jax.tree.map(lambda x: x.sum(-1), term(prob, rewards[None, None, None])))
