"""What every risk measure is."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxdp.models import inputs
from jaxdp.models.pytree import Immutable
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.concrete import is_traced, to_host
from jaxdp.numerics.floats import is_nonzero, is_subnormal, roundoff, subnormal_units

Rows = Float[Array, "n K"]

# In roundoffs of its terms, the error of an outcome's X: 7 for a discount that varies, and one for each operation.
_OUTCOME_ROUNDING = 16


class Measure(Immutable, ABC):
    """A certainty equivalent of each row of outcomes x, whose probabilities count as divided by their sum.

    Bounds assume that it is monotone in x, and that adding c to every x adds c to it. It is a pytree of its one
    parameter, in which it must be monotone too.
    """

    _range: ClassVar[str]
    """The parameter's, in words."""
    _direction: ClassVar[int]
    """1 if the value grows with the parameter, and -1 if it falls."""

    def __init__(self, parameter: Any) -> None:
        (name,) = self._leaves
        given = inputs.as_array(name, parameter)
        if not is_traced(given) and not (allowed := self._allows(to_host(given, float))).all():
            raise ValueError(f"{name} must be {self._range}, but is {to_host(given)[~allowed].ravel()[0]}.")
        is_array = given.ndim or is_traced(given)
        vars(self)[name] = inputs.cast(given, inputs.float_dtype(given)) if is_array else float(given)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._parameter})"

    @property
    def _parameter(self) -> Any:
        return getattr(self, self._leaves[0])

    @staticmethod
    @abstractmethod
    def _allows(parameter: Any) -> Any: ...

    @abstractmethod
    def _weights(self, prob: Rows, x: Rows) -> Rows:
        """The derivative of `_value` in x, which is a distribution on the outcomes that can occur."""

    def _value(self, prob: Rows, x: Rows) -> Float[Array, " n"]:
        """Within `roundoffs` of the largest |x| that can occur."""
        return (self._weights(prob, x) * x).sum(-1)

    def _cast(self, dtype: Any) -> tuple[Self, Array]:
        """The measure with a harmless parameter of this type, and whether its own is valid."""
        parameter = jnp.asarray(self._parameter, dtype)
        valid = self._allows(parameter)
        return jax.tree.map(lambda _: overwrite(parameter, ~valid, 1.0), self), valid


def roundoffs(n_outcomes: Any, dtype: Any) -> Any:
    """The most rounding of any `_value`. `docs/theory.md` counts it."""
    return 12 * n_outcomes + 112 - math.log(float(jnp.finfo(dtype).smallest_subnormal)) / 2


def enclosure(measure: Measure, prob: Rows, x: Rows, size: Rows) -> tuple[Array, Array, Array]:
    """The value, a bound on its error if each x is from terms of this size, and their mean size.

    It must be called with 64-bit types on.
    """
    dtype, u = x.dtype, roundoff(x.dtype)
    largest = jnp.where(is_nonzero(prob), size, 0).max(-1).astype(jnp.float64)
    rounding = roundoffs(prob.shape[-1], jnp.float64) * roundoff(jnp.float64) * largest
    if dtype == jnp.float64:
        return measure._value(prob, x), rounding, (prob * size).sum(-1)

    # Float32 has no digits to spare for the largest outcome, which may be rare. But every input can be moved to either
    # end of its rounding, and the measure is monotone in them.
    least = float(jnp.finfo(dtype).smallest_subnormal)
    prob = jnp.where(is_subnormal(prob), least * subnormal_units(prob).astype(jnp.float64), prob.astype(jnp.float64))

    def end(side: Array) -> Array:
        moved = jax.tree.map(lambda given: given + side * measure._direction * jnp.abs(given), measure)
        return moved._value(prob, x + side * _OUTCOME_ROUNDING * size)

    low, high = lax.map(end, jnp.array([-u, u], jnp.float64))
    middle = low / 2 + high / 2
    error = ((1 + 2 * u) * (high / 2 - low / 2 + rounding + u * jnp.abs(middle))).astype(dtype)
    return middle.astype(dtype), error, error / (_OUTCOME_ROUNDING * u)
