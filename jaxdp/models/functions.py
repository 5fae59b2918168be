"""Users' functions, and their parameters, as parts of a model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.models import inputs
from jaxdp.models.program import Program, Type, as_traced
from jaxdp.models.tracing import trace
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.exporting import exportable
from jaxdp.numerics.floats import is_float
from jaxdp.numerics.modes import plain_modes


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Static:
    """A function among the parameters, such as a network's activation. It is part of the pytree's structure."""

    function: Callable = dataclasses.field(metadata={"static": True})


def as_params(params: Any) -> Any:
    """A pytree with every leaf a JAX array, so that traced indices can be used on it."""

    def leaf(x: Any) -> Any:
        if callable(x):
            return Static(x)
        if not isinstance(x, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(
                f"params must be a pytree of arrays and numbers, but holds a {type(x).__name__}. Close over "
                "anything else in the function."
            )
        return inputs.exactly("An array in params", x)

    return jax.tree.map(leaf, params)


def as_given(params: Any) -> Any:
    """The inverse of `as_params`, as far as structure goes."""
    return jax.tree.map(
        lambda x: x.function if isinstance(x, Static) else x, params, is_leaf=lambda x: isinstance(x, Static)
    )


def without_nan(tree: Any) -> Any:
    """The tree with 0 for NaN. Infinities can mean something to a user's function, so they stay."""
    return jax.tree.map(lambda x: overwrite(x, jnp.isnan(x), 0.0) if is_float(x) else x, tree)


class _Signature(NamedTuple):
    """All that a trace of `function(params, *arguments)` depends on, besides the function."""

    structure: Any
    types: tuple[Type, ...]
    weak: tuple[bool, ...]
    x64: bool

    @classmethod
    def of(cls, params: Any, *arguments: Any) -> "_Signature":
        leaves, structure = jax.tree.flatten((params, *arguments))
        weak = tuple(jax.typeof(x).weak_type for x in leaves)
        return cls(structure, tuple(map(Type.of, leaves)), weak, jnp.result_type(float) == jnp.float64)

    def examples(self) -> Any:
        leaves = (jax.ShapeDtypeStruct(*x, weak_type=weak) for x, weak in zip(self.types, self.weak, strict=True))
        return self.structure.unflatten(leaves)

    def serves(self, other: "_Signature") -> bool:
        """Whether a trace for this signature can run on the other, with its integers cast."""
        if self.structure != other.structure or self.x64 > other.x64:
            return False
        n_params = self.structure.children()[0].num_leaves
        return all(
            own == new or (place >= n_params and not is_float(own) and not is_float(new))
            for place, (own, new) in enumerate(zip(self.types, other.types, strict=True))
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A user's function of `(params, *arguments)`, as it was when its model was built.

    It is traced then, and that trace is what runs, is compared and is pickled. So a global that it reads cannot
    change under the model, and two functions share compiled programs exactly when they compute alike. Traced values
    that it closes over are lifted out, since inside they would be hidden from the derivative and batching rules.
    """

    program: Program
    dtype: jnp.dtype
    """The widest float among the parameters and the results."""
    name: str
    original: Callable
    signature: _Signature
    result: Any
    """The shapes and dtypes of the result."""
    _others: dict = dataclasses.field(default_factory=dict)
    """Its traces for other signatures."""
    _alike: dict = dataclasses.field(default_factory=dict)
    """Other functions that were found equal, by their code. JAX's caches may hand this one back in their place."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Function) or (self.program, self.dtype) != (other.program, other.dtype):
            return False
        if self.original is not other.original:
            # Equal traces say nothing about a trace for other inputs, such as one that reads len(params).
            if self._others or other._others:
                return self.original == other.original
            self._alike[_code(other.original)], other._alike[_code(self.original)] = other.original, self.original
        return True

    def __hash__(self) -> int:
        return hash(self.program)

    def __reduce__(self) -> tuple:
        return Function, (self.program, self.dtype, self.name, self.original, self.signature, self.result)

    def __deepcopy__(self, _: Any) -> "Function":
        return self

    def __call__(self, captured: tuple, params: Any, *arguments: Any) -> list[Array]:
        """The leaves of the result."""
        program = self.fitted(captured, params, *arguments).program
        leaves = map(as_traced, jax.tree.leaves((captured, params, arguments)), program.inputs)
        return list(map(jnp.asarray, program(*leaves)))

    def fitted(self, captured: tuple, params: Any, *arguments: Any) -> "Function":
        """The function for these inputs. `tree.map` can give a model other shapes or dtypes than it was built with."""
        signature = _Signature.of(params, *arguments)
        if captured or self.signature.serves(signature):
            return self
        return self._others.get(signature) or self.traced_again(signature).function

    def traced_again(self, signature: _Signature) -> "Lifted":
        def outline(original: Callable, signature: _Signature) -> tuple | None:
            try:
                return _lift(self.name, original, signature).function.program.outline()
            except Exception:  # It ran once, so what it reads has changed.
                return None

        lifted = _lift(self.name, self.original, signature)
        own = self.program.outline()
        rivals = [x for x in list(self._alike.values()) if outline(x, self.signature) == own]
        if outline(self.original, self.signature) != own:
            cause = "something that it reads, such as a global, has changed since the model was built"
        elif any(outline(x, signature) != lifted.function.program.outline() for x in rivals):
            cause = "it has shared compiled programs with another function, from which it then differs"
        else:
            self._others[signature] = lifted.function
            return lifted
        raise ValueError(
            f"`{self.name}` must be traced again for parameters of another shape or dtype, but {cause}. Pass the "
            f"function that is meant: mdp.replace({self.name}=..., params=...)."
        )

    def batch_shape(self, captured: tuple, params: Any) -> tuple[int, ...]:
        """The leading axes that the inputs have gained, as when models are stacked."""
        pairs = zip(jax.tree.leaves((captured, params)), self.program.inputs, strict=False)
        return next((x.shape[: x.ndim - len(own.shape)] for x, own in pairs if x.ndim > len(own.shape)), ())


def _code(fn: Callable) -> Any:
    """What new lambdas from one place in the source have in common."""
    return getattr(getattr(fn, "func", fn), "__code__", type(fn))


@dataclasses.dataclass(frozen=True)
class Builtin:
    """One of the package's own functions, in the place of a `Function`. It reads no global, so needs no trace."""

    original: Callable
    dtype: jnp.dtype

    def __call__(self, _: tuple, params: Any, *arguments: Any) -> list[Array]:
        return jax.tree.leaves(self.original(params, *arguments))

    def fitted(self, *_: Any) -> "Builtin":
        return self

    def batch_shape(self, *_: Any) -> tuple[int, ...]:
        return ()


class Lifted(NamedTuple):
    function: Any
    """A `Function` or a `Builtin`."""
    captured: tuple
    """The traced values that it closes over."""


def lift(name: str, given: Callable | Lifted, params: Any, *arguments: Any) -> Lifted:
    """Traces a function, unless it comes from a model that is being copied and its trace still serves."""
    signature = _Signature.of(params, *arguments)
    if isinstance(given, Lifted):
        function = given.function
        keep = isinstance(function, Builtin) or function.signature.serves(signature)
        return given if keep else function.traced_again(signature)
    if not callable(given):
        raise TypeError(f"{name} must be a function, but is {type(given).__name__}.")
    return _lift(name, given, signature)


@plain_modes()
def _lift(name: str, original: Callable, signature: _Signature) -> Lifted:
    params, *arguments = signature.examples()
    with jax.enable_x64(signature.x64):
        try:
            # JAX keeps the trace of a function that it has seen, with the globals of that time. This one is new.
            program, captured, result = trace(lambda p, *rest: original(as_given(p), *rest), params, *arguments)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            error.add_note(
                f"JAX traces `{name}`, so its arguments have no values yet. Use jnp.where in place of `if`, "
                "jnp.maximum in place of `max`, and jnp in place of np or math. Index only JAX arrays, such as the "
                "arrays in `params`: a list there stays a list."
            )
            raise
        dtype = inputs.float_dtype(*jax.tree.leaves((result, params)))
    if program.draws():
        raise ValueError(
            f"The results of `{name}` are computed from a random key, so one draw would be taken for a sure thing. "
            "State chance as events with probabilities. Only for a fixed random model, draw first and use `params`."
        )
    return Lifted(Function(program, dtype, name, original, signature, result), captured)
