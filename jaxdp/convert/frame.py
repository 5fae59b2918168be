"""A solution as a pandas table."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdp.convert.found import FoundStates, entries, field_names
from jaxdp.models.space import Space
from jaxdp.numerics.concrete import is_traced, to_host
from jaxdp.numerics.floats import is_float
from jaxdp.solvers.solution import Solution, terminal_states

Labels = Space | FoundStates | Sequence[Any]


def to_frame(solution: Solution, states: Labels | None = None, actions: Labels | None = None) -> Any:
    """A pandas table with a row for each state: its axes or its label, its `value`, and the action taken there.

    A policy of probabilities gives its likeliest action, and that action's `probability`. A solution with a horizon
    has a row for each `time` and state, and one from `solve_average` has `bias` and `gain` in place of `value`. In a
    terminal state the action is missing (`isna`). A column whose name is taken gets the prefix `state_` or `action_`.

    Args:
        solution: One solution, not a batch.
        states: A `Space`, the states of `from_step`, whose added terminal state is left out, or a list of labels. The
            default is the indices.
        actions: A `Space`, or a list of labels.

    Examples:
        >>> solution = jaxdp.solve(jaxdp.problems.forest(), 0.9)
        >>> jaxdp.to_frame(solution, jaxdp.Space(age=3), ["wait", "cut"]).astype({"value": int})
           age  value action
        0    0     26   wait
        1    1     29   wait
        2    2     33   wait
    """
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_frame needs pandas. Install it: pip install pandas") from error
    if not isinstance(solution, Solution) or is_traced(solution) or np.shape(solution.status):
        raise ValueError("to_frame takes one concrete Solution. From a batch, take a member: solution[i].")
    value, policy = to_host(solution.value), to_host(solution.policy)
    timed, S = value.ndim == 2, value.shape[-1]
    if np.isnan(value).any():
        raise ValueError(f"This solve failed, with the status {solution.status}, so it has no values.")
    n_rows = S - isinstance(states, FoundStates)
    if states is not None and _size(states) != n_rows:
        raise ValueError(f"The solution is of {n_rows:,} states, but `states` has {_size(states):,}.")
    T = len(value) - 1 if timed else 1
    time, state = np.divmod(np.arange(T * n_rows), n_rows)

    chosen = policy.reshape(T, S, policy.shape[-1] if is_float(policy) else 1)[time, state]
    action = chosen.argmax(1) if is_float(policy) else chosen[:, 0]
    table = vars(solution)["advantage"]
    if actions is not None and (
        _size(actions) <= action.max(initial=0) if table is None else _size(actions) != table.shape[-1]
    ):
        raise ValueError(f"`actions` has {_size(actions):,} entries, which is not the solution's number of actions.")

    before = {"time": time} if timed else {}
    own = {"value" if solution.gain is None else "bias": value.reshape(-1, S)[time, state]}
    if solution.gain is not None:
        own["gain"] = to_host(solution.gain)[state]
    after = {"probability": chosen.max(1)} if is_float(policy) else {}
    of_states = _columns("state", states, state, taken=before | own | after)
    of_actions = _columns("action", actions, action, taken=before | own | after | of_states)
    frame = pandas.DataFrame(before | of_states | own | of_actions | after)
    ended = np.broadcast_to(terminal_states(solution), (T, S))[time, state]
    for name in (of_actions | after) if ended.any() else ():
        # Only pandas' own integers and booleans can be missing.
        frame[name] = (frame[name].convert_dtypes() if frame[name].dtype.kind in "biu" else frame[name]).mask(ended)
    return frame


def _size(labels: Labels) -> int:
    return labels.size if isinstance(labels, Space | FoundStates) else len(labels)


def _columns(kind: str, labels: Labels | None, index: np.ndarray, taken: dict[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    if isinstance(labels, Space):
        columns = {name: to_host(x) for name, x in labels.state(index).items()}
    elif isinstance(labels, FoundStates):
        state = labels.state(index)
        for name, field in zip(field_names(state), map(np.asarray, jax.tree.leaves(state)), strict=True):
            # The fixed entries of an array, such as a map, would only add columns.
            columns |= {key: x for key, x in entries(name, field).items() if field.ndim == 1 or (x != x[:1]).any()}
    else:
        listed = None if labels is None else list(labels)
        columns[kind] = index if listed is None else [listed[i] for i in index]
    named: dict[str, Any] = {}
    for name, column in columns.items():
        while name in taken or name in named:
            name = f"{kind}_{name}"
        named[name] = column
    return named
