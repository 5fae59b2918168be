"""One kind of model from another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.convert import merging
from jaxdp.convert.entries import from_entries
from jaxdp.models import checks, factored, inputs, probing
from jaxdp.models.base import Model, Outcomes, row_sums
from jaxdp.models.dense import MDP
from jaxdp.models.event import EventMDP
from jaxdp.models.factored import Factored
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.arrays import first_largest
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host
from jaxdp.numerics.memory import require_memory
from jaxdp.plan import MATRIX_STATES

# How many transitions to compute at a time.
_BLOCK_ENTRIES = 2**22
# The host memory that one transition takes while `from_entries` sorts and pads it.
_ENTRY_BYTES = 64


def to_dense(mdp: Model) -> MDP:
    """The same model as an `MDP`. It works under any transform.

    `mask`, `terminal` and `start` are kept. Rewards that depend on the outcome become `R[s, a, s']`, the mean
    over the outcomes that lead to `s'`.

    Raises:
        ValueError: If the table cannot fit in memory. The message gives its size.

    Examples:
        >>> swap = jaxdp.SparseMDP([[[1]], [[0]]], [[[1.0]], [[1.0]]], [[0], [1]])
        >>> jaxdp.to_dense(swap).P[:, 0]
        Array([[0., 1.],
               [1., 0.]], dtype=float32)
    """
    checks.require_model(mdp)
    if isinstance(mdp, MDP):
        return mdp
    S, A = mdp.n_states, mdp.n_actions
    require_memory(
        S * A * S * mdp.dtype.itemsize * (merging.WORKING_COPIES if mdp._reward_by_outcome else 1),
        f"A dense table of {S:,} x {A:,} x {S:,} transitions",
        "Every solver takes the model as it is.",
        mdp,
    )
    with eagerly_if_concrete(mdp):
        return MDP(*_dense_tables(_factored_lists(mdp) if isinstance(mdp, Factored) else mdp), **_keywords(mdp))


def to_sparse(mdp: Model) -> SparseMDP | RaggedMDP:
    """The same model as stored lists of successors.

    `mask`, `terminal`, `start` and rewards by outcome are kept, and the rows that they make ignored are left
    empty. An `EventMDP` gets one successor for each event, and a `GridMDP` one for each event, corner of a cell
    and combination of Markov levels, under any transform. An `MDP` keeps its nonzeros,
    or all S columns if it is traced. An `OperatorMDP` is applied to each of the S unit vectors, a block at a
    time, which costs S backups; under a transform it can have at most 256 states.

    Returns:
        A `SparseMDP`, or a model that stores rows of like length together if padding would waste memory.

    Raises:
        ValueError: If the lists cannot fit in memory. The message gives their size.

    Examples:
        >>> jaxdp.to_sparse(jaxdp.MDP([[[0, 1]], [[1, 0]]], [[0], [1]])).next_state.ravel()
        Array([1, 0], dtype=int32)
    """
    checks.require_model(mdp)
    if isinstance(mdp, SparseMDP | RaggedMDP):
        return mdp
    S, A = mdp.n_states, mdp.n_actions
    with eagerly_if_concrete(mdp):
        if isinstance(mdp, EventMDP):
            _require_room(mdp, S * A * mdp.n_events)
            return _from_lists(mdp, *_event_lists(mdp))
        if isinstance(mdp, Factored):
            table = _factored_lists(mdp)
            return _from_lists(mdp, table.next_state, table.prob, table._reward)
        if not is_traced(mdp):
            return _from_nonzeros(mdp)
        if S > MATRIX_STATES:
            raise ValueError(
                f"The nonzeros of a traced {type(mdp).__name__} are unknown, and its {S:,} states are too "
                "many to list them all. Call to_sparse outside the transform, or solve the model as it is."
            )
        full = to_dense(mdp)
        _require_room(mdp, S * A * S)
        return _from_lists(mdp, jnp.broadcast_to(jnp.arange(S), full.P.shape), full.P, full._reward)


def _keywords(mdp: Model) -> dict[str, Any]:
    return {"mask": mdp.mask, "terminal": mdp.terminal, "start": mdp.start}


def _require_room(mdp: Model, n_entries: int, *, on_host: bool = False) -> None:
    require_memory(
        n_entries * (4 + 2 * mdp.dtype.itemsize),
        f"Listing about {n_entries:,} transitions of {mdp.n_states:,} states and {mdp.n_actions:,} actions",
        "Every solver takes the model as it is.",
        mdp,
        on_host=on_host * n_entries * _ENTRY_BYTES,
    )


@compiled()
def _kept(mdp: Model) -> Array:
    """The pairs `[S, A]` whose rows are needed. One whose -inf is among its outcomes needs them to say so."""
    return mdp._unignored(None if mdp._reward_by_outcome else mdp._reward != -jnp.inf)


def _events(mdp: EventMDP, first: Array | int, width: int) -> Outcomes:
    outcomes = mdp._columns()(first, width)
    # Ignored pairs hold a copy of another pair's row, which would only mislead.
    return outcomes._replace(prob=jnp.where(_kept(mdp)[..., None], outcomes.prob, 0))


@compiled()
def _event_lists(mdp: EventMDP) -> tuple[Array, Array, Array]:
    table = _events(mdp, 0, mdp.n_events)
    return table.next_state, table.prob, mdp._reward if table.reward is None else table.reward


def _factored_lists(mdp: Factored) -> SparseMDP:
    _require_room(mdp, mdp.n_states * mdp.n_actions * mdp._n_outcomes)
    return factored.table(mdp)


def _from_lists(mdp: Model, next_state: Array, prob: Array, R: Array) -> SparseMDP:
    sparse = SparseMDP(next_state, prob, R, bandwidth=getattr(mdp, "_bandwidth", None), **_keywords(mdp))
    # A band cannot be found from traced indices, but the one that the source found is a good hint.
    return sparse._with(_band=mdp._band) if is_traced(sparse) and sparse._band is None else sparse


@compiled()
def _dense_tables(mdp: Model) -> tuple[Array, Array]:
    P, R = _merged_tables(mdp)
    lost = 1 - lax.stop_gradient(inputs.merged_sums(P.sum(-1), row_sums(mdp).mass, mdp._n_outcomes))
    # The largest entry rounded most, and takes it back. Dividing the rows would cost a second table.
    return jax.vmap(jax.vmap(lambda row, x: row.at[first_largest(row)].add(x)))(P, lost), R


def _merged_tables(mdp: Model) -> tuple[Array, Array]:
    if not isinstance(mdp, SparseMDP | RaggedMDP | EventMDP):
        column = functools.partial(_column, mdp, probing.noise_floor(mdp))
        P = lax.map(column, jnp.arange(mdp.n_states), batch_size=_block_width(mdp, mdp.n_states))
        return jnp.moveaxis(P, 0, 2), mdp._reward
    if mdp._reward_by_outcome:
        return merging.merge(functools.partial(_sum_by_successor, mdp))
    return _sum_by_successor(mdp, lambda prob, _: merging.checked(prob)), mdp._reward


def _block_width(mdp: Model, n_columns: int) -> int:
    return max(1, min(n_columns, _BLOCK_ENTRIES // (mdp.n_states * mdp.n_actions)))


def _sum_by_successor(mdp: SparseMDP | RaggedMDP | EventMDP, term: Callable[[Array, Any], Any]) -> Any:
    """Sums `term(prob, reward)` over the outcomes of each pair that lead to each state."""
    S, A = mdp.n_states, mdp.n_actions

    def add(sums: Any, pair: Array, o: Outcomes) -> Any:
        # A successor out of range must spoil its row, as it does in the source.
        prob = overwrite(o.prob, ((o.next_state < 0) | (o.next_state >= S)) & (o.prob != 0), jnp.nan)
        where = pair[..., None], o.next_state.clip(0, S - 1)
        return jax.tree.map(lambda total, x: total.at[where].add(x), sums, term(prob, o.reward))

    one = jax.ShapeDtypeStruct((), mdp.dtype)
    sums = jax.tree.map(lambda x: jnp.zeros((S * A, S), x.dtype), jax.eval_shape(term, one, one))
    pairs = jnp.arange(S * A).reshape(S, A)
    if isinstance(mdp, SparseMDP):
        sums = add(sums, pairs, Outcomes(pairs, mdp.next_state, mdp.prob, mdp._paid()))
    elif isinstance(mdp, RaggedMDP):
        order = jnp.argsort(mdp._position.ravel())
        for table in mdp._tables:
            sums = add(sums, order[: len(table.prob)], table)
            order = order[len(table.prob) :]
    else:
        events, width = mdp, _block_width(mdp, mdp.n_events)
        blocks, rest = divmod(mdp.n_events, width)
        sums = lax.fori_loop(0, blocks, lambda i, x: add(x, pairs, _events(events, i * width, width)), sums)
        if rest:
            sums = add(sums, pairs, _events(mdp, blocks * width, rest))
    return jax.tree.map(lambda x: x.reshape(S, A, S), sums)


def _column(mdp: Model, floor: Array, next_state: Array) -> Array:
    """The probability `[S, A]` of one next state."""
    return probing.weights(mdp, (jnp.arange(mdp.n_states) == next_state).astype(mdp.dtype), floor)


@compiled()
def _columns(mdp: Model, floor: Array, next_states: Any) -> Array:
    """The probabilities `[len(next_states), S * A]`, with 0 in ignored rows and for states out of range."""
    return jax.vmap(lambda t: jnp.where(_kept(mdp), _column(mdp, floor, t), 0).ravel())(next_states)


def _probe(mdp: Model) -> tuple[np.ndarray, ...]:
    """The pair, successor and probability of each transition of a model that gives only expectations."""
    S, width = mdp.n_states, _block_width(mdp, mdp.n_states)
    columns = functools.partial(_columns, mdp, probing.noise_floor(mdp))
    if width < S:
        # A sample foretells a result that cannot fit. Its median is not misled by a state that all can reach.
        sample = np.random.default_rng(0).integers(S, size=(-(-16 // width), width))
        counts = [np.count_nonzero(to_host(columns(block)), axis=1) for block in sample]
        _require_room(mdp, int(np.median(counts)) * S, on_host=True)
    parts, found = [], 0
    for first in range(0, S, width):
        block = to_host(columns(first + np.arange(width))).ravel()
        where = np.flatnonzero(block != 0)
        found += len(where)
        _require_room(mdp, found, on_host=True)
        column, pair = np.divmod(where, S * mdp.n_actions)
        parts.append((pair, first + column, block[where]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _from_nonzeros(mdp: Model) -> SparseMDP | RaggedMDP:
    S, A = mdp.n_states, mdp.n_actions
    reward = to_host(mdp._reward)
    if isinstance(mdp, MDP):
        require_memory(0, "Finding the nonzeros", "Every solver takes the model as it is.", on_host=mdp.P.nbytes)
        P = to_host(mdp.P).reshape(S * A, S)
        occurs = (P != 0) & to_host(_kept(mdp)).reshape(S * A, 1)
        _require_room(mdp, int(np.count_nonzero(occurs)), on_host=True)
        pair, next_state = np.nonzero(occurs)
        prob = P[pair, next_state]
        if mdp._reward_by_outcome:
            reward = reward.reshape(S * A, S)[pair, next_state]
    else:
        pair, next_state, prob = _probe(mdp)
    sums = np.bincount(pair, prob, S * A)
    prob /= inputs.merged_sums(sums, sums, S)[pair]
    return from_entries((S, A), pair, next_state, prob, reward, **_keywords(mdp))
