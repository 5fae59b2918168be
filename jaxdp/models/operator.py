"""The model that is given by its expectation operator."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.models import checks, evaluation, inputs, linearity
from jaxdp.models.functions import Lifted, as_given, as_params, lift, without_nan
from jaxdp.models.matrix_free import MatrixFree
from jaxdp.models.program import Apply, as_traced, bind
from jaxdp.models.sparse import set_band
from jaxdp.numerics.arrays import eagerly_if_concrete
from jaxdp.plan import MATRIX_STATES, Structure


class OperatorMDP(MatrixFree):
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
        if getattr(result := function.result, "shape", None) != reward.shape:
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

    def _arguments(self) -> dict[str, Any]:
        expect = Lifted(self._operator, self._captured)
        return {"expect": expect, "params": self.params, "bandwidth": self._bandwidth}

    def _read(self) -> linearity.Reading:
        v = jax.ShapeDtypeStruct((self.n_states,), self.dtype)
        return linearity.read(self._operator.fitted(self._captured, self._params, v).program)

    @property
    def _structure(self) -> Structure:
        reading = self._read()
        # The floor leaves room for the rounding of the weights, which the trace does not show.
        return self._structure_with(max(min(self.n_states, MATRIX_STATES), reading.terms), reading.opaque)

    def _expect(self, v: Array) -> Array:
        program = self._read().program
        data = map(as_traced, jax.tree.leaves((self._captured, self._params)), program.inputs)
        if v.dtype.itemsize > self.dtype.itemsize:
            return jnp.asarray(program(*data, v, apply=evaluation.in_float64)[0], v.dtype)
        mean = program(*data, as_traced(v, program.inputs[-1]), apply=self._apply or evaluation.accurately)[0]
        return jnp.asarray(mean, self.dtype)

    def _approximate(self) -> Self:
        return self._with(_apply=bind)

    def _magnitudes(self) -> Self:
        return self._with(_apply=evaluation.magnitudes)

    def _cleaned(self) -> Self:
        return self._with(_params=without_nan(self._params), _captured=without_nan(self._captured))
