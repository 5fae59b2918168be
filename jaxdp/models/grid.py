"""The model that is given by a step function on named axes."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.models import checks, grid_checks, inputs
from jaxdp.models.base import RowSums
from jaxdp.models.exogenous import Exogenous
from jaxdp.models.factored import Factored, table
from jaxdp.models.functions import Lifted, as_given, as_params
from jaxdp.models.moves import Moves
from jaxdp.models.rows import RowFunction, map_rows
from jaxdp.models.shortlist import shortlists
from jaxdp.models.space import Markov, Space
from jaxdp.models.sparse import set_band
from jaxdp.numerics.arrays import take, take_along
from jaxdp.numerics.concrete import eagerly_if_concrete
from jaxdp.numerics.memory import require_indexable, require_memory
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

    Examples:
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
        grid_checks.check_spaces(states, actions, events)
        params = as_params(params)
        function, captured = grid_checks.lifted(step, params, states, actions, events)
        grid_checks.check_result(function.result, states, events)
        spaces = {"states": states, "actions": actions, "events": events}
        vars(self)["_moves"] = Moves._unchecked(step=function, captured=captured, params=params, **spaces)
        size = _WORKING_FLOATS * states.size * self.dtype.itemsize / jax.device_count()
        require_memory(size, f"Solving a model of {states.size:,} states", "Use coarser axes, or more devices.", self)
        checks.finish(self, mask, terminal, start, R)
        set_band(self, bandwidth, None if shortlists(self) else table)  # Very many actions seldom all make short moves.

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

    def _map_rows(self, fn: RowFunction, shared: bool) -> Any:
        if not (shared and self._moves._shared):
            return super()._map_rows(fn, shared)
        states, which = self._moves._representatives()
        return jax.tree.map(lambda table: take(table, which), map_rows(self, fn, states))

    def _narrowed(self, actions: Array) -> Self:
        known = (actions >= 0) & (actions < self.n_actions)
        actions = actions.clip(0, self.n_actions - 1)
        mask, reward = (None if x is None else take_along(x, actions) for x in (self.mask, self._reward))
        mask = jnp.broadcast_to(known if mask is None else known & mask, (self.n_states, actions.shape[1]))
        survival = self._survival and self._survival.of(actions)
        return self._with(_moves=self._moves._narrowed(actions), _reward=reward, mask=mask, _survival=survival)

    def _averaging(self, v: Array, bad_mass: float) -> Callable[[Self], Array]:
        """The mean of v, for this model or one with some of its actions. What they share is done now.

        A bad row is divided by `bad_mass` in place of its own.
        """
        mean = self._exogenous.mean(v) / jnp.where(self._exogenous.valid(), 1, bad_mass)
        return lambda model: model._moves._mean(mean, bad_mass, inputs.row_tolerance(self._n_outcomes))

    def _numbered(self, start: Any) -> Any:
        with eagerly_if_concrete(self.states, start):
            return self.states.index(start) if isinstance(start, Mapping) else start

    def _name(self, state: int, action: int | None = None) -> str:
        pair = f"state ({self.states._label(state)})"
        return pair if action is None else f"{pair}, action ({self.actions._label(action)})"

    def _fault(self, state: int, action: int) -> str | None:
        return grid_checks.fault(self, state, action)
