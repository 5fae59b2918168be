"""What can be wrong with the spaces and the step function of a `GridMDP`, said in the names of its axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.models import axes
from jaxdp.models.functions import Lifted, lift
from jaxdp.models.inputs import row_remedy, row_tolerance
from jaxdp.models.moves import Moves, arguments_of
from jaxdp.models.space import Markov, Space, shown
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import to_host

_UNAVAILABLE = "give a reward of -inf where the action is unavailable"


def check_spaces(states: Any, actions: Any, events: Any) -> None:
    for name, space in {"states": states, "actions": actions, "events": events}.items():
        if space is None and name == "events":
            continue
        if not isinstance(space, Space):
            raise TypeError(f"{name} must be a Space, such as jaxdp.Space(level=10), but is {type(space).__name__}.")
        if space._batch_shape:
            raise ValueError(f"{name} is a stack of spaces. Build the model inside jax.vmap.")
        if name != "states" and any(isinstance(axis, Markov) for axis in space._arrays):
            raise ValueError(f"{name} has a Markov axis, which only states can have. Pass its `.values`.")


def lifted(step: Any, params: Any, *spaces: Space | None) -> Lifted:
    try:
        return lift("step", step, params, *arguments_of(*spaces))
    except (KeyError, TypeError) as error:
        given = zip(("state", "action", "event"), spaces, strict=True)
        keys = {name: list(space.names) for name, space in given if space is not None}
        own = f" `params` has the keys {list(params)}." if isinstance(params, dict) else ""
        error.add_note(
            f"It is called as step(params, {', '.join(keys)}), on dicts of scalars with the keys {keys}. They hold the "
            f"axes' values, so to index an array, make the axis a count.{own}"
        )
        raise


def check_result(result: Any, states: Space, events: Space | None) -> None:
    names = ("next", "reward") if events is None else ("next", "prob", "reward")
    if not isinstance(result, tuple | list) or len(result) != len(names) or not isinstance(result[0], dict):
        shapes = jax.tree.map(lambda x: x.shape, result)
        raise ValueError(
            f"step must return ({', '.join(names)}), where next is a dict, but returns the shapes {shapes}."
        )
    moved = [name for name, axis in states._axes.items() if not isinstance(axis, Markov)]
    for name in result[0].keys() - moved:
        cause = "moves by its own transition matrix" if name in states.names else "is no axis of the states"
        raise ValueError(f"step gives a next {name!r}, which {cause}. It must give just {moved}.")
    if missing := [name for name in moved if name not in result[0]]:
        raise ValueError(f"step gives no next {missing[0]!r}. If that does not change, pass state[{missing[0]!r}] on.")
    scalars = {f"next {name}": x for name, x in result[0].items()} | dict(zip(names[1:], result[1:], strict=True))
    for name, x in scalars.items():
        if getattr(x, "shape", None) != ():
            raise ValueError(f"step must give the {name} as a scalar, but gives {jax.tree.map(jnp.shape, x)}.")


def fault(model: Any, state: int, action: int) -> str | None:
    """What is wrong with one pair of a `GridMDP`."""
    moves, where = model._moves, model._name(state, action)
    for space in filter(None, (moves.states, moves.actions, moves.events)):
        # One that was built under a transform has not been checked.
        Space(
            **{name: Markov(x.values, x.transition) if isinstance(x, Markov) else x for name, x in space._axes.items()}
        )
    values, found, prob, reward = jax.tree.map(to_host, _one_pair(moves, jnp.int32(state), jnp.int32(action)))

    def gives(bad: np.ndarray, what: str) -> str:
        event = "" if moves.events is None else f", event ({moves.events._label(int(bad.argmax()))})"
        return f"In {where}{event}, step gives {what}."

    if (bad := ~(np.isfinite(prob) & (prob >= 0))).any():
        return f"{gives(bad, f'the probability {prob[bad][0]:.6g}')} It must be finite and not negative."
    if model._reward is None and (bad := ~(reward < np.inf) & (prob > 0)).any():
        return f"{gives(bad, f'the reward {reward[bad][0]}')} Keep it finite, or {_UNAVAILABLE}."
    for name in values:
        if (bad := ~found[name] & (prob > 0)).any():
            how, remedy = "not on", "Round and clip it"
            if axes.interpolates(moves.states._axes[name]):
                how, remedy = "beyond the ends of", "Clip it, widen the axis"
            axis = f"{how} that axis, with its {moves.states._outline(name)}"
            what = f"the next {name} {shown(values[name][bad][0])}, which is {axis}"
            return f"{gives(bad, what)} {remedy}, or {_UNAVAILABLE}."
    if abs((total := prob.sum(dtype=float)) - 1) > row_tolerance(model._n_outcomes):
        remedy = "If they are a truncated distribution, add the tail to the last event."
        if total > 1:
            remedy = "See that step returns (next, prob, reward) in that order."
        return f"In {where}, the probabilities of the events sum to {total:.7g}, not 1. {remedy} {row_remedy(total)}"
    return None


@compiled()
def _one_pair(moves: Moves, state: Array, action: Array) -> tuple[dict[str, Array], dict[str, Array], Array, Array]:
    """For each event: the next values, whether each is on its axis, the probability and the reward."""
    values, prob, reward = moves._results(moves.states._digits(state[None]), action[None], jnp.arange(moves._n_events))
    found = {name: axes.locate(moves.states._axes[name], x).found for name, x in values.items()}
    return jax.tree.map(lambda x: jnp.broadcast_to(x, moves._n_events), (values, found, prob, reward))
