"""The model that is given by a step function on named axes."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp import plan
from jaxdp.models import axes, checks, inputs
from jaxdp.models.base import RowSums
from jaxdp.models.exogenous import Exogenous
from jaxdp.models.factored import Factored, table
from jaxdp.models.functions import Lifted, as_given, as_params, lift
from jaxdp.models.moves import Moves, arguments_of
from jaxdp.models.shortlist import shortlists
from jaxdp.models.space import Markov, Space, shown
from jaxdp.models.sparse import set_band
from jaxdp.numerics.arrays import eagerly_if_concrete, is_traced, take_along
from jaxdp.numerics.memory import require_indexable, require_memory
from jaxdp.numerics.sharding import compiled
from jaxdp.plan import Structure

# For each state, the numbers that a solve holds: a block of actions, a policy's rows and a Krylov step's vectors.
_WORKING_FLOATS = 64
# The fewest `[S, A]` tables that are held together: rewards, row sums and a result.
_TABLES = 3


class GridMDP(Factored):
    """A model given by what one step does to named states. Rewards are computed when needed, and never stored.

    Args:
        step: `step(params, state, action) -> (next, reward)`, where `state`, `action` and `next` are dicts of scalars.
            With `events` it is `step(params, state, action, event) -> (next, prob, reward)`. `next` gives every axis
            but the `Markov` ones. On a float axis, a value between two points goes to each with linear weights. A
            reward of `-inf` marks the action as unavailable, whatever `next` is. It is traced as for `EventMDP`.
        params: A pytree of arrays, which can be batched and differentiated, as the spaces can.
        states: A `Space`.
        actions: A `Space`.
        events: A `Space` of shocks that follow the action.
        R: `[S, A]`, rewards to use in place of those from `step`.
        bandwidth: As for `EventMDP`.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`, or one state as a dict.

    Example:
        >>> def step(_, state, action):  # Eat some of a cake.
        ...     left = state["cake"] - action["eat"]
        ...     return {"cake": left}, jnp.where(left >= 0, jnp.sqrt(action["eat"]), -jnp.inf)
        >>> mdp = jaxdp.GridMDP(step, None, states=jaxdp.Space(cake=6), actions=jaxdp.Space(eat=6))
        >>> jaxdp.solve(mdp, 0.6).policy
        Array([0, 1, 1, 2, 2, 3], dtype=int32)
    """

    _moves: Moves
    _bandwidth: int | None = None
    _leaves = ("_moves",)
    _static = ("_bandwidth",)

    def __init__(
        self,
        step: Callable[..., tuple],
        params: Any,
        *,
        states: Space,
        actions: Space,
        events: Space | None = None,
        R: ArrayLike | list | None = None,
        bandwidth: int | None = None,
        mask: ArrayLike | list | None = None,
        terminal: ArrayLike | list | None = None,
        start: ArrayLike | list | Mapping[str, Any] | None = None,
    ) -> None:
        _check_spaces(states, actions, events)
        with eagerly_if_concrete(params):
            params = as_params(params)
        function, captured = _lifted(step, params, states, actions, events)
        _check_result(function.result, states, events)
        spaces = {"states": states, "actions": actions, "events": events}
        vars(self)["_moves"] = Moves._unchecked(step=function, captured=captured, params=params, **spaces)
        size = _WORKING_FLOATS * states.size * self.dtype.itemsize / jax.device_count()
        require_memory(size, f"Solving a model of {states.size:,} states", "Use coarser axes, or more devices.", self)
        if isinstance(start, Mapping):
            with eagerly_if_concrete(states, start):
                start = states.index(start)
        with eagerly_if_concrete(self, R, mask, terminal, start):
            if R is not None:
                vars(self)["_reward"] = inputs.rewards(R, self)
            checks.finish(self, mask, terminal, start)
            entries = self.n_states * self.n_actions * self._n_outcomes
            visible = self.n_states > plan.MATRIX_STATES and entries <= plan.TABLE_ENTRIES and not is_traced(self)
            # Very many actions seldom all make short moves.
            sought = visible and "_band" not in vars(self) and not shortlists(self)
            set_band(self, bandwidth, table(self) if sought else None)

    @property
    def step(self) -> Callable:
        """The function that defines the model."""
        return self._moves.step.original

    @property
    def params(self) -> Any:
        """What `step` is given first."""
        return as_given(self._moves.params)

    @property
    def states(self) -> Space:
        """What the states' indices stand for."""
        return self._moves.states

    @property
    def actions(self) -> Space:
        """What the actions' indices stand for."""
        return self._moves.actions

    @property
    def events(self) -> Space | None:
        """The shocks that follow an action, or None."""
        return self._moves.events

    def _arguments(self) -> dict[str, Any]:
        names = ("params", "states", "actions", "events")
        step = Lifted(self._moves.step, self._moves.captured)
        return {"step": step, **{name: getattr(self, name) for name in names}, "bandwidth": self._bandwidth}

    def _details(self) -> list[str]:
        return [] if self.events is None else [f"{self.events.size:,} events"]

    @property
    def _exogenous(self) -> Exogenous:  # type: ignore[override]
        return Exogenous.of(self.states, self.dtype)

    @property
    def _levels(self) -> list[int]:
        return [axis.transition.shape[-1] for axis in self.states._arrays if isinstance(axis, Markov)]

    @property
    def _structure(self) -> Structure:
        whole = self._moves.listed is None
        return super()._structure._replace(
            action_shape=self.actions.shape if whole else None, cheap_pairs=self._moves._shared
        )

    def _row_sums(self) -> RowSums:
        if self._structure.action_shape:  # Whatever needs every pair at once comes here first.
            S, A = self.n_states, self.n_actions
            require_indexable(S, A)
            remedy = "Solves with a hard maximum and a discount below 1, and policies of integer actions, need none."
            what = f"Tables of all the {A:,} actions in {S:,} states"
            require_memory(_TABLES * S * A * self.dtype.itemsize / jax.device_count(), what, remedy, self)
        return super()._row_sums()

    def _narrowed(self, actions: Array) -> Self:
        known = (actions >= 0) & (actions < self.n_actions)
        actions = actions.clip(0, self.n_actions - 1)
        mask, reward = (None if x is None else take_along(x, actions) for x in (self.mask, self._reward))
        mask = jnp.broadcast_to(known if mask is None else known & mask, (self.n_states, actions.shape[1]))
        return self._with(_moves=self._moves._narrowed(actions), _reward=reward, mask=mask)

    def _averaging(self, v: Array, bad_mass: float) -> Callable[[Self], Array]:
        """The mean of v, for this model or one with some of its actions. What they share is done now.

        A bad row is divided by `bad_mass` in place of its own.
        """
        mean = self._exogenous.mean(v) / jnp.where(self._exogenous.valid(), 1, bad_mass)
        return lambda model: model._moves._mean(mean, bad_mass)

    def _name(self, state: int, action: int | None = None) -> str:
        pair = f"state ({self.states._label(state)})"
        return pair if action is None else f"{pair}, action ({self.actions._label(action)})"

    def _fault(self, state: int, action: int) -> str | None:
        for space in (self.states, self.actions, self.events):  # They were traced when they were built.
            if space is not None:
                Space(
                    **{
                        n: Markov(x.values, x.transition) if isinstance(x, Markov) else x
                        for n, x in space._axes.items()
                    }
                )
        values, found, prob, reward = jax.device_get(_one_pair(self._moves, jnp.int32(state), jnp.int32(action)))

        def said(event: Any, what: str, remedy: str) -> str:
            shock = "" if self.events is None else f", event ({self.events._label(event)})"
            return f"In {self._name(state, action)}{shock}, step gives {what}. {remedy}"

        unavailable = "give a reward of -inf where the action is unavailable"
        if (bad := ~(np.isfinite(prob) & (prob >= 0))).any():
            return said(bad.argmax(), f"the probability {prob[bad][0]:.6g}", "It must be finite and not negative.")
        if self._reward is None and (bad := ~(reward < np.inf) & (prob > 0)).any():
            return said(bad.argmax(), f"the reward {reward[bad][0]}", f"Keep it finite, or {unavailable}.")
        for name in values:
            if (bad := ~found[name] & (prob > 0)).any():
                value, axis = values[name][bad][0], self.states._axes[name]
                how, remedy = (
                    ("beyond the ends of", "Clip it, widen the axis")
                    if axes.interpolates(axis)
                    else ("not on", "Round and clip it")
                )
                what = (
                    f"the next {name} {shown(value)}, which is {how} that axis, with its {self.states._outline(name)}"
                )
                return said(bad.argmax(), what, f"{remedy}, or {unavailable}.")
        if abs(prob.sum(dtype=float) - 1) > inputs.SUM_TOLERANCE:
            return (
                f"In {self._name(state, action)}, the probabilities of the events sum to {prob.sum(dtype=float):.6g}, "
                "not 1. If they are a truncated distribution, add the tail to the last event."
            )
        return None


@compiled()
def _one_pair(moves: Moves, state: Array, action: Array) -> tuple[dict[str, Array], dict[str, Array], Array, Array]:
    """For each event: the next values, whether each is on its axis, the probability and the reward."""
    values, prob, reward = moves._results(moves.states._digits(state[None]), action[None], jnp.arange(moves._n_events))
    found = {name: axes.locate(moves.states._axes[name], x).found for name, x in values.items()}
    return jax.tree.map(lambda x: jnp.broadcast_to(x, moves._n_events), (values, found, prob, reward))


def _check_spaces(states: Any, actions: Any, events: Any) -> None:
    for name, space in {"states": states, "actions": actions, "events": events}.items():
        if space is None and name == "events":
            continue
        if not isinstance(space, Space):
            raise TypeError(f"{name} must be a Space, such as jaxdp.Space(level=10), but is {type(space).__name__}.")
        if space._batch_shape:
            raise ValueError(f"{name} is a stack of spaces. Build the model inside jax.vmap.")
        if name != "states" and any(isinstance(axis, Markov) for axis in space._arrays):
            raise ValueError(f"{name} has a Markov axis, which only states can have. Pass its `.values`.")


def _lifted(step: Any, params: Any, *spaces: Space | None) -> Lifted:
    try:
        return lift("step", step, params, *arguments_of(*spaces))
    except (KeyError, TypeError) as error:
        given = zip(("state", "action", "event"), spaces, strict=True)
        keys = {name: list(space.names) for name, space in given if space is not None}
        error.add_note(f"It is called as step(params, {', '.join(keys)}), on dicts of scalars with the keys {keys}.")
        raise


def _check_result(result: Any, states: Space, events: Space | None) -> None:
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
    for name, x in (
        {f"next {name}": x for name, x in result[0].items()} | dict(zip(names[1:], result[1:], strict=True))
    ).items():
        if getattr(x, "shape", None) != ():
            raise ValueError(f"step must give the {name} as a scalar, but gives {jax.tree.map(lambda x: x.shape, x)}.")
