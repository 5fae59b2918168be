"""Which states can reach which, found from products alone, so for every kind of model.

A search takes one product for each step of the longest shortest path.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxdp import plan
from jaxdp.linear import direct
from jaxdp.linear.chain import Chain
from jaxdp.models.base import Map
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import roundoff
from jaxdp.numerics.autodiff import transpose
from jaxdp.numerics.loop import fixed_point

States = Bool[Array, " S"]
Pairs = Bool[Array, "S A"]


class Search:
    """Reachability in a policy's chain. In a band, one step is a direct solve, which covers a long stretch."""

    def __init__(self, chain: Chain) -> None:
        self.dtype, self.steps = chain.dtype, [chain.edges(), chain.edges(transposed=True)]
        if chain.plan.linear == "banded":
            complement = jnp.array(plan.least_complement(roundoff(chain.dtype)), chain.dtype)
            inverse = direct.factor(chain, complement, step=self.steps[0])
            long_steps = inverse, lambda y: transpose(inverse, y)(y)
            either = functools.partial(lax.cond, chain.prepared.in_band)
            self.steps = [functools.partial(either, *pair) for pair in zip(long_steps, self.steps, strict=True)]

    def _spread(self, step: Map, seed: States, active: Array) -> States:
        return fixed_point(lambda states: states | (step(states.astype(self.dtype)) > 0), seed, active)

    def leading_to(self, states: States, active: Array) -> States:
        return self._spread(self.steps[0], states, active)

    def reached_from(self, states: States, active: Array) -> States:
        return self._spread(self.steps[1], states, active)


def recurrent_classes(chain: Chain, active: Array) -> Int[Array, " S"]:
    """Labels each recurrent state with a member of its class, and every other state with -1.

    Each class elects a member, one bit of its index at a time. A state that can reach both a candidate whose
    bit is set and a state that cannot is transient, so it drops out; the rest fall into closed groups.
    """
    n, search = len(chain.ended), Search(chain)
    index = jnp.arange(n, dtype=jnp.int32)

    def elect(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        alive, label = state
        candidate = alive & (index & ((1 << bit) - 1) == label)
        ones = alive & search.leading_to(candidate & ((index >> bit) & 1 == 1), active)
        leaving = search.leading_to(alive & ~ones, active)
        return alive & ~(ones & leaving), label | (ones.astype(jnp.int32) << bit)

    bits = jnp.where(active, (n - 1).bit_length(), 0).astype(jnp.int32)
    alive, label = lax.fori_loop(jnp.int32(0), bits, elect, (jnp.full(n, active), jnp.zeros_like(index)))
    return jnp.where(search.reached_from(alive & (label == index), active), label, -1)


def closed_pairs(prepared: Prepared, allowed: Pairs, wanted: Pairs, leaving: float = 0) -> Pairs:
    """The largest set of `allowed` pairs that lead only to states that have one, or none unless one is `wanted`.

    A chance of up to `leaving` of going elsewhere is overlooked.
    """

    def keep_inside(pairs: Pairs) -> Pairs:
        return pairs & (pairs & wanted).any() & (prepared.chance(~pairs.any(1)) <= leaving)

    return fixed_point(keep_inside, allowed, allowed.any())


def recurring_pairs(prepared: Prepared, allowed: Pairs, wanted: Pairs) -> Pairs:
    """The largest set of `allowed` pairs with which a `wanted` one is sure to be taken again and again.

    It is empty unless an end component of allowed pairs holds a wanted one (Baier and Katoen, 2008, chapter 10).
    """

    def prune(pairs: Pairs) -> Pairs:
        pairs = closed_pairs(prepared, pairs, wanted)

        def one_step_back(states: States) -> States:
            return states | (pairs & (prepared.chance(states) > 0)).any(1)

        seed = (pairs & wanted).any(1)
        return pairs & fixed_point(one_step_back, seed, (pairs & ~seed[:, None]).any())[:, None]

    return fixed_point(prune, allowed, allowed.any())
