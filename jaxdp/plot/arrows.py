"""A policy, or every best action, as arrows on a grid."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.numerics.concrete import to_host
from jaxdp.plot.inputs import extent
from jaxdp.solvers.solution import Solution, terminal_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COMPASS = {"N": (-1, 0), "E": (0, 1), "S": (1, 0), "W": (0, -1)}


def as_step(move: str | tuple[int, int]) -> Any:
    if not isinstance(move, str):
        return move
    if not set(move) <= _COMPASS.keys():
        raise ValueError(f"moves holds {move!r}. Use compass points such as 'N' and 'SE', or (down, right).")
    return np.sum([(0, 0), *(_COMPASS[point] for point in move)], axis=0)


def arrow_lengths(value: Any, q: Any, policy: Any, tol: float | None, n_cells: int, n_moves: int) -> np.ndarray | None:
    """A length from 0 to 1 for each cell and action, or None if there is no policy to show."""
    if q is not None and policy is not None:
        raise ValueError("Pass q or policy, not both.")
    solved = isinstance(value, Solution) and q is None
    if solved:
        q = to_host(value.value)[:, None] + to_host(value.advantage)
        policy = value.policy if policy is None and value.policy.ndim == 2 else policy
    if q is None and policy is None:
        return None
    table = to_host(q if policy is None else policy)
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
            rounding = np.finfo(np.result_type(table, np.float32)).eps * max(map(abs, extent(table.max(1))))
            tol = 2 * rounding + 2 * float(value.error_bound) if solved else 16 * rounding
        table = to_host(value.advantage) if solved else table
        lengths = (np.isfinite(table) & (table >= table.max(1, keepdims=True) - tol)).astype(float)
    if q is not None:
        lengths = np.where((to_host(q) == 0).all(1, keepdims=True), 0, lengths)
    return np.where(terminal_states(value).reshape(-1, 1)[:n_cells], 0, lengths[:n_cells])


def draw_arrows(ax: Axes, lengths: np.ndarray, steps: np.ndarray, ink: np.ndarray, gap: float) -> None:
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
