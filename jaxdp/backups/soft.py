"""The entropy-regularised backup."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.backups.base import Backup
from jaxdp.models import inputs
from jaxdp.models.policy import Policy, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import first_largest, pick, roundoff
from jaxdp.numerics.autodiff import overwrite

# In temperatures, a gap at which an action's weight has underflowed in any dtype.
_WEIGHTLESS = 1e4


class SoftMaximum(Backup):
    """v(s) = temperature * log sum_a exp(q(s, a) / temperature), and 0 in terminal states."""

    temperature: Array
    terminal: Array | bool = False
    regularised = True

    @classmethod
    def at(cls, temperature: ArrayLike) -> "SoftMaximum":
        """Checks the temperature, if it is concrete."""
        return cls(inputs.scalar("temperature", temperature, 0, float("inf"), open_below=True))

    def bind(self, prepared: Prepared) -> tuple["SoftMaximum", Array]:
        temperature = jnp.asarray(self.temperature, prepared.R.dtype)
        valid = (temperature > 0) & (temperature < jnp.inf)
        return self.changed(temperature=overwrite(temperature, ~valid, 1.0), terminal=prepared.terminal), valid

    def _split(self, q: Array) -> tuple[Array, Array, Array]:
        """The largest q, the scaled gaps to it, and the log of their total weight, each to relative accuracy."""
        best = first_largest(q, axis=1)
        top, available = pick(q, best), q != -jnp.inf
        gaps = jnp.where(available, q - top[:, None], 0)
        # A gap with no weight left must not reach the derivative, where its square could overflow.
        far = gaps < -_WEIGHTLESS * self.temperature
        gaps = jnp.where(available & ~far, jnp.where(far, 0, gaps) / self.temperature, -jnp.inf)
        others = best[:, None] != jnp.arange(q.shape[1])[None]
        return top, gaps, jnp.log1p(jnp.where(others, jnp.exp(gaps), 0).sum(1))

    def policy(self, q: Array) -> Policy:
        _, gaps, log_total = self._split(q)
        return jnp.exp(gaps - log_total[:, None])

    def earned(self, q: Array, policy: Policy) -> Array:
        """The soft policy is taken anew from every q, so it always earns the soft maximum."""
        top, _, log_total = self._split(q)
        return jnp.where(self.terminal, 0, top + self.temperature * log_total)

    def log_policy(self, q: Array) -> Array:
        top, _, log_total = self._split(q)
        available = q != -jnp.inf
        gaps = jnp.where(available, q - top[:, None], 0)
        return jnp.where(available, gaps / self.temperature - log_total[:, None], -jnp.inf)

    def rounding(self, q: Array, value: Array) -> Array:
        entropy = -policy_mean(jnp.minimum(q - value[:, None], 0), self.policy(q))
        return roundoff(q.dtype) * ((q.shape[1] + 8) * entropy + 2 * jnp.abs(value))
