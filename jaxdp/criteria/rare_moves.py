"""At a discount of 1, ways out that are too unlikely to compute with.

Any chance at all is taken in the end. But a CPU takes a subnormal one for 0, a graph search takes an operator's
smallest for rounding, and policy iteration overlooks one of about the roundoff squared.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp import graph, plan
from jaxdp.methods.problem import Estimate, Problem
from jaxdp.numerics.arrays import roundoff


class Staying(NamedTuple):
    """A claim that these pairs move by at most one place, made because nothing else showed."""

    pairs: Array
    place: Array

    @classmethod
    def within(cls, pairs: Array, region: Array, dtype: Any) -> "Staying":
        """The claim that they never leave their region."""
        return cls(pairs, 2 * region.astype(dtype))


def unless_left(problem: Problem, estimate: Estimate, claims: list[Staying]) -> Estimate:
    """Withdraws the verdict, which leaves the status `PRECISION`, if a claim that it rests on is false."""
    prepared, rarely = problem.prepared, plan.rare_chance(roundoff(problem.dtype))

    def is_false(claim: Staying) -> Array:
        # Actions that are soon left for others cannot be repeated often enough for a rare move to count.
        return prepared.moves_far(claim.place, graph.closed_pairs(prepared, claim.pairs, claim.pairs, rarely))

    left = lax.map(is_false, jax.tree.map(lambda *parts: jnp.stack(parts), *claims)).any()
    return estimate._replace(unbounded=estimate.unbounded & ~left, bound=jnp.where(left, jnp.inf, estimate.bound))
