"""What a solver returns, and how it fails."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdp.numerics.arrays import rows_of, take
from jaxdp.numerics.autodiff import nan_unless
from jaxdp.numerics.concrete import is_traced, spans_hosts, to_host
from jaxdp.numerics.exporting import exportable
from jaxdp.numerics.floats import is_float
from jaxdp.numerics.modes import plain_modes
from jaxdp.plan import TABLE_PAIRS


class Status(enum.IntEnum):
    """How a solve ended. Compare with `solution.status`, which is an integer array."""

    CONVERGED = 0
    """The bound is met."""
    MAX_ITER = 1
    """`max_iter` ran out first."""
    PRECISION = 2
    """Rounding keeps the bound above what was asked."""
    UNBOUNDED = 3
    """Some value is infinitely large or undefined, or none is finite."""
    INVALID = 4
    """Traced input was bad."""

    def __str__(self) -> str:
        return self.name


class _Statuses(np.ndarray):
    """An integer array that prints the names of its statuses."""

    def __str__(self) -> str:
        names = {status.value: status.name for status in Status}
        return np.array2string(np.asarray(self), formatter={"int": lambda code: names.get(int(code), str(code))})

    def __repr__(self) -> str:
        return str(self)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if spec else str(self)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(np.asarray(self)[index]).view(_Statuses)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.item())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # A comparison or a sum is no status.


class _Field:
    """A field that is stored as JAX gives it, and read through a function."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, solution: Any, _: Any = None) -> Any:
        if solution is None:
            raise AttributeError("The field has no default.")
        return self.read(vars(solution)[self.name])

    def __set__(self, solution: Any, value: Any) -> None:
        vars(solution)[self.name] = value


def _by_name(code: Any) -> Any:
    concrete = isinstance(code, Array | np.ndarray | np.generic) and not is_traced(code)
    return np.asarray(code).view(_Statuses) if concrete and not spans_hosts(code) else code


def _if_kept(advantage: Any) -> Any:
    if advantage is None:
        raise AttributeError(
            f"With more than {TABLE_PAIRS:,} pairs, the solution of a GridMDP leaves out `q` and `advantage`. If you "
            "have the memory for them, call jaxdp.action_values(mdp, solution.value, gamma)."
        )
    return advantage


@exportable
class History(NamedTuple):
    """The first n iterations. Rows after the last iteration are NaN.

    Attributes:
        value: `[n, S]`, the values after each.
        error_bound: `[n]`, their bounds.
    """

    value: Float[Array, "n S"]
    error_bound: Float[Array, " n"]


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """A solver's answer. Under `vmap` every field gains a leading axis, and `solution[i]` is one member.

    Attributes:
        value: `[S]`. From `solve_average` it is the bias; from `backward_induction` it is `[T + 1, S]`.
        policy: Integer actions `[S]`, or probabilities `[S, A]`.
        advantage: `q - value`, computed so that it is accurate where that subtraction is not. A `GridMDP` of more
            than 2**25 pairs leaves it out, and `q` with it.
        error_bound: `max|value - exact|` is at most this, rounding included, and the policy loses at most
            twice this. From `solve_average` it bounds the gain.
        iterations: Rounds of the outer loop.
        status: A `Status`, as an integer array. Outside a transform it prints by name.
        history: What `history=n` recorded, or None.
        log_policy: From soft solvers, or None.
        gain: From `solve_average`, or None.
        terminal: `[S]`, True where the episode has ended, so that `policy` means nothing; or None. From a stack of
            models it is `[T, S]`.
    """

    value: Float[Array, "... S"]
    policy: Array
    advantage: Float[Array, "... S A"] = _Field(_if_kept)  # type: ignore[assignment]
    error_bound: Float[Array, "..."]  # type: ignore[misc]
    iterations: Int[Array, "..."]  # type: ignore[misc]
    status: Int[Array, "..."] = _Field(_by_name)  # type: ignore[assignment]
    history: History | None = None
    log_policy: Float[Array, "... S A"] | None = None
    gain: Float[Array, "... S"] | None = None
    terminal: Bool[Array, "... S"] | None = None

    def tree_flatten(self) -> tuple[list, None]:
        return [vars(self)[name] for name in self.__match_args__], None

    def tree_flatten_with_keys(self) -> tuple[list, None]:
        return [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in self.__match_args__], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "Solution":
        return cls(*fields)

    def __getstate__(self) -> dict[str, Any]:
        return jax.tree.map(to_host, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Without 64-bit types JAX would round float64 values by more than their bound, so those stay in NumPy."""

        def restored(x: Any) -> Any:
            fits = isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
            return jnp.asarray(x) if fits else x

        vars(self).update(jax.tree.map(restored, state))

    def _with(self, **fields: Any) -> "Solution":
        return Solution(**vars(self) | fields)

    @property
    def q(self) -> Float[Array, "... S A"]:
        """Action values: -inf where unavailable, and a terminal state's own value."""
        timed = self.value.shape != self.advantage.shape[:-1]
        return (self.value[..., :-1, :] if timed else self.value)[..., None] + self.advantage

    @property
    def converged(self) -> Bool[Array, "..."]:
        """Whether the status is `CONVERGED`."""
        return vars(self)["status"] == Status.CONVERGED.value

    @property
    def bias(self) -> Float[Array, "... S"] | None:
        """From `solve_average`, the relative values, with 0 at state 0. Otherwise None."""
        return None if self.gain is None else self.value

    def _batch_shape(self) -> tuple[int, ...]:
        if not (batch := jnp.shape(vars(self)["status"])):
            raise TypeError("This Solution is no batch, so it has no members. Index its `.value` or `.policy`.")
        return batch

    def __len__(self) -> int:
        return self._batch_shape()[0]

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length.

    def __getitem__(self, index: Any) -> "Solution":
        """Members of a batch, by any index into the batch's axes."""
        batch = self._batch_shape()
        xp = jnp if is_traced(index) else np  # NumPy refuses an index out of range, where JAX would clamp it.
        members = xp.arange(math.prod(batch)).reshape(batch)[index]
        with plain_modes():
            return jax.tree.map(lambda x: rows_of(x.reshape(-1, *x.shape[len(batch) :]), members), self)

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(vars(self)["status"], Array | np.ndarray | np.generic):
            return f"Solution(value {getattr(self.value, 'shape', self.value)})"
        status, bound = to_host(self.status), to_host(self.error_bound)
        if status.ndim:
            done = status == Status.CONVERGED
            worst = f", error_bound <= {bound[done].max():.1e}" if done.any() else ""
            return f"Solution(batch {status.shape}, {done.sum()} of {status.size} converged{worst})"
        name, numbers = ("value", self.value) if self.gain is None else ("gain", self.gain)
        extent = " to ".join(dict.fromkeys(f"{float(x):.6g}" for x in (numbers.min(), numbers.max())))
        return (
            f"Solution({Status(int(status)).name}, {name} {extent}, error_bound {bound:.1e}, "
            f"iterations {self.iterations})"
        )


def terminal_states(x: Any) -> np.ndarray:
    """Flags that broadcast to the states, for tables and plots. Only a `Solution` knows where nothing is chosen."""
    return to_host(x.terminal if isinstance(x, Solution) and x.terminal is not None else False)


def blanked_unless(ok: Array, solution: Solution, inputs: Any) -> Solution:
    """A failed solution's answers become NaN, with NaN derivatives, or -1. Its bound and history stay."""
    answers = {name: vars(solution)[name] for name in ("value", "policy", "advantage", "log_policy", "gain")}
    answers = jax.tree.map(lambda x: nan_unless(ok, x, inputs) if is_float(x) else jnp.where(ok, x, -1), answers)
    return solution._with(**answers)


def without_padding(solution: Solution) -> Solution:
    """The solution with its last iteration in the unused rows of its history, where `debug_nans` would stop at NaN."""
    assert solution.history is not None
    rows = jnp.minimum(jnp.arange(len(solution.history.value), dtype=jnp.int32), solution.iterations - 1)
    return solution._with(history=History(*(take(x, rows) for x in solution.history)))


class SolveError(RuntimeError):
    """A solve failed outside any transform.

    Attributes:
        solution: The last iterate, with its status and its true bound. None from functions with no status.
    """

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution
