"""Pictures of values, policies and solves. They need matplotlib, which is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.solvers.solution import History, Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["convergence", "grid", "line", "matrix", "plane"]

_COMPASS = {"N": (-1, 0), "E": (0, 1), "S": (1, 0), "W": (0, -1)}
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
    that `from_gymnasium` adds, is left out. So are the arrows of states whose action values are all 0, as in
    terminal states.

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

    Example:
        >>> ax = jaxdp.plot.grid([-1, 0, -2, -1], (2, 2), policy=[1, -1, 0, 0])
    """
    cells = _cells("value", _values(value), shape)
    if walls is not None:
        cells = np.where(_cells("walls", np.asarray(walls, bool), cells.shape), np.nan, cells)
    steps = np.array([_step(move) for move in moves], float).reshape(-1, 2)
    lengths = _arrow_lengths(value, q, policy, tol, cells.size, len(steps))

    rows, columns = cells.shape
    side = min(0.9, 8 / max(rows, columns))
    ax = _axes(ax, (max(3, side * columns + 1), max(2, side * rows + 0.7)))
    image = ax.imshow(cells, cmap=_colours(cmap), interpolation="nearest")
    ink = _ink(image, cells)
    written = _write(ax, cells, ink, fmt, 0.2 if lengths is not None else 0.27)
    if not written:
        ax.figure.colorbar(image, ax=ax, shrink=0.8)
    if lengths is not None:
        lengths = np.where(np.isfinite(cells).reshape(-1, 1), lengths, 0)
        _draw_arrows(ax, lengths, steps, ink, 0.27 if written else 0.0)
    _rule_cells(ax, cells.shape)
    return ax


def line(
    y: ArrayLike | Solution,
    x: ArrayLike | None = None,
    *,
    xlabel: str = "state",
    ylabel: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A value, a policy or a set of actions over a line of states.

    Args:
        y: Values `[S]` or a `Solution`, drawn as a curve; integer actions `[S]`, drawn as steps; or booleans
            `[S, A]`, such as `solution.advantage > -1e-6`, drawn as a dot for each action that is True.
        x: `[S]`, where each state lies. By default, its index.
        xlabel: The name of the horizontal axis.
        ylabel: The name of the vertical axis. By default "value" or "action".
        ax: Where to draw. By default, a new figure.
        **style: For `Axes.plot`. A `label` adds a legend.

    Example:
        >>> ax = jaxdp.plot.line([3, 2, 0, 0], xlabel="stock", ylabel="order")
    """
    heights = _values(y)
    is_set = heights.dtype == bool and heights.ndim == 2
    if heights.ndim != 1 and not is_set:
        raise ValueError(
            f"y must have shape [S], or be booleans [S, A], but has shape {heights.shape}. Draw the members "
            "of a batch, or the stages of a horizon, one at a time on the same `ax`."
        )
    places = _coordinates("x", x, len(heights))
    discrete = heights.dtype.kind in "biu"
    if is_set:
        states, heights = np.nonzero(heights)
        places = places[states]
    ax = _axes(ax)
    (curve,) = ax.plot(places, heights, "." if is_set else "-")
    curve.set(**({"drawstyle": "steps-mid"} if discrete and not is_set else {}) | style)
    if discrete:
        _whole_ticks(ax.yaxis)
    if x is None:
        _whole_ticks(ax.xaxis)
    ax.set(xlabel=xlabel, ylabel=("action" if discrete else "value") if ylabel is None else ylabel)
    return _finish_chart(ax, "label" in style)


def plane(
    z: ArrayLike | Solution,
    shape: tuple[int, int] | None = None,
    *,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    xlabel: str = "",
    ylabel: str = "",
    label: str | None = None,
    cmap: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A value or a policy over states with two coordinates. The first runs up, and the second to the right.

    Args:
        z: `[S]` or `[len(y), len(x)]`, or a `Solution` for its values. Integers get one colour each.
        shape: `(len(y), len(x))`. Not needed if `z` has that shape, is square, or `x` and `y` are given.
        x: The second coordinate's values. By default, its indices.
        y: The first coordinate's values.
        xlabel: The name of the horizontal axis.
        ylabel: The name of the vertical axis.
        label: The name of the colour bar. By default "value" or "action".
        cmap: The name of a colour map. By default a diverging one if there are both signs.
        ax: Where to draw. By default, a new figure.

    Example:
        >>> ax = jaxdp.plot.plane([0, -1, 1, 0], (2, 2), label="cars moved")
    """
    if shape is None and x is not None and y is not None:
        shape = np.size(y), np.size(x)
    cells = _cells("z", _values(z), shape)
    across, up = _coordinates("x", x, cells.shape[1]), _coordinates("y", y, cells.shape[0])
    discrete = cells.dtype.kind in "biu"
    cells = cells.astype(float)
    low, high = _extent(cells)
    ax = _axes(ax, (5.6, 4.5))
    from matplotlib.colors import BoundaryNorm, CenteredNorm, ListedColormap, Normalize

    colours = _colours(cmap or ("RdBu_r" if low < 0 < high else "viridis"))
    norm = CenteredNorm(0, max(-low, high)) if low < 0 < high else Normalize(low, high)
    ticks = None
    if discrete and high - low < 24:
        ticks = np.arange(low, high + 1)
        colours = ListedColormap(colours(norm(ticks)))
        norm = BoundaryNorm(np.arange(low - 0.5, high + 1), len(ticks))
    mesh = ax.pcolormesh(across, up, cells, cmap=colours, norm=norm, shading="nearest", rasterized=True)
    name = ("action" if discrete else "value") if label is None else label
    ax.figure.colorbar(mesh, ax=ax, ticks=ticks, label=name).minorticks_off()
    for axis, places in ((ax.xaxis, across), (ax.yaxis, up)):
        if places.dtype.kind in "iu":
            _whole_ticks(axis)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def convergence(
    solution: Solution | History,
    exact: ArrayLike | None = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The error bound of each iteration, on a log scale, from a solver called with `history=n`.

    Args:
        solution: A solution, or its `history`.
        exact: `[S]`, the true values. If given, each iteration's true error is drawn too, dashed.
        label: A name for the legend, to compare solvers on one `ax`.
        ax: Where to draw. By default, a new figure.

    Example:
        >>> history = jaxdp.History(jnp.array([[1.0], [1.9]]), jnp.array([2.0, 0.2]))
        >>> ax = jaxdp.plot.convergence(history, exact=[2.0])
    """
    history = solution.history if isinstance(solution, Solution) else solution
    if not isinstance(history, History):
        raise ValueError("There is no history to draw. Pass the result of a solver called with history=100.")
    bound, values = np.asarray(history.error_bound, float), np.asarray(history.value, float)
    if bound.ndim != 1:
        raise ValueError("This is a batch. Take one member with jax.tree.map(lambda x: x[i], solution).")
    done = len(np.trim_zeros(~np.isnan(bound), "b"))
    series = {"bound": bound[:done]}
    if exact is not None:
        truth = _coordinates("exact", exact, values.shape[1])
        series["true error"] = np.abs(values[:done] - truth).max(1)
    ax = _axes(ax)
    style: dict[str, Any] = {"marker": "o" if done <= 40 else None, "markersize": 4}
    for name, errors in series.items():
        text = name if label is None else label if exact is None else f"{label}, {name}"
        # A log scale has no place for an error of 0.
        (curve,) = ax.plot(np.arange(1, done + 1), np.where(errors > 0, errors, np.nan), label=text, **style)
        style |= {"color": curve.get_color(), "linestyle": "--", "markerfacecolor": "white"}
    ax.set(yscale="log", xlabel="iteration", ylabel="error bound" if exact is None else "largest error")
    _whole_ticks(ax.xaxis)
    return _finish_chart(ax, label is not None or exact is not None)


def matrix(M: Any, *, fmt: str | None = None, cmap: str = "RdBu_r", ax: Axes | None = None) -> Axes:
    """A matrix, such as I - gamma * P, in colours that are centred on 0.

    Args:
        M: A dense or SciPy sparse matrix.
        fmt: The format of the nonzero entries, or `""` for a colour bar instead, as on large matrices.
        cmap: The name of a colour map.
        ax: Where to draw. By default, a new figure.

    Example:
        >>> ax = jaxdp.plot.matrix(jnp.eye(2) - 0.9 * jnp.full((2, 2), 0.5))
    """
    cells = np.asarray(M.toarray() if hasattr(M, "toarray") else M, float)
    if cells.ndim != 2:
        raise ValueError(
            f"M must be a matrix, but has shape {cells.shape}. For a policy's transitions, pass "
            "jaxdp.to_dense(jaxdp.under_policy(mdp, policy)).P[:, 0]."
        )
    reach = max(map(abs, _extent(cells))) or 1
    ax = _axes(ax, (5.6, 4.8))
    image = ax.imshow(cells, cmap=_colours(cmap), vmin=-reach, vmax=reach)
    if not _write(ax, np.where(cells == 0, np.nan, cells), _ink(image, cells), fmt, 0.27):
        ax.figure.colorbar(image, ax=ax)
    _rule_cells(ax, cells.shape)
    return ax


def _axes(ax: Axes | None, size: tuple[float, float] = (6, 3.8)) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("jaxdp.plot needs matplotlib. Install it: pip install matplotlib") from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _values(x: ArrayLike | Solution) -> np.ndarray:
    if not isinstance(x, Solution):
        return np.asarray(x)
    if x.value.ndim != 1:
        raise ValueError(
            f"This solution has values of shape {x.value.shape}, from a batch or a horizon. Pass one row, "
            "such as solution.value[0]."
        )
    return np.asarray(x.value)


def _cells(name: str, x: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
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


def _coordinates(name: str, x: ArrayLike | None, length: int) -> np.ndarray:
    places = np.arange(length) if x is None else np.asarray(x)
    if places.shape != (length,):
        raise ValueError(f"{name} must have shape {(length,)}, but has shape {places.shape}.")
    return places


def _extent(cells: np.ndarray) -> tuple[float, float]:
    known = cells[np.isfinite(cells)]
    return (float(known.min()), float(known.max())) if known.size else (0, 0)


def _step(move: str | tuple[int, int]) -> Any:
    if not isinstance(move, str):
        return move
    if not set(move) <= _COMPASS.keys():
        raise ValueError(f"moves holds {move!r}. Use compass points such as 'N' and 'SE', or (down, right).")
    return np.sum([(0, 0), *(_COMPASS[point] for point in move)], axis=0)


def _arrow_lengths(value: Any, q: Any, policy: Any, tol: float | None, n_cells: int, n_moves: int) -> np.ndarray | None:
    """A length from 0 to 1 for each cell and action, or None if there is no policy to show."""
    if q is not None and policy is not None:
        raise ValueError("Pass q or policy, not both.")
    solved = isinstance(value, Solution) and q is None
    if solved:
        q = np.asarray(value.value)[:, None] + np.asarray(value.advantage)
        policy = value.policy if policy is None and value.policy.ndim == 2 else policy
    if q is None and policy is None:
        return None
    table = np.asarray(q if policy is None else policy)
    if policy is not None and table.ndim == 1 and table.dtype.kind in "iu":
        table = table[:, None] == np.arange(max(n_moves, table.max() + 1))
    if table.ndim != 2 or len(table) - n_cells not in (0, 1) or table.shape[1] != n_moves:
        raise ValueError(
            f"The arrows need a row for each of {n_cells} cells and a column for each of {n_moves} moves, "
            f"but {'q' if policy is None else 'policy'} gives {table.shape}. List every action's direction "
            "in `moves`."
        )
    if policy is not None:
        top = table.max(1, keepdims=True)
        lengths = table / np.where(top > 0, top, 1)
    else:
        if tol is None:
            rounding = np.finfo(np.result_type(table, np.float32)).eps * max(map(abs, _extent(table.max(1))))
            tol = 2 * rounding + 2 * float(value.error_bound) if solved else 16 * rounding
        table = np.asarray(value.advantage) if solved else table
        lengths = (np.isfinite(table) & (table >= table.max(1, keepdims=True) - tol)).astype(float)
    if q is not None:
        lengths = np.where((np.asarray(q) == 0).all(1, keepdims=True), 0, lengths)
    return lengths[:n_cells]


def _colours(name: str) -> Any:
    from matplotlib import colormaps

    return colormaps[name].with_extremes(bad="0.45")


def _ink(image: Any, cells: np.ndarray) -> np.ndarray:
    """For each cell, white or near black, whichever shows better on it."""
    return np.where(image.to_rgba(cells)[..., :3] @ [0.299, 0.587, 0.114] < 0.5, "white", "0.1")


def _write(ax: Axes, cells: np.ndarray, ink: np.ndarray, fmt: str | None, height: float) -> bool:
    """Writes the numbers in their cells, `height` of a cell tall, and says whether it did."""
    if fmt == "" or (fmt is None and max(cells.shape) > _LEGIBLE):
        return False
    known = np.isfinite(cells)
    if fmt is None:
        reach = max(map(abs, _extent(cells)))
        whole = np.allclose(cells[known], cells[known].round(), rtol=0, atol=1e-4 * min(reach, 1))
        digits = 0 if whole or reach >= 100 else 1 if reach >= 10 else 2
        fmt = f"z.{digits}f" if 0.1 <= reach < 1e5 else "z.2g"
    box = ax.get_window_extent()
    cell = min(box.height / cells.shape[0], box.width / cells.shape[1]) * 72 / ax.figure.dpi
    for row, column in np.argwhere(known):
        text = format(cells[row, column], fmt)
        ax.text(column, row, text, ha="center", va="center", color=ink[row, column], size=min(13, height * cell))
    return True


def _draw_arrows(ax: Axes, lengths: np.ndarray, steps: np.ndarray, ink: np.ndarray, gap: float) -> None:
    """Draws arrows outwards, from `gap` off each cell's centre."""
    state, action = np.nonzero(lengths > 0.05)
    centre = np.stack(np.divmod(state, ink.shape[1]), axis=1)
    colour, step = ink.ravel()[state], steps[action]
    moving = step.any(1)
    if not moving.all():
        down, across = (centre[~moving] + gap).T
        ax.scatter(across, down, s=14, c=colour[~moving], linewidths=0)
    if moving.any():
        unit = step[moving] / np.linalg.norm(step[moving], axis=1, keepdims=True)
        down, across = (centre[moving] + gap * unit).T
        fall, run = (unit * (0.47 - gap) * lengths[state, action][moving, None]).T
        style: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "units": "xy", "scale": 1}
        style |= {"width": 0.035 if gap else 0.06, "headwidth": 4, "headlength": 3.5, "headaxislength": 3.2}
        ax.quiver(across, down, run, fall, color=colour[moving], **style)


def _whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _rule_cells(ax: Axes, shape: tuple[int, ...]) -> None:
    rows, columns = shape
    if max(shape) <= 40:
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color="white", linewidth=1)
        ax.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color="white", linewidth=1)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    ax.tick_params(length=0, labelcolor="0.4")
    ax.spines[:].set_color("0.8")
    _whole_ticks(ax.xaxis)
    _whole_ticks(ax.yaxis)


def _finish_chart(ax: Axes, legend: bool) -> Axes:
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        ax.legend(frameon=False)
    return ax
