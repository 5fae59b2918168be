"""What the models that can list their outcomes have in common: every pass is a sum over them."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxdp.models.base import Differences, Model, Outcomes, RowSums
from jaxdp.numerics.arrays import is_nonzero, least_payment, roundoff, take, two_sum
from jaxdp.numerics.autodiff import finite, gathered, overwrite
from jaxdp.numerics.by_row import accurate_totals, row_totals
from jaxdp.plan import FAIR_BET

Term = Callable[[Outcomes], Any]
Columns = Callable[[Array | int, int], Outcomes]

# XLA stores a gather before it reduces it, but fuses a written-out sum. That is five times faster on a CPU.
WRITTEN_OUT = 8
BLOCK_ENTRIES = 2**21


def at_successors(v: Array, next_state: Array) -> Array:
    """`take(v, next_state)`, with a transpose that stays accurate where very many states lead to one."""
    single = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
    return gathered(lambda v, index: lax.gather(v, index, single, (1,), mode="clip"), v, next_state[..., None])


def block_width(n_rows: int, n_outcomes: int) -> int:
    """How many outcomes of every row to take at a time: few enough to bound both memory and rounding."""
    width = n_outcomes if n_outcomes <= 64 else max(32, math.isqrt(n_outcomes) // 2)
    return max(1, min(width, BLOCK_ENTRIES // n_rows))


def sum_outcomes(
    term: Term, columns: Columns, n_rows: int, n_outcomes: int, written_out: bool, stored: bool = False
) -> Any:
    """Sums `term(outcomes)`, an array that vanishes with `prob`, over the last axis. The sums of a tuple are stacked.

    `columns(first, width)` gives that range of every row's outcomes. Blocks run over outcomes, never over
    states, so that a model sharded over its states stays so. An accelerator would stride through `stored`
    outcomes once for each block, so it takes them in one pass.
    """

    def part(outcomes: Outcomes) -> Array:
        terms = term(outcomes)
        return jnp.stack([x.sum(-1) for x in terms]) if isinstance(terms, tuple) else terms.sum(-1)

    if written_out and n_outcomes <= WRITTEN_OUT:
        if isinstance(terms := term(columns(0, n_outcomes)), tuple):  # Written out, each sum would gather for itself.
            return jnp.stack(row_totals(*terms))
        return functools.reduce(jnp.add, (part(columns(k, 1)) for k in range(n_outcomes)))
    width = block_width(n_rows, n_outcomes)
    if width == n_outcomes:
        return part(columns(0, width))

    @jax.checkpoint
    def block(first: Array) -> Any:
        # The last block is moved back to fit, and what it then repeats is given no probability.
        start = jnp.minimum(first, n_outcomes - width)
        outcomes = columns(start, width)
        fresh = lax.expand_dims(start + jnp.arange(width) >= first, range(outcomes.prob.ndim - 1))
        return part(outcomes._replace(prob=jnp.where(fresh, outcomes.prob, 0)))

    def add(sums: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], None]:
        (total, lost), new = sums, block(first)
        return (total + new, lost + _lost(total, new)), None

    def in_blocks() -> Array:
        firsts = jnp.arange(0, n_outcomes, width, dtype=jnp.int32)
        like = jax.eval_shape(block, firsts[0])
        zero = jnp.zeros(like.shape, like.dtype)
        return jnp.add(*lax.scan(add, (zero, zero), firsts)[0])

    @jax.checkpoint
    def in_one_pass() -> Array:
        terms = term(columns(0, n_outcomes))
        totals = row_totals if block_width(1, n_outcomes) == n_outcomes else accurate_totals
        return jnp.stack(totals(*jnp.broadcast_arrays(*terms))) if isinstance(terms, tuple) else totals(terms)[0]

    return lax.platform_dependent(cpu=in_blocks, default=in_one_pass) if stored else in_blocks()


def suits_one_by_one(n_rows: int, n_outcomes: int) -> bool:
    """Whether `expect_one_by_one` has enough rows for each step, and few enough steps to round."""
    return n_rows >= 4096 and WRITTEN_OUT < n_outcomes <= 256


def expect_one_by_one(column: Callable[[Array], tuple[Array, Array]], n_outcomes: int, v: Array) -> Array:
    """The sum of prob * v[next_state], where `column(k)` is outcome k of every row.

    Finding the successor, gathering and adding are then one fused pass, several times faster than blocks.
    """

    @jax.checkpoint
    def term(k: Array) -> Array:
        next_state, prob = column(k)
        return prob * at_successors(v, next_state)

    order = jnp.arange(n_outcomes, dtype=jnp.int32)
    like = jax.eval_shape(term, order[0])
    return lax.scan(lambda total, k: (total + term(k), None), jnp.zeros(like.shape, like.dtype), order)[0]


def _lost(a: Array, b: Array) -> Array:
    return finite(two_sum(lax.stop_gradient(a), lax.stop_gradient(b))[1])


class Tabular(Model):
    """A model whose rows are lists of outcomes."""

    @abstractmethod
    def _sum(self, term: Term) -> Any:
        """Sums `term(outcomes)` over each row."""

    @property
    @abstractmethod
    def _n_outcomes(self) -> int:
        """The length of the longest row."""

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
            return (is_nonzero(o.prob) & (jnp.minimum(here, there) >= 0) & (jnp.abs(there - here) > 1)).astype(
                self.dtype
            )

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
