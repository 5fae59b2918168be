"""A model as solvers see it: rows normalised, and what is ignored masked out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxdp.models.base import Model, Survey, survey
from jaxdp.models.evaluation import without_noise
from jaxdp.models.inputs import SUM_TOLERANCE
from jaxdp.numerics.autodiff import guarded


class Prepared(NamedTuple):
    model: Model
    R: Float[Array, "S A"]
    """-inf where the action is unavailable, and 0 in terminal states."""
    mass: Float[Array, "S A"]
    reward_error: Float[Array, "S A"] | None
    terminal: Bool[Array, " S"]
    terms: Array
    """How many roundings of the values' size can add up in `mean`."""
    in_band: Array
    """Whether the model has a band, and keeps to it."""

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
        return ~((bad_row | bad_reward).any(1) | stuck).any()

    def normalise(self, sums: Array) -> Array:
        """Divides by the row sums. The result is 0 for rows that do not count, or are invalid."""
        usable = self.live & (self.mass > 0.5) & (self.mass < 2)
        return jnp.where(usable, sums, 0) / jnp.where(usable, self.mass, 1)

    def mean(self, v: Float[Array, " S"]) -> Float[Array, "S A"]:
        """E[v(s') | s, a]."""
        sums = guarded(lambda a: a[0]._expect(a[1]), lambda a: (a[0]._cleaned(), a[1]), (self.model, v))
        return self.normalise(sums)

    def chance(self, states: Bool[Array, " S"]) -> Float[Array, "S A"]:
        """The probability of moving into these states. For graph searches, rounding noise is no transition."""
        x, magnitudes = states.astype(self.R.dtype), self.model._magnitudes()
        return (
            self.mean(x) if magnitudes is None else without_noise(self.mean(x), self._replace(model=magnitudes).mean(x))
        )

    def jumps(self, place: Array, pairs: Bool[Array, "S A"]) -> Array:
        """Whether any of these pairs can move by more than one place, however rarely. A negative place is exempt."""
        model, place = lax.stop_gradient((self.model, place))
        pairs &= self.live
        return lax.cond(pairs.any(), lambda: (model._jumps(place) & pairs).any(), lambda: jnp.array(False))

    def action_values(self, v: Float[Array, " S"], gamma: Array | float) -> Float[Array, "S A"]:
        return self.R + gamma * self.mean(v)


def prepare(model: Model, checked: Survey | None = None, *, compact: bool = True) -> Prepared:
    """Surveys the model, unless the survey made when it was built is given."""
    mass, R, reward_error, terms = checked or survey(model)
    if model.mask is not None:
        R = jnp.where(model.mask, R, -jnp.inf)
    terminal = jnp.zeros(model.n_states, bool)
    if model.terminal is not None:
        terminal = model.terminal
        R = jnp.where(terminal[:, None], 0, R)
    if compact and model._tabulates:
        model = guarded(lambda model: model._tabulated(), lambda model: model._cleaned(), model)
    terms = jnp.asarray(model._product_terms if terms is None else jnp.maximum(terms, model._product_terms), R.dtype)
    prepared = Prepared(model, R, mass, None, terminal, terms, jnp.array(False))
    if compact and model._band:
        prepared = prepared._replace(in_band=~prepared.jumps(model._band.blocks(model.n_states), prepared.live))
    if reward_error is not None:
        return prepared._replace(reward_error=jnp.where(prepared.live, reward_error, 0))
    return prepared
