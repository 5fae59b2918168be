"""The model that stores a list of successors for each state and action."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxdp import plan
from jaxdp.models import band, checks, inputs
from jaxdp.models.base import Entries, Map, Model, Outcomes
from jaxdp.models.prepared import prepare
from jaxdp.models.rows import RowFunction, map_rows
from jaxdp.models.sums import (
    BLOCK_ENTRIES,
    WRITTEN_OUT,
    Term,
    at_successors,
    expect_one_by_one,
    suits_one_by_one,
    sum_outcomes,
)
from jaxdp.models.tabular import Tabular
from jaxdp.numerics.arrays import pick
from jaxdp.numerics.autodiff import finite, scattered
from jaxdp.numerics.by_row import row_sum, row_totals
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced
from jaxdp.numerics.memory import require_memory
from jaxdp.plan import SCATTERED_ENTRIES, Structure, widest_band


class SparseMDP(Tabular):
    """A model given by K successors for each state and action. It suits millions of states.

    Args:
        next_state: `[S, A, K]` integers. Repeated successors add up. Pad short rows with probability 0.
        prob: `[S, A, K]`, the probability of each.
        R: `[S, A]`, or `[S, A, K]` for rewards that depend on the outcome.
        bandwidth: The largest `|next_state - s|`. A small one allows a direct solve, which slow chains need.
            It is found from concrete indices, so state it only for traced ones.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Examples:
        >>> ring = jaxdp.SparseMDP([[[1]], [[2]], [[0]]], [[[1.0]]] * 3, [[1], [0], [0]])
        >>> jaxdp.bellman_optimality(ring, [0, 2, 4], 0.5)
        Array([2., 2., 0.], dtype=float32)
    """

    next_state: Int[Array, "S A K"]
    prob: Float[Array, "S A K"]
    _bandwidth: int | None = None
    _leaves = ("next_state", "prob")
    _static = ("_bandwidth",)

    def __init__(
        self,
        next_state: ArrayLike | list,
        prob: ArrayLike | list,
        R: ArrayLike | list,
        *,
        bandwidth: int | None = None,
        mask: ArrayLike | list | None = None,
        terminal: ArrayLike | list | None = None,
        start: ArrayLike | list | None = None,
    ) -> None:
        dtype = inputs.float_dtype(prob, R)
        index = inputs.read("next_state", next_state)
        weight = inputs.as_array("prob", prob)
        reward = inputs.as_array("R", R)
        _check_shapes(index, weight, reward)
        vars(self).update(next_state=inputs.indices(index), prob=inputs.probabilities(weight, dtype))
        vars(self).update(_reward=inputs.cast(reward, dtype))
        checks.finish(self, mask, terminal, start)
        set_band(self, bandwidth)

    @property
    def dtype(self) -> jnp.dtype:
        return self.prob.dtype

    @property
    def bandwidth(self) -> int | None:
        """The longest move that can occur, as stated or found. None if it is unstated and traced."""
        if self._bandwidth is not None:
            return self._bandwidth
        successors = self._successors()
        return None if successors is None else band.bandwidth_of(successors)

    def _successors(self) -> band.Successors | None:
        """The successors `[S, A * K]`, with s itself in place of those known not to occur. It stays on its device."""
        if self._batch_shape or is_traced(self.next_state):
            return None
        with eagerly_if_concrete():
            live = prepare(self, self._checked).live if self._checked else True
            return band.successors(self.next_state, 1 if is_traced(self.prob) else self.prob, live)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"bandwidth": self._bandwidth}

    def _details(self) -> list[str]:
        return [f"{self._n_outcomes:,} successors"]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.prob.shape[:-1]

    @property
    def _reward_by_outcome(self) -> bool:
        return self._reward is not None and self._reward.ndim == self.prob.ndim

    @property
    def _n_outcomes(self) -> int:
        return self.prob.shape[-1]

    def _listed(self) -> Outcomes:
        return Outcomes(jnp.arange(self.n_states)[:, None, None], self.next_state, self.prob, self._paid())

    def _entries(self) -> Entries:
        return Entries.of(self._listed())

    def _sum(self, term: Term) -> Any:
        return sum_stored(term, self._listed())

    def _mass(self) -> Array:
        return row_sum(self._checked_prob(self._listed())) if self._n_outcomes <= WRITTEN_OUT else super()._mass()

    @property
    def _structure(self) -> Structure:
        terms = self._n_outcomes if self._in_one_block else self._terms
        return Structure(terms, restricts="actions", entries=self.prob.size)

    @property
    def _in_one_block(self) -> bool:
        """Whether the rows are short enough to round little in one plain sum, and their terms to be stored."""
        return WRITTEN_OUT < self._n_outcomes <= 128 and self.prob.size <= BLOCK_ENTRIES

    def _expect(self, v: Array) -> Array:
        return (self.prob * at_successors(v, self.next_state)).sum(-1) if self._in_one_block else super()._expect(v)

    def _expect_with_mass(self, v: Array) -> tuple[Array, Array] | None:
        if self._n_outcomes > self._structure.terms:  # Longer rows are added in blocks.
            return None
        sums, mass = row_totals(self.prob * at_successors(v, self.next_state), self._checked_prob(self._listed()))
        return sums, mass

    def _transition(self, transposed: bool) -> Map:
        if transposed and self.prob.size <= SCATTERED_ENTRIES:
            next_state, prob = self.next_state[:, 0], self.prob[:, 0]
            return lambda y: scattered(prob * y[:, None], next_state, len(y))
        if transposed or not suits_one_by_one(self.n_states, self._n_outcomes):
            return super()._transition(transposed)
        next_state, prob = self.next_state[:, 0].T, self.prob[:, 0].T
        one_by_one = functools.partial(expect_one_by_one, lambda k: (next_state[k], prob[k]), self._n_outcomes)
        return functools.partial(lax.platform_dependent, cpu=one_by_one, default=super()._transition(False))

    def _paid(self) -> Array | None:
        return self._reward if self._reward_by_outcome else None

    def _outcomes(self, state: Array, action: Array) -> Outcomes:
        return Outcomes(state[:, None], *jax.tree.map(lambda x: x[state, action], self._listed()[1:]))

    def _reweighted(self, fn: RowFunction, actions: Array | None, weights: Array) -> Model:
        return reweighted(self, fn, actions, weights)

    def _restricted(self, actions: Array | None, weights: Array) -> "SparseMDP":
        next_state = self.next_state
        prob = self.prob
        shape = (self.n_states, 1, -1)
        if actions is not None:  # Adding the axis of one action afterwards would cost XLA a copy.
            next_state = pick(next_state, actions[:, None])
            prob = pick(prob, actions[:, None])
        prob = weights.reshape(self.n_states, -1, 1) * finite(prob)
        return SparseMDP._unchecked(next_state=next_state.reshape(shape), prob=prob.reshape(shape))

    def _approximate(self) -> Self:
        # An index with no sign is clamped on one side only. That is worth no copy, but a policy's rows are one anyway.
        next_state = self.next_state.astype(jnp.uint32) if self.n_actions == 1 else self.next_state
        return self._with(next_state=next_state, prob=self.prob.astype(jnp.float32))

    def _matrix(self) -> Array:
        S, A = self.n_states, self.n_actions
        where = jnp.arange(S)[:, None, None], jnp.arange(A)[None, :, None], self.next_state
        return jnp.zeros((S, A, S), self.dtype).at[where].add(self.prob, mode="drop", wrap_negative_indices=False)


def sum_stored(term: Term, table: Outcomes) -> Any:
    """Sums over the last axis of stored outcomes."""
    n_outcomes = table.prob.shape[-1]

    def columns(first: Array | int, width: int) -> Outcomes:
        return Outcomes(table.state, *jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, width, -1), table[1:]))

    return sum_outcomes(term, columns, table.prob.size // n_outcomes, n_outcomes, written_out=True, stored=True)


def reweighted(model: Any, fn: RowFunction, actions: Array | None, weights: Array) -> SparseMDP:
    """`Model._reweighted` for any model that can list its outcomes."""
    S, entries = model.n_states, weights.size * model._n_outcomes
    require_memory(
        entries * (4 + weights.dtype.itemsize) / jax.device_count(),
        f"Reweighting the {entries:,} outcomes of a policy for a risk measure",
        "A policy of integer actions has the fewest.",
        model,
    )

    def with_successors(rows: Outcomes, action: Array) -> Any:
        return jnp.broadcast_arrays(rows.next_state.astype(jnp.int32), fn(rows, action))

    next_state, prob = map_rows(model, with_successors, actions=actions)
    prob *= weights.reshape(S, -1, 1)
    return SparseMDP._unchecked(next_state=next_state.reshape(S, 1, -1), prob=prob.reshape(S, 1, -1))


def set_band(model: Model, bandwidth: int | None, tabulate: Callable[[Any], SparseMDP] | None = None) -> None:
    """Gives a new model its band: from the stated bandwidth, or else from its table where that is concrete.

    A model that computes its transitions is tabulated for this only if it is small.
    """
    if bandwidth is not None:
        bandwidth = inputs.count("bandwidth", bandwidth, least=0)
    vars(model)["_bandwidth"] = bandwidth
    S = model.n_states
    if "_band" in vars(model) or (bandwidth is None and not widest_band(S)):
        return
    with eagerly_if_concrete():
        small = S > plan.MATRIX_STATES and S * model.n_actions * model._n_outcomes <= plan.TABLE_ENTRIES
        table = tabulate(model) if tabulate and small and not is_traced(model) else model
        successors = table._successors() if isinstance(table, SparseMDP) else None
        if bandwidth is None:
            vars(model)["_band"] = None if successors is None else band.find(successors)
            return
    if successors is not None and not is_traced(table) and (found := band.bandwidth_of(successors)) > bandwidth:
        raise ValueError(f"bandwidth is {bandwidth}, but the longest move is {found}. Leave it out.")
    vars(model)["_band"] = band.stated(bandwidth, S)


def _check_shapes(next_state: Any, prob: Any, R: Any) -> None:
    shape = next_state.shape
    if len(shape) != 3 or shape[2] == 0 or not jnp.issubdtype(next_state.dtype, jnp.integer):
        raise ValueError(f"next_state must be an integer array [S, A, K], but is {next_state.dtype} of shape {shape}.")
    inputs.shaped("prob", prob, shape, "[S, A, K]")
    if R.shape not in (shape, shape[:2]):
        raise ValueError(f"R must have shape [S, A] = {shape[:2]} or [S, A, K] = {shape}, but has shape {R.shape}.")
