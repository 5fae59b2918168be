"""The moves that a step function makes between the points of a `Space`.

Arrays here have one axis for each axis of the state, then one for actions and one for events. Along those that an
array does not depend on, it has length 1. So where the next state depends only on the action, it is located, and its
value is read, once for each action and not for each pair.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import plan
from jaxdp.models import axes, checks, inputs
from jaxdp.models.base import Entries, Model, Outcomes, RowSums
from jaxdp.models.functions import Function, without_nan
from jaxdp.models.pointwise import pointwise, reads
from jaxdp.models.rows import RowFunction
from jaxdp.models.space import Markov, Space
from jaxdp.models.sparse import SparseMDP, reweighted
from jaxdp.models.sums import WRITTEN_OUT, Term, at_successors, block_width, sum_outcomes
from jaxdp.models.tabular import Tabular
from jaxdp.numerics.arrays import pick, take
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.plan import Structure


class Landing(NamedTuple):
    """Where the outcomes of some pairs lead: among the corners of one cell."""

    first: Array
    """The index of its first corner."""
    shares: list[Array]
    """On each axis that interpolates, the weight of the far side."""
    found: Array
    """Whether the next state is in the space."""


def arguments_of(*spaces: Space | None) -> list[dict[str, jax.ShapeDtypeStruct]]:
    """The types of the state, the action and any event that `step` is given."""

    def scalar(axis: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (), jnp.result_type(int) if isinstance(axis, int) else jax.tree.leaves(axis)[0].dtype
        )

    return [{name: scalar(axis) for name, axis in space._axes.items()} for space in spaces if space is not None]


class Moves(Tabular):
    """The model in which Markov axes stand still. Its outcomes are the events, each shared among a cell's corners."""

    step: Function
    captured: tuple
    params: Any
    states: Space
    actions: Space
    events: Space | None
    listed: Array | None = None
    """`[S, K]` or `[1, K]`, the actions to keep. None keeps all."""
    weights: Array | None = None
    """`[S, K]`, if the one action of this model is a weighted sum of those."""
    _leaves = ("captured", "params", "states", "actions", "events", "listed", "weights")
    _static = ("step",)

    def __init__(self, R: Any, mask: Any = None, terminal: Any = None, start: Any = None, **fields: Any) -> None:
        """Only `replace` comes here, on a policy's chain that was too large to store."""
        vars(self).update(fields)
        checks.finish(self, mask, terminal, start, R)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"step": self.step}

    @property
    def n_states(self) -> int:
        return self.states.size

    @property
    def n_actions(self) -> int:
        return self._n_listed if self.weights is None else 1

    @property
    def dtype(self) -> jnp.dtype:
        data = self.params, self.states, self.actions, self.events
        return inputs.float_dtype(*jax.tree.leaves((self._function.result, data)))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        spaces = (space._batch_shape for space in (self.states, self.actions, self.events) if space is not None)
        return self.step.batch_shape(self.captured, self.params) or next(filter(None, spaces), ())

    @property
    def _function(self) -> Function:
        params = self.params
        if n := len(self._batch_shape):
            params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[n:], x.dtype), params)
        return self.step.fitted(self.captured, params, *arguments_of(self.states, self.actions, self.events))

    @property
    def _n_listed(self) -> int:
        return self.actions.size if self.listed is None else self.listed.shape[-1]

    @property
    def _n_events(self) -> int:
        return 1 if self.events is None else self.events.size

    @property
    def _cell_strides(self) -> list[int]:
        """For each axis that interpolates, how far apart two neighbouring points are."""
        shape, moved = self.states.shape, self._moved()
        return [math.prod(shape[k + 1 :]) for k, (name, axis) in moved.items() if axes.interpolates(axis)]

    @property
    def _n_outcomes(self) -> int:
        return self._n_events * 2 ** len(self._cell_strides) * (1 if self.weights is None else self._n_listed)

    @property
    def _structure(self) -> Structure:
        entries = self.n_states * self.n_actions * self._n_outcomes
        return Structure(self._terms, restricts="actions", table_entries=entries, entries=entries)

    def _entries(self) -> Entries:
        return Entries.of(self._listed())

    @property
    def _terms(self) -> int:
        if self._n_outcomes <= WRITTEN_OUT:
            return self._n_outcomes
        added = block_width(1, self._n_events) + 2 ** len(self._cell_strides) + 2
        return added + (0 if self.weights is None else self._n_listed)

    def _moved(self) -> dict[int, tuple[str, Any]]:
        """The axes that `step` moves, by their position."""
        return {k: named for k, named in enumerate(self.states._axes.items()) if not isinstance(named[1], Markov)}

    # Calling `step`.

    def _results(self, digits: list[Array], action: Array, event: Array) -> tuple[dict[str, Array], Array, Array]:
        """The next values, the probability and the reward, from positions that broadcast together."""
        arguments = [self.states._values(digits), self.actions._values(self.actions._digits(action))]
        if self.events is not None:
            arguments.append(self.events._values(self.events._digits(event)))
        values, *prob, reward = pointwise(self._function, self.captured, self.params, arguments)
        prob = prob[0] if prob else jnp.ones((1,) * reward.ndim)
        return values, prob.astype(self.dtype), reward.astype(self.dtype)

    def _landings(self, digits: list[Array], action: Array, event: Array) -> Outcomes:
        """Outcomes with a `Landing` for the next state."""
        values, prob, reward = self._results(digits, action, event)
        # A negative probability is as bad as NaN, but cannot spoil the derivatives of a row that is ignored.
        prob = overwrite(prob, ~jnp.isfinite(prob), -1.0)
        positions, shares, found = list(digits), [], jnp.array(True)
        for k, (name, axis) in self._moved().items():
            looked_up = action.size > self.actions.size and self._follows_from_action(name)
            place = self._place_of_each(name, action) if looked_up else axes.locate(axis, values[name])
            positions[k], found = place.point, found & place.found
            shares += [] if place.share is None else [finite(place.share.astype(self.dtype))]
        return Outcomes(self._index(digits), Landing(self._index(positions), shares, found), prob, reward)  # type: ignore[arg-type]

    def _place_of_each(self, name: str, action: Array) -> axes.Place:
        """For an axis that follows from the action: several times as fast as locating it again for each state."""
        every = jnp.arange(self.actions.size, dtype=jnp.int32)
        values = self._results(self.states._digits(every[:1]), every, every[:1])[0][name]
        places = axes.locate(self.states._axes[name], values)
        return jax.tree.map(lambda x: take(jnp.broadcast_to(x, every.shape), action), places)

    def _index(self, digits: list[Array]) -> Array:
        return sum(digit * math.prod(self.states.shape[k + 1 :]) for k, digit in enumerate(digits))  # type: ignore[return-value]

    def _corners(self, landings: Outcomes) -> Iterator[Outcomes]:
        """The outcomes that lead to each corner. A next state that is not in the space gets an index out of range."""
        first, shares, found = landings.next_state
        for sides in itertools.product((0, 1), repeat=len(shares)):
            prob = landings.prob
            index = first + sum(map(int.__mul__, sides, self._cell_strides))
            for far, share in zip(sides, shares, strict=True):
                prob = prob * (share if far else 1 - share)
            yield landings._replace(next_state=jnp.where(found, index, -self.n_states), prob=prob)

    def _columns(self, first: Array | int, width: int) -> Outcomes:
        """`_landings` for every pair, and a range of events."""
        shape, rank = self.states.shape, len(self.states.shape) + 2

        def positions(axis: int, n: int) -> Array:
            return jnp.arange(n, dtype=jnp.int32).reshape([n if k == axis else 1 for k in range(rank)])

        action = positions(rank - 2, self.actions.size) if self.listed is None else self._laid_out(self.listed)
        landings = self._landings(
            list(itertools.starmap(positions, enumerate(shape))), action, first + positions(rank - 1, width)
        )
        # Whatever they depend on, all the events count.
        prob = jnp.broadcast_to(landings.prob, (*landings.prob.shape[:-1], width))
        return landings._replace(prob=prob if self.weights is None else self._laid_out(self.weights) * prob)

    def _laid_out(self, table: Array) -> Array:
        """From `[S, K]` or `[1, K]` to the layout of this file."""
        shape = self.states.shape
        return table.reshape(*(shape if len(table) == self.n_states else (1,) * len(shape)), -1, 1)

    def _flattened(self, x: Array, trailing: tuple[int, ...] = ()) -> Array:
        """The inverse, for an array with no axis for events unless that is given."""
        whole = jnp.broadcast_to(x, (*self.states.shape, self._n_listed, *trailing))
        return whole.reshape(self.n_states, self._n_listed, *trailing)

    def _compact_sum(self, term: Term, corners: bool = True) -> Array:
        def over_corners(landings: Outcomes) -> Any:
            terms = map(term, self._corners(landings) if corners else [landings])
            total = jax.tree.map(lambda *x: functools.reduce(jnp.add, x), *terms)
            return tuple(jnp.broadcast_arrays(*total)) if isinstance(total, tuple) else total

        return sum_outcomes(
            over_corners, self._columns, self.n_states * self._n_listed, self._n_events, written_out=False
        )

    def _mean(self, v: Array, bad_mass: float, tolerance: float) -> Array:
        """The sum of prob * v[next_state] over each row's mass, or over `bad_mass` if the row is bad."""
        mass = self._compact_sum(self._checked_prob)
        total = self._compact_sum(lambda o: o.prob * at_successors(v, o.next_state))
        # With the division last, XLA stores a mean that many pairs share, and does not work it out again for each.
        return self._flattened(total / jnp.where(jnp.abs(mass - 1) <= tolerance, mass, bad_mass))

    # What a `Tabular` model provides.

    def _sum_of_payments(self, term: Term) -> Any:
        return self._sum(term, corners=False)

    def _sum(self, term: Term, corners: bool = True) -> Any:
        sums = self._compact_sum(term, corners)
        sums = (jax.vmap(self._flattened) if sums.ndim > len(self.states.shape) + 1 else self._flattened)(sums)
        return sums if self.weights is None else sums.sum(-1, keepdims=True)

    def _at_origin(self, v: Array, outcomes: Outcomes) -> Array:
        return v.reshape(*self.states.shape, 1, 1)

    @property
    def _reward_by_outcome(self) -> bool:
        return self._reward is None and self.events is not None and any(self._reads()[-1][2].values())

    def _reads(self) -> Any:
        """For each part of the result of `step`, whether it reads each axis of the state, the action and the event."""
        return reads(self._function, arguments_of(self.states, self.actions, self.events))

    def _follows_from_action(self, name: str) -> bool:
        state, action, *event = self._reads()[0][name]
        return any(action.values()) and not any(jax.tree.leaves((state, event)))

    @property
    def _shared(self) -> bool:
        """Whether the outcomes of a pair depend on its state through Markov axes alone, and its reward on no event."""
        moved = [name for name, _ in self._moved().values()]
        after, *prob, _ = self._reads()
        return not self._reward_by_outcome and not any(
            read[0][name] for read in (*after.values(), *prob) for name in moved
        )

    def _checked_prob(self, o: Outcomes) -> Array:
        valid = jnp.stack([x._valid() for x in (self.states, self.actions, self.events) if x is not None]).all()
        return overwrite(super()._checked_prob(o), ~valid, jnp.nan)

    def _row_sums(self) -> RowSums:
        if self._reward is not None:
            return super()._row_sums()
        if not self._reward_by_outcome:
            return RowSums(self._mass(), self._flattened(self._columns(0, 1).reward[..., 0]), None)  # type: ignore[index]
        # An action that pays -inf in every event is unavailable, whatever its probabilities.
        found = super()._row_sums()
        offers = self._sum_of_payments(lambda o: jnp.asarray(o.reward != -jnp.inf, self.dtype))
        return found._replace(reward=overwrite(found.reward, offers == 0, -jnp.inf))

    def _outcomes(self, state: Array, action: Array) -> Outcomes:
        origin = state[:, None, None]
        events = jnp.arange(self._n_events)[None, None]
        slots = action[:, None, None] if self.weights is None else jnp.arange(self._n_listed)[None, :, None]
        taken = slots if self.listed is None else self.listed[origin % len(self.listed), slots]
        landings = self._landings(self.states._digits(origin), taken, events)
        if self.weights is not None:
            landings = landings._replace(prob=self.weights[origin, slots] * landings.prob)
        whole = self._stacked(landings, lambda x: jnp.broadcast_to(x, (len(state), slots.shape[1], self._n_events)))
        next_state, prob, reward = (x.reshape(len(state), -1) for x in whole)
        return Outcomes(state[:, None], next_state, prob, reward if self._reward_by_outcome else None)

    def _reweighted(self, fn: RowFunction, actions: Array | None, weights: Array) -> Model:
        return reweighted(self, fn, actions, weights)

    def _representatives(self) -> tuple[Array, Array]:
        """The states with 0 on every axis that `step` moves, and for each state which of them has its Markov levels."""
        shape = [1 if k in self._moved() else n for k, n in enumerate(self.states.shape)]
        states = jnp.arange(self.n_states, dtype=jnp.int32).reshape(self.states.shape)[tuple(map(slice, shape))]
        return states.ravel(), jnp.broadcast_to(jnp.arange(states.size).reshape(shape), self.states.shape).ravel()

    def _stacked(self, landings: Outcomes, whole: Any) -> list[Array]:
        """The next states, probabilities and rewards, with the corners one after another along the last axis."""
        corners = [corner[1:] for corner in self._corners(landings)]
        return [jnp.concatenate(list(map(whole, parts)), -1) for parts in zip(*corners, strict=True)]

    def _listed(self) -> Outcomes:
        """All outcomes, `[S, A, K]`."""
        parts = self._stacked(self._columns(0, self._n_events), lambda x: self._flattened(x, (self._n_events,)))
        return Outcomes(
            jnp.arange(self.n_states)[:, None, None], *(x.reshape(self.n_states, self.n_actions, -1) for x in parts)
        )

    def _tabulated(self) -> SparseMDP:
        table = self._listed()
        return SparseMDP._unchecked(next_state=table.next_state, prob=table.prob)

    def _matrix(self) -> Array:
        return self._tabulated()._matrix()

    def _narrowed(self, actions: Array) -> Self:
        """With these of all the actions."""
        return self._with(listed=actions)

    def _restricted(self, actions: Array | None, weights: Array) -> Model:
        weights = weights.reshape(self.n_states, -1)
        if self.weights is not None:
            chain = self._with(weights=weights * self.weights)
        elif actions is None:
            chain = self._with(weights=weights)
        else:
            if self.listed is not None:
                actions = pick(jnp.broadcast_to(self.listed, (self.n_states, self._n_listed)), actions)
            chain = self._with(listed=actions[:, None], weights=weights)
        return chain._tabulated() if chain.n_states * chain._n_outcomes <= plan.CHAIN_ENTRIES else chain

    def _cleaned(self) -> Self:
        return self._with(params=without_nan(self.params), captured=without_nan(self.captured))
