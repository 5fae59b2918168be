"""The model that is given by its expectation operator."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.models import checks, inputs
from jaxdp.models.base import Differences, Model, Survey
from jaxdp.models.dense import MDP
from jaxdp.models.functions import Function, as_params, lift, without_nan
from jaxdp.models.prepared import prepare
from jaxdp.models.sparse import set_band
from jaxdp.numerics.arrays import eagerly_if_concrete, pick, roundoff
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.sharding import compiled

_TABLE_ENTRIES = 2**22


class OperatorMDP(Model):
    """A model given by the mean of any `v` at the next state. It suits grids, products and other structure.

    Args:
        expect: `expect(params, v) -> [S, A]`, linear in `v[S]`, finite everywhere and as accurate as a direct
            sum (so no FFT, and no difference of cumulative sums). It is static: define it once, and pass
            what varies through `params`.
        params: A pytree of arrays, which can be batched, sharded and differentiated.
        R: `[S, A]`.
        bandwidth: The longest move `|s' - s|`, if known. A small one allows a direct solve.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Example:
        >>> def expect(p, v):  # Stay, or try to move round a ring.
        ...     return jnp.stack([v, p * jnp.roll(v, -1) + (1 - p) * v], axis=1)
        >>> mdp = jaxdp.OperatorMDP(expect, 0.5, [[0, 0], [0, 0], [1, 0]])
        >>> jaxdp.greedy(mdp, [0, 5, 10], 0.9)
        Array([1, 1, 0], dtype=int32)
    """

    params: Any
    _operator: Function
    _captured: tuple = ()
    _bandwidth: int | None = None
    _leaves = ("params", "_captured")
    _static = ("_operator", "_bandwidth")

    def __init__(
        self,
        expect: Callable[[Any, Array], Array],
        params: Any,
        R: ArrayLike | list,
        *,
        bandwidth: int | None = None,
        mask: ArrayLike | list | None = None,
        terminal: ArrayLike | list | None = None,
        start: ArrayLike | list | None = None,
    ) -> None:
        with eagerly_if_concrete(params):
            params = as_params(params)
        reward = inputs.as_array("R", R)
        if reward.ndim != 2:
            raise ValueError(f"R must have shape [S, A], but has shape {reward.shape}.")
        dtype = inputs.float_dtype(R, *jax.tree.leaves(params))
        function, captured, result = lift("expect", expect, params, jax.ShapeDtypeStruct(reward.shape[:1], dtype))
        if getattr(result, "shape", None) != reward.shape:
            raise ValueError(f"expect must return an array of R's shape, {reward.shape}, but returns {result}.")
        vars(self).update(params=params, _operator=function, _captured=captured)
        with eagerly_if_concrete(self, reward, mask, terminal, start):
            vars(self)["_reward"] = inputs.cast(reward, dtype)
            checks.finish(self, mask, terminal, start)
        set_band(self, bandwidth, None)

    @property
    def expect(self) -> Callable:
        """The function that defines the model."""
        return self._operator.original

    @property
    def n_states(self) -> int:
        return self._reward.shape[-2]

    @property
    def n_actions(self) -> int:
        return self._reward.shape[-1]

    def _arguments(self) -> dict[str, Any]:
        return {"expect": self.expect, "params": self.params, "R": self._reward, "bandwidth": self._bandwidth}

    @property
    def _terms(self) -> int:
        # The length of the sums is unknown. Rounding grows about as its square root.
        return min(self.n_states, 256)

    def _expect(self, v: Array) -> Array:
        return self._operator(self._captured, self.params, v).astype(self.dtype)

    def _survey(self) -> Survey:
        # The barrier keeps XLA from working the whole product out, very slowly, while it compiles.
        ones = jax.lax.optimization_barrier(jnp.ones(self.n_states, self.dtype))
        return Survey(self._expect(ones), self._reward, None)

    def _differences(self, high: Array, low: Array) -> Differences:
        # Single terms are out of reach, so the rounding is measured: a second product, of a rescaled
        # vector, rounds differently, and the worst disagreement over all rows sets the allowance for each.
        factor = 0.6180339887
        vectors = jnp.stack([jnp.ones_like(high), high, factor * high, jnp.abs(high), low])
        mass, mean, rescaled, size, fine = jax.lax.map(self._expect, vectors)
        spread = size + jnp.abs(high)[:, None]
        disagreement = jnp.abs(rescaled / factor - mean) / jnp.where(size > 0, size, 1)
        allowance = 2 * jnp.max(finite(disagreement)) + 2 * roundoff(self.dtype)
        drift = (mean / mass - high[:, None]) + (fine - low[:, None])
        return Differences(drift, spread / 4, allowance * size)

    def _follow(self, actions: Array | None, weights: Array) -> Model:
        return follow_lazily(self, actions, weights)

    @property
    def _tabulates(self) -> bool:
        # A table of a small model allows exact accounts of rounding.
        return self._fits_matrix and self.n_states**2 * self.n_actions <= _TABLE_ENTRIES

    def _tabulated(self) -> Model:
        return MDP._unchecked(P=self._matrix(), terminal=self.terminal)

    def _cleaned(self) -> Self:
        return self._with(params=without_nan(self.params), _captured=without_nan(self._captured))

    def _check_kind(self) -> None:
        rng = np.random.default_rng(0)
        probes = np.stack([rng.random(self.n_states), rng.random(self.n_states) < 0.25])
        nonlinear, negative = np.asarray(_probe(self, probes.astype(self.dtype))).tolist()
        for pair, fault in (
            (nonlinear, "is not linear in v. It must return the mean of v at the next state: leave rewards, "
                        "the discount and any maximum to the solver"),
            (negative, "has a negative weight. Probabilities, such as interpolation weights, must lie in [0, 1]"),
        ):  # fmt: skip
            if pair >= 0:
                s, a = divmod(pair, self.n_actions)
                raise ValueError(f"expect(params, v)[{s}, {a}] (state {s}, action {a}) {fault}.")


@compiled()
def _probe(model: OperatorMDP, probes: Any) -> Array:
    """The first pair at which `expect` is seen not to be linear, and the first with a negative weight."""
    x, y = probes
    ex, ey, mixed, rest = jax.lax.map(model._expect, jnp.stack([x, y, x - 2 * y, 1 - y]))
    live = prepare(model, compact=False).live
    tolerance = roundoff(model.dtype) ** 0.6
    faults = jnp.abs(mixed - (ex - 2 * ey)) > tolerance, jnp.minimum(ey, rest) < -tolerance
    return jnp.stack([jnp.where((bad & live).any(), jnp.argmax((bad & live).ravel()), -1) for bad in faults])


def follow_lazily(model: Model, actions: Array | None, weights: Array) -> OperatorMDP:
    """`Model._follow` for any model, at the cost of a whole backup for each product."""
    reward = jnp.zeros((model.n_states, 1), weights.dtype)
    return OperatorMDP._unchecked(params=(model, actions, weights), _operator=Function(_mixed), _reward=reward)


def _mixed(params: Any, v: Array) -> Array:
    model, actions, weights = params
    sums = finite(model._expect(v))
    return ((weights * sums).sum(1) if actions is None else weights * pick(sums, actions))[:, None]
