"""What the models that can list their outcomes have in common: every pass is a sum over them."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxdp.models.base import Differences, Model, Outcomes, RowSums
from jaxdp.models.sums import WRITTEN_OUT, Term, at_successors, block_width
from jaxdp.numerics.arrays import take
from jaxdp.numerics.autodiff import finite, overwrite
from jaxdp.numerics.floats import is_nonzero, least_payment, roundoff
from jaxdp.plan import FAIR_BET


class Tabular(Model):
    """A model whose rows are lists of outcomes."""

    @abstractmethod
    def _sum(self, term: Term) -> Any:
        """Sums `term(outcomes)` over each row."""

    @property
    def _terms(self) -> int:
        """How many roundings can add up in `_sum`."""
        return max(WRITTEN_OUT, block_width(1, self._n_outcomes)) + 2

    def _sum_of_payments(self, term: Term) -> Any:
        """`_sum`, for a term that reads no next state."""
        return self._sum(term)

    def _expect(self, v: Array) -> Array:
        return self._sum(lambda o: o.prob * at_successors(v, o.next_state))

    def _edges(self, x: Array) -> Array:
        return self._sum(lambda o: jnp.where(is_nonzero(o.prob), take(x, o.next_state), 0))

    def _at_origin(self, v: Array, outcomes: Outcomes) -> Array:
        """`v[outcomes.state]`."""
        return v[:, None, None]

    def _checked_prob(self, o: Outcomes) -> Array:
        """The probabilities, with NaN for a bad outcome."""
        outside = (o.next_state < 0) | (o.next_state >= self.n_states)
        return overwrite(o.prob, (o.prob < 0) | (outside & (o.prob != 0)), jnp.nan)

    def _mass(self) -> Array:
        return self._sum(self._checked_prob)

    def _moves_far(self, place: Array) -> Array:
        def far(o: Outcomes) -> Array:
            here, there = self._at_origin(place, o), take(place, o.next_state)
            beyond = (jnp.minimum(here, there) >= 0) & (jnp.abs(there - here) > 1)
            return (is_nonzero(o.prob) & beyond).astype(self.dtype)

        return self._sum(far) > 0

    def _row_sums(self) -> RowSums:
        if not self._reward_by_outcome:
            return RowSums(self._mass(), self._reward, None)

        least = least_payment(self.dtype)

        def terms(o: Outcomes) -> tuple[Array, ...]:
            assert o.reward is not None
            paid = o.prob * finite(o.reward)
            special = jnp.where((o.prob > 0) & ~jnp.isfinite(o.reward), o.reward, 0)
            pays = is_nonzero(o.prob) & is_nonzero(finite(o.reward))
            # A payment too small for the dtype keeps its sign, which at a discount of 1 decides what a cycle earns.
            paid = overwrite(paid, pays & (jnp.abs(paid) < least), lax.stop_gradient(jnp.copysign(least, o.reward)))
            return paid, *lax.stop_gradient((jnp.abs(paid), special, pays.astype(paid.dtype)))

        mass = self._mass()
        paid, size, special, count = self._sum_of_payments(terms)
        mean = paid / jnp.where(mass > 0, finite(mass), 1)
        u = roundoff(self.dtype)
        # A fair bet pays exactly 0, or at a discount of 1 its rounding would be earned for ever.
        fair = (jnp.abs(mean) <= FAIR_BET * u * size) & (size > 0)
        mean = overwrite(mean, fair | (special != 0), special)
        error = u * ((jnp.minimum(count, self._terms) + 6) * size + (self._terms + 2) * jnp.abs(finite(mean)))
        return RowSums(mass, mean, lax.stop_gradient(error + count * least))

    def _net_inflow(self, y: Float[Array, " S"]) -> Float[Array, " S"]:
        """What flows into each state of a one-action model, less what flows out, when the states hold `y`.

        Each flow is split into a multiple of one small unit, whose sums are exact, and a remainder. So rounding
        neither makes nor loses mass, which a slow chain would amplify.
        """
        ceiling = 4 * jnp.abs(y).sum()

        def across(x: Array) -> Array:
            def term(o: Outcomes) -> Array:
                flow = o.prob * self._at_origin(y, o)
                coarse = (flow + ceiling) - ceiling
                changes = [take(part, o.next_state) - self._at_origin(part, o) for part in x]
                return coarse * changes[0] + (flow - coarse) * changes[1]

            return self._sum(term).sum()

        return jax.grad(across)(jnp.zeros((2, len(y)), y.dtype)).sum(0)

    def _differences(self, high: Array, low: Array) -> Differences:
        def terms(o: Outcomes) -> tuple[Array, ...]:
            coarse = take(high, o.next_state) - self._at_origin(high, o)
            fine = take(low, o.next_state) - self._at_origin(low, o)
            size = jnp.abs(coarse) + jnp.abs(fine)
            return o.prob, o.prob * (coarse + fine), o.prob * size, (o.prob != 0).astype(o.prob.dtype)

        mass, change, size, count = self._sum(terms)
        error = roundoff(self.dtype) * (jnp.minimum(count, self._terms) + 3) * (size + jnp.abs(change))
        return Differences(change / mass, size, error)
