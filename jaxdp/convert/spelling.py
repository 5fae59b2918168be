"""When two labels are spellings of one, and when they only look alike."""

import datetime
import itertools
import math
import numbers
import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from jaxdp.convert import cells

# Relative distances that count as rounding: a few hundred float64 operations, or a spreadsheet's 15 digits,
# and a few float32 operations.
_DOUBLE = 1e-13
_SINGLE = 4 * 2.0**-23
# What is left of a sum that should be 0 is under this, and under this share of the next label's size.
_RESIDUE = 1e-12
_RESIDUE_SHARE = 1e-10


def identities(labels: Iterable[Any]) -> dict[Any, Hashable]:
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


def likeness(identity: Any) -> Hashable:
    """A looser key, which ignores case, spacing, quotes or a full stop, and takes a tuple or date as text."""
    if not isinstance(identity, str | tuple | datetime.date):
        return identity
    text = " ".join(unicodedata.normalize("NFKC", str(identity)).casefold().split()).strip('"').replace(", ", ",")
    text = re.sub(r"^([^.]+)\.$", r"\1", text).removesuffix(" 00:00:00")
    # Leading zeros are the point of a label such as 001.
    number = None if re.match(r"0\d", text) else cells.numeral(text)
    return text if number is None else number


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
