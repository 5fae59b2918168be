"""The distribution of the first state."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import checks, inputs
from jaxdp.models.base import Model
from jaxdp.numerics.autodiff import finite, nan_unless
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.floats import is_nonzero


def checked_start(mdp: Model, start: Any) -> Array | None:
    """The user's distribution or state, else the model's distribution, else None."""
    return mdp.start if start is None else inputs.distribution(mdp._numbered(start), mdp.n_states, mdp.dtype)


def terminal_of(mdp: Model) -> Any:
    return np.zeros(mdp.n_states, bool) if mdp.terminal is None else mdp.terminal


def normalised_start(start: Array | None, terminal: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """The distribution to use, and whether it is valid. None means uniform over states that are not terminal."""
    if start is None:
        weights = jnp.asarray(~terminal | terminal.all(), dtype)
        return weights / weights.sum(), jnp.array(True)
    valid = inputs.is_distribution(start)
    return finite(start) / jnp.where(valid, finite(start).sum(), 1), valid


def start_value(mdp: Model, value: ArrayLike, *, start: ArrayLike | None = None) -> Array:
    """The mean of `value[..., S]` at the first state. An infinite value where no episode starts counts for nothing.

    Args:
        start: As for `occupancy`.

    Examples:
        >>> jaxdp.start_value(jaxdp.problems.forest(), [1, 3, -jnp.inf], start=[0.5, 0.5, 0])
        Array(2., dtype=float32)
    """
    checks.require_model(mdp)
    values = inputs.as_array("value", value)
    inputs.shaped("value", values, (*values.shape[:-1], mdp.n_states), "[..., S]")
    dtype = inputs.float_dtype(value, jnp.zeros(0, mdp.dtype))
    return _mean(checked_start(mdp, start), terminal_of(mdp), values, dtype=dtype)


@compiled("dtype")
def _mean(start: Array | None, terminal: Any, value: Array, *, dtype: jnp.dtype) -> Array:
    weights, valid = normalised_start(start, terminal, dtype)
    weights, value = jnp.broadcast_to(weights, value.shape), value.astype(dtype)
    infinite = jnp.where(is_nonzero(weights) & jnp.isinf(value), lax.stop_gradient(value), 0).sum(-1)
    return nan_unless(valid, (weights * jnp.where(jnp.isinf(value), 0, value)).sum(-1) + infinite)
