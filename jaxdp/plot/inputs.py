"""Reading what is to be drawn into NumPy arrays of the right shape."""

from __future__ import annotations

import math

import numpy as np
from jax.typing import ArrayLike

from jaxdp.models.base import Model
from jaxdp.numerics.concrete import to_host
from jaxdp.solvers.solution import Solution


def as_values(x: ArrayLike | Solution) -> np.ndarray:
    if not isinstance(x, Solution):
        return to_host(x)
    if x.value.ndim != 1:
        raise ValueError(
            f"This solution has values of shape {x.value.shape}, from a batch or a horizon. Pass one row, "
            "such as solution.value[0], or with `actions` solution.policy[0]."
        )
    return to_host(x.value)


def as_cells(name: str, x: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """`x` as a matrix, without a last state that has no cell."""
    if x.ndim == 2 and (shape is None or tuple(shape) == x.shape):
        return x
    rows, columns = (math.isqrt(x.size),) * 2 if shape is None else shape
    # With no shape to go by, a spare state could as well mean a grid that is not square.
    if x.ndim != 1 or not x.size or x.size - rows * columns not in ((0,) if shape is None else (0, 1)):
        layout = "a square grid" if shape is None else f"a grid of shape {tuple(shape)}"
        raise ValueError(
            f"{name} has shape {x.shape}, which does not fit {layout}. Pass shape=(rows, columns), and one "
            "entry for each cell."
        )
    return x[: rows * columns].reshape(rows, columns)


def as_coordinates(name: str, x: ArrayLike | None, length: int) -> np.ndarray:
    if isinstance(x, Model):
        raise ValueError(f"{name} is a model. For the axes of a GridMDP, pass its `.states`.")
    places = np.arange(length) if x is None else to_host(x)
    if places.shape != (length,):
        raise ValueError(f"{name} must have shape {(length,)}, but has shape {places.shape}.")
    return places


def extent(cells: np.ndarray) -> tuple[float, float]:
    known = cells[np.isfinite(cells)]
    return (float(known.min()), float(known.max())) if known.size else (0, 0)
