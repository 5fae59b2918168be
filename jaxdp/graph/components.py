"""End components: sets of pairs that can be taken for ever, and in which every state can reach every other."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxdp.graph import host
from jaxdp.graph.chains import States
from jaxdp.graph.reachability import Pairs, closed_pairs
from jaxdp.models.prepared import Prepared
from jaxdp.numerics import loop
from jaxdp.numerics.host import on_host


class Components(NamedTuple):
    label: Int[Array, " S"]
    """One member of the state's component, or the state itself."""
    pairs: Pairs


def end_components(prepared: Prepared, allowed: Pairs) -> Components:
    """The maximal end components of the allowed pairs (de Alfaro, 1997).

    A pair is in none if it can leave the states that lead to some set, or enter those that the set leads to. On the
    device, the states elect a member that they can reach, one bit of its index at a time, and each vote is such a cut.
    When no cut drops a pair, every state reaches its member and is reached from it.
    """
    index = jnp.arange(len(allowed), dtype=jnp.int32)
    if prepared.plan.host:
        moves = prepared.moves()
        return Components(*on_host(allowed.any(), host.end_components, (index, allowed), allowed, *moves))

    def vote(bit: Array, state: Components) -> Components:
        label, pairs = state

        def back(states: States) -> States:
            return states | (pairs & prepared.can_enter(states)).any(1)

        ones = loop.fixed_point(back, index & ((2 << bit) - 1) == label | (1 << bit), jnp.array(True))
        return Components(label | (ones.astype(jnp.int32) << bit), pairs & ~(ones[:, None] & prepared.can_enter(~ones)))

    def cut(state: tuple[Components, Array]) -> tuple[Components, Array]:
        closed = closed_pairs(prepared, state[0].pairs, jnp.array(True))
        bits = jnp.where(closed.any(), len(index).bit_length(), 0).astype(jnp.int32)
        label, pairs = lax.fori_loop(jnp.int32(0), bits, vote, Components(jnp.zeros_like(index), closed))
        reached = loop.fixed_point(lambda x: x | prepared.entered_by(pairs & x[:, None]), label == index, bits > 0)
        pairs &= reached[:, None] | ~prepared.can_enter(reached)
        return Components(label, pairs), (pairs != closed).any()

    # With the pairs that stay put set aside, a state that has no other is soon worn away.
    moving = prepared.far_pairs(2 * index, allowed)
    label, pairs = loop.iterate(cut, (Components(index, moving), moving.any()), until=lambda state: ~state[1])[0]
    return Components(jnp.where(pairs.any(1), label, index), pairs | (allowed & ~moving))
