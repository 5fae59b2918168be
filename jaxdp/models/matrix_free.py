"""Models that cannot list their outcomes: everything is found from products with vectors."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp import plan
from jaxdp.models import checks, inputs, probing
from jaxdp.models.base import Differences, Entries, Model, RowSums
from jaxdp.models.dense import MDP
from jaxdp.numerics.arrays import pick, take
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.numerics.floats import RESCALE, roundoff
from jaxdp.plan import Structure


class MatrixFree(Model):
    """A kind that provides `_expect`. Unless it says otherwise, that is a sum of at most S terms, none negative."""

    @property
    def _structure(self) -> Structure:
        return self._structure_with(terms=self.n_states, opaque=True)

    def _structure_with(self, terms: int, opaque: bool) -> Structure:
        # A table of a small model allows exact accounts of rounding.
        small = self.n_states <= plan.MATRIX_STATES
        entries = self.n_states**2 * self.n_actions if small else None
        return Structure(terms, table_entries=entries, opaque=opaque, matrix_free=True)

    def _magnitudes(self) -> Self:
        return self

    def _ones(self) -> Array:
        # The barrier keeps XLA from working the whole product out, very slowly, while it compiles.
        return lax.optimization_barrier(jnp.ones(self.n_states, self.dtype))

    def _row_sums(self) -> RowSums:
        ones = self._ones()
        mass = self._expect(ones)
        faults, size = probing.examine(*lax.stop_gradient((self, ones, mass)))
        return RowSums(overwrite(mass, faults != 0, jnp.nan), self._reward, None, self._structure.terms * size)

    def _moves_far(self, place: Array) -> Array:
        return probing.moves_far(self, place)

    def _differences(self, high: Array, low: Array) -> Differences:
        # Single terms are out of reach, so the rounding is measured: a second product, of a rescaled
        # vector, rounds differently, and the worst disagreement over all rows sets the allowance for each.
        vectors = jnp.stack([jnp.ones_like(high), high, RESCALE * high, low])
        mass, mean, rescaled, fine = lax.map(self._expect, vectors)
        size = self._magnitudes()._expect(jnp.abs(high))
        disagreement = jnp.abs(rescaled / RESCALE - mean) / jnp.where(size > 0, size, 1)
        allowance = 2 * jnp.max(finite(disagreement)) + 2 * roundoff(self.dtype)
        change = (mean / mass - high[:, None]) + (fine - low[:, None])
        return Differences(change, (size + jnp.abs(high)[:, None]) / 4, allowance * size)

    def _restricted(self, actions: Array | None, weights: Array) -> Model:
        return restricted_lazily(self, actions, weights)

    def _matrix(self) -> Array:
        return self._columns(lambda x: probing.weights(self, x))

    def _columns(self, product: Callable[[Array], Array]) -> Array:
        """The table `[S, A, S]` of a product, from one unit vector for each state."""
        return jax.vmap(product, out_axes=2)(jnp.eye(self.n_states, dtype=self.dtype))

    def _tabulated(self) -> Model:
        sizes = self._columns(lax.stop_gradient(self)._magnitudes()._expect)
        return OperatorTable._unchecked(P=self._matrix(), _sizes=sizes, terminal=self.terminal)


class OperatorTable(MDP):
    """A small operator's weights, with the size of the terms that each came from."""

    _sizes: Array
    _leaves = ("P", "_sizes")  # type: ignore[assignment]

    def _magnitudes(self) -> MDP:
        return MDP._unchecked(P=self._sizes, terminal=self.terminal)


class PolicyOperator(MatrixFree):
    """The one-action model of a policy in any other model, at the cost of a whole backup for each product."""

    model: Model
    actions: Array | None
    weights: Array
    _leaves = ("model", "actions", "weights")

    def __init__(self, model: Model, actions: Array | None, weights: Array, R: ArrayLike, **keywords: Any) -> None:
        reward = inputs.cast(inputs.shaped("R", R, (model.n_states, 1), "[S, A]"), model.dtype)
        vars(self).update(model=model, actions=actions, weights=weights, _reward=reward)
        checks.finish(self, **keywords)

    @property
    def _structure(self) -> Structure:
        return self._structure_with(self.model._structure.terms + self.model.n_actions, opaque=False)

    def _expect(self, v: Array) -> Array:
        sums = finite(self.model._expect(v))
        mixed = (self.weights * sums).sum(1) if self.actions is None else self.weights * pick(sums, self.actions)
        return mixed[:, None]

    def _entries(self) -> Entries:
        pair, next_state, prob = self.model._entries()
        weights = self.weights
        if self.actions is not None:
            weights = jnp.where(self.actions[:, None] == jnp.arange(self.model.n_actions)[None], weights[:, None], 0)
        return Entries(pair // self.model.n_actions, next_state, take(weights.ravel(), pair) * finite(prob))

    def _row_sums(self) -> RowSums:
        """With no probes: the model that this came from had them."""
        size = finite(lax.stop_gradient(self)._magnitudes()._expect(self._ones())).max()
        return RowSums(self._expect(self._ones()), self._reward, None, self._structure.terms * size)

    def _approximate(self) -> Self:
        return self._with(model=self.model._approximate())

    def _magnitudes(self) -> Self:
        return self._with(model=self.model._magnitudes() or self.model)

    def _cleaned(self) -> Self:
        return self._with(model=self.model._cleaned())


def restricted_lazily(model: Model, actions: Array | None, weights: Array) -> PolicyOperator:
    """`Model._restricted` for any model."""
    reward = jnp.zeros((model.n_states, 1), weights.dtype)
    return PolicyOperator._unchecked(model=model, actions=actions, weights=weights, _reward=reward)
