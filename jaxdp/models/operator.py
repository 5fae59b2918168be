"""The model that is given by its expectation operator."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxdp.models import checks, evaluation, inputs, linearity
from jaxdp.models.base import Model, RowSums
from jaxdp.models.functions import Lifted, as_given, as_params, lift, without_nan
from jaxdp.models.matrix_free import MatrixFree, restricted_lazily
from jaxdp.models.program import Apply, as_traced, bind
from jaxdp.models.sparse import set_band
from jaxdp.models.sums import at_successors
from jaxdp.numerics.arrays import pick
from jaxdp.numerics.autodiff import overwrite
from jaxdp.plan import MATRIX_STATES, Structure


class OperatorMDP(MatrixFree):
    """A model given by the mean of any `v` at the next state. It suits grids, products and other structure.

    Args:
        expect: `expect(params, v) -> [S, A]`, linear in `v[S]` with no negative weight, finite everywhere, and
            with no FFT. It is traced now, as `step` is for `EventMDP`.
        params: A pytree of arrays, which can be batched, sharded and differentiated.
        R: `[S, A]`.
        after: `[S, A]` integers, the state after each decision, among any N. `expect` then returns `[N]`, one mean
            for each, and a policy's sweep does no work for the other actions.
        bandwidth: The longest move `|s' - s|`, if known. A small one allows a direct solve.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Examples:
        >>> def expect(p, v):  # Stay, or try to move round a ring.
        ...     return jnp.stack([v, p * jnp.roll(v, -1) + (1 - p) * v], axis=1)
        >>> mdp = jaxdp.OperatorMDP(expect, 0.5, [[0, 0], [0, 0], [1, 0]])
        >>> jaxdp.greedy(mdp, [0, 5, 10], 0.9)
        Array([1, 1, 0], dtype=int32)
    """

    _params: Any
    _operator: Any
    _captured: tuple = ()
    after: Int[Array, "S A"] | None = None
    _bandwidth: int | None = None
    _apply: Apply | None = None
    """How to run the steps of `expect`, if not `accurately`."""
    _leaves = ("_params", "_captured", "after")
    _static = ("_operator", "_bandwidth", "_apply")

    def __init__(
        self,
        expect: Callable[[Any, Array], Array],
        params: Any,
        R: ArrayLike | list,
        *,
        after: ArrayLike | list | None = None,
        bandwidth: int | None = None,
        mask: ArrayLike | list | None = None,
        terminal: ArrayLike | list | None = None,
        start: ArrayLike | list | None = None,
    ) -> None:
        params = as_params(params)
        reward = inputs.as_array("R", R)
        if reward.ndim != 2:
            raise ValueError(f"R must have shape [S, A], but has shape {reward.shape}.")
        dtype = inputs.float_dtype(R, *jax.tree.leaves(params))
        function, captured = lift("expect", expect, params, jax.ShapeDtypeStruct(reward.shape[:1], dtype))
        after = _checked_after(after, function.result, reward.shape)
        vars(self).update(_params=params, _operator=function, _captured=captured, after=after)
        vars(self)["_reward"] = inputs.cast(reward, dtype)
        self._read()
        checks.finish(self, mask, terminal, start)
        set_band(self, bandwidth)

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
        return {"expect": expect, "params": self.params, "after": self.after, "bandwidth": self._bandwidth}

    def _read(self) -> linearity.Reading:
        v = jax.ShapeDtypeStruct((self.n_states,), self.dtype)
        return linearity.read(self._operator.fitted(self._captured, self._params, v).program)

    @property
    def _structure(self) -> Structure:
        reading = self._read()
        # The floor leaves room for the rounding of the weights, which the trace does not show.
        structure = self._structure_with(max(min(self.n_states, MATRIX_STATES), reading.terms), reading.opaque)
        return structure if self.after is None else structure._replace(restricts="actions", after_states=True)

    def _expect(self, v: Array) -> Array:
        means = self._means(v)
        return means if self.after is None else at_successors(means, self.after)

    def _row_sums(self) -> RowSums:
        found = super()._row_sums()
        return found if self.after is None else found._replace(mass=overwrite(found.mass, self._lost(), jnp.nan))

    def _lost(self) -> Array:
        """The pairs whose state after the decision is out of range."""
        n_after = jax.eval_shape(self._means, self._reward[:, 0]).shape[0]
        return (self.after < 0) | (self.after >= n_after)  # type: ignore[operator]

    def _fault(self, state: int, action: int) -> str | None:
        if self.after is None or not self._lost()[state, action]:
            return None
        return f"after[{state}, {action}] is {self.after[state, action]}, which is no index of what `expect` returns."

    def _restricted(self, actions: Array | None, weights: Array) -> Model:
        if self.after is None or actions is None:
            return super()._restricted(actions, weights)
        after, weights = pick(self.after, actions)[:, None], weights[:, None]
        return restricted_lazily(self._with(after=after, _reward=jnp.zeros_like(weights), mask=None), None, weights)

    def _means(self, v: Array) -> Array:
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


def _checked_after(after: Any, result: Any, shape: tuple[int, ...]) -> Array | None:
    returned: tuple[int, ...] = getattr(result, "shape", ())
    if after is None:
        if returned != shape:
            hint = " For one mean for each state after the decision, pass `after`." if len(returned) == 1 else ""
            raise ValueError(f"expect must return an array of R's shape, {shape}, but returns {result}.{hint}")
        return None
    if len(returned) != 1 or not returned[0]:
        raise ValueError(
            f"With `after`, expect must return a vector, one mean for each such state, but returns {result}."
        )
    after = inputs.read("after", after)
    if after.shape != shape or not jnp.issubdtype(after.dtype, jnp.integer):
        raise ValueError(
            f"after must be an integer array [S, A] = {shape}, but is {after.dtype} of shape {after.shape}."
        )
    return inputs.indices(after)
