"""Users' functions as static parts of a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.numerics.arrays import is_float, is_traced
from jaxdp.numerics.autodiff import overwrite


class Function:
    """A user's function of `(params, *arguments)`, with any traced values that it closes over lifted out.

    Left inside, they would be hidden from the derivative and batching rules.
    """

    def __init__(self, original: Callable, lifted: Callable | None = None) -> None:
        self.original, self.lifted = original, lifted

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and (self.original, self.lifted) == (other.original, other.lifted)

    def __hash__(self) -> int:
        return hash((self.original, self.lifted))

    def __call__(self, captured: tuple, params: Any, *arguments: Array) -> Any:
        if self.lifted:
            return self.lifted(captured, params, *arguments)
        with jax.default_matmul_precision("highest"):
            return self.original(params, *arguments)


def lift(name: str, original: Callable, params: Any, *arguments: jax.ShapeDtypeStruct) -> tuple[Function, tuple, Any]:
    """Traces a function. Returns it, the traced values that it closes over, and the shapes of its result."""
    if not callable(original):
        raise TypeError(f"{name} must be a function, but is {type(original).__name__}.")
    function = Function(original)
    traced, result = jax.make_jaxpr(lambda *args: function((), *args), return_shape=True)(params, *arguments)
    if not is_traced(traced.consts):
        return function, (), result
    structure = jax.tree.structure(result)
    body = traced.jaxpr

    def lifted(captured: tuple, *args: Any) -> Any:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(body, captured, *jax.tree.leaves(args)))

    return Function(original, lifted), tuple(map(jnp.asarray, traced.consts)), result


def as_params(params: Any) -> Any:
    """A pytree with every leaf a JAX array, so that traced indices can be used on it."""
    for leaf in jax.tree.leaves(params):
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(
                f"params must be a pytree of arrays and numbers, but holds a {type(leaf).__name__}. Close "
                "over anything else in the function."
            )
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), params)


def without_nan(tree: Any) -> Any:
    """The tree with 0 for NaN. Infinities can mean something to a user's function, so they stay."""
    return jax.tree.map(lambda x: overwrite(x, jnp.isnan(x), 0.0) if is_float(x) else x, tree)
