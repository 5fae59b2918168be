"""The backup of a given policy."""

import jax.numpy as jnp
from jax import Array

from jaxdp.backups.base import Backup
from jaxdp.models import shortlist
from jaxdp.models.base import Model, RowSums
from jaxdp.models.policy import Policy, normalised, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.plan import Plan


class Expectation(Backup):
    """v(s) = sum_a policy(a | s) q(s, a)."""

    given: Policy
    adapts = False

    def prepare(self, model: Model, checked: RowSums | None, plan: Plan) -> tuple[Prepared, "Expectation"]:
        prepared, policy = shortlist.for_policy(model, checked, plan, self.given)
        return prepared, Expectation(policy)

    def bind(self, prepared: Prepared) -> tuple["Expectation", Array]:
        policy, valid = normalised(self.given, prepared)
        return Expectation(policy), valid

    def policy(self, q: Array) -> Policy:
        return self.given

    def earned(self, q: Array, policy: Policy) -> Array:
        return policy_mean(q, self.given)  # The given policy can be differentiated.

    def improve(self, advantage: Array, noise: Array, policy: Policy, doubt: Array) -> tuple[Policy, Array]:
        return policy, jnp.zeros_like(advantage[:, 0])

    def error_rewards(self, rewards: Array, residual_bounds: Array) -> Array:
        """Only the policy's mean counts, so large advantages that cancel in it need not be kept."""
        return jnp.where(rewards == -jnp.inf, -jnp.inf, residual_bounds[:, None])
