"""From a table as people save it to five checked columns."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdp.convert import cells
from jaxdp.convert.columns import (
    FIELDS,
    ORDER,
    REPEATED,
    are_numbered,
    is_header,
    is_placeholder,
    locate,
    meaning,
    renaming,
    require_fields,
)
from jaxdp.convert.containers import Table, unpack
from jaxdp.models import inputs

Column = Sequence[Any]

_FALSE = {"false", "f", "no", "n", "0", "0.0"}


class Transitions(NamedTuple):
    """Columns with an entry for each row that is not empty."""

    state: Column
    action: Column
    next_state: Column
    prob: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    """Whether a further column says that the step ends the episode."""
    further: dict[Any, Column]
    """The other columns, by name."""


def read(rows: Any, columns: Any) -> Transitions:
    """The transitions in the `rows` of `from_transitions`."""
    columns, whole = require_fields(columns), unpack(rows)
    table = _without(whole, [all(map(cells.is_empty, row)) for row in whole.rows.values()])
    if table.names is None and is_header(table.rows[first := min(table.rows)], columns):
        table = _without(table, [n == first for n in table.rows])._replace(names=list(table.rows[first]), ordered=False)
    try:
        data, further = _fields(table, columns)
        # A row that was empty may have gained an index, or hold only a note.
        empty = [all(map(cells.is_empty, row)) for row in zip(*(data[field] for field in FIELDS), strict=True)]
        if any(empty):
            table = _without(table, empty)
            data, further = _fields(table, columns)
        prob, reward = _amounts(table, data["prob"], data["reward"])
        _check_labels(table, data)
    except ValueError:
        # A header among the rows causes faults of every kind, and explains them better than their own messages.
        _refuse_headers(table, columns)
        raise
    had_empty_rows = len(table.rows) < len(whole.rows)
    state, action, next_state = (_integers(data[field]) if had_empty_rows else data[field] for field in FIELDS[:3])
    done = np.zeros(len(prob), bool)
    if "done" in data:
        done[:] = [not cells.is_empty(x) and str(x).strip().casefold() not in _FALSE for x in data["done"]]
    return Transitions(state, action, next_state, prob, reward, done, further)


def _without(table: Table, dropped: list[bool]) -> Table:
    if all(dropped):
        raise ValueError(f"rows is empty. Pass rows {ORDER}; an iterator can be read only once.")
    kept = (item for item, drop in zip(table.rows.items(), dropped, strict=True) if not drop)
    return table._replace(rows=dict(kept)) if any(dropped) else table


def _fields(table: Table, columns: Mapping[str, Any]) -> tuple[dict[str, Column], dict[Any, Column]]:
    """The column of each field, and of `done` if there is one; and the other columns by name."""
    width = len(table.names) if table.names else statistics.mode(map(len, table.rows.values()))
    for number, row in table.rows.items():
        if len(row) != width:
            raise table.fault(number, f"has {len(row)} fields, not {width}. Give each row all of {ORDER}.")
    names = table.names or list(range(width))
    data = list(zip(*table.rows.values(), strict=True))
    # A separator at the end of each line adds an empty column.
    while len(data) > len(FIELDS) and not meaning(names[-1]) and all(map(cells.is_empty, data[-1])):
        names, data = names[:-1], data[:-1]
    found = locate(names, columns, table.ordered)
    if not columns and not is_header(names, columns):
        _refuse_row_as_header(names, data)
    if len(found) < len(FIELDS):
        raise _not_found(table, names, [field for field in FIELDS if field not in found])
    for at, name in enumerate(names):
        if meaning(name) == "done" and at not in found.values():
            found.setdefault("done", at)
    further: dict[Any, Column] = {name: data[at] for at, name in enumerate(names) if at not in found.values()}
    return {field: data[at] for field, at in found.items()}, further


def _not_found(table: Table, names: list[Any], missing: list[str]) -> ValueError:
    first, unnamed = min(table.rows), names == list(range(len(names)))
    # The header is in one piece, even if decimal commas have split the rows and pandas has added an index.
    if len(set(names) - {None, "Index", "index"}) == 1:
        return table.fault(
            first,
            f"is not split into the fields {ORDER}: the columns are {names}. Give pandas.read_csv the file's "
            "separator, such as sep=';' (with decimal=',' for 0,5), and skip any title with skiprows.",
        )
    if unnamed:
        return table.fault(
            first,
            f"has {len(names)} fields, not the 5 of {ORDER}. Pass those alone, without an index (index=False in "
            "pandas), or give their positions: columns={'state': 1, ...}.",
        )
    remedy = f"Say which it is: columns={{{', '.join(f'{field!r}: ...' for field in missing)}}}."
    if missing == ["prob"]:
        remedy += " If each row is one observed step, add a column prob of 1 and pass normalize=True."
    elif len(names) < len(FIELDS):
        remedy = f"A table needs all of {ORDER}."
    return ValueError(f"None of the columns {names} is known as {' or '.join(missing)}. {remedy}{renaming(names)}")


def _refuse_row_as_header(names: list[Any], data: Sequence[Column]) -> None:
    """Raises ValueError if the names are the first row of a file that has no header."""
    if len(names) < len(FIELDS) or are_numbered(names):
        return
    numbers = [cells.number(re.sub(rf"(?<=\d)({REPEATED})", "", name)) for name in names[-2:] if isinstance(name, str)]
    # A named tuple keeps no trace of a number, so there it takes a name that is also a label.
    lost = all(map(is_placeholder, names[-2:])) and any(
        isinstance(label, str) and label in names for column in data[:-2] for label in column
    )
    if lost or (len(numbers) == 2 and all(x is not None and not math.isnan(x) for x in numbers)):
        raise ValueError(
            f"The names of the columns, {names}, look like a transition, which would be lost. If the file has no "
            "header, read it with header=None, or give it names."
        )


def _refuse_headers(table: Table, columns: Mapping[str, Any]) -> None:
    for number, row in table.rows.items():
        if is_header(row, columns):
            if table.names and is_header(table.names, columns):
                raise table.fault(number, "repeats the header. Remove that row, and read the table again.") from None
            # Tuples do not tell whether a line was already taken for the names.
            line = "give its line as `header`" if table.ordered else f"pass header={number + 1}"
            raise table.fault(
                number,
                "looks like the header. Leave out all that is above it, and read it as the names of the columns: "
                f"in pandas.read_csv, {line}.",
            ) from None


def _amounts(table: Table, probs: Column, rewards: Column) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities and the rewards, as numbers."""
    numbers = list(table.rows)
    if all(map(cells.is_empty, rewards)):
        raise table.fault(
            numbers[0],
            "has the reward nan, as has every other. Write 0 where nothing is paid. If the file's lines end in a "
            "separator, pandas has shifted the columns: read it with index_col=False.",
        )
    prob = _numbers(table, "prob", probs)
    reward = _numbers(table, "reward", rewards)
    largest = np.finfo(inputs.float_dtype()).max
    percent = np.array([isinstance(cell, str) and "%" in cell for cell in probs])
    faults = {
        "has no prob. Fill it in, or remove the row: a terminal state needs none.": np.isnan(prob),
        "has the probability {prob}. It must be finite and not negative.": (prob < 0) | (prob == np.inf),
        "has the probability {prob}, where other rows have a % sign. Write all in the same way.": (
            percent.any() & ~percent & (prob > 1)
        ),
        "has the reward nan, as from an empty cell. Write 0 where nothing is paid.": (prob > 0) & np.isnan(reward),
        f"has the reward {{reward}}. It must be finite in {largest.dtype}, or -inf for an unavailable action.": (
            (prob > 0) & (np.abs(reward) > largest) & (reward != -np.inf)
        ),
    }
    for text, bad in faults.items():
        for at in np.flatnonzero(bad)[:1]:
            raise table.fault(numbers[at], text.format(prob=prob[at], reward=reward[at]))
    return prob, np.where(np.abs(reward) <= largest, reward, np.where(prob > 0, -np.inf, 0))


def _numbers(table: Table, field: str, column: Column) -> np.ndarray:
    if set(map(type, column)) <= {float}:
        return np.array(column)
    values = list(map(cells.number, column))
    if None not in values:
        return np.array(values)
    at = values.index(None)
    remedy = "Write it as in -3, 0.5, 1/2 or 50%, with no unit, or remove the row if it is a note."
    if isinstance(column[at], str) and re.search(r"\d[,'\s]\d", column[at]):
        remedy = "Say how the file writes numbers: in pandas.read_csv, decimal=',' for 0,5 or thousands=',' for 1,000."
    elif table.ordered:
        remedy += f" The order is {ORDER}."
    raise table.fault(list(table.rows)[at], f"has {column[at]!r} as its {field}, which is not a number. {remedy}")


def _check_labels(table: Table, data: dict[str, Column]) -> None:
    # In tuples that a program made, None and '' can be labels. From a file, they are empty cells.
    made = table.ordered and not isinstance(data["prob"][0], str)
    for field in FIELDS[:3]:
        first_row: dict[Any, int] = {}
        for number, label in zip(table.rows, data[field], strict=True):
            try:
                first_row.setdefault(label, number)
            except TypeError:
                raise table.fault(number, f"has a {field} that is not hashable. Use a tuple or a string.") from None
        for label in filter(cells.is_empty, first_row):
            # pandas gives '' for an empty cell too, so there it must be a state that comes and goes.
            blank = isinstance(label, str) and table.names is not None
            used = blank and field != "action" and all(label in set(data[f]) for f in ("state", "next_state"))
            if not made or cells.is_nan(label) or (blank and not used):
                raise table.fault(
                    first_row[label],
                    f"has a missing {field}. Give it a label, such as 'end' for a terminal state. If the file has "
                    "one there, such as NA or None, read it with keep_default_na=False. If an empty cell means "
                    "the one above, fill it in with ffill(). If the row is a total or a note, remove it.",
                )


def _integers(column: Column) -> Column:
    """Undoes what an empty row does to a column of integers in pandas."""
    whole = all(isinstance(label, float) and label.is_integer() for label in column)
    return list(map(int, column)) if whole else column
