"""The Markov chain that a policy induces, as a linear system."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxdp.models.base import Model
from jaxdp.models.evaluation import without_noise
from jaxdp.models.policy import Policy, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.numerics import direct
from jaxdp.numerics.arrays import first_largest, is_float, pick, take
from jaxdp.numerics.autodiff import transpose

Map = Callable[[Array], Array]


def sweep_budget(model: Model) -> int:
    """About how many sweeps cost as much as finishing by linear solves.

    Switching then loses at most a factor of two, whichever method would have been the faster.
    """
    S = model.n_states
    if model._fits_matrix:
        return max(64, S)
    # Sweeps finish a grid in a few times its diameter, and Krylov steps do no better there.
    without_direct = 500 + 16 * math.isqrt(S)
    return min(max(64, 4 * model._band.width**2), without_direct) if model._band else without_direct


def follow(prepared: Prepared, policy: Policy, ended: Array) -> Model:
    """The one-action model of a policy, with normalised rows, and rows of zeros where it has ended."""
    if is_float(policy):
        return prepared.model._follow(None, prepared.normalise(jnp.where(ended[:, None], 0, policy)))
    mass = pick(prepared.mass, policy)
    usable = ~ended & (mass > 0.5) & (mass < 2)
    return prepared.model._follow(policy, usable / jnp.where(usable, mass, 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
    """Implements `numerics.equation.System`."""

    prepared: Prepared
    policy: Policy
    ended: Bool[Array, " S"]
    """The states with no successor."""
    gamma: Array
    leak: Array
    """1 - gamma, with its own digits."""
    closed: Array
    """Whether to solve for a centred part and a gain. No mass may be lost from the states that this covers."""
    classes: Int[Array, " S"] | None = None
    """If given, each state's recurrent class, or -1. Each class then has its own gain."""
    undiscounted: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the chain may be closed with no leak at all."""

    def changed(self, **fields: Any) -> "Chain":
        return dataclasses.replace(self, **fields)

    @property
    def model(self) -> Model:
        return self.prepared.model

    @property
    def has_direct(self) -> bool:
        return self.model._fits_matrix or self.model._band is not None

    @property
    def direct_holds(self) -> Array | bool:
        """Whether `factor` is of the right matrix. It is not if the model leaves its band."""
        return self.model._fits_matrix or (self.has_direct and self.prepared.in_band)

    @property
    def patience(self) -> int:
        """How many sweeps to try before anything else."""
        budget = sweep_budget(self.model)
        return 0 if budget <= 64 else min(max(32, budget // 8), 128)

    def is_gathered(self, batched: Any = None) -> bool:
        """Whether to copy the policy's rows out, given which of the chain's leaves vary over a batch."""
        if batched and self.model._shared_by(batched.model):
            return not any(jax.tree.leaves((batched.policy, batched.ended, batched.prepared.mass)))
        return self.model._follow_pays(not is_float(self.policy))

    def plain_transition(self, x: Array) -> Array:
        """P x by way of a whole backup."""
        return jnp.where(self.ended, 0, policy_mean(self.prepared.mean(x), self.policy))

    def transition(self, batched: Any = None) -> Map:
        """The map x -> P x, in its fastest form."""
        if not self.is_gathered(batched):
            return self.plain_transition
        return follow(self.prepared, self.policy, self.ended)._as_chain()

    @property
    def has_precise_change(self) -> bool:
        """Whether `precise_change` applies. A chain that is solved as a matrix has no need of it."""
        return not self.model._fits_matrix and (self.leak.dtype == jnp.float32 or self.model._follows_by_outcome)

    def precise_change(self, x: Array, transposed: bool) -> Array:
        """P x - x, or its transpose, for a float64 x. Its rounding is no more than that of P's entries would cause."""
        if self.leak.dtype == jnp.float32:
            step = self.transition()
            total = jnp.where(self.ended, 1, step(lax.optimization_barrier(jnp.ones_like(x))))
            return (transpose(step, x)(x / total) if transposed else step(x) / total) - x
        rows = follow(self.prepared, self.policy, self.ended)
        change = rows._net_inflow(x) if transposed else rows._differences(x, jnp.zeros_like(x)).drift[:, 0]  # type: ignore[attr-defined]
        return jnp.where(self.ended, change - x if transposed else -x, change)

    def edges(self, transposed: bool = False) -> Map:
        """P or its transpose, for graph searches: rounding noise is no transition."""

        def direction(chain: Chain) -> Map:
            return transpose(chain.transition(), self.prepared.R[:, 0]) if transposed else chain.transition()

        step, magnitudes = direction(self), self.model._magnitudes()
        if magnitudes is None:
            return step
        sizes = direction(self.changed(prepared=self.prepared._replace(model=magnitudes)))
        return lambda x: without_noise(step(x), sizes(jnp.abs(x)))

    def project(self, x: Array) -> Array:
        if self.classes is None:
            return jnp.broadcast_to(jnp.where(self.closed, x.mean(), 0), x.shape)
        # The largest class gets a reduction of its own, since scattering adds a long sum up badly.
        sizes = jax.ops.segment_sum(jnp.ones_like(self.classes), self.classes, len(x))
        main = self.classes == first_largest(sizes)
        sums = take(jax.ops.segment_sum(x, self.classes, len(x)), self.classes)
        sums = jnp.where(main, jnp.where(main, x, 0).sum(), sums)
        return jnp.where(self.classes >= 0, sums / jnp.maximum(take(sizes, self.classes), 1), 0)

    def heaviest(self, mass: Array) -> Array:
        """Flags the first state with the most mass in each class."""
        index = jnp.arange(len(mass))
        if self.classes is None:
            return index == jnp.argmax(mass)
        top = mass == take(jax.ops.segment_max(mass, self.classes, len(mass)), self.classes)
        first = jax.ops.segment_min(jnp.where(top, index, len(mass)), self.classes, len(mass))
        return (self.classes >= 0) & (index == take(first, self.classes))

    def stopped_at(self, states: Array) -> "Chain":
        return self.changed(ended=self.ended | states)

    def factor(self, leak: Array, step: Map | None = None) -> Map:
        """A direct solver for I - (1 - leak) P. A band reads P by `step`."""
        gamma, leaks = 1 - leak, jnp.where(self.ended, 1, leak)
        if self.model._fits_matrix:
            return direct.dense(gamma * follow(self.prepared, self.policy, self.ended)._matrix()[:, 0], leaks)
        band, step = self.model._band, step or self.transition()
        assert band is not None

        def in_band(step: Map, leaks: Array) -> Map:
            return direct.probed(step, leaks, band.width, band.place)

        if band.hubs is None:
            return in_band(lambda x: step(gamma * x), leaks)
        return direct.bordered(in_band, lambda x: step(gamma * x), leaks, band.hubs)

    def working_bytes(self, batched: Any = None) -> int:
        """The memory that one member of a batch needs for an escalated solve."""
        S, A = self.prepared.R.shape
        entries = 12 * S + 4 * S * A
        if batched is None or any(jax.tree.leaves(batched)):
            width = S if self.model._fits_matrix else self.model._band.width if self.model._band else 0
            entries += 4 * S * width + self.model._stored_entries
        return entries * self.leak.dtype.itemsize
