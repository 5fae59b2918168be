"""Numbering the states and actions of a table, whose labels may be spelled in more than one way."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdp.convert import cells
from jaxdp.convert.rows import Transitions
from jaxdp.convert.spelling import identities, likeness
from jaxdp.models.inputs import SUM_TOLERANCE


class Numbering(NamedTuple):
    labels: list[Any]
    """The label of each index."""
    indices: dict[Any, int]
    """The index of each spelling."""

    def of(self, column: Sequence[Any]) -> np.ndarray:
        return np.fromiter(map(self.indices.__getitem__, column), np.int64, len(column))

    def find(self, argument: str, wanted: Collection[Any]) -> list[int]:
        """The indices of the states that an argument names, in any of their spellings."""
        if all(label in self.indices for label in wanted):
            return [self.indices[label] for label in wanted]
        key = identities([*self.indices, *wanted])
        spellings = _groups(self.indices, key.__getitem__)
        found = []
        for label in wanted:
            matches = {self.indices[own] for own in ([label] if label in self.indices else spellings[key[label]])}
            if len(matches) != 1:
                alike = [own for own in self.labels if likeness(key.get(own, own)) == likeness(key[label])]
                hint = f"The table has {_listed(alike)}." if alike else f"The first states are {self.labels[:8]}."
                raise ValueError(f"{argument} names the state {label!r}, which is in no row. {hint}")
            found.append(matches.pop())
        return found


def number_actions(table: Transitions) -> Numbering:
    """Numbers the actions. Two spellings are two actions only if some state has all the outcomes of both."""
    spellings = list(dict.fromkeys(table.action))
    key = identities(spellings)
    alike = _several(spellings, lambda label: likeness(key[label]))
    mass = _masses(alike, table.action, table.state, table.prob)
    exact = any(_both_whole(group, mass) for group in _several(spellings, key.__getitem__))
    for group in alike:
        if len({key[label] for label in group}) > 1 and not _both_whole(group, mass):
            for state, labels in _groups(((s, x) for x in group for s in mass[x]), lambda pair: pair[0]).items():
                if len({key[label] for _, label in labels}) > 1:
                    raise ValueError(
                        f"State {state!r} has the actions {_listed(label for _, label in labels)}, which look alike. "
                        "If they are one action, spell them the same. If not, rename one."
                    )
    return _numbering(spellings, {label: label for label in spellings} if exact else key, exact)


def number_states(
    table: Transitions, actions: Numbering, terminal: Collection[Any], start: Collection[Any]
) -> Numbering:
    """Numbers the states. Two spellings are two states only if both have all the outcomes of some action."""
    spellings = list(dict.fromkeys(label for pair in zip(table.state, table.next_state, strict=True) for label in pair))
    key, with_rows = identities(spellings), set(table.state)
    # A label that has no rows and is named as terminal is what it says, whatever it looks like.
    stated = {label for label in terminal if label in key} - with_rows
    alike = _several((label for label in spellings if label not in stated), lambda label: likeness(key[label]))
    mass = _masses(alike, table.state, actions.of(table.action) if alike else (), table.prob)
    # A table that tells two spellings apart on purpose, as of a board with blanks, has none of its labels merged.
    exact = any(_both_whole(same, mass) for group in alike for same in _several(group, key.__getitem__))
    if exact:
        key = {label: label for label in spellings}
    live = {key[label] for label in with_rows}
    key |= {label: object() for label in stated if key[label] in live}
    entered = {key[label] for label in (*set(table.next_state), *start) if label in key}
    for group in alike:
        states = {key[label]: label for label in reversed(group)}
        going = [label for identity, label in states.items() if identity in live]
        ending = [label for identity, label in states.items() if identity not in live]
        if going and ending:
            raise ValueError(
                f"The state {ending[0]!r} is reached but has no rows, and {going[0]!r}, which looks like it, has. "
                f"If they are one state, spell them the same, letter case included. If {ending[0]!r} "
                "ends the episode, list it in `terminal`."
            )
        unreached = [label for label in going if key[label] not in entered]
        if len(going) > 1 and unreached and not exact and not _both_whole(group, mass):
            raise ValueError(
                f"The states {_listed(going)} look alike, and nothing leads to {unreached[0]!r}. If they are one "
                "state, spell them the same. If not, rename one, or name it in `start`."
            )
    return _numbering(spellings, key, exact)


def _numbering(spellings: list[Any], key: dict[Any, Hashable], exact: bool) -> Numbering:
    """Gives each group of spellings one label: a number before its text, and then the shortest."""

    def best(group: list[Any]) -> Any:
        label = group[0] if len(group) == 1 else min(group, key=lambda x: (isinstance(x, str), len(str(x))))
        bare = cells.stripped(label) if isinstance(label, str) and not exact else label
        # Spaces stay if they are all there is, or all that tells this label from another.
        return label if bare is label or not bare or bare in key else bare

    groups = [(best(group), group) for group in _groups(spellings, key.__getitem__).values()]
    # Sorted, the labels 0 to n - 1 are their own indices, as anyone who uses them expects.
    if all(isinstance(label, numbers.Real) for label, _ in groups):
        groups.sort(key=lambda item: item[0])
    return Numbering([label for label, _ in groups], {own: at for at, (_, group) in enumerate(groups) for own in group})


def _masses(alike: list[list[Any]], own: Sequence[Any], other: Any, prob: np.ndarray) -> dict[Any, dict[Any, float]]:
    """For each label that looks like another, the sum of its rows for each label in the other column."""
    mass: dict[Any, dict[Any, float]] = {label: defaultdict(float) for group in alike for label in group}
    for label, partner, weight in zip(own, other, prob, strict=True) if mass else ():
        if label in mass:
            mass[label][partner] += weight
    return mass


def _both_whole(group: list[Any], mass: dict[Any, dict[Any, float]]) -> bool:
    """Whether two of these labels each have a whole distribution for the same partner, and so cannot be one."""
    whole = [partner for label in group for partner, total in mass[label].items() if abs(total - 1) <= SUM_TOLERANCE]
    return len(set(whole)) < len(whole)


def _groups(labels: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Hashable, list[Any]]:
    groups = defaultdict(list)
    for label in labels:
        groups[key(label)].append(label)
    return groups


def _several(labels: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    return [group for group in _groups(labels, key).values() if len(group) > 1]


def _listed(labels: Iterable[Any]) -> str:
    return " and ".join(map(repr, labels))
