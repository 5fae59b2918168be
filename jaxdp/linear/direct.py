"""Direct solves of the system, dense or banded, refined until the residual is rounding."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import plan
from jaxdp.linear import banded, dense
from jaxdp.linear.chain import Chain
from jaxdp.linear.system import Attempt, System, unsolved
from jaxdp.models.base import Map
from jaxdp.numerics import loop
from jaxdp.numerics.arrays import is_float, matmul, roundoff, select
from jaxdp.numerics.autodiff import transpose

# From b to x and the gain.
Inverse = Callable[[Array], tuple[Array, Array]]


def factor(chain: Chain, complement: Array, step: Map | None = None) -> Map:
    """The inverse of I - (1 - complement) P, as a map. A band reads P by `step`, if that is given."""
    gamma, exits = 1 - complement, chain.exits(complement)
    if chain.plan.linear == "dense":
        matrix = dense.inverse(gamma * chain.matrix(), exits)
        return lambda b: matmul(matrix, b)
    band, read = chain.prepared.model._band, step or chain.transition()
    assert band is not None
    return banded.factor(band, lambda x: read(gamma * x), exits)


def init(chain: Chain) -> Inverse:
    """Factors a chain. One that is `relative` must be `singular`, or have `plan.least_complement` or more."""
    if chain.singular:
        return _regenerative(chain)
    whole = factor(chain, chain.discount.complement)

    def solve(b: Array) -> tuple[Array, Array]:
        x = whole(b)
        return x, chain.discount.complement * chain.average(x)

    return solve


def _regenerative(chain: Chain) -> Inverse:
    """The solve at a discount of 1, where I - P is singular.

    The chain is stopped at the state that it visits most. The gain is the reward of a round trip from there over the
    trip's length, and a relative value is what is earned beyond the gain until the chain gets there.
    """
    ones, step = jnp.ones(len(chain.ended), chain.dtype), chain.transition()
    negligible = jnp.array(plan.negligible_complement(chain.dtype), chain.dtype)
    home = chain.relative & chain.heaviest(transpose(factor(chain, negligible), ones)(negligible**0.5 * ones))
    until_home = factor(chain.changed(ended=chain.ended | home), negligible)

    def trips(b: Array) -> tuple[Array, Array]:
        x = until_home(jnp.where(home, 0, b))
        return x, chain.average(jnp.where(home, b + step(x), 0))

    time, trip = trips(ones)
    # A state that only the negligible discount stops is in another class, or too nearly so.
    time = jnp.where(time.max() * negligible < plan.linear_accuracy(chain.dtype) / plan.HEADROOM, time, jnp.nan)

    def solve(b: Array) -> tuple[Array, Array]:
        x, reward = trips(b)
        gain = reward / jnp.where(trip > 0, trip, 1)
        return x - gain * time, gain

    return solve


class _Refinement(NamedTuple):
    reached: Attempt
    gain: Array
    residual: Array
    stalled: Array


def solve(
    system: System, inverse: Inverse, b: Array, mass: Array, target: Array | float, *, checked: bool
) -> tuple[Attempt, Array]:
    """The solution and its gain. If `checked`, they are accurate in slow modes too, which a residual cannot resolve."""
    chain, u, zeros = system.chain, roundoff(b.dtype), jnp.zeros_like(b)
    # The rounding of a long row can pass for a residual, and refining that away would ruin the slow modes.
    terms = chain.prepared.model._structure.terms + (chain.policy.shape[1] if is_float(chain.policy) else 0)
    precise = checked and terms > plan.DIRECT_AIM / 2
    source = b
    if system.transposed:
        # The right side whose plain solution has the mass that is asked for.
        missing = chain.average(chain.discount.complement * mass - b)
        source += jnp.where(jnp.abs(missing) > plan.RESIDUAL_AIM * u * chain.average(jnp.abs(b)), missing, 0)

    def refine(state: _Refinement) -> _Refinement:
        last, first = state.reached, state.reached.steps == 0
        if system.transposed:
            given = jnp.where(first & chain.singular, mass, 0)
            change, gain = jax.vjp(inverse, zeros)[1]((state.residual, given))[0], zeros
        else:
            change, gain = inverse(state.residual)
        new, residual = system.attempt(b, system.normalised(last.x + change, mass), last.steps + 1, precise)
        best = select(first | (new.residual < last.residual), new, last)
        stalled = ~(new.residual < plan.SLOW_REFINEMENT * last.residual)
        return _Refinement(best, jnp.where(first, gain, state.gain), residual, stalled)

    def finished(state: _Refinement) -> Array:
        return state.reached.within(plan.DIRECT_AIM, target) | state.stalled

    return loop.iterate(refine, _Refinement(unsolved(zeros), zeros, source, jnp.array(False)), finished)[:2]
