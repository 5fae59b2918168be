"""The optimality backup."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxdp.backups.base import Backup
from jaxdp.models import shortlist
from jaxdp.models.base import Model, RowSums
from jaxdp.models.policy import Policy
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import first_largest
from jaxdp.numerics.by_row import row_max, row_maxima
from jaxdp.plan import Plan


class Maximum(Backup):
    """v(s) = max_a q(s, a)."""

    def prepare(self, model: Model, checked: RowSums | None, plan: Plan) -> tuple[Prepared, Self]:
        """A narrowed model only holds the place of the best actions, which `shortlist.greedy` finds."""
        if plan.every_action or not shortlist.shortlists(model):
            return super().prepare(model, checked, plan)
        return shortlist.narrow(model, jnp.zeros((model.n_states, 1), jnp.int32), plan), self

    def policy(self, q: Array) -> Policy:
        return first_largest(q, axis=1)

    def apply(self, q: Array) -> tuple[Array, Policy]:
        return row_maxima(q)

    def value(self, q: Array) -> Array:
        return row_max(q)

    def sweep(self, advantage: Array, residual: Array, policy: Policy, future: Array) -> Array:
        """A sweep that has every action's future at hand may as well improve the policy. In a batch over
        discounts on a grid, that is twenty times as fast."""
        return self.value(advantage + future)
