"""Terminal states that are worth something. Their value is paid on arrival, so solvers still hold them at 0."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.concrete import is_traced, to_host


def checked(model: Model, terminal_value: Any) -> Array | None:
    """The user's argument as an array. Raises ValueError for whatever can be seen to be wrong before tracing."""
    if terminal_value is None:
        return None
    values = inputs.values("terminal_value", terminal_value, model.n_states)
    if model.terminal is None:
        raise ValueError(
            "terminal_value is what terminal states are worth, but the model marks none in `terminal`. For what each "
            "state is worth at the end of a horizon, give backward_induction a `final_value`."
        )
    if is_traced(values, model.terminal):
        return values
    known = to_host(values)
    if (bad := to_host(model.terminal).reshape(-1, model.n_states).any(0) & ~np.isfinite(known)).any():
        raise ValueError(
            f"terminal_value[{bad.argmax()}] is {known[bad.argmax()]}, but must be finite. To rule a "
            "terminal state out, use solve_shortest_path with the others as the goal."
        )
    return values


def own(model: Model, terminal_value: Array) -> Array:
    """Each terminal state's value, and 0 for the others."""
    return finite(jnp.where(model.terminal, terminal_value.astype(model.dtype), 0))  # type: ignore[arg-type]


def valid(model: Model, terminal_value: Array | None) -> Array | bool:
    return terminal_value is None or (jnp.isfinite(terminal_value.astype(model.dtype)) | ~model.terminal).all()  # type: ignore[operator]
