"""Numbering the states and actions of a table, in which a number may be text, and text may have spaces around it."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdp.convert import cells
from jaxdp.models.inputs import WEIGHTS_TOLERANCE

# Relative distances that count as rounding: a few hundred float64 operations, or a spreadsheet's 15 digits,
# and a few float32 operations.
_DOUBLE = 1e-13
_SINGLE = 4 * 2.0**-23
# What is left of a sum that should be 0 is under this, and under this share of the next label's size.
_RESIDUE = 1e-12
_RESIDUE_SHARE = 1e-10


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
        key = _identities([*self.indices, *wanted])
        spellings = _groups(self.indices, key)
        found = []
        for label in wanted:
            matches = {self.indices[own] for own in ([label] if label in self.indices else spellings[key[label]])}
            if len(matches) != 1:
                raise ValueError(
                    f"{argument} names the state {label!r}, which is in no row. The first states are {self.labels[:8]}."
                )
            found.append(matches.pop())
        return found


def number(
    labels: Iterable[Any], own: Sequence[Any], partners: Iterable[Any], prob: np.ndarray, terminal: Collection[Any] = ()
) -> Numbering:
    """Numbers states or actions, and joins the spellings of each.

    Args:
        labels: All that occur, in order.
        own: Each row's state, or its action.
        partners: Each row's action, or its state.
        prob: Each row's probability.
        terminal: Labels that stay apart from any with rows, if they have none themselves.
    """
    key = _identities(dict.fromkeys(labels))
    exact = _told_apart(key, zip(own, partners, prob, strict=True))
    if exact:
        key = {label: label for label in key}
    with_rows = set(own)
    live = {key[label] for label in with_rows}
    key |= {label: object() for label in terminal if label in key and label not in with_rows and key[label] in live}

    def best(group: list[Any]) -> Any:
        """A number before its text, and then the shortest."""
        label = group[0] if len(group) == 1 else min(group, key=lambda x: (isinstance(x, str), len(str(x))))
        bare = cells.stripped(label) if isinstance(label, str) and not exact else label
        # Spaces stay if they are all there is, or all that tells this label from another.
        return label if bare is label or not bare or bare in key else bare

    groups = [(best(group), group) for group in _groups(key, key).values()]
    # Sorted, the labels 0 to n - 1 are their own indices, as anyone who uses them expects.
    if all(isinstance(label, numbers.Real) for label, _ in groups):
        groups.sort(key=lambda item: item[0])
    return Numbering([label for label, _ in groups], {x: at for at, (_, group) in enumerate(groups) for x in group})


def _told_apart(key: dict[Any, Hashable], rows: Iterable[tuple[Any, Any, float]]) -> bool:
    """Whether two spellings each have a whole distribution for the same partner, as boards with blanks may."""
    if len(set(key.values())) == len(key):
        return False
    mass: dict[tuple, float] = defaultdict(float)
    for label, partner, weight in rows:
        mass[label, partner] += weight
    whole = [(key[label], partner) for (label, partner), total in mass.items() if abs(total - 1) <= WEIGHTS_TOLERANCE]
    return len(set(whole)) < len(whole)


def _groups(labels: Iterable[Any], key: dict[Any, Hashable]) -> dict[Hashable, list[Any]]:
    groups = defaultdict(list)
    for label in labels:
        groups[key[label]].append(label)
    return groups


def _identities(labels: Iterable[Any]) -> dict[Any, Hashable]:
    """A key for each label, shared by those that differ only as a number and its text, by spaces or by rounding."""
    labels = list(labels)
    parts = list(_parts(labels))
    real = {part for part in parts if isinstance(part, numbers.Real)}
    truth = {str(part).casefold(): part for part in parts if isinstance(part, bool | np.bool_)}
    value = {text: _value(text, real, truth) for text in parts if isinstance(text, str)}
    rounded = _rounded(real | {x for x in value.values() if isinstance(x, numbers.Real)})

    def key(label: Any) -> Hashable:
        if isinstance(label, tuple):
            return tuple(map(key, label))
        label = value[label] if isinstance(label, str) else label
        return rounded.get(label, label)

    return {label: key(label) for label in labels}


def _parts(labels: Iterable[Any]) -> Iterable[Any]:
    for label in labels:
        yield from _parts(label) if isinstance(label, tuple) else [label]


def _value(label: str, real: set[Any], truth: dict[str, Any]) -> Any:
    """The number that a label is the text of, or else that text."""
    text = cells.stripped(label)
    number = cells.numeral(text)
    if number is not None and str(number) == text:
        return number
    # Other spellings, such as 01, 1.10 or 0,5, are numbers only where pandas read them so in another column.
    for reading in (text, text.replace(",", "."), text.replace(",", "")) if real else ():
        if (number := cells.numeral(reading)) in real:
            return number
    return truth.get(text.casefold(), text)


def _rounded(values: set[Any]) -> dict[Any, Any]:
    """Maps each number that is within rounding of another to the one that stands for both."""
    if all(isinstance(x, numbers.Integral) for x in values):
        return {}
    # Beyond 2**53 every float is whole, and whole numbers are taken as exact.
    ordered = sorted((x for x in values if abs(x) < 2**53), key=float)
    sizes = sorted(abs(float(x)) for x in ordered)
    tiny = (x for x, above in itertools.pairwise(sizes) if x < min(_RESIDUE, _RESIDUE_SHARE * above))
    residue = max(tiny, default=0.0)
    same = {x: 0 for x in ordered if abs(x) <= residue}
    for low, high in itertools.pairwise(ordered):
        x, y = float(low), float(high)
        tolerance = _SINGLE if _is_single(x) or _is_single(y) else _DOUBLE
        if y - x <= tolerance * max(-x, y) and not (x != y and x.is_integer() and y.is_integer()):
            same.setdefault(high, same.get(low, low))
    return same


def _is_single(x: float) -> bool:
    """Whether a number was rounded to float32: it fits in 24 bits, and needs more than a short fraction's 16."""
    mantissa = math.frexp(x)[0]
    return (mantissa * 2**24).is_integer() and not (mantissa * 2**16).is_integer() and not x.is_integer()
