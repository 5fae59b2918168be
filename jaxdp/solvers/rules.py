"""The three ways to turn action values into a state's value: the best, a given policy's, the soft maximum.

The engine is written against their common methods:

    bind        makes the rule fit a model, and says whether it is valid
    value       one backup's result, from action values
    policy      the policy that attains it
    earned      what a policy from `policy` or `improve` gets
    rounding    a bound on the rounding in `value`
    improve     the next policy of a Newton step, and what each state gains by it
    correction  the backup that sweeps of a small correction repeat
    ...and three that turn a solve into the problem that bounds its error (see `careful.py`).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.models.policy import Policy, normalised, policy_mean
from jaxdp.models.prepared import Prepared
from jaxdp.numerics.arrays import first_largest, is_float, pick, roundoff
from jaxdp.numerics.autodiff import overwrite


def _first_best(q: Array) -> Array:
    return first_largest(q, axis=1)


def _everywhere(error: Array, advantage: Array) -> Array:
    return jnp.where(advantage == -jnp.inf, -jnp.inf, error[:, None])


class Best(NamedTuple):
    """The maximum over actions."""

    def bind(self, prepared: Prepared) -> tuple["Best", Array]:
        return self, jnp.array(True)

    def value(self, q: Array, policy: Policy | None = None) -> Array:
        return q.max(1)

    def policy(self, q: Array) -> Policy:
        return _first_best(q)

    def earned(self, q: Array, policy: Policy) -> Array:
        return pick(q, policy)

    def rounding(self, q: Array, value: Array) -> Array:
        return jnp.zeros((), value.dtype)

    def improve(self, advantage: Array, noise: Array, policy: Policy) -> tuple[Policy, Array]:
        best = _first_best(advantage - noise)
        gain = pick(advantage - noise, best) - pick(advantage + noise, policy)
        # Keep the current action on a tie, or policy iteration can cycle for ever.
        return jnp.where(gain > 0, best, policy), jnp.maximum(gain, 0)

    def correction(self, advantage: Array, residual: Array, policy: Policy) -> Callable[[Array], Array]:
        return lambda future: (advantage + future).max(1)

    def error_rule(self) -> "Best":
        return self

    def error_rewards(self, advantage: Array, rounding: Array, error: Array, policy: Policy) -> Array:
        chosen = policy[:, None] == jnp.arange(advantage.shape[1])[None]
        return jnp.where(chosen, jnp.abs(advantage), advantage) + rounding

    def error_curvature(self, advantage: Array, change: Array, policy: Policy) -> Array | float:
        return 0.0


class Given(NamedTuple):
    """The mean under a fixed policy."""

    given: Policy

    def bind(self, prepared: Prepared) -> tuple["Given", Array]:
        policy, valid = normalised(self.given, prepared)
        return Given(policy), valid

    def value(self, q: Array, policy: Policy | None = None) -> Array:
        return policy_mean(q, self.given)

    def policy(self, q: Array) -> Policy:
        return self.given

    def earned(self, q: Array, policy: Policy) -> Array:
        return self.value(q)

    def rounding(self, q: Array, value: Array) -> Array:
        if not is_float(self.given):
            return jnp.zeros((), value.dtype)
        terms = (self.given > 0).sum(1).astype(q.dtype)
        size = self.value(jnp.where(q == -jnp.inf, 0, jnp.abs(q)))
        return roundoff(q.dtype) * ((terms + 1) * size + terms * jnp.abs(value))

    def improve(self, advantage: Array, noise: Array, policy: Policy) -> tuple[Policy, Array]:
        return policy, jnp.zeros_like(advantage[:, 0])

    def correction(self, advantage: Array, residual: Array, policy: Policy) -> Callable[[Array], Array]:
        return lambda future: residual + policy_mean(future, policy)

    def error_rule(self) -> "Given":
        return self

    def error_rewards(self, advantage: Array, rounding: Array, error: Array, policy: Policy) -> Array:
        return _everywhere(error, advantage)

    def error_curvature(self, advantage: Array, change: Array, policy: Policy) -> Array | float:
        return 0.0


class Soft(NamedTuple):
    """temperature * log(sum(exp(q / temperature))), and 0 in terminal states."""

    temperature: Array
    terminal: Array | None = None
    frozen: Array | None = None
    """Whether to hold the policy fixed, which makes the rule linear."""

    def bind(self, prepared: Prepared) -> tuple["Soft", Array]:
        temperature = jnp.asarray(self.temperature, prepared.R.dtype)
        valid = (temperature > 0) & (temperature < jnp.inf)
        return Soft(overwrite(temperature, ~valid, 1.0), prepared.terminal, jnp.array(False)), valid

    def _split(self, q: Array) -> tuple[Array, Array, Array]:
        """The largest q, the scaled gaps to it, and the log of their total weight, each to relative accuracy."""
        best = _first_best(q)
        top, available = pick(q, best), q != -jnp.inf
        gaps = jnp.where(available, q - top[:, None], 0)
        # A gap with no weight left must not reach the derivative, where its square could overflow.
        far = gaps < -1e4 * self.temperature
        gaps = jnp.where(available & ~far, jnp.where(far, 0, gaps) / self.temperature, -jnp.inf)
        others = best[:, None] != jnp.arange(q.shape[1])[None]
        return top, gaps, jnp.log1p(jnp.where(others, jnp.exp(gaps), 0).sum(1))

    def value(self, q: Array, policy: Policy | None = None) -> Array:
        top, _, log_total = self._split(q)
        value = jnp.where(self.terminal, 0, top + self.temperature * log_total)  # type: ignore[arg-type]
        return value if policy is None else jnp.where(self.frozen, policy_mean(q, policy), value)  # type: ignore[arg-type]

    def log_policy(self, q: Array) -> Array:
        top, _, log_total = self._split(q)
        available = q != -jnp.inf
        gaps = jnp.where(available, q - top[:, None], 0)
        return jnp.where(available, gaps / self.temperature - log_total[:, None], -jnp.inf)

    def policy(self, q: Array) -> Policy:
        _, gaps, log_total = self._split(q)
        return jnp.exp(gaps - log_total[:, None])

    def earned(self, q: Array, policy: Policy) -> Array:
        return self.value(q, policy)

    def rounding(self, q: Array, value: Array) -> Array:
        entropy = -policy_mean(jnp.minimum(q - value[:, None], 0), self.policy(q))
        return roundoff(q.dtype) * ((q.shape[1] + 8) * entropy + 2 * jnp.abs(value))

    def improve(self, advantage: Array, noise: Array, policy: Policy) -> tuple[Policy, Array]:
        new = jnp.where(self.frozen, policy, self.policy(advantage))  # type: ignore[arg-type]
        moved = jnp.abs(new - policy).max(1) > roundoff(new.dtype) ** 0.5
        gain = jnp.abs(self.value(advantage)) - 2 * policy_mean(noise, new)
        return new, jnp.where(moved, jnp.maximum(gain, 0), 0)

    def correction(self, advantage: Array, residual: Array, policy: Policy) -> Callable[[Array], Array]:
        return Given(policy).correction(advantage, residual, policy)

    def error_rule(self) -> "Soft":
        return self._replace(frozen=jnp.array(True))

    def error_rewards(self, advantage: Array, rounding: Array, error: Array, policy: Policy) -> Array:
        return _everywhere(error, advantage)

    def error_curvature(self, advantage: Array, change: Array, policy: Policy) -> Array | float:
        """How far the soft maximum of `advantage + change` can exceed its linearisation."""
        change = jnp.where(change == -jnp.inf, 0, change - policy_mean(change, policy)[:, None])
        x = change / self.temperature
        series = (jnp.exp(self.log_policy(advantage) + jnp.maximum(x, 0)) * x * x).sum(1) * self.temperature / 2
        return jnp.fmin(series, change.max(1))


Rule = Best | Given | Soft
