"""The model that is given by its expectation operator."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import checks, evaluation, inputs, linearity, probing
from jaxdp.models.base import Differences, Model, Survey
from jaxdp.models.dense import MDP
from jaxdp.models.functions import Builtin, Function, Lifted, as_given, as_params, lift, without_nan
from jaxdp.models.program import Apply, as_traced, bind
from jaxdp.models.sparse import set_band
from jaxdp.numerics.arrays import eagerly_if_concrete, pick, roundoff
from jaxdp.numerics.autodiff import finite, overwrite

_TABLE_ENTRIES = 2**22


class OperatorMDP(Model):
    """A model given by the mean of any `v` at the next state. It suits grids, products and other structure.

    Args:
        expect: `expect(params, v) -> [S, A]`, linear in `v[S]` with no negative weight, finite everywhere, and
            with no FFT. It is traced now, as `step` is for `EventMDP`.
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

    _params: Any
    _operator: Any
    _captured: tuple = ()
    _bandwidth: int | None = None
    _apply: Apply | None = None
    """How to run the steps of `expect`, if not `accurately`."""
    _leaves = ("_params", "_captured")
    _static = ("_operator", "_bandwidth", "_apply")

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
        function, captured = lift("expect", expect, params, jax.ShapeDtypeStruct(reward.shape[:1], dtype))
        if isinstance(function, Function) and getattr(result := function.result, "shape", None) != reward.shape:
            raise ValueError(f"expect must return an array of R's shape, {reward.shape}, but returns {result}.")
        vars(self).update(_params=params, _operator=function, _captured=captured)
        with eagerly_if_concrete(self, reward, mask, terminal, start):
            vars(self)["_reward"] = inputs.cast(reward, dtype)
            self._read()
            checks.finish(self, mask, terminal, start)
        set_band(self, bandwidth, None)

    @property
    def expect(self) -> Callable:
        """The function that defines the model."""
        return self._operator.original

    @property
    def params(self) -> Any:
        """What `expect` is given first."""
        return as_given(self._params)

    @property
    def n_states(self) -> int:
        return self._reward.shape[-2]

    @property
    def n_actions(self) -> int:
        return self._reward.shape[-1]

    def _arguments(self) -> dict[str, Any]:
        expect = Lifted(self._operator, self._captured)
        return {"expect": expect, "params": self.params, "R": self._reward, "bandwidth": self._bandwidth}

    def _read(self) -> linearity.Reading:
        v = jax.ShapeDtypeStruct((self.n_states,), self.dtype)
        return linearity.read(self._operator.fitted(self._captured, self._params, v).program)

    @property
    def _terms(self) -> int:
        # The floor leaves room for the rounding of the weights, which the trace does not show.
        return max(min(self.n_states, 256), self._read().terms)

    def _expect(self, v: Array) -> Array:
        program = self._read().program
        data = map(as_traced, jax.tree.leaves((self._captured, self._params)), program.inputs)
        if v.dtype.itemsize > self.dtype.itemsize:
            return jnp.asarray(program(*data, v, apply=evaluation.in_float64)[0], v.dtype)
        mean = program(*data, as_traced(v, program.inputs[-1]), apply=self._apply or evaluation.accurately)[0]
        return jnp.asarray(mean, self.dtype)

    def _roughly(self) -> Self:
        return self._with(_apply=bind)

    def _magnitudes(self) -> Self:
        return self._with(_apply=evaluation.magnitudes)

    def _survey(self) -> Survey:
        # The barrier keeps XLA from working the whole product out, very slowly, while it compiles.
        ones = lax.optimization_barrier(jnp.ones(self.n_states, self.dtype))
        mass, reading = self._expect(ones), self._read()
        faults, size = probing.examine(*lax.stop_gradient((self, ones, mass)), reading.opaque)
        return Survey(overwrite(mass, faults != 0, jnp.nan), self._reward, None, reading.terms * size)

    def _explain_row(self, state: int, action: int) -> str | None:
        return probing.explain(self, state, action, self._read().opaque)

    def _jumps(self, place: Array) -> Array:
        return probing.jumps(self, place)

    def _differences(self, high: Array, low: Array) -> Differences:
        # Single terms are out of reach, so the rounding is measured: a second product, of a rescaled
        # vector, rounds differently, and the worst disagreement over all rows sets the allowance for each.
        factor = 0.6180339887
        mass, mean, rescaled, fine = lax.map(self._expect, jnp.stack([jnp.ones_like(high), high, factor * high, low]))
        size = self._magnitudes()._expect(jnp.abs(high))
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

    def _matrix(self) -> Array:
        return self._columns(lambda x: probing.weights(self, x))

    def _columns(self, product: Callable[[Array], Array]) -> Array:
        """The table `[S, A, S]` of a product, from one unit vector for each state."""
        return jax.vmap(product, out_axes=2)(jnp.eye(self.n_states, dtype=self.dtype))

    def _tabulated(self) -> Model:
        sizes = self._columns(lax.stop_gradient(self)._magnitudes()._expect)
        return OperatorTable._unchecked(P=self._matrix(), _sizes=sizes, terminal=self.terminal)

    def _cleaned(self) -> Self:
        return self._with(_params=without_nan(self._params), _captured=without_nan(self._captured))


class OperatorTable(MDP):
    """A small operator's weights, with the size of the terms that each came from."""

    _sizes: Array
    _leaves = ("P", "_sizes")  # type: ignore[assignment]

    def _magnitudes(self) -> MDP:
        return MDP._unchecked(P=self._sizes, terminal=self.terminal)


class PolicyOperator(OperatorMDP):
    """The one-action model of a policy in any other model, at the cost of a whole backup for each product."""

    def _of(self, model: Model) -> Self:
        return self._with(_params=(model, *self._params[1:]))

    def _read(self) -> linearity.Reading:
        model = self._params[0]
        return linearity.Reading(None, model._product_terms + model.n_actions, False)  # type: ignore[arg-type]

    def _expect(self, v: Array) -> Array:
        return _mixed(self._params, v)

    def _roughly(self) -> Self:
        return self._of(self._params[0]._roughly())

    def _magnitudes(self) -> Self:
        return self._of(self._params[0]._magnitudes() or self._params[0])

    def _survey(self) -> Survey:
        ones = lax.optimization_barrier(jnp.ones(self.n_states, self.dtype))
        size = finite(lax.stop_gradient(self)._magnitudes()._expect(ones)).max()
        return Survey(self._expect(ones), self._reward, None, self._read().terms * size)

    def _explain_row(self, state: int, action: int) -> None:
        return None


def follow_lazily(model: Model, actions: Array | None, weights: Array) -> PolicyOperator:
    """`Model._follow` for any model."""
    reward, function = jnp.zeros((model.n_states, 1), weights.dtype), Builtin(_mixed, weights.dtype)
    return PolicyOperator._unchecked(_params=(model, actions, weights), _operator=function, _reward=reward)


def _mixed(params: Any, v: Array) -> Array:
    model, actions, weights = params
    sums = finite(model._expect(v))
    return ((weights * sums).sum(1) if actions is None else weights * pick(sums, actions))[:, None]
