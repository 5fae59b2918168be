"""Which states can reach which, found from products alone, so for every kind of model.

A search takes one product for each step of the longest shortest path.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.chain import Chain, Map
from jaxdp.numerics.autodiff import transpose
from jaxdp.numerics.equation import least_leak


def fixed_point(update: Callable[[Array], Array], states: Array, active: Array) -> Array:
    """Applies a monotone update to a set of states until it stops changing. Does nothing unless `active`."""

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = update(state[0])
        return new, (new != state[0]).any()

    return lax.while_loop(lambda state: state[1], step, (states, active))[0]


def reach(step: Callable[[Array], Array], seed: Array, dtype: jnp.dtype, active: Array) -> Array:
    """The states that can reach `seed` if `step` is P, and those that it can reach if `step` is its transpose."""
    return fixed_point(lambda states: states | (step(states.astype(dtype)) > 0), seed, active)


def strides(chain: Chain) -> tuple[Map, Map]:
    """Maps with the same reach as P and its transpose. In a band they are inverses, which cover a long stretch."""
    forward, backward = chain.edges(), chain.edges(transposed=True)
    if not chain.model._band:
        return forward, backward
    like = chain.prepared.R[:, 0]
    inverse = chain.factor(jnp.array(least_leak(like.dtype), like.dtype), step=forward)
    either = functools.partial(lax.cond, chain.prepared.in_band)
    return functools.partial(either, inverse, forward), functools.partial(either, transpose(inverse, like), backward)


def recurrent_classes(chain: Chain, active: Array) -> Array:
    """Labels each recurrent state with a member of its class, and every other state with -1.

    Each class elects a member, one bit of its index at a time. A state that can reach both a candidate whose
    bit is set and a state that cannot is transient, so it drops out; the rest fall into closed groups.
    """
    n, dtype = len(chain.ended), chain.leak.dtype
    index = jnp.arange(n, dtype=jnp.int32)
    step, back = strides(chain)

    def elect(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        alive, label = state
        candidate = alive & (index & ((1 << bit) - 1) == label)
        ones = alive & reach(step, candidate & ((index >> bit) & 1 == 1), dtype, active)
        leaving = reach(step, alive & ~ones, dtype, active)
        return alive & ~(ones & leaving), label | (ones.astype(jnp.int32) << bit)

    bits = jnp.where(active, (n - 1).bit_length(), 0).astype(jnp.int32)
    alive, label = lax.fori_loop(jnp.int32(0), bits, elect, (jnp.full(n, active), jnp.zeros_like(index)))
    recurrent = reach(back, alive & (label == index), dtype, active)
    return jnp.where(recurrent, label, -1)
