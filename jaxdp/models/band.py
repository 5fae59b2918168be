"""Finding an order of the states in which every move is short, which allows a banded direct solve.

A table on an accelerator, or on several hosts, is searched there. Only a thin graph with its states out of order must
come to the host.
"""

import dataclasses
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.numerics.arrays import rows_of
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, spans_hosts, to_host
from jaxdp.numerics.exporting import exportable
from jaxdp.plan import MOST_BORDER, widest_band

Successors = np.ndarray | Array
"""`[S, K]`."""

# With more long moves than this, a state goes in the border, rather than all those that it leads to.
_SOURCE_MOVES = 16 * MOST_BORDER
# A random graph has outgrown any band after far fewer moves.
_FEW_MOVES = 32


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


def in_host_memory(table: Array) -> bool:
    """Whether NumPy can read the table with no transfer."""
    return not spans_hosts(table) and all(device.platform == "cpu" for device in table.devices())


def successors(next_state: Array, prob: Any, live: Any) -> Successors:
    """`[S, A * K]`, with s itself in place of those that do not occur."""
    if in_host_memory(next_state):
        return _occurring(*map(to_host, (next_state, prob, live)), xp=np)
    return _occurring_on_device(next_state, prob, live, xp=jnp)


def _occurring(next_state: Any, prob: Any, live: Any, *, xp: Any) -> Successors:
    S = len(next_state)
    occurs = (next_state >= 0) & (next_state < S) & (prob > 0) & xp.atleast_3d(live)
    if xp is np and occurs.all():  # The table need not be copied.
        return next_state.reshape(S, -1)
    return xp.where(occurs, next_state, xp.arange(S, dtype=np.int32)[:, None, None]).reshape(S, -1)


_occurring_on_device = compiled("xp")(_occurring)


def bandwidth_of(next_state: Successors, place: np.ndarray | None = None) -> int:
    """The longest move."""
    if place is None:
        here = np.arange(len(next_state), dtype=np.int32)
    else:
        here, next_state = place, place[next_state]
    with eagerly_if_concrete():
        return max(int((next_state.max(1) - here).max()), -int((next_state.min(1) - here).min()))


def find(next_state: Successors) -> Band | None:
    """The narrowest useful band, setting a border aside or reordering if that helps."""
    n_states, n_successors = next_state.shape
    natural = stated(bandwidth_of(next_state), n_states)
    too_wide = _outgrown(next_state)
    if natural or any(islice(too_wide, _FEW_MOVES)):
        return natural
    if isinstance(next_state, np.ndarray):
        band = bordered(np.repeat(np.arange(n_states), n_successors), next_state.ravel(), n_states)
    else:
        band = _with_border(*map(to_host, _long_moves(next_state)))
    # A plane grid takes about as many moves to outgrow a band as that is wide.
    if band or any(islice(too_wide, 3 * (widest_band(n_states) + MOST_BORDER))):
        return band
    return _reordered(to_host(next_state))


def _reordered(next_state: np.ndarray) -> Band | None:
    from scipy.sparse import csgraph, csr_matrix  # Slow to import, and seldom needed.

    n_states, n_successors = next_state.shape
    starts = np.arange(n_states + 1) * n_successors
    graph = csr_matrix((np.ones(next_state.size, bool), next_state.flatten(), starts), (n_states, n_states))
    graph.sum_duplicates()
    place = np.argsort(csgraph.reverse_cuthill_mckee(graph)).astype(np.int32)
    reordered = stated(bandwidth_of(next_state, place), n_states)
    return reordered and Band(reordered.width, jnp.asarray(place))


def bordered(state: np.ndarray, next_state: np.ndarray, n_states: int) -> Band | None:
    """The band, in the natural order, of a list of moves once a few states are set aside as its border."""
    length = np.abs(next_state - state)
    is_source = np.bincount(state[length > widest_band(n_states)], minlength=n_states) > _SOURCE_MOVES
    longest_in = np.zeros(n_states, length.dtype)
    np.maximum.at(longest_in, next_state, np.where(is_source[state], 0, length))
    return _with_border(is_source, longest_in)


@compiled()
def _long_moves(next_state: Array) -> tuple[Array, Array]:
    """What `bordered` finds in a list, from a table."""
    n_states = len(next_state)
    length = jnp.abs(next_state - jnp.arange(n_states, dtype=next_state.dtype)[:, None])
    is_source = (length > widest_band(n_states)).sum(1) > _SOURCE_MOVES
    return is_source, jnp.zeros(n_states, length.dtype).at[next_state].max(jnp.where(is_source[:, None], 0, length))


def _with_border(is_source: np.ndarray, longest_in: np.ndarray) -> Band | None:
    """From the states with very many long moves, and the longest move into each state from the others."""
    n_states = len(is_source)
    if not widest_band(n_states) or is_source.sum() > MOST_BORDER:
        return None
    # A state in the border costs about as much as one more place of width.
    widths = np.sort(longest_in)[::-1][: MOST_BORDER + 1]
    band = stated(int(widths[np.argmin(widths + np.arange(len(widths)))]), n_states)
    if band is None:
        return None
    border = np.flatnonzero(is_source | (longest_in > band.width))
    return Band(band.width, border=jnp.asarray(border, jnp.int32) if len(border) else None)


def _outgrown(next_state: Successors) -> Iterator[bool]:
    """For 1, 2, ... moves from one state, whether more states lie within them than any useful band could hold."""
    n_states = len(next_state)
    reached = np.zeros(n_states, bool)
    newest = np.array([n_states // 2])
    spare = 0
    while len(newest):
        reached[newest] = True
        # Each number of rows is another program, so they are repeated up to a power of 2.
        rows = to_host(rows_of(next_state, np.resize(newest, 1 << (len(newest) - 1).bit_length())))
        newest = np.unique(rows[~reached[rows]])
        spare += 2 * (widest_band(n_states) + MOST_BORDER) - len(newest)
        yield spare < 0
