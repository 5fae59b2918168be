"""The optimality backup."""

from jax import Array

from jaxdp.backups.base import Backup
from jaxdp.models.policy import Policy
from jaxdp.numerics.arrays import first_largest, row_maxima


class Maximum(Backup):
    """v(s) = max_a q(s, a)."""

    def policy(self, q: Array) -> Policy:
        return first_largest(q, axis=1)

    def apply(self, q: Array) -> tuple[Array, Policy]:
        return row_maxima(q)

    def sweep(self, advantage: Array, residual: Array, policy: Policy, future: Array) -> Array:
        """A sweep that has every action's future at hand may as well improve the policy. In a batch over
        discounts on a grid, that is twenty times as fast."""
        return (advantage + future).max(1)
