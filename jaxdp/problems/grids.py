"""A gridworld from a text map."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.concrete import is_traced
from jaxdp.problems.building import arrays_for, as_dense, as_sparse, real, require_room, require_table

# (row, column) steps of N, E, S, W, then NE, SE, SW, NW.
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1), (-1, 1), (1, 1), (1, -1), (-1, -1))

Links = Mapping[str, tuple[str, ArrayLike]]


def grid(
    text_map: str | Sequence[str],
    *,
    step_reward: ArrayLike = 0.0,
    bump_reward: ArrayLike = 0.0,
    rewards: Mapping[str, ArrayLike] | None = None,
    goals: str | None = None,
    slip: ArrayLike | None = None,
    wind: Sequence[int] | None = None,
    jumps: Links | None = None,
    traps: Links | None = None,
    kings_moves: bool = False,
    sparse: bool = False,
) -> MDP | SparseMDP:
    """A gridworld from a text map. State `row * n_columns + column` is a cell; the actions are N, E, S, W.

    Args:
        text_map: Lines of one character a cell, as one string or a list. Spaces are ignored. `#` is a wall,
            which keeps its state number as a terminal state that is never entered. Episodes start at an `S`,
            chosen uniformly. Any other character is open floor, and a label for the arguments below.
        step_reward: Paid for every step.
        bump_reward: Added when a wall or the edge blocks the move, which then stays put.
        rewards: `{label: reward}`, added for each step that ends on such a cell.
        goals: The labels of the terminal cells. The default is `G`, if the map has one.
        slip: The probability that a move turns by a right angle, half to each side.
        wind: For each column, how many cells a move out of it is pushed up (down, if negative).
            A wall stops it.
        jumps: `{label: (target, reward)}`. Every action taken in such a cell leads to the one cell labelled
            `target`, and pays `reward` in place of everything above.
        traps: The same for a step into such a cell, which goes straight on to `target`.
        kings_moves: Whether to add NE, SE, SW and NW as actions 4 to 7.
        sparse: Whether to return a `SparseMDP`, which suits maps of more than about a thousand cells.

    Examples:
        >>> maze = jaxdp.problems.grid(["S#G", "..."], step_reward=-1)
        >>> jaxdp.solve(maze, 1.0).value.reshape(2, 3).round() + 0
        Array([[-4.,  0.,  0.],
               [-3., -2., -1.]], dtype=float32)
    """
    rows = _parse(text_map)
    S, A = len(rows) * len(rows[0]), 8 if kings_moves else 4
    K = 1 if slip is None else 3
    if sparse:
        require_room(S, A, 3 * K, floats=6, other=60 if slip is None else 190, remedy="Use a smaller map.")
    else:
        require_table(S, A, K, by_outcome=slip is not None, remedy="Pass sparse=True.")
    cells = np.array([list(row) for row in rows])
    labels = cells.ravel()
    next_state, bumped = destinations(cells == "#", A, slip is not None, _wind(wind, cells.shape[1]))

    reward = real("step_reward", step_reward) + real("bump_reward", bump_reward) * bumped
    for label, amount in (rewards or {}).items():
        entered = _find(labels, label, "rewards")[next_state]
        reward = reward + real(f"rewards[{label!r}]", amount) * entered
    # Both kinds of link look at the original moves, so that links never chain. A jump overrides a trap.
    landing, leaving = next_state, np.arange(S)[:, None, None]
    for name, links, cell in (("traps", traps, landing), ("jumps", jumps, leaving)):
        for label, link in (links or {}).items():
            taken = _find(labels, label, name)[cell]
            target, amount = _link(labels, link, f"{name}[{label!r}]")
            next_state = np.where(taken, target, next_state)
            reward = arrays_for(amount, reward).where(taken, amount, reward)

    terminal = labels == "#"
    for label in "G" * ("G" in labels) if goals is None else goals:
        terminal |= _find(labels, label, "goals")
    starts = labels == "S"
    return (as_sparse if sparse else as_dense)(
        next_state,
        np.ones(1) if slip is None else slip_probabilities(slip),
        reward[..., 0] if slip is None else reward,
        terminal=terminal if terminal.any() else None,
        start=starts / starts.sum() if starts.any() else None,
    )


def slip_probabilities(slip: ArrayLike) -> Any:
    """The chances of going ahead, left and right."""
    chance = real("slip", slip, 0, 1)
    return arrays_for(chance).stack([1 - chance, chance / 2, chance / 2])


def destinations(wall: np.ndarray, n_actions: int, slippery: bool, wind: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The successors `[S, A, K]`, and whether each move is blocked. K runs over ahead, left and right."""
    height, width = wall.shape
    here = np.arange(wall.size, dtype=np.int32)
    row, column = np.divmod(here, width)
    push = wind[column]

    def cell(r: np.ndarray, c: np.ndarray) -> np.ndarray:
        return r.clip(0, height - 1) * width + c.clip(0, width - 1)

    def move(down: int, right: int) -> tuple[np.ndarray, np.ndarray]:
        r, c = row + down, column + right
        blocked = wall.ravel()[cell(r, c)]
        bumped = blocked | (r < 0) | (r >= height) | (c < 0) | (c >= width)
        # The row is clamped only at the end, so a move into the edge and a wind away from it cancel.
        r, c = np.where(blocked, row, r), np.where(blocked, column, c)
        for gust in range(min(np.abs(wind).max(), height + 1)):
            pushed = r - np.sign(push) * (np.abs(push) > gust)
            r = np.where(wall.ravel()[cell(pushed, c)], r, pushed)
        return cell(r, c).astype(np.int32), bumped

    ends, bumps = zip(*(move(*step) for step in _MOVES[:n_actions]), strict=True)
    action = np.arange(n_actions)[:, None]
    turned = action // 4 * 4 + (action + np.array([[0, -1, 1] if slippery else [0]])) % 4
    return np.stack(ends, 1).take(turned, axis=1), np.stack(bumps, 1).take(turned, axis=1)


def _parse(text_map: str | Sequence[str]) -> list[str]:
    lines = text_map.splitlines() if isinstance(text_map, str) else text_map
    if not hasattr(lines, "__len__") or not all(isinstance(line, str) for line in lines):
        raise ValueError("text_map must be a string, or a list with one string for each row.")
    rows = ["".join(line.split()) for line in lines if line.strip()]
    if not rows:
        raise ValueError("text_map is empty. Draw one character for each cell, such as 'S.#G'.")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"Row {number} of the map, {row!r}, has {len(row)} cells, but row 0 has {len(rows[0])}. "
                "Spaces are ignored: draw open floor as '.' and walls as '#'."
            )
    return rows


def _find(labels: np.ndarray, label: str, name: str) -> np.ndarray:
    if label == "#":
        raise ValueError(f"{name} names '#', but walls are never entered. To charge for them, use bump_reward.")
    if not isinstance(label, str) or label not in labels:
        known = "".join(np.unique(labels))
        raise ValueError(f"{name} names {label!r}, which is not on the map. Its characters are {known!r}.")
    return labels == label


def _link(labels: np.ndarray, link: Any, name: str) -> tuple[int, Any]:
    if not isinstance(link, tuple | list) or len(link) != 2:
        raise ValueError(f"{name} must be a pair (target, reward), but is {link!r}.")
    (found,) = np.nonzero(_find(labels, link[0], name))
    if len(found) > 1:
        raise ValueError(f"{name} must lead to one cell, but {len(found)} are labelled {link[0]!r}.")
    return int(found[0]), real(f"The reward of {name}", link[1])


def _wind(wind: Sequence[int] | None, n_columns: int) -> np.ndarray:
    if wind is None:
        return np.zeros(n_columns, int)
    if is_traced(wind):
        raise ValueError("wind moves by whole cells, so it cannot be traced. Make it a static argument.")
    cells = np.asarray(inputs.as_array("wind", wind))
    if cells.shape != (n_columns,) or cells.dtype.kind not in "iu":
        raise ValueError(f"wind must hold one integer for each of the {n_columns} columns, but is {wind!r}.")
    return cells.astype(int)
