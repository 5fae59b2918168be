"""The equation that the engine solves, the limits that it works to, and its running answer."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxdp.models.chain import Chain
from jaxdp.models.policy import Policy, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import largest
from jaxdp.solvers.log import Log
from jaxdp.solvers.rules import Rule


class Criterion(enum.Enum):
    DISCOUNTED = enum.auto()
    """The discount is known to be below 1."""
    TOTAL = enum.auto()
    """It may be 1."""
    AVERAGE = enum.auto()


class Method(enum.Enum):
    AUTO = enum.auto()
    BACKUPS = enum.auto()
    """Whole backups only."""
    SWEEPS = enum.auto()
    """A fixed number of policy sweeps between them."""
    NEWTON = enum.auto()


class Limits(NamedTuple):
    tol: Array | None
    max_iter: Array
    sweeps: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Find `centred` and `gain` with rule.value(R + gamma * P centred) = centred + gain.

    The value is centred + gain / (1 - gamma). Keeping the two apart keeps the digits that a large common
    offset would swamp. Where episodes end there is no such offset, and the gain is 0.
    """

    prepared: Prepared
    rule: Rule
    gamma: Array
    leak: Array
    criterion: Criterion = dataclasses.field(metadata={"static": True})

    @property
    def average(self) -> bool:
        return self.criterion is Criterion.AVERAGE

    @property
    def episodic(self) -> Array:
        """Whether this is total reward at a discount of 1."""
        return self.leak == 0 if self.criterion is Criterion.TOTAL else jnp.array(False)

    @property
    def closed(self) -> Array:
        """Whether there is a gain."""
        if self.prepared.model.terminal is None:
            return ~self.episodic
        return ~self.episodic & ~self.prepared.terminal.any()

    @property
    def horizon(self) -> Array:
        """What turns an error in each step into one in the answer. Infinite for episodic problems."""
        return jnp.ones_like(self.leak) if self.average else 1 / self.leak

    def chain(self, policy: Policy, ended: Array) -> Chain:
        return Chain(self.prepared, policy, ended, self.gamma, self.leak, self.closed)

    def answer(self, centred: Array, gain: Array) -> Float[Array, " S"]:
        """What the bound is about: the value, or the average reward."""
        if self.average:
            return jnp.broadcast_to(gain, centred.shape)
        return jnp.where(self.prepared.terminal, 0, centred + gain / jnp.where(self.leak > 0, self.leak, 1))

    def reward_scale(self, policy: Policy) -> Array:
        """The largest reward that the policy collects."""
        R = self.prepared.R
        return largest(policy_mean(jnp.where(R == -jnp.inf, 0, jnp.abs(R)), policy))

    def acceptable(self, answer: Array, policy: Policy) -> Array:
        """The largest bound that counts as success when no tolerance is given."""
        cancelling = 1e-5 * self.reward_scale(policy)
        if self.prepared.reward_error is not None:  # Rewards can also cancel within one action.
            cancelling += 4 * policy_mean(self.prepared.reward_error, policy).max()
        return jnp.maximum(1e-3 * largest(answer), jnp.where(self.episodic, 1, self.horizon) * cancelling)


class Estimate(NamedTuple):
    centred: Float[Array, " S"]
    gain: Array
    advantage: Float[Array, "S A"]
    policy: Policy
    bound: Array
    log: Log
    cut_short: Array
    unbounded: Array
