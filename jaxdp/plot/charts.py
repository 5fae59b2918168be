"""Values, policies and errors against labelled axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.models.space import Space
from jaxdp.numerics.concrete import to_host
from jaxdp.plot.canvas import axes_or_new, colour_map, whole_ticks
from jaxdp.plot.inputs import as_cells, as_coordinates, as_values, extent
from jaxdp.plot.spaces import action_axis, by_axis
from jaxdp.solvers.solution import History, Solution, terminal_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A longer legend would hide the lines.
_LEGEND_LINES = 10
# So few levels look like bands, so each gets its own tick.
_TICKED_LEVELS = 5


def line(
    y: ArrayLike | Solution,
    x: ArrayLike | Space | None = None,
    *,
    actions: Space | None = None,
    choice: str | None = None,
    along: str | None = None,
    at: Mapping[str, Any] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A value, a policy or a set of actions over a line of states, with a line for each level of a second axis.

    Args:
        y: Values `[S]` or a `Solution`, drawn as a curve; integer actions `[S]`, drawn as steps; or booleans
            `[S, A]`, such as `solution.advantage > -1e-6`, drawn as a dot for each action that is True.
        x: The `Space` of the states, or `[S]`, where each state lies. By default, its index.
        actions: The `Space` of the actions. With it, `y` is a policy or a `Solution`, and what that chooses is drawn.
            A policy of probabilities gives its mean choice. A solution's terminal states are left blank.
        choice: Which axis of the actions to draw, if there are several.
        along: Which axis of the states runs to the right. By default, the first.
        at: The value at which to fix each further axis of the states.
        xlabel: The name of the horizontal axis. By default that of the states' axis, or "state".
        ylabel: The name of the vertical axis. By default that of the actions' axis, "value" or "action".
        ax: Where to draw. By default, a new figure.
        **style: For `Axes.plot`. A `label` adds a legend.

    Examples:
        >>> ax = jaxdp.plot.line([3, 2, 0, 0], xlabel="stock", ylabel="order")
        >>> ax = jaxdp.plot.line([0.0, 1.0, 1.0, 3.0], jaxdp.Space(wealth=2, income=[0.5, 1.0]))
    """
    heights, name, discrete = _drawn(y, actions, choice)
    is_set = heights.dtype == bool and heights.ndim == 2
    levels: dict[str, np.ndarray] = {}
    if isinstance(x, Space):
        order, levels = by_axis(np.arange(len(heights)) if is_set else heights, x, at, fewest=1)
        along = along or next(iter(levels))
        if along not in levels:
            raise ValueError(f"along must be one of the free axes {list(levels)}, but is {along!r}.")
        order = np.moveaxis(order, list(levels).index(along), -1)
        places = levels.pop(along)
        series = list((heights[order] if is_set else order).reshape(-1, len(places), *heights.shape[1:] * is_set))
    elif along or at:
        raise ValueError("`along` and `at` name axes, so x must be the Space of the states.")
    elif heights.ndim == 1 or is_set:
        places, series = as_coordinates("x", x, len(heights)), [heights]
    else:
        raise ValueError(
            f"y must have shape [S], or be booleans [S, A], but has shape {heights.shape}. Draw the members "
            "of a batch, or the stages of a horizon, one at a time on the same `ax`."
        )
    ax = axes_or_new(ax)
    for one, own in zip(series, _styles(ax, levels, style), strict=True):
        states, marked = np.nonzero(one) if is_set else (slice(None), one)
        (curve,) = ax.plot(places[states], marked, "." if is_set else "-")
        curve.set(**({"drawstyle": "steps-mid"} if discrete and not is_set else {}) | own)
    if discrete:
        whole_ticks(ax.yaxis)
    if x is None or (along and places.dtype.kind in "iu"):
        whole_ticks(ax.xaxis)
    ax.set_xlabel(_as_text(along or "state") if xlabel is None else xlabel)
    ax.set_ylabel(name if ylabel is None else ylabel)
    return _finish_chart(ax, "label" in style or 1 < len(series) <= _LEGEND_LINES)


def _drawn(y: ArrayLike | Solution, actions: Space | None, choice: str | None) -> tuple[np.ndarray, str, bool]:
    """The numbers to draw, their name, and whether they are whole."""
    numbers = as_values(y)
    if actions is not None:
        chosen, name = action_axis(to_host(y.policy) if isinstance(y, Solution) else numbers, actions, choice)
        ended = terminal_states(y)
        return np.where(ended, np.nan, chosen) if ended.any() else chosen, _as_text(name), chosen.dtype.kind in "biu"
    if choice is not None:
        raise ValueError("`choice` names an axis of the actions, so pass their Space as `actions`.")
    if numbers.dtype.kind in "biu":
        return numbers, "action", True
    return numbers, "bias" if isinstance(y, Solution) and y.gain is not None else "value", False


def _as_text(name: str) -> str:
    """The name of an axis, which matplotlib would take for a formula if it held two dollar signs."""
    return name.replace("$", r"\$")


def _styles(ax: Axes, levels: dict[str, np.ndarray], style: dict[str, Any]) -> list[dict[str, Any]]:
    """The style of each level's line. With too many for a legend, this adds a colour bar."""
    if not levels:
        return [style]
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    ((axis, values),) = levels.items()
    name = _as_text(axis)
    scale = ScalarMappable(Normalize(values[0], values[-1]), colour_map("viridis"))
    if len(values) > _LEGEND_LINES:
        ax.figure.colorbar(scale, ax=ax, label=name)
        return [{"color": scale.to_rgba(x)} | style | ({"label": "_"} if k else {}) for k, x in enumerate(values)]
    prefix = f"{style['label']}, " if "label" in style else ""
    # The end of the colour map is too pale for a line.
    colours = scale.cmap(np.linspace(0, 0.85, len(values)))
    return [{"color": c} | style | {"label": f"{prefix}{name} = {x:.4g}"} for c, x in zip(colours, values, strict=True)]


def plane(
    z: ArrayLike | Solution,
    shape: tuple[int, int] | Space | None = None,
    *,
    actions: Space | None = None,
    choice: str | None = None,
    at: Mapping[str, Any] | None = None,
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
        shape: The `Space` of the states, which gives the axes their names and values, or `(len(y), len(x))`. Not
            needed if `z` has that shape, is square, or `x` and `y` are given.
        actions: As for `line`.
        choice: As for `line`.
        at: As for `line`.
        x: The second coordinate's values. By default, its indices.
        y: The first coordinate's values.
        xlabel: The name of the horizontal axis.
        ylabel: The name of the vertical axis.
        label: The name of the colour bar. By default "value" or "action".
        cmap: The name of a colour map. By default a diverging one if there are both signs.
        ax: Where to draw. By default, a new figure.

    Examples:
        >>> ax = jaxdp.plot.plane([0, -1, 1, 0], (2, 2), label="cars moved")
    """
    cells, name, discrete = _drawn(z, actions, choice)
    if isinstance(shape, Space):
        cells, levels = by_axis(cells, shape, at, fewest=2)
        (up_name, up), (across_name, across) = levels.items()
        x, y = across if x is None else x, up if y is None else y
        shape, xlabel, ylabel = None, xlabel or _as_text(across_name), ylabel or _as_text(up_name)
    elif at:
        raise ValueError("`at` names axes, so `shape` must be the Space of the states.")
    if shape is None and x is not None and y is not None:
        shape = np.size(y), np.size(x)
    cells = as_cells("z", cells, shape)
    across = as_coordinates("x", x, cells.shape[1])
    up = as_coordinates("y", y, cells.shape[0])
    cells = cells.astype(float)
    low, high = extent(cells)
    ax = axes_or_new(ax, (5.6, 4.5))
    from matplotlib.colors import BoundaryNorm, CenteredNorm, ListedColormap, Normalize

    colours = colour_map(cmap or ("RdBu_r" if low < 0 < high else "viridis"))
    norm = CenteredNorm(0, max(-low, high)) if low < 0 < high else Normalize(low, high)
    if low == high:  # The middle colour, not the lowest.
        norm = CenteredNorm(low, 1)
    ticks = None
    if discrete and high - low < 24:
        ticks = np.arange(low, high + 1)
        colours = ListedColormap(colours(norm(ticks)))
        norm = BoundaryNorm(np.arange(low - 0.5, high + 1), len(ticks))
    mesh = ax.pcolormesh(across, up, cells, cmap=colours, norm=norm, shading="nearest", rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, ticks=ticks, label=name if label is None else label).minorticks_off()
    for axis, places in ((ax.xaxis, across), (ax.yaxis, up)):
        if len(places) <= _TICKED_LEVELS and places.dtype.kind in "iuf":
            axis.set_ticks(places, [f"{place:.4g}" for place in places])
        elif places.dtype.kind in "iu":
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

    Examples:
        >>> history = jaxdp.History(jnp.array([[1.0], [1.9]]), jnp.array([2.0, 0.2]))
        >>> ax = jaxdp.plot.convergence(history, exact=[2.0])
    """
    history = solution.history if isinstance(solution, Solution) else solution
    if not isinstance(history, History):
        raise ValueError("There is no history to draw. Pass the result of a solver called with history=100.")
    bound = to_host(history.error_bound, float)
    values = to_host(history.value, float)
    if bound.ndim != 1:
        raise ValueError("This is a batch. Take one member with solution[i].")
    done = len(np.trim_zeros(~np.isnan(bound), "b"))
    series = {"bound": bound[:done]}
    if exact is not None:
        truth = as_coordinates("exact", exact, values.shape[1])
        # A dead end is -inf on both sides.
        errors = np.subtract(values[:done], truth, out=np.zeros_like(values[:done]), where=values[:done] != truth)
        series["true error"] = np.abs(errors).max(1)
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
