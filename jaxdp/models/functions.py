"""Users' functions as static parts of a model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from jaxdp.numerics.arrays import is_float, is_traced
from jaxdp.numerics.autodiff import overwrite


class Function:
    """A user's function of `(params, *arguments)`, as it was when its model was built.

    It is traced then, and that trace is what runs. Otherwise a global that it reads could change under the
    model, or a rebuilt model could reuse a program compiled with the old one. Traced values that it closes over
    are lifted out, since inside they would be hidden from the derivative and batching rules.
    """

    def __init__(self, original: Callable, traced: Any = None, result: Any = None) -> None:
        self.original, self.inputs, self.fingerprint = original, None, None
        if traced is not None:
            self.body, self.result = traced.jaxpr, jax.tree.structure(result)
            self.inputs = [(x.shape, x.dtype) for x in traced.in_avals]
            self.constants = [None if is_traced(x) else x for x in traced.consts]
            self.fingerprint = hash((*_operations(self.body), *map(_digest, self.constants)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and (self.original, self.fingerprint) == (other.original, other.fingerprint)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple:
        return Function, (self.original,)

    def __deepcopy__(self, _: Any) -> "Function":
        return self

    def __call__(self, captured: tuple, params: Any, *arguments: Array) -> Any:
        leaves = jax.tree.leaves((params, arguments))
        # `tree.map` can give a model other shapes or dtypes than it was traced with.
        if not captured and self.inputs != [(x.shape, x.dtype) for x in leaves]:
            return _precisely(self.original)(params, *arguments)
        lifted = iter(captured)
        constants = [next(lifted) if x is None else x for x in self.constants]
        return jax.tree.unflatten(self.result, jax.core.eval_jaxpr(self.body, constants, *leaves))

    def batch_shape(self, params: Any) -> tuple[int, ...]:
        """The leading axes that `params` has gained, as when models are stacked."""
        pairs = zip(jax.tree.leaves(params), self.inputs or [], strict=False)
        return next((x.shape[: x.ndim - len(shape)] for x, (shape, _) in pairs if x.ndim > len(shape)), ())


def _precisely(fn: Callable) -> Callable:
    @functools.wraps(fn)
    def precise(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return fn(*args)

    return precise


def _digest(x: Any) -> int | None:
    if x is None or jax.dtypes.issubdtype(jnp.result_type(x), jax.dtypes.prng_key):
        return None if x is None else _digest(jax.random.key_data(x))
    return hash(np.asarray(x).tobytes())


def _operations(jaxpr: Any) -> Iterator[Any]:
    """What a trace does and the numbers written in it, but not its dtypes."""
    for variable in (*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)):
        if isinstance(variable, Literal):
            yield repr(np.asarray(variable.val).tolist())
    for equation in jaxpr.eqns:
        if equation.primitive.name != "convert_element_type":
            yield equation.primitive.name, *(x for x in jax.tree.leaves(equation.params) if isinstance(x, int | float))
        for inner in jaxprs_in_params(equation.params):
            yield from _operations(inner)


def lift(name: str, original: Callable, params: Any, *arguments: jax.ShapeDtypeStruct) -> tuple[Function, tuple, Any]:
    """Traces a function. Returns it, the traced values that it closes over, and the shapes of its result."""
    if not callable(original):
        raise TypeError(f"{name} must be a function, but is {type(original).__name__}.")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type), params)
    try:
        traced, result = jax.make_jaxpr(_precisely(original), return_shape=True)(shapes, *arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(
            f"JAX traces `{name}`, so its arguments have no values yet. Use jnp.where in place of `if`, jnp.maximum "
            "in place of `max`, and index only JAX arrays, such as those in `params`."
        )
        raise
    return Function(original, traced, result), tuple(filter(is_traced, traced.consts)), result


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
