"""A model as solvers see it: rows normalised, and what is ignored masked out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxdp import plan as plans
from jaxdp.models.base import Differences, Model, RowSums, row_sums
from jaxdp.models.discount import Discount
from jaxdp.models.evaluation import without_noise
from jaxdp.models.inputs import SUM_TOLERANCE
from jaxdp.numerics.autodiff import guarded
from jaxdp.numerics.loop import when
from jaxdp.plan import Plan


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
    terms: Array
    """How many roundings of the values' size can add up in one of the model's sums."""
    in_band: Array
    """Whether the plan is to use the model's band, and the model keeps to it."""
    shortlist: Shortlist | None = None

    @property
    def live(self) -> Bool[Array, "S A"]:
        """The pairs whose rows count."""
        available = self.R != -jnp.inf
        return available if self.model.terminal is None else available & ~self.terminal[:, None]

    @property
    def inputs(self) -> tuple[Array, Array]:
        """Small arrays that depend on everything in the model that can be differentiated."""
        return self.R, self.mass

    def faults(self) -> tuple[Array, Array, Array]:
        """The pairs with a bad row, the pairs with a bad reward, and the states with no action."""
        bad_row = self.live & ~(jnp.abs(self.mass - 1) <= SUM_TOLERANCE)
        return bad_row, ~(self.R < jnp.inf), ~(self.R != -jnp.inf).any(1)

    def valid(self) -> Array:
        bad_row, bad_reward, stuck = self.faults()
        return ~(bad_row | bad_reward | stuck[:, None]).any()

    def normalise(self, sums: Array) -> Array:
        """Divides by the row sums. The result is 0 for rows that do not count, or are invalid."""
        usable = self.live & is_usable(self.mass)
        return jnp.where(usable, sums, 0) / jnp.where(usable, self.mass, 1)

    def mean(self, v: Float[Array, " S"]) -> Float[Array, "S A"]:
        """E[v(s') | s, a]."""
        sums = guarded(lambda a: a[0]._expect(a[1]), lambda a: (a[0]._cleaned(), a[1]), (self.model, v))
        return self.normalise(sums)

    def differences(self, high: Array, low: Array) -> Differences:
        """E[v(s') - v(s) | s, a] for v = high + low, and 0 for rows that do not count."""
        return Differences(*(jnp.where(self.live, x, 0) for x in self.model._differences(high, low)))

    def chance(self, states: Bool[Array, " S"]) -> Float[Array, "S A"]:
        """The probability of moving into these states. For graph searches, rounding noise is no transition."""
        x, magnitudes = states.astype(self.R.dtype), self.model._magnitudes()
        return (
            self.mean(x) if magnitudes is None else without_noise(self.mean(x), self._replace(model=magnitudes).mean(x))
        )

    def moves_far(self, place: Array, pairs: Bool[Array, "S A"]) -> Array:
        """Whether any of these pairs can move by more than one place, however rarely. A negative place is exempt."""
        model, place = lax.stop_gradient((self.model, place))
        pairs &= self.live
        return when(pairs.any(), lambda _: (model._moves_far(place) & pairs).any(), jnp.array(False))

    def shares_matrix(self, batched: Any) -> bool:
        """Whether a batch, in which the flagged leaves vary, can do its backups as one matrix product."""
        transitions = [getattr(batched.model, name) for name in self.model._leaves]
        return self.model._structure.dense and not any(jax.tree.leaves(transitions))


def is_usable(mass: Array) -> Array:
    """Whether a row can be divided by its sum safely. That takes in every valid row."""
    return (mass > 0.5) & (mass < 2)


def plan_for(model: Model, discount: Discount | None = None, **options: bool) -> Plan:
    """The plan at this discount, or else at any. The options are those of `plan.for_horizon`."""
    general = plans.choose(model.n_states, model._structure, model._band.width if model._band else None)
    if discount is None or not discount.known_complement:
        return general
    return plans.for_horizon(general, 1 / discount.known_complement, model.dtype, **options)


def prepare(model: Model, checked: RowSums | None = None, plan: Plan = plans.ONE_BACKUP) -> Prepared:
    """Sums the model's rows, unless the sums taken when it was built are given."""
    mass, R, reward_error, terms = checked or row_sums(model)
    if model.mask is not None:
        R = jnp.where(model.mask, R, -jnp.inf)
    terminal, has_terminal = jnp.zeros(model.n_states, bool), jnp.array(False)
    if model.terminal is not None:
        terminal, has_terminal = model.terminal, model.terminal.any()
        R = jnp.where(terminal[:, None], 0, R)
    if plan.tabulate:
        model = guarded(lambda model: model._tabulated(), lambda model: model._cleaned(), model)
    least = model._structure.terms
    terms = jnp.asarray(least if terms is None else jnp.maximum(terms, least), R.dtype)
    prepared = Prepared(model, plan, R, mass, None, terminal, has_terminal, terms, jnp.array(False))
    if plan.linear == "banded":
        assert model._band
        prepared = prepared._replace(in_band=~prepared.moves_far(model._band.blocks(model.n_states), prepared.live))
    if reward_error is not None:
        return prepared._replace(reward_error=jnp.where(prepared.live, reward_error, 0))
    return prepared
