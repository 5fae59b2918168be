"""The Markov axes of a state, which move one at a time: a Kronecker product that is never formed."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxdp.models.pytree import Immutable
from jaxdp.models.space import Markov, Space, is_stochastic
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.by_row import row_totals
from jaxdp.numerics.floats import is_nonzero, matmul


class Exogenous(Immutable):
    """A chain on all S states, in which only the Markov axes move."""

    matrices: tuple[Float[Array, "n n"], ...]
    """With their rows divided by their sums."""
    strides: tuple[int, ...]
    """How far apart the states of two neighbouring levels are."""
    _leaves = ("matrices",)
    _static = ("strides",)

    @classmethod
    def of(cls, states: Space, dtype: jnp.dtype) -> "Exogenous":
        found = {k: x.transition.astype(dtype) for k, x in enumerate(states._arrays) if isinstance(x, Markov)}
        matrices = (Q / jnp.where(is_stochastic(Q), Q.sum(1), jnp.nan)[:, None] for Q in found.values())
        return cls._unchecked(matrices=tuple(matrices), strides=tuple(math.prod(states.shape[k + 1 :]) for k in found))

    def valid(self) -> Array:
        return jnp.array([jnp.isfinite(Q).all() for Q in self.matrices], bool).all()

    def _each(self) -> Iterator[tuple[Array, tuple[int, int, int]]]:
        """Each matrix, and the shape that puts its axis in the middle of a vector over the states."""
        return ((finite(Q), (-1, len(Q), stride)) for Q, stride in zip(self.matrices, self.strides, strict=True))

    def mean(self, v: Float[Array, " S"], transposed: bool = False) -> Float[Array, " S"]:
        """E[v(s')], or with `transposed` where the mass v goes."""
        for Q, shape in self._each():
            v = _along(Q.T if transposed else Q, v.reshape(shape)).ravel()
        return v

    def edges(self, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """The sum of x over the states that can come next."""
        return self._with(matrices=tuple(is_nonzero(Q).astype(Q.dtype) for Q in self.matrices)).mean(x)

    def differences(self, high: Array, low: Array) -> tuple[Array, Array]:
        """E[v(s') - v(s)] for v = high + low, and the size of its terms. It is the sum of one change for each axis."""
        total = size = jnp.zeros_like(high)
        for Q, shape in self._each():
            coarse, fine = (_every_move(x.reshape(shape)) for x in (high, low))
            weight = Q[None, :, None]
            own = row_totals(weight * (coarse + fine), weight * (jnp.abs(coarse) + jnp.abs(fine)))
            total, size = ((_along(Q, x.reshape(shape)) + y).ravel() for x, y in zip((total, size), own, strict=True))
        return total, size

    def net_inflow(self, y: Array) -> Array:
        """As `Tabular._net_inflow`, which says why each flow is split."""
        ceiling, total = 4 * jnp.abs(y).sum(), jnp.zeros_like(y)
        for Q, shape in self._each():
            held = (y + total).reshape(shape)
            flows = Q.T[None, :, None] * jnp.moveaxis(held, 1, 2)[:, None], Q[None, :, None] * held[..., None]
            inward, outward = ((flow + ceiling) - ceiling for flow in flows)
            total += jnp.add(*row_totals(inward - outward, (flows[0] - inward) - (flows[1] - outward))).ravel()
        return total

    def greatest(self, x: Array) -> Array:
        """The greatest x at a state that can come next, however rarely."""
        for Q, shape in self._each():
            there = jnp.moveaxis(x.reshape(shape), 1, 2)[:, None]
            x = jnp.where(is_nonzero(Q)[None, :, None], there, x.min()).max(-1).ravel()
        return x

    def outcomes(self, state: Array, prob: Array) -> tuple[Array, Array]:
        """Replaces each of the outcomes along the last axis by all of those that can follow it."""
        for Q, (_, n, stride) in self._each():
            level = state // stride % n
            shift = (lax.broadcasted_iota(jnp.int32, (*state.shape, n), state.ndim) - level[..., None]) * stride
            state, prob = (x.reshape(*x.shape[:-2], -1) for x in (state[..., None] + shift, prob[..., None] * Q[level]))
        return state, prob


def _every_move(x: Float[Array, "before n after"]) -> Float[Array, "before n after n"]:
    """x at the next level, less x at this one."""
    return jnp.moveaxis(x, 1, 2)[:, None] - x[..., None]


def _along(Q: Array, x: Float[Array, "before n after"]) -> Array:
    """The product of Q with the middle axis, in the same order."""
    Q = Q.astype(jnp.result_type(Q, x))
    if x.shape[2] == 1:
        return matmul(x[..., 0], Q.T)[..., None]
    return jnp.einsum("ij,bja->bia", Q, x, precision=lax.Precision.HIGHEST)
