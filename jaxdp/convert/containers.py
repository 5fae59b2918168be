"""The names and rows of a table, from whichever container holds it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdp.convert import cells
from jaxdp.convert.columns import FIELDS, ORDER, are_numbered, locate


class Table(NamedTuple):
    names: list[Any] | None
    rows: dict[int, tuple[Any, ...]]
    """By their number in the input."""
    ordered: bool
    """Whether the rows are sequences, whose order means something, and not records, which have only names."""

    def fault(self, number: int, text: str) -> ValueError:
        return ValueError(f"Row {number}, {self.rows[number]!r}, {text}")


def unpack(rows: Any) -> Table:
    """A DataFrame, a record array, or an iterable of dicts or sequences, as a `Table`."""
    if hasattr(rows, "itertuples"):
        return _from_pandas(rows)
    if hasattr(rows, "iter_rows") and hasattr(rows, "columns"):  # Polars
        return _from_records(rows.columns, rows.iter_rows())
    if getattr(getattr(rows, "dtype", None), "names", None):
        return _from_records(rows.dtype.names, rows.tolist())
    if isinstance(rows, str | bytes | os.PathLike | Mapping) or not isinstance(rows, Iterable):
        table = "pandas.DataFrame(rows)" if isinstance(rows, Mapping) else "pandas.read_csv(path)"
        raise TypeError(f"rows is a {type(rows).__name__}. Pass rows {ORDER}, or a table such as {table}.")
    header, rows = getattr(rows, "fieldnames", None), list(rows)  # Only the header of a DictReader shows a repeat.
    if rows and all(isinstance(row, Mapping) for row in rows):
        return _from_dicts(rows, header)
    if rows and all(isinstance(row, np.void) and row.dtype.names for row in rows):
        return _from_records(rows[0].dtype.names, (row.item() for row in rows))
    return _from_sequences(rows)


def _from_records(names: Iterable[Any], rows: Iterable[tuple[Any, ...]]) -> Table:
    names = list(names)
    return Table(names, dict(enumerate(rows)), ordered=are_numbered(names))


def _from_pandas(frame: Any) -> Table:
    # Columns move to the index on request, and when a file's lines are longer than its first.
    levels = {
        level: name
        for level, name in enumerate(frame.index.names)
        if (name is not None or frame.index.nlevels > 1) and name not in frame.columns
    }
    data = [frame.index.get_level_values(level).tolist() for level in levels]
    data += [column.tolist() for _, column in frame.items()]
    return _from_records([*levels.values(), *frame.columns], zip(*data, strict=True))


def _from_dicts(rows: list[Mapping[Any, Any]], header: list[Any] | None) -> Table:
    names = header or list(dict.fromkeys(name for row in rows for name in row if name is not None))
    table = _from_records(names, (tuple(map(row.get, names)) for row in rows))
    for number, row in enumerate(rows):
        # This is where csv.DictReader puts the cells that have no column.
        if not all(map(cells.is_empty, row.get(None, ()))):
            raise table.fault(
                number,
                f"goes on with {row[None]!r}, beyond the columns {names}. Remove any line above the header, and "
                "quote cells that hold the separator, such as numbers with a decimal comma.",
            )
    return table


def _from_sequences(rows: list[Any]) -> Table:
    for number, row in enumerate(rows):
        if isinstance(row, str | bytes | Mapping | set | frozenset) or not isinstance(row, Iterable):
            raise ValueError(
                f"Row {number}, {row!r}, is a {type(row).__name__}. The rows must all be dicts, or all be "
                f"sequences {ORDER}."
            )
    # Named tuples have `_fields`; a Series and a database's row have `keys`.
    headers = {tuple(row.keys()) if hasattr(row, "keys") else getattr(row, "_fields", ()) for row in rows}
    names = list(headers.pop()) if len(headers) == 1 else []
    for header in filter(None, headers):
        if locate(list(header), {}, ordered=True) != {field: at for at, field in enumerate(FIELDS)}:
            raise ValueError(
                f"Some rows have the columns {list(header)}, and others do not. Give all the same names, or "
                f"put all in the order {ORDER}."
            )
    return Table(names or None, dict(enumerate(map(tuple, rows))), ordered=True)
