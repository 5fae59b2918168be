"""The model that stores every transition probability."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxdp.models import checks, inputs
from jaxdp.models.base import Map, Outcomes
from jaxdp.models.rows import RowFunction, map_rows
from jaxdp.models.sums import Term, sum_outcomes
from jaxdp.models.tabular import Tabular
from jaxdp.numerics.arrays import pick, take
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.floats import LONG_SUM, is_nonzero, matmul
from jaxdp.plan import GATHERED_ENTRIES, WIDE_BATCH, Structure


class MDP(Tabular):
    """A model given by a full table of transition probabilities. It suits up to some thousands of states.

    Args:
        P: `[S, A, S]`, the probability of each next state. Each row must sum to 1 within float32's rounding,
            and then counts as divided by its sum.
        R: `[S, A]`, or `[S, A, S]` for rewards that depend on the next state. A mean of `-inf` marks the
            action as unavailable.
        mask: `[S, A]`, True where the action is available.
        terminal: `[S]`, True for states that are worth 0. Their rows, like those of unavailable actions, are
            ignored whatever they hold.
        start: `[S]`, the distribution of the first state, or one state's index.

    Raises:
        ValueError: For bad concrete input. Bad traced input makes solvers end in `Status.INVALID`.

    Examples:
        >>> jaxdp.MDP([[[0.75, 0.25]], [[0.25, 0.75]]], [[1], [2]])
        MDP(2 states, 1 actions, float32)
    """

    P: Float[Array, "S A S"]
    _leaves = ("P",)

    def __init__(
        self,
        P: ArrayLike | list,
        R: ArrayLike | list,
        *,
        mask: ArrayLike | list | None = None,
        terminal: ArrayLike | list | None = None,
        start: ArrayLike | list | None = None,
    ) -> None:
        dtype = inputs.float_dtype(P, R)
        table, reward = inputs.as_array("P", P), inputs.as_array("R", R)
        _check_shapes(table.shape, reward.shape)
        vars(self).update(P=inputs.probabilities(table, dtype), _reward=inputs.cast(reward, dtype))
        checks.finish(self, mask, terminal, start)

    @property
    def dtype(self) -> jnp.dtype:
        return self.P.dtype

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.P.shape[:-1]

    @property
    def _reward_by_outcome(self) -> bool:
        return self._reward is not None and self._reward.ndim == self.P.ndim

    @property
    def _structure(self) -> Structure:
        return Structure(terms=self.n_states, dense=True, restricts="any policy")

    def _expect(self, v: Array) -> Array:
        return matmul(self.P, v)

    def _edges(self, x: Array) -> Array:
        return self._moves_among(x[None, None], (2,))

    def _edges_from(self, pairs: Array) -> Array:
        return self._moves_among(pairs[..., None], (0, 1))

    def _moves_among(self, flags: Array, axes: tuple[int, ...]) -> Array:
        """A sum would store a copy of P. The barrier keeps XLA from searching constant flags while it compiles."""
        return (is_nonzero(self.P) & lax.optimization_barrier(flags > 0)).any(axes).astype(flags.dtype)

    def _transition(self, transposed: bool) -> Map:
        P = self.P[:, 0]  # Dropping the axis inside a loop costs XLA a copy.
        return (lambda y: matmul(y, P)) if transposed else functools.partial(matmul, P)

    def _mass(self) -> Array:
        return _penalised(self.P).sum(-1)

    def _sum(self, term: Term) -> Any:
        def columns(first: Array | int, width: int) -> Outcomes:
            prob = lax.dynamic_slice_in_dim(self.P, first, width, axis=2)
            paid = lax.dynamic_slice_in_dim(self._reward, first, width, 2) if self._reward_by_outcome else None
            return Outcomes(jnp.arange(S)[:, None, None], first + jnp.arange(width)[None, None], prob, paid)

        S = self.n_states
        return sum_outcomes(term, columns, S * self.n_actions, S, written_out=False, stored=True)

    def _outcomes(self, state: Array, action: Array) -> Outcomes:
        reward = self._reward[state, action] if self._reward_by_outcome else None
        return Outcomes(state[:, None], jnp.arange(self.n_states)[None], self.P[state, action], reward)

    def _reweighted(self, fn: RowFunction, actions: Array | None, weights: Array) -> "MDP":
        rows = weights.reshape(self.n_states, -1, 1) * map_rows(self, fn, actions=actions)
        return MDP._unchecked(P=rows.sum(1, keepdims=True))

    def _restricted(self, actions: Array | None, weights: Array) -> "MDP":
        if actions is not None:
            rows = weights[:, None] * finite(pick(self.P, actions))
        elif self.n_actions <= 16:
            # Written out, the sum needs no cleaned copy of P.
            rows = sum(weights[:, a, None] * finite(self.P[:, a]) for a in range(self.n_actions))  # type: ignore[assignment]
        else:
            rows = matmul(weights[:, None], finite(self.P))[:, 0]
        return MDP._unchecked(P=rows[:, None])

    def _approximate(self) -> Self:
        return self._with(P=self.P.astype(jnp.float32))

    def _for_batch(self) -> "MDP":
        return _SharedMDP._unchecked(**vars(self))

    def _expect_of(self, pairs: Array, shared: bool) -> Map:
        rows = self.P.reshape(-1, self.n_states)
        if shared:
            return functools.partial(_product_for_batch, take(rows, pairs))
        n_blocks = -(-len(pairs) * self.n_states // GATHERED_ENTRIES)
        blocks = jnp.pad(pairs, (0, -len(pairs) % n_blocks)).reshape(n_blocks, -1)

        # Neither copies the rows out, which would cost several passes over them.
        def in_blocks(v: Array) -> Array:
            return lax.map(lambda block: matmul(take(rows, block), v), blocks).ravel()[: len(pairs)]

        def fused(v: Array) -> Array:
            return (take(rows, pairs) * v[None]).sum(1)

        return functools.partial(lax.platform_dependent, cpu=in_blocks, default=fused)

    def _matrix(self) -> Array:
        return self.P

    def _expect_with_mass(self, v: Array) -> tuple[Array, Array] | None:
        if self.n_states > LONG_SUM:  # A product would round the sum of a valid row too far from 1.
            return None
        # A model is copied out of its stack anyway. The penalty is then free, and the second product reads the cache.
        P = _penalised(self.P)
        return matmul(P, v), matmul(P, lax.optimization_barrier(jnp.ones_like(v)))


class _SharedMDP(MDP):
    """A model in the first stage of a batch that shares it."""

    def _expect(self, v: Array) -> Array:
        return _product_for_batch(self.P.reshape(-1, self.n_states), v).reshape(self.P.shape[:2])


@custom_vmap
def _product_for_batch(rows: Array, v: Array) -> Array:
    """`rows @ v`, which cannot be differentiated in reverse."""
    return matmul(rows, v)


@_product_for_batch.def_vmap
def _products(n: Any, batched: list[bool], rows: Array, v: Array) -> tuple[Array, bool]:
    """Loops keep their batch axis first. Putting it there saves a transpose, but is slow for few vectors."""
    if batched[0]:
        return jax.vmap(matmul, (0, 0 if batched[1] else None))(rows, v), True
    if not jax.export.is_symbolic_dim(n) and n < WIDE_BATCH:
        return lax.optimization_barrier(matmul(rows, v.T)).T, True  # XLA would fold the transpose into the product.
    return lax.dot_general(v, rows, (((1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST), True


@jax.custom_jvp
def _penalised(P: Array) -> Array:
    """P, with negative entries made huge. Unlike a `where`, this fuses into one pass with a sum."""
    return jnp.maximum(P, -1e30 * P)


_penalised.defjvp(lambda primals, tangents: (_penalised(*primals), tangents[0]))


def _check_shapes(P: tuple[int, ...], R: tuple[int, ...]) -> None:
    if len(P) != 3 or P[0] != P[2]:
        remedy = ""
        if len(P) == 3 and P[1] == P[2]:
            remedy = " Are the axes [action, state, next]? Use jaxdp.from_toolbox."
        elif len(P) == 2:
            remedy = " For a chain with one action, pass P[:, None, :] and R[:, None]."
        elif len(P) > 3:
            remedy = " For a batch of models, build one inside jax.vmap; for p(s', r | s, a), use from_dynamics."
        raise ValueError(f"P must have shape [S, A, S], but has shape {P}.{remedy}")
    if R not in (P, P[:2]):
        raise ValueError(f"R must have shape [S, A] = {P[:2]} or [S, A, S] = {P}, but has shape {R}.")
