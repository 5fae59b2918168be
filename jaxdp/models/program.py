"""The trace of a function as plain data, which can be compared exactly, pickled and run.

A jaxpr can do none of the first two. It also shares memory with the NumPy arrays that it read, and traces custom
derivative rules only when they are first needed, by which time their globals may have changed.
"""

import dataclasses
import functools
import itertools
import pkgutil
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

# How the names of JAX's operations on keys, and of its generators, begin.
_RANDOM = ("random_", "rng_", "threefry", "philox")


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, x: Any) -> "Type":
        return cls(getattr(x, "shape", ()), getattr(x, "dtype", None))  # A token has neither.

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(*self)


def as_traced(x: Any, traced: Type) -> Any:
    """`x` with the dtype that its place had in the trace."""
    return x if Type.of(x).dtype == traced.dtype else x.astype(traced.dtype)


class Constant:
    """A copy of an array, equal to another only if all its bits are."""

    value: Any

    def __init__(self, value: Any) -> None:
        dtype = jax.typeof(value).dtype
        with jax.core.eval_context():
            if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
                data = np.array(jax.random.key_data(value))
                self.value = jax.random.wrap_key_data(jnp.asarray(data), impl=jax.random.key_impl(value))
            else:
                self.value = data = np.array(value, dtype, order="C")
        self._data = data

    def _bytes(self) -> np.ndarray:
        return self._data.ravel().view(np.uint8)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or Type.of(self.value) != Type.of(other.value):
            return False
        return self is other or np.array_equal(self._bytes(), other._bytes())

    def __hash__(self) -> int:
        return zlib.crc32(self._bytes().data)


Operand = int | Constant
"""An integer counts through a program's inputs, and then the results of its steps."""


class Step(NamedTuple):
    operation: Any
    """A JAX primitive, or one of `CALLS`."""
    params: dict[str, Any]
    operands: tuple[Operand, ...]
    types: tuple[Type, ...]
    """Those of the operands."""
    results: tuple[Type, ...]
    varying: tuple[bool, ...] = ()
    """Which operands depend on the vector, once `linearity.read` has looked."""

    @property
    def name(self) -> str:
        return getattr(self.operation, "name", self.operation)

    def __reduce__(self) -> tuple:
        return _load_step, (_address(self.operation), *self[1:])


Apply = Callable[[Step, list[Any]], list[Array]]


def bind(step: Step, operands: list[Any], apply: Apply | None = None) -> list[Array]:
    """Runs one step. `apply`, if given, runs the steps of its loop bodies and branches."""
    if step.operation in CALLS:
        return CALLS[step.operation](functools.partial(step.params["body"], apply=apply), step.params)(*operands)
    params = map_programs(lambda program: program.as_jaxpr(apply), step.params)
    if "precision" in params:  # The default on recent GPUs keeps only 10 bits.
        params["precision"] = (lax.Precision.HIGHEST,) * 2
    results = step.operation.bind(*operands, **step.operation.get_bind_params(params))
    return list(results) if step.operation.multiple_results else [results]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Type, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]
    is_open: bool = False
    """Whether it stands for a jaxpr with no place for constants."""
    jaxpr: Any = None
    """What it was read from, if tracing it again might not give that back, as for the body of a kernel."""

    def __call__(self, *arguments: Any, apply: Apply | None = None) -> list[Array]:
        values = list(arguments)

        def read(operands: Sequence[Operand]) -> list[Any]:
            return [x.value if isinstance(x, Constant) else values[x] for x in operands]

        for step in self.steps:
            values += (apply or bind)(step, read(step.operands))
        return read(self.outputs)

    @functools.cached_property
    def read(self) -> set[int]:
        """The inputs and the results of steps that anything reads."""
        return {x for x in (*self.outputs, *(x for step in self.steps for x in step.operands)) if isinstance(x, int)}

    @functools.cached_property
    def by_output(self) -> list["Program"]:
        """For each output, the program of just the steps that it needs."""
        return [self._towards(output) for output in self.outputs]

    def _towards(self, output: Operand) -> "Program":
        ends = itertools.accumulate((len(step.results) for step in self.steps), initial=len(self.inputs))
        needed: set[Operand] = {output}
        kept: list[tuple[Step, range]] = []
        for step, (first, end) in reversed(list(zip(self.steps, itertools.pairwise(ends), strict=True))):
            if needed.intersection(range(first, end)):
                needed.update(step.operands)
                kept.insert(0, (step, range(first, end)))
        places = itertools.chain(range(len(self.inputs)), *(made for _, made in kept))
        renamed: dict[Operand, Operand] = {old: new for new, old in enumerate(places)}
        steps = (step._replace(operands=tuple(renamed.get(x, x) for x in step.operands)) for step, _ in kept)
        return Program(self.inputs, tuple(steps), (renamed.get(output, output),))

    def draws(self) -> bool:
        """Whether any output is computed from a random key."""
        return self._uses_a_key() and any(part._uses_a_key() for part in self.by_output)  # The first test is cheaper.

    def _uses_a_key(self) -> bool:
        inner = (x for step in self.steps for x in jax.tree.leaves(step.params) if isinstance(x, Program))
        return any(step.name.startswith(_RANDOM) for step in self.steps) or any(x._uses_a_key() for x in inner)

    def as_jaxpr(self, apply: Apply | None = None) -> Any:
        if self.jaxpr is not None:
            return self.jaxpr
        traced = jax.make_jaxpr(functools.partial(self, apply=apply))(*(x.abstract() for x in self.inputs))
        return traced.jaxpr if self.is_open else traced

    def outline(self, key: Callable[[Any], Any] | None = None) -> tuple:
        """All that the program does. Callbacks and the like, which every trace makes anew, count as `key` of them."""
        steps = tuple((x.operation, _exactly(x.params, key or _outline), x.operands, x.results) for x in self.steps)
        return self.inputs, steps, self.outputs

    @functools.cached_property
    def _key(self) -> tuple[int, tuple]:
        key = self.outline(key=lambda x: x)
        return hash(key), key

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __hash__(self) -> int:
        return self._key[0]

    def __reduce__(self) -> tuple:
        return Program, (self.inputs, self.steps, self.outputs, self.is_open)


def _outline(x: Any) -> Any:
    return x.outline() if isinstance(x, Program) else None


def _exactly(x: Any, of_callable: Callable[[Any], Any]) -> Any:
    """A key for a primitive's parameter. Python takes 0.0 for -0.0 and 1 for True, and NaN for nothing."""
    if isinstance(x, dict):
        return tuple((name, _exactly(value, of_callable)) for name, value in sorted(x.items()))
    if isinstance(x, tuple | list):
        return type(x), *(_exactly(part, of_callable) for part in x)
    if isinstance(x, float | complex | np.generic | np.ndarray):
        return np.asarray(x).dtype, np.shape(x), np.asarray(x).tobytes()
    return type(x), of_callable(x) if callable(x) else x


def map_programs(fn: Callable[[Any], Any], params: dict[str, Any], kind: Any = Program) -> dict[str, Any]:
    def visit(x: Any) -> Any:
        if isinstance(x, kind):
            return fn(x)
        if isinstance(x, tuple) and any(isinstance(part, kind) for part in x):
            return getattr(x, "_make", tuple)(map(visit, x))
        return x

    return {name: visit(value) for name, value in params.items()}


def inexact(values: Sequence[Any], like: Sequence[Any] | None = None) -> list[Any]:
    return [x for x, kind in zip(values, like or values, strict=True) if jnp.issubdtype(kind.dtype, jnp.inexact)]


def among(like: Sequence[Any], floats: Sequence[Any], otherwise: Callable[[Any], Any]) -> list[Any]:
    """The inverse of `inexact`."""
    rest = iter(floats)
    return [next(rest) if inexact([x]) else otherwise(x) for x in like]


def _derive(rule: Program | str, operands: Sequence[Any], change: Sequence[Any]) -> list[Array]:
    if isinstance(rule, str):
        raise ValueError(f"A custom derivative rule in the model's function cannot be used: {rule}.")
    return rule(*operands, *change)


def _with_jvp(body: Callable, params: dict[str, Any]) -> Callable:
    fn = jax.custom_jvp(lambda *operands: body(*operands))

    @fn.defjvp
    def _(operands: tuple, tangents: tuple) -> tuple[list[Array], list[Any]]:
        results = fn(*operands)
        moved = _derive(params["rule"], operands, inexact(tangents, operands))
        return results, among(results, moved, lambda x: np.zeros(x.shape, jax.dtypes.float0))

    return fn


def _with_vjp(body: Callable, params: dict[str, Any]) -> Callable:
    fn = jax.custom_vjp(lambda *operands: body(*operands))

    def backward(operands: tuple, cotangents: list[Array]) -> tuple:
        return tuple(among(operands, _derive(params["rule"], operands, inexact(cotangents)), lambda _: None))

    fn.defvjp(lambda *operands: (fn(*operands), operands), backward)
    return fn


CALLS: dict[Any, Callable[[Callable, dict[str, Any]], Callable]] = {
    "custom_jvp_call": _with_jvp,
    "custom_vjp_call": _with_vjp,
    "remat2": lambda body, params: jax.checkpoint(body, policy=params["policy"]),
}


@functools.cache
def _address(operation: Any) -> str:
    """Where a primitive can be imported from, as pickle finds a function. A public module is preferred."""
    if not isinstance(operation, Primitive):
        return operation
    modules = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    found = [f"{name}:{key}" for name, names in modules.items() for key, x in list(names.items()) if x is operation]
    return min(found, key=lambda address: (not address.startswith("jax."), "._" in address, address))


def _load_step(address: str, *fields: Any) -> Step:
    return Step(address if address in CALLS else pkgutil.resolve_name(address), *fields)
