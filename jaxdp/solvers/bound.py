"""A bound on the error of values from anywhere."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import checks, inputs
from jaxdp.models.base import Model
from jaxdp.models.inputs import Discount
from jaxdp.models.policy import checked_policy
from jaxdp.models.prepared import prepare
from jaxdp.numerics.arrays import is_traced, largest, roundoff
from jaxdp.numerics.sharding import compiled
from jaxdp.solvers import engine
from jaxdp.solvers.problem import Criterion, Method, Problem
from jaxdp.solvers.residual import Values, advantages, envelope
from jaxdp.solvers.rules import Best, Given, Rule


def error_bound(mdp: Model, v: ArrayLike, gamma: ArrayLike, *, policy: ArrayLike | None = None) -> Array:
    """A bound on max|v - exact|, rounding included, where exact is the optimal or the policy's value.

    Below a discount of 1 it is the largest Bellman residual over 1 - gamma, and costs a few backups. At 1 a
    residual proves nothing, so it costs a solve, and is infinite if the value is. It has no derivative.

    Example:
        >>> jaxdp.error_bound(jaxdp.problems.forest(), jnp.zeros(3), 0.5).round()
        Array(8., dtype=float32)
    """
    checks.require_model(mdp)
    rule = Best() if policy is None else Given(checked_policy(mdp, policy))
    v, discount = inputs.values("v", v, mdp.n_states), Discount.of(gamma)
    bound = _bound(mdp, mdp._checked, rule, v, discount, may_be_one=discount.may_be_one())
    if not is_traced(bound) and jnp.isnan(bound):
        checks.check(mdp)
        raise ValueError("v must be finite, but holds NaN or infinity.")
    return bound


@compiled("may_be_one")
def _bound(model: Model, checked: Any, rule: Rule, v: Array, discount: Discount, *, may_be_one: bool) -> Array:
    model, rule, v, discount = lax.stop_gradient((model, rule, v, discount))
    prepared = prepare(model, checked)
    dtype = prepared.R.dtype
    (gamma, leak), valid = discount.cast(dtype)
    bound_rule, allowed = rule.bind(prepared)
    given, v = v, v.astype(dtype)
    inner = jnp.where(prepared.terminal, 0, v)
    problem = Problem(prepared, bound_rule, gamma, leak, Criterion.DISCOUNTED)
    found = advantages(problem, prepared.R, prepared.reward_error, Values(inner, 0 * inner, 0 * leak))
    residual = largest(envelope(bound_rule, found, bound_rule.policy(found.advantage)))
    bound = jnp.maximum(residual / leak, largest(v - inner))
    if may_be_one:
        rounds = jnp.where(leak == 0, engine.MAX_INDEX, 1)
        solution = engine.run(model, rule, gamma, Method.AUTO, None, rounds, v, 0, False, True)
        bound = jnp.where(leak == 0, jnp.fmin(largest(v - solution.value) + solution.error_bound, jnp.inf), bound)
    bound = (bound + largest(given - v.astype(given.dtype)).astype(dtype)) * (1 + 4 * roundoff(dtype))
    return jnp.where(valid & allowed & prepared.valid() & jnp.isfinite(v).all(), bound, jnp.nan)
