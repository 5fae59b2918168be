"""Laying a vector over the states of a `Space` out by axis."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdp.models.space import Space
from jaxdp.numerics.concrete import to_host


class Layout(NamedTuple):
    table: np.ndarray
    axes: dict[str, np.ndarray]
    """The values along each of the table's axes, in increasing order."""


def by_axis(x: np.ndarray, states: Space, at: Mapping[str, Any] | None, fewest: int) -> Layout:
    """The entries on the axes that `at` does not fix, of which there must be from `fewest` to 2."""
    if x.shape not in ((states.size,), states.shape):
        raise ValueError(f"There must be one entry for each of the {states.size:,} states, but the shape is {x.shape}.")
    fixed = dict(at or {})
    if unknown := fixed.keys() - set(states.names):
        raise ValueError(f"`at` names {min(unknown)!r}, but the axes are {list(states.names)}.")
    free = [name for name in states.names if name not in fixed]
    if not fewest <= len(free) <= 2:
        raise ValueError(
            f"This picture has room for {fewest} to 2 axes, but {free} are free. Fix others by at={{name: value}}."
        )
    places = {name: int(Space(**{name: states._axes[name]}).index({name: value})) for name, value in fixed.items()}
    orders = {name: np.argsort(to_host(states[name]), kind="stable") for name in free}
    table = x.reshape(states.shape)[tuple(places.get(name, slice(None)) for name in states.names)]
    return Layout(table[np.ix_(*orders.values())], {name: to_host(states[name])[orders[name]] for name in free})


def action_axis(policy: np.ndarray, actions: Space, name: str | None) -> tuple[np.ndarray, str]:
    """What a policy chooses on one axis of the actions, or the mean of that, and the axis's name."""
    if name is None and len(actions.names) == 1:
        name = actions.names[0]
    if name not in actions.names:
        raise ValueError(f"Say which axis of the actions to draw: `choice` must be one of {list(actions.names)}.")
    if policy.dtype.kind in "iu":
        return to_host(actions.state(policy)[name]), name
    if policy.ndim != 2 or policy.shape[1] != actions.size:
        raise ValueError(f"With `actions`, pass a policy: integers [S] or probabilities [S, {actions.size}].")
    return policy @ to_host(actions.state(np.arange(actions.size))[name]), name
