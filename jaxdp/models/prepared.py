"""A model as solvers see it: rows normalised, and what is ignored masked out."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxdp import plan as plans
from jaxdp.models.base import Differences, Map, Model, RowSums, row_sums
from jaxdp.models.discount import Survival
from jaxdp.models.evaluation import without_noise
from jaxdp.models.inputs import row_tolerance
from jaxdp.numerics.arrays import take
from jaxdp.numerics.autodiff import finite, guarded, overwrite, transpose
from jaxdp.numerics.by_row import any_in_row
from jaxdp.numerics.floats import is_nonzero, least_payment, roundoff
from jaxdp.numerics.loop import when
from jaxdp.plan import Plan

# What a survival factor adds to `Prepared.terms`, each of which counts 2 roundoffs: 5 are its own, and 1 the product's.
_SURVIVAL_TERMS = 3


class Shortlist(NamedTuple):
    """Where a model with only some actions came from."""

    whole: Model
    actions: Int[Array, "S K"]


class Prepared(NamedTuple):
    model: Model
    plan: Plan
    R: Float[Array, "S A"]
    """-inf where the action is unavailable, and 0 in terminal states."""
    mass: Float[Array, "S A"]
    reward_error: Float[Array, "S A"] | None
    terminal: Bool[Array, " S"]
    has_terminal: Array
    """Whether anything ends an episode: a terminal state, or a survival."""
    terms: Array
    """How many roundings of the values' size can add up in one of the model's sums."""
    in_band: Array
    """Whether the plan is to use the model's band, and the model keeps to it."""
    shortlist: Shortlist | None = None
    survival: Survival | None = None
    """If given, each row counts as multiplied by its factor, in every product and in the graph."""

    @property
    def live(self) -> Bool[Array, "S A"]:
        """The pairs whose rows count."""
        available = self.R != -jnp.inf
        return available if self.model.terminal is None else available & ~self.terminal[:, None]

    @property
    def whole(self) -> Model:
        """The model with all its actions."""
        return self.shortlist.whole if self.shortlist else self.model

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Small arrays that depend on everything in the model that can be differentiated."""
        return self.R, self.mass, self.survival

    def surviving(self, survival: Survival | None) -> "Prepared":
        """The same model with a discount that varies. A bad entry makes its row bad."""
        if survival is None:
            return self
        return self._replace(
            mass=overwrite(self.mass, jnp.isnan(survival.factor), jnp.nan),
            has_terminal=jnp.array(True),
            terms=self.terms + _SURVIVAL_TERMS,
            survival=survival.map(finite),
        )

    def by_pair(self, table: Array) -> Float[Array, "S A"]:
        return jnp.broadcast_to(table, self.R.shape)

    def whole_rows(self, pairs: Bool[Array, "S A"]) -> Bool[Array, "S A"]:
        """Those of the pairs whose row keeps just its mass. For the graph, the others are a way to end."""
        return pairs if self.survival is None else pairs & (self.survival.loss == 0)

    def ending(self, states: Bool[Array, " S"], pairs: Bool[Array, "S A"]) -> Bool[Array, " S"]:
        """These states, and those in which one of the pairs is such a way to end."""
        return states if self.survival is None else states | (pairs & ~self.whole_rows(pairs)).any(1)

    def _moving(self, pairs: Bool[Array, "S A"]) -> Bool[Array, "S A"]:
        """Those of the pairs that lead anywhere."""
        return pairs if self.survival is None else pairs & (self.survival.factor > 0)

    def faults(self) -> tuple[Array, Array, Array]:
        """The pairs with a bad row, the pairs with a bad reward, and the states with no action."""
        bad_row = self.live & ~(jnp.abs(self.mass - 1) <= row_tolerance(self.model._n_outcomes))
        return bad_row, ~(self.R < jnp.inf), ~(self.R != -jnp.inf).any(1)

    def valid(self) -> Array:
        bad_row, bad_reward, _ = self.faults()
        bad, available = any_in_row(bad_row | bad_reward, self.R != -jnp.inf)
        return (available & ~bad).all()

    def normalise(self, sums: Array) -> Array:
        """Divides by the row sums, and applies the survival. It gives 0 for rows that do not count, or are invalid."""
        usable = self.live & is_usable(self.mass)
        means = jnp.where(usable, sums, 0) / jnp.where(usable, self.mass, 1)
        return means if self.survival is None else self.survival.factor * means

    def mean(self, v: Float[Array, " S"]) -> Float[Array, "S A"]:
        """E[v(s') | s, a]."""
        sums = guarded(lambda a: a[0]._expect(a[1]), lambda a: (a[0]._cleaned(), a[1]), (self.model, v))
        return self.normalise(sums)

    def differences(self, high: Array, low: Array) -> Differences:
        """E[v(s') | s, a] - v(s) for v = high + low, and 0 for rows that do not count."""
        return self.counted(self.model._differences(high, low), high)

    def counted(self, change: Differences, high: Array) -> Differences:
        """`differences`, from the model's own."""
        if self.survival is not None:
            factor = self.survival.factor
            lost = self.survival.loss * high[:, None]
            size = factor * change.size + jnp.abs(lost)
            error = factor * change.error + 10 * roundoff(high.dtype) * size  # `docs/theory.md` counts these.
            change = Differences(factor * change.mean - lost, size, error)
        return Differences(*(jnp.where(self.live, x, 0) for x in change))

    @partial(jax.jit, static_argnums=1)  # A solve searches in many places, and traces this once.
    def _edges(self, transposed: bool, x: Array) -> Array:
        """Where the graph's matrix, or its transpose, takes the flags x. Rounding noise is no move."""

        def apply(product: Map, x: Array) -> Array:
            return transpose(product, self.R[:, 0])(x) if transposed else product(x)

        x, magnitudes = x.astype(self.R.dtype), self.model._magnitudes()
        if magnitudes is None:
            return (self.model._edges_from(x) if transposed else self.model._edges(x)) > 0
        return without_noise(apply(self.mean, x), apply(self._replace(model=magnitudes).mean, x)) > 0

    def can_enter(self, states: Bool[Array, " S"]) -> Bool[Array, "S A"]:
        """The pairs that can lead to one of these states, however rarely. It is undefined if they are not live."""
        return self._moving(self._edges(False, states))

    def can_end(self, states: Bool[Array, " S"]) -> Bool[Array, "S A"]:
        """The same, with the pairs that can end by their survival."""
        entering = self.can_enter(states)
        return entering if self.survival is None else entering | (self.survival.loss != 0)

    def moves(self) -> tuple[Array, Array]:
        """`Entries.moves`, for the host."""
        pair, next_state = self.model._entries().moves()
        if self.survival is None:
            return pair, next_state
        return pair, jnp.where(take(self._moving(self.live).ravel(), pair), next_state, -1)

    def doomed(self, v: Float[Array, " S"], gamma: Array) -> Bool[Array, "S A"]:
        """The live pairs whose future is worth -inf, since they can lead to a state that is."""
        constant, dead = lax.stop_gradient(self), (v == -jnp.inf) & (gamma > 0)
        return when(dead.any(), lambda _: constant.live & constant.can_enter(dead), jnp.zeros(self.R.shape, bool))

    def entered_by(self, pairs: Bool[Array, "S A"]) -> Bool[Array, " S"]:
        """The states to which one of these live pairs can lead."""
        return self._edges(True, self._moving(pairs))

    def far_pairs(self, place: Array, pairs: Bool[Array, "S A"]) -> Bool[Array, "S A"]:
        """Those of the pairs that can move by more than one place, however rarely. A negative place is exempt."""
        model, place = lax.stop_gradient((self.model, place))
        pairs = self._moving(pairs & self.live)
        return when(pairs.any(), lambda pairs: pairs & model._moves_far(place), pairs)

    def may_leave(self, region: Array, pairs: Bool[Array, "S A"]) -> Bool[Array, " S"]:
        """Where pairs that a search found to keep to their region have a way out that it took for rounding noise."""
        if self.model._magnitudes() is None:
            return jnp.zeros(len(pairs), bool)
        return self.far_pairs(2 * region.astype(jnp.int32), pairs).any(1)

    def shares_matrix(self, batched: Any) -> bool:
        """Whether a batch, in which the flagged leaves vary, can do its backups as one matrix product."""
        transitions = [getattr(batched.model, name) for name in self.model._leaves]
        return self.model._structure.dense and not any(jax.tree.leaves(transitions))


def is_usable(mass: Array) -> Array:
    """Whether a row can be divided by its sum safely. That takes in every valid row."""
    return (mass > 0.5) & (mass < 2)


def prepare(model: Model, checked: RowSums | None = None, plan: Plan = plans.ONE_BACKUP) -> Prepared:
    """Sums the model's rows, unless the sums taken when it was built are given."""
    mass, R, reward_error, terms = checked or row_sums(model)
    if model.mask is not None:
        R = jnp.where(model.mask, R, -jnp.inf)
    terminal, has_terminal = jnp.zeros(model.n_states, bool), jnp.array(False)
    if model.terminal is not None:
        terminal, has_terminal = model.terminal, model.terminal.any()
        R = jnp.where(terminal[:, None], 0, R)
    payoff, survival = model._payoff, model._survival
    if plan.host and not plans.suits_host(model.n_states, model._structure):
        plan = dataclasses.replace(plan, host=False)
    if plan.tabulate:
        model = guarded(lambda model: model._tabulated(), lambda model: model._cleaned(), model)
    least = model._structure.terms
    terms = jnp.asarray(least if terms is None else jnp.maximum(terms, least), R.dtype)
    prepared = Prepared(model, plan, R, mass, None, terminal, has_terminal, terms, jnp.array(False))
    prepared = prepared.surviving(survival)
    if plan.linear == "banded":
        assert model._band
        prepared = prepared._replace(
            in_band=~prepared.far_pairs(model._band.blocks(model.n_states), prepared.live).any()
        )
    if reward_error is not None:
        prepared = prepared._replace(reward_error=jnp.where(prepared.live, reward_error, 0))
    return prepared if payoff is None else _paying_on_arrival(prepared, payoff)


def _paying_on_arrival(prepared: Prepared, payoff: Array) -> Prepared:
    """The same model with the mean of `payoff` at the next state added to each reward."""
    R, error, u = prepared.R, prepared.reward_error, roundoff(payoff.dtype)
    constant, fixed = lax.stop_gradient((prepared, payoff))
    paid = prepared.live & constant.can_enter(is_nonzero(fixed))
    size = constant.mean(jnp.abs(fixed))
    total, least = R + prepared.mean(payoff), least_payment(R.dtype)
    # A payment too small for the dtype is still something, as in `Tabular._row_sums`.
    total = overwrite(total, paid & (total == 0) & (size < least), least)
    # As many roundoffs as `bounds.backup_rounding` counts for a mean, and one for the addition.
    own = u * ((2 * prepared.terms + 6) * size + jnp.abs(lax.stop_gradient(finite(total)))) + prepared.terms * least
    return prepared._replace(R=total, reward_error=jnp.where(paid, own, 0) + (0 if error is None else error))
