"""Sparse models whose rows differ so much in length that padding them all would waste memory."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.models import checks
from jaxdp.models.base import Entries, Model, Outcomes
from jaxdp.models.matrix_free import restricted_lazily
from jaxdp.models.rows import RowFunction
from jaxdp.models.sparse import sum_stored
from jaxdp.models.sums import Term
from jaxdp.models.tabular import Tabular
from jaxdp.numerics.arrays import take
from jaxdp.numerics.autodiff import finite
from jaxdp.plan import Structure


class RaggedMDP(Tabular):
    """A sparse model that keeps its rows in a few tables, one for each range of lengths.

    The converters return one in place of a `SparseMDP` when rows are very uneven, and are the only way to build one. It
    has what every model has, and `replace` takes `R`, `mask`, `terminal` and `start`.

    Examples:
        >>> import numpy as np, scipy.sparse
        >>> P = scipy.sparse.eye_array(2000, format="lil")
        >>> P[0] = 1 / 2000  # One row reaches every state.
        >>> jaxdp.from_scipy(P, np.zeros((2000, 1)))
        RaggedMDP(2,000 states, 1 actions, up to 2,000 successors, float32)
    """

    _tables: tuple[Outcomes, ...]
    _position: Array
    """Where each pair's row is, counting through the tables in turn."""
    _leaves = ("_tables", "_position")

    def __init__(
        self,
        tables: tuple[Outcomes, ...],
        position: Array,
        R: ArrayLike | None,
        *,
        mask: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        start: ArrayLike | None = None,
    ) -> None:
        if R is not None:
            tables = tuple(table._replace(reward=None) for table in tables)
        vars(self).update(_tables=tables, _position=position)
        checks.finish(self, mask, terminal, start, R)

    @property
    def dtype(self) -> jnp.dtype:
        return self._tables[0].prob.dtype

    def _arguments(self) -> dict[str, Any]:
        return {"tables": self._tables, "position": self._position}

    def _details(self) -> list[str]:
        return [f"up to {self._n_outcomes:,} successors"]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._position.shape

    @property
    def _reward_by_outcome(self) -> bool:
        return self._reward is None

    @property
    def _n_outcomes(self) -> int:
        return self._tables[-1].prob.shape[-1]

    @property
    def _structure(self) -> Structure:
        return Structure(self._terms, entries=sum(table.prob.size for table in self._tables))

    def _pairs(self) -> list[Array]:
        """For each table, s * A + a of its rows."""
        position = self._position.ravel()
        pairs = jnp.zeros_like(position).at[position].set(jnp.arange(len(position), dtype=position.dtype))
        return jnp.split(pairs, np.cumsum([len(table.prob) for table in self._tables[:-1]]))

    def _entries(self) -> Entries:
        return jax.tree.map(lambda *lists: jnp.concatenate(lists), *map(Entries.of, self._tables, self._pairs()))

    def _by_table(self, fn: RowFunction) -> list[Any]:
        return [
            fn(table, pairs[:, None] % self.n_actions) for table, pairs in zip(self._tables, self._pairs(), strict=True)
        ]

    def _map_rows(self, fn: RowFunction, shared: bool) -> Any:
        return jax.tree.map(lambda *parts: take(jnp.concatenate(parts), self._position), *self._by_table(fn))

    def _reweighted(self, fn: RowFunction, actions: Array | None, weights: Array) -> Model:
        tables = (table._replace(prob=prob) for table, prob in zip(self._tables, self._by_table(fn), strict=True))
        return self._with(_tables=tuple(tables))._restricted(actions, weights)

    def _sum(self, term: Term) -> Any:
        sums = [sum_stored(term, table) for table in self._tables]
        return jnp.take(jnp.concatenate(sums, axis=-1), self._position, axis=-1, mode="clip")

    def _at_origin(self, v: Array, outcomes: Outcomes) -> Array:
        return take(v, outcomes.state)

    def _outcomes(self, state: Array, action: Array) -> Outcomes:
        position, rows = self._position[state, action], []
        for table in self._tables:
            row = jax.tree.map(lambda x, at=position: take(x, at), table)
            inside = (position >= 0) & (position < len(table.prob))
            rows.append(row._replace(prob=jnp.where(inside[:, None], row.prob, 0)))
            position -= len(table.prob)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *rows)._replace(state=state[:, None])

    def _restricted(self, actions: Array | None, weights: Array) -> Model:
        return restricted_lazily(self, actions, weights)

    def _cleaned(self) -> Self:
        return self._with(_tables=tuple(table._replace(prob=finite(table.prob)) for table in self._tables))
