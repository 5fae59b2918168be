"""Finding an order of the states in which every move is short, which allows a banded direct solve."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.numerics.exporting import exportable
from jaxdp.plan import MOST_BORDER, widest_band


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Band:
    """A hint that moves span at most `width` places. `prepare` checks it, so a wrong one only costs time."""

    width: int = dataclasses.field(metadata={"static": True})
    place: Array | None = None
    """Each state's place in the order, or None for the natural one."""
    border: Array | None = None
    """A few states that are exempt: any state may move to them, and they to any, as after a restart."""

    def blocks(self, n_states: int) -> Array:
        """Each state's block of `width` places, or -1 in the border. A move may reach only the next block."""
        block = (jnp.arange(n_states, dtype=jnp.int32) if self.place is None else self.place) // self.width
        return block if self.border is None else block.at[self.border].set(-1)


def stated(bandwidth: int, n_states: int) -> Band | None:
    """The band for a known bandwidth, rounded up to 2 significant bits so that like models match as pytrees."""
    unit = 1 << max(bandwidth.bit_length() - 2, 0)
    width = max(1, -(-bandwidth // unit) * unit)
    return Band(width) if width <= widest_band(n_states) else None


def bandwidth_of(next_state: np.ndarray, place: np.ndarray | None = None) -> int:
    """The longest move, for successors `[S, K]`."""
    if place is None:
        here = np.arange(len(next_state))
    else:
        here, next_state = place, place[next_state]
    return int(max((next_state.max(1) - here).max(), (here - next_state.min(1)).max()))


def find(next_state: np.ndarray) -> Band | None:
    """The narrowest useful band for successors `[S, K]`, setting a border aside or reordering if that helps."""
    n_states, n_successors = next_state.shape
    natural = stated(bandwidth_of(next_state), n_states)
    if natural or _spreads_fast(next_state):
        return natural
    if band := bordered(np.repeat(np.arange(n_states), n_successors), next_state.ravel(), n_states):
        return band
    from scipy.sparse import csgraph, csr_matrix  # Slow to import, and seldom needed.

    starts = np.arange(n_states + 1) * n_successors
    graph = csr_matrix((np.ones(next_state.size, bool), next_state.flatten(), starts), (n_states, n_states))
    graph.sum_duplicates()
    place = np.argsort(csgraph.reverse_cuthill_mckee(graph)).astype(np.int32)
    reordered = stated(bandwidth_of(next_state, place), n_states)
    return reordered and Band(reordered.width, jnp.asarray(place))


def bordered(state: np.ndarray, next_state: np.ndarray, n_states: int) -> Band | None:
    """The band, in the natural order, of a list of moves once a few states are set aside as its border."""
    length, limit = np.abs(next_state - state), widest_band(n_states)
    sources = np.flatnonzero(np.bincount(state[length > limit], minlength=n_states) > MOST_BORDER * 16)
    longest_in = np.zeros(n_states, length.dtype)
    np.maximum.at(longest_in, next_state, np.where(np.isin(state, sources), 0, length))
    if not limit or len(sources) > MOST_BORDER:
        return None
    # A state in the border costs about as much as one more place of width.
    widths = np.sort(longest_in)[::-1][: MOST_BORDER + 1]
    band = stated(int(widths[np.argmin(widths + np.arange(len(widths)))]), n_states)
    if band is None:
        return None
    border = np.union1d(sources, np.flatnonzero(longest_in > band.width))
    return Band(band.width, border=jnp.asarray(border, jnp.int32) if len(border) else None)


def _spreads_fast(next_state: np.ndarray) -> bool:
    """Whether more states lie a few moves from one than any useful band could hold."""
    reached = np.array([len(next_state) // 2])
    for moves in range(1, 33):
        reached = np.union1d(reached, next_state[reached])
        if len(reached) > 2 * moves * (widest_band(len(next_state)) + MOST_BORDER):
            return True
    return False
