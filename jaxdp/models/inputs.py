"""Turning what users pass into arrays of the right type and shape."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host
from jaxdp.numerics.floats import is_float, roundoff
from jaxdp.numerics.memory import MAX_INDEX, require_memory

# How far from 1 a policy or a start may sum. What it lacks cannot be a chance of ending, so it is only rounding, and
# this admits four typed decimals, or exp(q - logsumexp(q)) in float32.
WEIGHTS_TOLERANCE = 1e-4
# In float32's roundoffs, by how much a short row of transitions may miss 1: a softmax, or six typed decimals.
_SHORT_ROW_ROUNDOFFS = 32
# Rows longer than this get no more allowance, so that a chance of ending of 1e-5 is never taken for rounding.
_LONG_ROW = 512


def as_array(name: str, x: Any) -> Any:
    """`read`, with floats in place of integers that JAX would wrap round."""
    return _floats_if_wide(read(name, x))


def exactly(name: str, x: Any) -> Array:
    """A JAX array of the same kind of numbers, for input whose integers must stay integers."""
    refuse_masked(name, x)
    if _would_wrap(x):
        raise ValueError(
            f"{name} holds integers from {np.min(x):,} to {np.max(x):,}, which do not fit in 32 bits. If they are "
            'amounts, pass floats. To keep every digit, call jax.config.update("jax_enable_x64", True) first.'
        )
    return cast(x, None)


def _floats_if_wide(x: Any) -> Any:
    return np.asarray(x, float) if _would_wrap(x) else x


def _would_wrap(x: Any) -> bool:
    """Whether these are integers that JAX would cut to 32 bits, with no error, and so change."""
    if isinstance(x, jax.Array) or np.result_type(x) not in (np.int64, np.uint64):
        return False
    _require_room(x, None)  # One that is broadcast could take hours to search.
    held = np.iinfo(jax.dtypes.canonicalize_dtype(np.result_type(x)))
    return np.min(x, initial=0) < held.min or np.max(x, initial=0) > held.max


def read(name: str, x: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of real numbers.

    Its integers may be too wide for JAX, so pass it on only through `indices` or `cast`.
    """
    if not isinstance(x, jax.Array):
        if hasattr(x, "tocsr"):
            raise ValueError(f"{name} is a SciPy sparse matrix. Use jaxdp.from_scipy(P, R).")
        if hasattr(x, "error_bound"):
            raise ValueError(f"{name} is a whole Solution. Pass its `.policy` or its `.value`.")
        refuse_masked(name, x)
        try:
            x = jnp.asarray(jax.tree.map(_floats_if_wide, x)) if is_traced(x) else np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: its rows differ in length.") from error
    if not (is_float(x) or jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool):
        raise ValueError(f"{name} must hold real numbers, but has dtype {x.dtype}.")
    return x


def refuse_masked(name: str, x: Any) -> None:
    """Raises ValueError if a NumPy masked array in `x` hides anything, since converting it would drop the mask."""
    # Rows of plain numbers are not searched: NumPy turns a masked number into NaN, which is refused later.
    if isinstance(x, list | tuple) and x and not isinstance(x[0], int | float):
        for part in x:
            refuse_masked(name, part)
    elif isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(
            f"{name} is a NumPy masked array, and what its masked entries mean is unknown. Fill them, as in "
            "R.filled(-np.inf) for unavailable actions or P.filled(0), or pass `mask`, which is True where available."
        )


def float_dtype(*inputs: Any) -> jnp.dtype:
    """The widest float type among the inputs, at least float32. Lists and integers follow the others."""
    typed = [x.dtype for x in inputs if hasattr(x, "dtype") and is_float(x) and not getattr(x, "weak_type", False)]
    return jnp.result_type(jnp.float32, *map(jax.dtypes.canonicalize_dtype, typed)) if typed else jnp.result_type(float)


def _require_room(x: Any, dtype: Any) -> None:
    """Refuses to copy a host array that cannot fit. One that is broadcast or mapped from a file takes no memory yet."""
    if isinstance(x, np.ndarray):
        size = x.size * np.dtype(jax.dtypes.canonicalize_dtype(x.dtype) if dtype is None else dtype).itemsize
        remedy = "Use a kind of model that computes its transitions."
        require_memory(size, f"An array of shape {x.shape}", remedy, on_host=size)


def cast(x: Any, dtype: Any) -> Array:
    """A JAX array of this type, concrete if `x` is. Host memory is copied, since its owner could change it later."""
    _require_room(x, dtype)
    with eagerly_if_concrete(x):
        return jnp.asarray(x, dtype) if isinstance(x, jax.Array) else jnp.array(x, dtype)


def probabilities(x: Any, dtype: Any) -> Array:
    """Casts rows of probabilities. Half-precision rows that sum to 1 within their rounding are normalised."""
    result = cast(x, dtype)
    if is_float(x) and x.dtype.itemsize < 4:
        with eagerly_if_concrete(x):
            mass = result.sum(-1, keepdims=True)
            result /= jnp.where(jnp.abs(mass - 1) <= float(jnp.finfo(x.dtype).eps), mass, 1)
    return result


def shaped(name: str, x: Any, shape: tuple[int, ...], axes: str) -> Any:
    """`as_array`, which must have this shape, whose axes are named by `axes`."""
    if (x := as_array(name, x)).shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {shape}, but has shape {x.shape}.{_flattening(x, shape)}")
    return x


def _flattening(x: Any, shape: tuple[int, ...]) -> str:
    """The remedy for a vector that is laid out by the axes of a `Space`, if this may be one."""
    is_grid = shape == (math.prod(x.shape),) and len(x.shape) > 1
    return " If its axes are in the order of the Space's, flatten it with .ravel()." * is_grid


def count(name: str, value: Any, least: int = 1) -> int:
    """A size, which must be a concrete integer."""
    if is_traced(value):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced. Make it a static argument.")
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}.")
    return operator.index(value)


def limit(name: str, value: Any) -> Any:
    """A count of iterations, which unlike a size may be traced."""
    if is_traced(value):
        return indices(value)
    whole = isinstance(value, float) and value.is_integer()
    return min(count(name, int(value) if whole else value), MAX_INDEX)


def indices(x: Any) -> Array:
    """Casts to int32 so that an index out of range stays so."""
    if x.dtype.itemsize > 4:
        _require_room(x, x.dtype)
        with eagerly_if_concrete(x):
            x = x.clip(-(2**31) if x.dtype.kind == "i" else 0, 2**31 - 1)
    return cast(x, jnp.int32)


def flags(name: str, x: Any, shape: tuple[int, ...], axes: str) -> Array | None:
    """An optional boolean array."""
    if x is None:
        return None
    if isinstance(x, dict) or callable(x):
        raise ValueError(
            f"{name} must be a boolean array of shape {axes} = {shape}, but is a {type(x).__name__}. For a Space, "
            "compute it from states.state(np.arange(states.size))."
        )
    x = as_array(name, x)
    if x.shape != shape or not (x.dtype == bool or is_traced(x) or np.isin(to_host(x), (0, 1)).all()):
        remedy = _flattening(x, shape) or " Pass True and False for every entry, not a list of indices."
        raise ValueError(
            f"{name} must be a boolean array of shape {axes} = {shape}, but is {x.dtype} of shape {x.shape}.{remedy}"
        )
    return cast(x, bool)


def distribution(start: Any, n_states: int, dtype: Any) -> Array:
    """A start distribution, from itself or one state's index. A traced index out of range gives zeros."""
    with eagerly_if_concrete(start):
        start = read("start", start)
        if start.ndim == 0 and not is_float(start):
            if not is_traced(start) and not 0 <= start < n_states:
                raise ValueError(f"start is state {start}, but the states are 0 to {n_states - 1}.")
            return (jnp.arange(n_states) == indices(start)).astype(dtype)
        start = probabilities(values("start", start, n_states), dtype)
        if not is_traced(start) and not is_distribution(start):
            raise ValueError(
                f"start must be a distribution or a state's index, but it sums to {float(start.sum()):.6g} and "
                f"its least entry is {float(start.min()):.6g}."
            )
        return start


def is_distribution(x: Any, tolerance: float = WEIGHTS_TOLERANCE) -> Array:
    """Whether each row is nonnegative and sums to 1."""
    return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) <= tolerance)


def row_tolerance(n_outcomes: int) -> float:
    """How far from 1 a row of transitions may sum: by float32's rounding, since a wider table may have come from one.

    Equal terms that are added in turn all round one way, by up to about a quarter of a roundoff each.
    """
    return roundoff(jnp.float32) * (_SHORT_ROW_ROUNDOFFS + min(n_outcomes, _LONG_ROW) / 4)


def merged_sums(sums: Any, sums_before: Any, n_before: int) -> Any:
    """What to divide rows by, once their outcomes were merged or dropped, so that those that were valid still are."""
    drifted = (abs(sums_before - 1) <= row_tolerance(n_before)) & (abs(sums - 1) > row_tolerance(0) / 2)
    return (jnp if isinstance(drifted, jax.Array) else np).where(drifted, sums, 1)


def row_remedy(mass: float, normalise: str = "divide the row by its sum") -> str:
    """The readings of a row with this sum, and what to do in each."""
    rounded = f"If its numbers are rounded, or are counts, {normalise}."
    if not 0 < mass < 1:
        return rounded
    return (
        f"{rounded} If the rest is the chance of ending, as by death, do that and also give the solver the sums as a "
        "discount by state or pair, such as beta * survival[:, None]."
    )


def scalar(name: str, value: Any, low: float, high: float, *, open_below: bool = False) -> Any:
    """A number, checked against its range if it is concrete. A Python float keeps all its digits."""
    if type(value) is not float:
        value = as_array(name, value)
        if value.ndim:
            raise ValueError(f"{name} must be a scalar, but has shape {value.shape}. For several, use jax.vmap.")
        if is_traced(value):
            return value
        value = float(value)
    if not low <= value <= high or (open_below and value in (low, math.inf)):
        ends = "(" if open_below else "[", ")" if open_below and high == math.inf else "]"
        raise ValueError(f"{name} must lie in {ends[0]}{low:g}, {high:g}{ends[1]}, but is {value}.")
    return value


def values(name: str, v: Any, n_states: int) -> Any:
    """A vector with one number for each state."""
    return shaped(name, v, (n_states,), "[S]")
