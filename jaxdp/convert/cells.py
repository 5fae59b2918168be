"""What one cell of a table holds: nothing, or a number as people write it."""

import math
from typing import Any

import numpy as np

# `str.strip` leaves these two, the byte-order mark and the zero-width space, which pasted text often has.
_INVISIBLE = {0xFEFF: None, 0x200B: None}


def stripped(text: str) -> str:
    """Text without what cannot be seen around it."""
    return text.translate(_INVISIBLE).strip()


def is_nan(cell: Any) -> bool:
    """Whether a cell is or holds a value that stands for none, and so does not equal itself."""
    if isinstance(cell, tuple):
        return any(map(is_nan, cell))
    try:
        return cell is np.ma.masked or bool(cell != cell)
    except TypeError:  # pandas.NA has no truth value.
        return True
    except ValueError:  # Nor has an array.
        return False


def is_empty(cell: Any) -> bool:
    """Whether a cell is one of the things that readers of files give for an empty one."""
    return not stripped(cell) if isinstance(cell, str) else cell is None or is_nan(cell)


def numeral(text: str) -> int | float | None:
    """The number that text spells, or None. An integer keeps all its digits."""
    if "_" in text:  # Python would read the label 1_2 as 12.
        return None
    try:
        value = float(text)
        return None if math.isnan(value) else int(text) if text.lstrip("+-").isdigit() else value
    except ValueError:
        return None


def number(cell: Any) -> float | None:
    """A cell as a number, NaN if it is empty, or None if it is neither. Text may be `1/3` or `50%`."""
    if is_empty(cell):
        return math.nan
    try:
        if not isinstance(cell, str):
            return None if isinstance(cell, complex | np.complexfloating) else float(cell)
        text = stripped(cell).replace("\N{MINUS SIGN}", "-")
        if text.endswith("%"):
            # pandas applies `decimal=","` only to plain numbers, and a percentage has no thousands.
            top, bottom = text[:-1].replace(",", "."), "100"
        else:
            top, slash, bottom = text.partition("/")
            bottom = bottom if slash else "1"
        return None if "_" in text else float(top) / float(bottom)
    except (TypeError, ValueError, ArithmeticError):
        return None
