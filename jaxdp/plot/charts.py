"""Values, policies and errors against labelled axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.plot.canvas import axes_or_new, colour_map, whole_ticks
from jaxdp.plot.inputs import as_cells, as_coordinates, as_values, extent
from jaxdp.solvers.solution import History, Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    heights = as_values(y)
    is_set = heights.dtype == bool and heights.ndim == 2
    if heights.ndim != 1 and not is_set:
        raise ValueError(
            f"y must have shape [S], or be booleans [S, A], but has shape {heights.shape}. Draw the members "
            "of a batch, or the stages of a horizon, one at a time on the same `ax`."
        )
    places = as_coordinates("x", x, len(heights))
    discrete = heights.dtype.kind in "biu"
    if is_set:
        states, heights = np.nonzero(heights)
        places = places[states]
    ax = axes_or_new(ax)
    (curve,) = ax.plot(places, heights, "." if is_set else "-")
    curve.set(**({"drawstyle": "steps-mid"} if discrete and not is_set else {}) | style)
    if discrete:
        whole_ticks(ax.yaxis)
    if x is None:
        whole_ticks(ax.xaxis)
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
    cells = as_cells("z", as_values(z), shape)
    across, up = as_coordinates("x", x, cells.shape[1]), as_coordinates("y", y, cells.shape[0])
    discrete = cells.dtype.kind in "biu"
    cells = cells.astype(float)
    low, high = extent(cells)
    ax = axes_or_new(ax, (5.6, 4.5))
    from matplotlib.colors import BoundaryNorm, CenteredNorm, ListedColormap, Normalize

    colours = colour_map(cmap or ("RdBu_r" if low < 0 < high else "viridis"))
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
            whole_ticks(axis)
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
        truth = as_coordinates("exact", exact, values.shape[1])
        series["true error"] = np.abs(values[:done] - truth).max(1)
    ax = axes_or_new(ax)
    style: dict[str, Any] = {"marker": "o" if done <= 40 else None, "markersize": 4}
    for name, errors in series.items():
        text = name if label is None else label if exact is None else f"{label}, {name}"
        # A log scale has no place for an error of 0.
        (curve,) = ax.plot(np.arange(1, done + 1), np.where(errors > 0, errors, np.nan), label=text, **style)
        style |= {"color": curve.get_color(), "linestyle": "--", "markerfacecolor": "white"}
    ax.set(yscale="log", xlabel="iteration", ylabel="error bound" if exact is None else "largest error")
    whole_ticks(ax.xaxis)
    return _finish_chart(ax, label is not None or exact is not None)


def _finish_chart(ax: Axes, legend: bool) -> Axes:
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        ax.legend(frameon=False)
    return ax
