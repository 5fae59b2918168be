"""Models from rows of labelled transitions."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdp.convert import cells, labels
from jaxdp.convert.entries import from_entries, require_pairs
from jaxdp.convert.rows import Transitions, read
from jaxdp.models.inputs import WEIGHTS_TOLERANCE, row_remedy, row_tolerance
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP

# How far from 1 probabilities that were typed with two decimals may sum.
_TYPED_ROUNDING = 0.05
# A longer list of states would bury the remedy that follows it.
_MOST_NAMED = 20


def from_transitions(
    rows: Iterable[Any],
    *,
    columns: Mapping[str, Any] | None = None,
    normalize: bool = False,
    terminal: Iterable[Any] | None = None,
    start: Hashable | Mapping[Any, float] | None = None,
) -> tuple[SparseMDP | RaggedMDP, list[Any], list[Any]]:
    """A sparse model from a table of `(state, action, next_state, prob, reward)` with any hashable labels.

    A pair that is not listed is unavailable. Rows with the same state, action and next state are separate outcomes,
    each with its own reward. Labels that differ only as a number and its text, by surrounding spaces or by float
    rounding are one label.

    Args:
        rows: A DataFrame, a record array, or any iterable of dicts, named tuples or plain tuples. Columns are
            found by their names, in any usual spelling, and else tuples are taken in the order above. A number
            may be text, such as `"1/3"` or `"50%"`.
        columns: A dict from any of `state`, `action`, `next_state`, `prob` and `reward` to the table's names.
        normalize: Whether to divide each pair's weights, such as counts or percentages, by their sum.
        terminal: The labels of all the states that end the episode. Their own rows are ignored, and every other
            state must have some.
        start: The label of the first state, or a dict from labels to probabilities.

    Returns:
        `(mdp, states, actions)`, where the two lists give the label of each index. Labels are in order of
        first appearance, unless all are numbers, which are sorted.

    Raises:
        ValueError: If the table is faulty or could mean two things. The message gives the labels and a remedy.

    Examples:
        >>> rows = [("in", "stay", "in", 2 / 3, 4), ("in", "stay", "out", 1 / 3, 4)]
        >>> mdp, states, actions = jaxdp.from_transitions([*rows, ("in", "quit", "out", 1, 10)], terminal=["out"])
        >>> states, actions, mdp.terminal
        (['in', 'out'], ['stay', 'quit'], Array([False,  True], dtype=bool))
    """
    table = read(rows, columns)
    first = _start_weights(start)
    last = _terminal_labels([] if terminal is None else terminal)
    actions = labels.number(table.action, table.action, table.state, table.prob)
    action = actions.of(table.action)
    in_order = itertools.chain.from_iterable(zip(table.state, table.next_state, strict=True))
    states = labels.number(in_order, table.state, action, table.prob, last)
    S, A = len(states.labels), len(actions.labels)
    require_pairs(S, A, "Let the states share action labels.")
    state, next_state = states.of(table.state), states.of(table.next_state)
    pair = state * A + action

    def named(row: int) -> str:
        return f"state {states.labels[state[row]]!r}, action {actions.labels[action[row]]!r}"

    ends = _stated_ends(states, last, np.bincount(state, minlength=S) == 0)
    goes_on = np.bincount(state, ~ends[next_state] & (table.prob > 0), S) > 0
    for row in np.flatnonzero((ends & ~goes_on)[state] & (table.prob > 0) & (table.reward != 0))[:1]:
        raise ValueError(
            f"The reward of {table.reward[row]:g} for {named(row)} would never be paid, since that state is in "
            "`terminal`, so worth 0. If it is paid once, let the state move to an added end state, and list that one."
        )
    for row in np.flatnonzero(table.done & ~ends[next_state] & ~ends[state] & (table.prob > 0))[:1]:
        raise ValueError(
            f"A step from {named(row)} is flagged as ending the episode, but {states.labels[next_state[row]]!r}, to "
            "which it leads, has rows of its own. Lead such steps to an end state, or, if every step into it "
            "ends the episode, list it in `terminal`."
        )

    # Sums run over the pairs that are listed, which may be few among all.
    pairs, of_row = np.unique(pair, return_inverse=True)
    mass = np.bincount(of_row, table.prob)[of_row]
    available = (np.bincount(of_row, table.reward == -np.inf) == 0)[of_row]
    live = available & ~ends[state]
    off = live & (np.abs(mass - 1) > row_tolerance(int(np.bincount(of_row).max())))
    if off.any() and (column := _column_of_models(table, of_row, live, normalize)) is not None:
        raise ValueError(
            f"The further column {column!r} splits the rows into several whole distributions. If it tells several "
            "models apart, pass one model's rows at a time. If they are all outcomes of one model, drop that column."
        )
    for row in np.flatnonzero(live & ~((mass > 0) & (mass < np.inf)) if normalize else off)[:1]:
        remedy = "Look for a missing or repeated row, or a typo. " + row_remedy(mass[row], "pass normalize=True")
        remedy = remedy if mass[row] else "If the action is unavailable, leave out its rows."
        raise ValueError(f"The probabilities of {named(row)} sum to {mass[row]:.7g}, not 1. {remedy}")
    for s in np.flatnonzero(~ends & (np.bincount(state, available, S) == 0))[:1]:
        raise ValueError(
            f"State {states.labels[s]!r} has no available action: each has a reward of -inf. Give it one. List it "
            "in `terminal` only if the episode ends there and it is worth 0."
        )
    mask = np.zeros((S, A), bool)
    mask.flat[pairs] = True
    prob = table.prob / np.where(mass > 0, mass, 1)
    distribution = None if start is None else np.bincount(states.find("start", first), list(first.values()), S)
    mdp = from_entries((S, A), pair, next_state, prob, table.reward, mask=mask, terminal=ends, start=distribution)
    return mdp, states.labels, actions.labels


def _column_of_models(table: Transitions, pair: np.ndarray, live: np.ndarray, normalize: bool) -> Any:
    """The name of a further column that splits a pair into two parts which each sum to 1 or more, or None.

    To `normalize` is to ask for counts to be pooled, so then all parts must be distributions, and no single steps.
    """
    if normalize and (table.prob % 1 == 0).all():
        return None
    for name, column in table.further.items():
        values, code = np.unique(list(map(str, column)), return_inverse=True)
        parts, part = np.unique((pair * len(values) + code)[live], return_inverse=True)
        excess = np.bincount(part, table.prob[live]) - 1
        whole = (np.abs(excess) if normalize else -excess) <= _TYPED_ROUNDING
        splits = np.bincount(parts[whole] // len(values)).max(initial=0) > 1 and (whole.all() or not normalize)
        if splits and len(values) <= np.bincount(pair).max():  # An index or a note has more values than that.
            return name
    return None


def _start_weights(start: Any) -> dict[Any, float]:
    if start is None:
        return {}
    is_label = isinstance(start, Hashable) and not isinstance(start, Mapping)
    if not is_label and not hasattr(start, "items"):
        raise TypeError(f"start must be a state's label or a dict of probabilities, but is {start!r}.")
    weights: dict[Any, float] = {}
    for label, cell in [(start, 1)] if is_label else start.items():
        weight = cells.number(cell)
        if weight is None or not weight >= 0:
            raise ValueError(f"start gives the state {label!r} the probability {cell!r}. It must lie in [0, 1].")
        weights[label] = weights.get(label, 0) + weight
    total = sum(weights.values())
    if abs(total - 1) > WEIGHTS_TOLERANCE * (1 + 1e-9):  # The slack lets in .3333 three times.
        raise ValueError(f"The probabilities in start sum to {total:.6g}, not 1. Divide them by their sum.")
    return {label: weight / total for label, weight in weights.items()}


def _terminal_labels(terminal: Any) -> list[Any]:
    if isinstance(terminal, Iterable) and not isinstance(terminal, str | bytes | Mapping):
        listed = terminal.tolist() if hasattr(terminal, "tolist") else list(terminal)
        if all(isinstance(label, Hashable) for label in listed):
            return listed
    raise TypeError(f"terminal must be a list of labels, such as ['end'], but is {terminal!r}.")


def _stated_ends(states: labels.Numbering, listed: list[Any], without_rows: np.ndarray) -> np.ndarray:
    """Which states `terminal` names. It must name all that have no rows."""

    def has_flags(items: list[Any]) -> bool:
        return any(isinstance(item, bool | np.bool_) for item in items)

    if has_flags(listed) and not has_flags(states.labels):  # They would pass for the labels 0 and 1.
        raise TypeError("terminal must list the labels of the terminal states here, not True or False for each.")
    ends = np.zeros(len(without_rows), bool)
    ends[states.find("terminal", listed)] = True
    if unlisted := [states.labels[s] for s in np.flatnonzero(without_rows & ~ends)]:
        raise ValueError(
            f"State {unlisted[0]!r} is reached, but has no rows. Such states, {len(unlisted):,} in all: "
            f"{unlisted[:_MOST_NAMED]}. Check their spelling, and pass those that end the episode as terminal=[...]."
        )
    return ends
