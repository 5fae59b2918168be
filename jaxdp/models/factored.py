"""Models whose step has two parts: the action's own move, and then that of the Markov axes."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.models import checks
from jaxdp.models.base import Differences, Entries, Map, Model, Outcomes, RowSums
from jaxdp.models.exogenous import Exogenous
from jaxdp.models.rows import RowFunction
from jaxdp.models.sparse import SparseMDP, reweighted
from jaxdp.models.tabular import Tabular
from jaxdp.numerics.arrays import take
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.floats import is_nonzero, roundoff
from jaxdp.plan import Structure


class Factored(Model):
    """P = moves @ exogenous. The Markov axes are averaged over once for each state, and not for each pair."""

    _moves: Any
    """A `SparseMDP` or `Moves`, from a pair to the state after the decision."""
    _exogenous: Exogenous

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._moves.n_states, self._moves.n_actions

    @property
    def dtype(self) -> jnp.dtype:
        return self._moves.dtype

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._moves._batch_shape

    @property
    def _reward_by_outcome(self) -> bool:
        return self._reward is None

    @property
    def _levels(self) -> list[int]:
        """The length of each Markov axis."""
        return [Q.shape[-1] for Q in self._exogenous.matrices]

    @property
    def _n_outcomes(self) -> int:
        return self._moves._n_outcomes * math.prod(self._levels)

    @property
    def _structure(self) -> Structure:
        own = self._moves._structure
        # Each Markov axis adds a sum, whose weights were divided by theirs.
        terms = own.terms + sum(n + 1 for n in self._levels)
        return own._replace(terms=terms, after_states=True, entries=self.n_states * self.n_actions * self._n_outcomes)

    def _entries(self) -> Entries:
        return Entries.of(self._followed_by_exogenous(self._moves._listed()))

    def _edges(self, x: Array) -> Array:
        return self._moves._edges(self._exogenous.edges(x))

    def _differencing(self, high: Array, low: Array) -> Callable[[Any], Differences]:
        """`_differences`, for this model or one with some of its actions. What they share is done now.

        A change is that to the state after the decision, plus the mean change from there.
        """
        if not self._exogenous.matrices:
            return lambda model: model._moves._differences(high, low)
        onward = self._exogenous.differences(high, low)
        # As many roundoffs as `bounds.backup_rounding` counts for a mean.
        rounding = (2 * self._structure.terms + 5) * roundoff(self.dtype)

        def differences(model: Factored) -> Differences:
            own = model._moves._differences(high, low)
            mass, change, size = model._moves._sum(
                lambda o: (o.prob, *(o.prob * take(x, o.next_state) for x in onward))
            )
            mean = own.mean + change / mass
            return Differences(
                mean, own.size + size, own.error + rounding * size + roundoff(self.dtype) * jnp.abs(mean)
            )

        return differences

    def _expect(self, v: Array) -> Array:
        return self._moves._expect(self._exogenous.mean(v))

    def _differences(self, high: Array, low: Array) -> Differences:
        return self._differencing(high, low)(self)

    def _row_sums(self) -> RowSums:
        found = self._moves._row_sums() if self._reward is None else RowSums(self._moves._mass(), self._reward, None)
        return found._replace(mass=overwrite(found.mass, ~self._exogenous.valid(), jnp.nan))

    def _moves_far(self, place: Array) -> Array:
        highest = self._exogenous.greatest(place)
        lowest = -self._exogenous.greatest(-jnp.where(place < 0, place.max(), place))

        def far(o: Outcomes) -> Array:
            here = self._moves._at_origin(place, o)
            beyond = (take(highest, o.next_state) > here + 1) | (take(lowest, o.next_state) < here - 1)
            return (is_nonzero(o.prob) & (here >= 0) & beyond).astype(self.dtype)

        return self._moves._sum(far) > 0

    def _net_inflow(self, y: Array) -> Array:
        first = self._moves._net_inflow(y)
        # What a row lacks of 1 has left the chain, and the Markov axes must not move it.
        return first + self._exogenous.net_inflow(y * self._moves._mass()[:, 0] + first)

    def _followed_by_exogenous(self, first: Outcomes) -> Outcomes:
        """Whole steps, from outcomes of the moves."""
        next_state, prob = self._exogenous.outcomes(first.next_state, first.prob)
        reward = first.reward if self._reward is None else None
        if reward is not None:
            reward = jnp.repeat(reward, prob.shape[-1] // reward.shape[-1], axis=-1)
        return Outcomes(first.state, next_state, prob, reward)

    def _outcomes(self, state: Array, action: Array) -> Outcomes:
        return self._followed_by_exogenous(self._moves._outcomes(state, action))

    def _reweighted(self, fn: RowFunction, actions: Array | None, weights: Array) -> Model:
        return reweighted(self, fn, actions, weights)

    def _table(self) -> SparseMDP:
        """All transitions, stored. Ignored rows are empty, unless their outcomes must say that they pay -inf."""
        table = self._followed_by_exogenous(self._moves._listed())
        mass, mean, *_ = self._row_sums()
        live = self._unignored(mean != -jnp.inf)
        prob = jnp.where(live[..., None], overwrite(table.prob, jnp.isnan(mass)[..., None], jnp.nan), 0)
        reward = mean
        if self._reward is None and self._moves._reward_by_outcome:
            assert table.reward is not None
            refused = (mean == -jnp.inf)[..., None]
            prob = jnp.where(refused, 1 / prob.shape[-1], prob)
            reward = jnp.where(refused, -jnp.inf, table.reward)
        common = {name: getattr(self, name) for name in ("_band", "mask", "terminal", "start")}
        next_state = jnp.where(live[..., None], table.next_state, table.state)
        return SparseMDP._unchecked(next_state=next_state, prob=prob, _reward=reward, **common)

    def _after(self, moves: Any) -> Model:
        """The model with other moves, and no rewards."""
        exogenous = self._exogenous
        return FactoredMDP._unchecked(_moves=moves, _exogenous=exogenous) if exogenous.matrices else moves

    def _restricted(self, actions: Array | None, weights: Array) -> Model:
        return self._after(self._moves._restricted(actions, weights))

    def _tabulated(self) -> Model:
        return self._after(self._moves._tabulated())._with(_band=self._band, terminal=self.terminal)

    def _transition(self, transposed: bool) -> Map:
        move, exogenous = self._moves._transition(transposed), self._exogenous
        return (lambda y: exogenous.mean(move(y), True)) if transposed else lambda x: move(exogenous.mean(x))

    def _matrix(self) -> Array:
        return jnp.vectorize(lambda row: self._exogenous.mean(row, True), signature="(s)->(s)")(self._moves._matrix())

    def _cleaned(self) -> Self:
        return self._with(_moves=self._moves._cleaned())


table = compiled()(Factored._table)


class FactoredMDP(Factored):
    """The form that a `GridMDP` takes when its moves are stored, or are those of a policy."""

    _leaves = ("_moves", "_exogenous")

    def __init__(self, _moves: Tabular, _exogenous: Exogenous, R: ArrayLike, **keywords: Any) -> None:
        vars(self).update(_moves=_moves, _exogenous=_exogenous)
        checks.finish(self, R=R, **keywords)

    def _approximate(self) -> Self:
        moves = self._moves._approximate()
        return self._with(_moves=moves, _exogenous=jax.tree.map(lambda Q: Q.astype(moves.dtype), self._exogenous))
