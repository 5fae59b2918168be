"""Grids and matrices, as coloured cells with their numbers written in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.numerics.concrete import to_host
from jaxdp.plot.arrows import arrow_lengths, as_step, draw_arrows
from jaxdp.plot.canvas import axes_or_new, colour_map, whole_ticks
from jaxdp.plot.inputs import as_cells, as_values, extent
from jaxdp.solvers.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Beyond this many cells a side, numbers written in them are too small to read.
_LEGIBLE = 12


def grid(
    value: ArrayLike | Solution,
    shape: tuple[int, int] | None = None,
    *,
    q: ArrayLike | None = None,
    policy: ArrayLike | None = None,
    moves: Sequence[str | tuple[int, int]] = "NESW",
    walls: ArrayLike | None = None,
    tol: float | None = None,
    fmt: str | None = None,
    cmap: str = "Blues",
    ax: Axes | None = None,
) -> Axes:
    """Values on a grid, with an arrow for every best action.

    States run row by row from the top left. One more state than there are cells, such as the terminal state
    that `from_gymnasium` adds, is left out. So are the arrows of a solution's terminal states, and of any
    state whose action values are all 0.

    Args:
        value: `[S]` or `[rows, columns]`, or a `Solution`, which also gives the arrows. NaN cells are blank.
        shape: `(rows, columns)`. It can be left out if `value` has that shape or the grid is square.
        q: `[S, A]`, action values. Every action within `tol` of the best gets an arrow.
        policy: Actions `[S]`, or probabilities `[S, A]` that set the arrows' lengths, in place of `q`.
        moves: Each action's direction: compass points such as `"NE"`, or `(down, right)` steps. `(0, 0)` is
            drawn as a dot. FrozenLake's are `"WSEN"`.
        walls: True for the cells to leave blank.
        tol: How close counts as a tie. By default, rounding plus twice a solution's error bound.
        fmt: The format of the numbers, such as `".1f"`, or `""` for a colour bar instead, as on large grids.
        cmap: The name of a colour map.
        ax: Where to draw. By default, a new figure.

    Examples:
        >>> ax = jaxdp.plot.grid([-1, 0, -2, -1], (2, 2), policy=[1, -1, 0, 0])
    """
    cells = as_cells("value", as_values(value), shape)
    if walls is not None:
        cells = np.where(as_cells("walls", to_host(walls, bool), cells.shape), np.nan, cells)
    steps = np.array([as_step(move) for move in moves], float).reshape(-1, 2)
    lengths = arrow_lengths(value, q, policy, tol, cells.size, len(steps))

    rows, columns = cells.shape
    side = min(0.9, 8 / max(rows, columns))
    ax = axes_or_new(ax, (max(3, side * columns + 1), max(2, side * rows + 0.7)))
    image = ax.imshow(cells, cmap=colour_map(cmap), interpolation="nearest")
    ink = _ink(image, cells)
    written = _write(ax, cells, ink, fmt, 0.2 if lengths is not None else 0.27)
    if not written:
        ax.figure.colorbar(image, ax=ax, shrink=0.8)
    if lengths is not None:
        lengths = np.where(np.isfinite(cells).reshape(-1, 1), lengths, 0)
        draw_arrows(ax, lengths, steps, ink, 0.27 if written else 0.0)
    _rule_cells(ax, cells.shape)
    return ax


def matrix(M: Any, *, fmt: str | None = None, cmap: str = "RdBu_r", ax: Axes | None = None) -> Axes:
    """A matrix, such as I - gamma * P, in colours that are centred on 0.

    Args:
        M: A dense or SciPy sparse matrix.
        fmt: The format of the nonzero entries, or `""` for a colour bar instead, as on large matrices.
        cmap: The name of a colour map.
        ax: Where to draw. By default, a new figure.

    Examples:
        >>> ax = jaxdp.plot.matrix(jnp.eye(2) - 0.9 * jnp.full((2, 2), 0.5))
    """
    cells = to_host(M.toarray() if hasattr(M, "toarray") else M, float)
    if cells.ndim != 2:
        raise ValueError(
            f"M must be a matrix, but has shape {cells.shape}. For a policy's transitions, pass "
            "jaxdp.to_dense(jaxdp.under_policy(mdp, policy)).P[:, 0]."
        )
    reach = max(map(abs, extent(cells))) or 1
    ax = axes_or_new(ax, (5.6, 4.8))
    image = ax.imshow(cells, cmap=colour_map(cmap), vmin=-reach, vmax=reach)
    if not _write(ax, np.where(cells == 0, np.nan, cells), _ink(image, cells), fmt, 0.27):
        ax.figure.colorbar(image, ax=ax)
    _rule_cells(ax, cells.shape)
    return ax


def _ink(image: Any, cells: np.ndarray) -> np.ndarray:
    """For each cell, white or near black, whichever shows better on it."""
    return np.where(image.to_rgba(cells)[..., :3] @ [0.299, 0.587, 0.114] < 0.5, "white", "0.1")


def _write(ax: Axes, cells: np.ndarray, ink: np.ndarray, fmt: str | None, height: float) -> bool:
    """Writes the numbers in their cells, `height` of a cell tall, and says whether it did."""
    if fmt == "" or (fmt is None and max(cells.shape) > _LEGIBLE):
        return False
    known = np.isfinite(cells)
    if fmt is None:
        reach = max(map(abs, extent(cells)))
        whole = np.allclose(cells[known], cells[known].round(), rtol=0, atol=1e-4 * min(reach, 1))
        digits = 0 if whole or reach >= 100 else 1 if reach >= 10 else 2
        fmt = f"z.{digits}f" if 0.1 <= reach < 1e5 else "z.2g"
    box = ax.get_window_extent()
    cell = min(box.height / cells.shape[0], box.width / cells.shape[1]) * 72 / ax.figure.dpi
    for row, column in np.argwhere(known):
        text = format(cells[row, column], fmt)
        ax.text(column, row, text, ha="center", va="center", color=ink[row, column], size=min(13, height * cell))
    return True


def _rule_cells(ax: Axes, shape: tuple[int, ...]) -> None:
    rows, columns = shape
    if max(shape) <= 40:
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color="white", linewidth=1)
        ax.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color="white", linewidth=1)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    ax.tick_params(length=0, labelcolor="0.4")
    ax.spines[:].set_color("0.8")
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
