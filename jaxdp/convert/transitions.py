"""Models from rows of labelled transitions."""

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdp.models.inputs import SUM_TOLERANCE
from jaxdp.models.ragged import RaggedMDP, from_entries
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.memory import require_indexable, require_memory

_FIELDS = "(state, action, next_state, prob, reward)"


def from_transitions(
    rows: Iterable[Any], *, start: Hashable | Mapping[Any, float] | None = None
) -> tuple[SparseMDP | RaggedMDP, list[Any], list[Any]]:
    """A sparse model from `(state, action, next_state, prob, reward)` rows with any hashable labels.

    A pair that is not listed is unavailable, and a state that is only ever reached is terminal. Rows with the
    same state, action and next state are separate outcomes, each with its own reward.

    Args:
        rows: Any iterable of rows, such as `df.itertuples(index=False)`.
        start: The label of the first state, or a dict from labels to probabilities.

    Returns:
        `(mdp, states, actions)`, where the two lists give the label of each index. Labels are in order of
        first appearance, unless all are numbers, which are sorted.

    Example:
        >>> rows = [("in", "stay", "in", 2 / 3, 4), ("in", "stay", "out", 1 / 3, 4)]
        >>> mdp, states, actions = jaxdp.from_transitions([*rows, ("in", "quit", "out", 1, 10)])
        >>> states, actions, mdp.terminal
        (['in', 'out'], ['stay', 'quit'], Array([False,  True], dtype=bool))
    """
    if hasattr(rows, "columns"):
        raise TypeError(
            f"rows is a {type(rows).__name__}, which iterates over its columns. Put them in the order "
            f"{_FIELDS} and pass its rows: df.itertuples(index=False) in pandas."
        )
    table = [_parse(number, row) for number, row in enumerate(rows)]
    if not table:
        raise ValueError(f"rows is empty. Pass rows {_FIELDS}; an iterator can be read only once.")
    states = _numbering(label for row in table for label in (row[0], row[2]))
    actions = _numbering(row[1] for row in table)
    S, A = len(states), len(actions)
    require_indexable(S, A)
    require_memory(24 * S * A, f"A model of {S:,} states and {A:,} actions", "Let the states share action labels.")
    pair = np.array([states[row[0]] * A + actions[row[1]] for row in table])
    next_state = np.array([states[row[2]] for row in table])
    prob, reward = np.array([row[3:] for row in table]).T

    def total(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(pair, weights, S * A).reshape(S, A)

    listed, mass = total(None) > 0, total(prob)
    available = listed & (total((reward == -np.inf) & (prob > 0)) == 0)
    terminal = ~listed.any(1)
    for s, a in np.argwhere(available & (np.abs(mass - 1) > SUM_TOLERANCE))[:1]:
        raise ValueError(
            f"The probabilities of state {list(states)[s]!r}, action {list(actions)[a]!r} sum to "
            f"{mass[s, a]:.6g}, not 1. Look for a missing or repeated row, or divide counts by their sum."
        )
    for s in np.flatnonzero(~terminal & ~available.any(1))[:1]:
        raise ValueError(
            f"State {list(states)[s]!r} has no available action: each has a reward of -inf. Give it one, or "
            "leave out its rows to make it terminal."
        )
    first = None if start is None else _start(start, states)
    mdp = from_entries((S, A), pair, next_state, prob, reward, mask=listed, terminal=terminal, start=first)
    return mdp, list(states), list(actions)


def _parse(number: int, row: Any) -> tuple[Any, Any, Any, float, float]:
    """One row, checked."""

    def fault(text: str) -> ValueError:
        return ValueError(f"Row {number}, {row!r}, {text}")

    if isinstance(row, str | bytes | Mapping) or not isinstance(row, Iterable):
        raise fault(f"is a {type(row).__name__}. Each row must be a sequence {_FIELDS}.")
    fields = tuple(row)
    if len(fields) != 5:
        remedy = " From pandas, pass df.itertuples(index=False)." if len(fields) in (2, 6) else ""
        raise fault(f"has {len(fields)} fields, not the 5 of {_FIELDS}.{remedy}")
    for name, label in zip(("state", "action", "next_state"), fields, strict=False):
        try:
            hash(label)
        except TypeError:
            raise fault(f"has a {name} that is not hashable. Use a tuple, a string or a number.") from None
        if _is_missing(label):
            raise fault(f"has a missing {name} (NaN). Give it a label, such as 'end' for a terminal state.")
    for name, x in zip(("prob", "reward"), fields[3:], strict=True):
        if isinstance(x, str | bytes):
            raise fault(
                f"has the string {x!r} as its {name}. Convert it with float(), drop any header row, and "
                f"check that the order is {_FIELDS}."
            )
    try:
        prob, reward = map(float, fields[3:])
    except (TypeError, ValueError):
        raise fault(f"must end with two numbers: the order is {_FIELDS}.") from None
    if not 0 <= prob < math.inf:
        raise fault(f"has the probability {prob}. It must lie in [0, 1]; the order is {_FIELDS}.")
    if prob > 0 and not reward < math.inf:
        raise fault(f"has the reward {reward}. It must be finite, or -inf for an unavailable action.")
    return fields[0], fields[1], fields[2], prob, reward


def _is_missing(label: Any) -> bool:
    """Whether a label is or holds a NaN, which would make a new state each time it appears."""
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    try:
        return bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True


def _numbering(labels: Iterable[Any]) -> dict[Any, int]:
    distinct = list(dict.fromkeys(labels))
    # Sorted, the labels 0 to n - 1 are their own indices, as anyone who uses them expects.
    if all(isinstance(label, numbers.Real) for label in distinct):
        distinct.sort()
    return {label: index for index, label in enumerate(distinct)}


def _start(start: Any, states: dict[Any, int]) -> np.ndarray:
    if not isinstance(start, Mapping | Hashable):
        raise TypeError(f"start must be a state's label or a dict of probabilities, but is {start!r}.")
    distribution = np.zeros(len(states))
    for label, prob in (start if isinstance(start, Mapping) else {start: 1}).items():
        if label not in states:
            raise ValueError(f"start names the state {label!r}, which is in no row.")
        distribution[states[label]] = prob
    return distribution
