"""Which column of a table holds which field of a transition."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

FIELDS = ("state", "action", "next_state", "prob", "reward")
ORDER = f"({', '.join(FIELDS)})"

# Names as `_key` gives them. Beside the fields are the columns whose loss would change the answer.
_SPELLINGS = {
    "state": "state s s0 st from fromstate statefrom source sourcestate src origin current currentstate curstate "
    "currstate startstate oldstate prevstate previousstate obs observation",
    "action": "action a act decision choice control move",
    "next_state": "nextstate statenext next nexts snext ns sp sprime stateprime s2 state2 to tostate stateto target "
    "targetstate dst dest destination deststate destinationstate newstate endstate resultingstate successor "
    "successorstate nextobs nextobservation",
    "prob": "prob p pr proba probability probabilitie transitionprob transitionprobability transprob chance likelihood",
    "weight": "weight count n freq frequency percent percentage pct",
    "reward": "reward r rew payoff immediatereward expectedreward profit",
    "cost": "cost loss penalty",
    "done": "done terminated terminal isterminal isdone",
}
_MEANING = {name: meaning for meaning, names in _SPELLINGS.items() for name in names.split()}
# What pandas and Polars add to a name that is repeated.
REPEATED = r"\.\d+$|_duplicated_\d+$"


def _key(name: Any) -> str:
    """A name in lower case, without separators or the mark of a repeat."""
    text = re.sub("['\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}]", "prime", str(name).casefold())
    return re.sub(rf"{REPEATED}|[\W_]", "", text)


def meaning(name: Any) -> str | None:
    """What a column's name says that it holds. A plural, or a unit in brackets, makes no difference."""
    keys = _key(name), _key(re.sub(r"[(\[].*", "", str(name)))
    # In a short name, such as `as`, the s is no plural.
    singular = (key.removesuffix("s") for key in keys if len(key) > 4)
    return next((_MEANING[key] for key in (*keys, *singular) if key in _MEANING), None)


def are_numbered(names: Sequence[Any]) -> bool:
    """Whether these are what a table gets that has no names: 0, 1, ..., as text too, or Polars' `column_1`, ...."""
    schemes = (("", 0), ("column_", 0), ("column_", 1))
    return any(all(str(x) == f"{word}{at}" for at, x in enumerate(names, first)) for word, first in schemes)


def is_header(row: Sequence[Any], columns: Mapping[str, Any]) -> bool:
    """Whether most of the fields are named in a row."""
    named = {meaning(cell) for cell in row if isinstance(cell, str)}
    named |= {field for field, name in columns.items() if any(isinstance(x, str) and x == name for x in row)}
    # Three could be a transition with the labels s, a and s2.
    return len(named - {None}) > 3


def require_fields(columns: Any) -> Mapping[str, Any]:
    """The `columns` argument, checked."""
    if columns is None:
        return {}
    if not isinstance(columns, Mapping) or not columns.keys() <= set(FIELDS):
        raise ValueError(
            f"columns must be a dict from some of {ORDER} to the table's names, such as {{'state': 'from'}}, "
            f"but is {columns!r}."
        )
    return columns


def locate(names: list[Any], columns: Mapping[str, Any], ordered: bool) -> dict[str, int]:
    """The position of each field that can be found among the columns.

    Args:
        names: The table's names for its columns.
        columns: The names that the caller gave for some fields.
        ordered: Whether five columns are in the order of `FIELDS`, unless their names say otherwise.
    """
    found = {field: _stated(names, field, name) for field, name in columns.items()}
    if len(set(found.values())) < len(found):
        raise ValueError(f"columns gives two fields the same column: {dict(columns)}.")
    meanings = {at: meaning(name) for at, name in enumerate(names) if at not in found.values()}
    words = {at: what for at, what in meanings.items() if len(_key(names[at])) > 1}
    # A letter gives way to a word. Unless four fields are named, it is chance, as in a, b, c or p, q, r, s, t.
    trusted = len({*meanings.values(), *found} - {None}) >= 4
    meanings = words | {at: what for at, what in meanings.items() if trusted and what not in words.values()}

    def named(what: str) -> list[int]:
        return [at for at in meanings if meanings[at] == what]

    if "reward" not in found and named("cost"):
        cost = names[named("cost")[0]]
        raise ValueError(
            f"The column {cost!r} holds costs, but solvers maximise rewards. Make one column of rewards, in which "
            "costs are negative, and name it: columns={'reward': ...}."
        )
    for field in FIELDS:
        matches = named(field) or (named("weight") if field == "prob" else [])
        if field not in found and len(matches) > 1:
            raise ValueError(
                f"The columns {[names[at] for at in matches]} could each be the {field}. Say which: "
                f"columns={{{field!r}: {names[matches[0]]!r}}}."
            )
        if matches:
            found.setdefault(field, matches[0])
    # `itertuples` puts the index first.
    places = list(range(len(names)))[len(names) == len(FIELDS) + 1 and names[0] == "Index" :]
    if ordered and len(places) == len(FIELDS) and all(places[FIELDS.index(f)] == at for f, at in found.items()):
        return dict(zip(FIELDS, places, strict=True))
    return found


def _stated(names: list[Any], field: str, name: Any) -> int:
    matches = [at for at, own in enumerate(names) if own == name]
    matches = matches or [at for at, own in enumerate(names) if _key(own) == _key(name)]
    if len(matches) != 1:
        raise ValueError(
            f"columns gives {name!r} for {field}, but the table has {len(matches)} columns of that name. Its "
            f"columns are {names}.{renaming(names)}"
        )
    return matches[0]


def is_placeholder(name: Any) -> bool:
    """Whether this is what a named tuple has in place of a name that is no identifier."""
    return bool(re.fullmatch(r"_\d+", str(name)))


def renaming(names: list[Any]) -> str:
    """The remedy for names that were lost on the way, if any were."""
    lost = any(map(is_placeholder, names))
    return " itertuples loses names that are not identifiers: pass the DataFrame itself." * lost
