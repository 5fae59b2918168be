"""The distribution of the first state."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.numerics.autodiff import finite


def checked_start(mdp: Model, start: Any) -> Array | None:
    """The user's distribution or state, else the model's distribution, else None."""
    return mdp.start if start is None else inputs.distribution(mdp._numbered(start), mdp.n_states, mdp.dtype)


def normalised_start(start: Array | None, terminal: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """The distribution to use, and whether it is valid. None means uniform over states that are not terminal."""
    if start is None:
        weights = (~terminal | terminal.all()).astype(dtype)
        return weights / weights.sum(), jnp.array(True)
    valid = inputs.is_distribution(start)
    return finite(start) / jnp.where(valid, finite(start).sum(), 1), valid
