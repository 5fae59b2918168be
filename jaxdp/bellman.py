"""The Bellman operators, as pure functions of any kind of model. They apply the same backups as the solvers.

Bad concrete input raises ValueError. Bad traced input gives NaN, or -1 for actions. A terminal state is worth
its `terminal_value`, by default 0, whatever `v` says. An action that can lead to a value of -inf is worth that.
`gamma` and `risk` are as for `solve`, except that one backup takes any discount by state.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxdp.backups.base import Backup, ruled_out
from jaxdp.backups.expectation import Expectation
from jaxdp.backups.maximum import Maximum
from jaxdp.backups.measure import Measure
from jaxdp.backups.risky import with_risk
from jaxdp.models import checks, inputs, shortlist, survival, terminal_values
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount
from jaxdp.models.policy import bad_states, normalised, policy_mean, restricted
from jaxdp.models.policy_checks import as_policy, checked_policy, require_valid
from jaxdp.numerics.autodiff import finite, nan_unless
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced
from jaxdp.numerics.floats import is_float
from jaxdp.numerics.modes import plain_modes
from jaxdp.plan import ONE_BACKUP


def action_values(
    mdp: Model, v: ArrayLike, gamma: ArrayLike, *, risk: Measure | None = None, terminal_value: ArrayLike | None = None
) -> Float[Array, "S A"]:
    """`q(s, a) = R(s, a) + gamma * E[v(s') | s, a]`: -inf where unavailable, and 0 in terminal states.

    Examples:
        >>> jaxdp.action_values(jaxdp.problems.forest(), jnp.ones(3), 0.5)[2]
        Array([4.5, 2.5], dtype=float32)
    """
    return _apply(mdp, Maximum(), v, gamma, risk, terminal_value, "q")


def bellman_optimality(
    mdp: Model, v: ArrayLike, gamma: ArrayLike, *, risk: Measure | None = None, terminal_value: ArrayLike | None = None
) -> Float[Array, " S"]:
    """One optimality backup: `max_a q(s, a)`, where q comes from `v`.

    Examples:
        >>> jaxdp.bellman_optimality(jaxdp.problems.forest(), jnp.zeros(3), 0.9)
        Array([0., 1., 4.], dtype=float32)
    """
    return _apply(mdp, Maximum(), v, gamma, risk, terminal_value, "value")


def bellman_expectation(
    mdp: Model,
    policy: ArrayLike,
    v: ArrayLike,
    gamma: ArrayLike,
    *,
    risk: Measure | None = None,
    terminal_value: ArrayLike | None = None,
) -> Float[Array, " S"]:
    """One backup of a policy: `sum_a policy(a | s) q(s, a)`, where q comes from `v`.

    Examples:
        >>> jaxdp.bellman_expectation(jaxdp.problems.forest(), [1, 1, 1], jnp.zeros(3), 0.9)
        Array([0., 1., 2.], dtype=float32)
    """
    return _apply(mdp, Expectation(checked_policy(mdp, policy)), v, gamma, risk, terminal_value, "value")


def greedy(
    mdp: Model, v: ArrayLike, gamma: ArrayLike, *, risk: Measure | None = None, terminal_value: ArrayLike | None = None
) -> Int[Array, " S"]:
    """The first best action in each state, given `v`.

    A solution's own `policy` is better than `greedy` on its values: it is chosen before they are rounded,
    and at a discount of 1 it never idles on a tie.

    Examples:
        >>> jaxdp.greedy(jaxdp.problems.forest(), jnp.zeros(3), 0.9)
        Array([0, 1, 0], dtype=int32)
    """
    return _apply(mdp, Maximum(), v, gamma, risk, terminal_value, "action")


def _apply(
    mdp: Model, backup: Backup, v: ArrayLike, gamma: ArrayLike, risk: Any, terminal_value: Any, want: str
) -> Array:
    checks.require_model(mdp)
    v = inputs.values("v", v, mdp.n_states)
    model, discount = survival.split(mdp, gamma)
    arguments = v, discount, terminal_values.checked(mdp, terminal_value)
    result, valid = _back_up(model, mdp._checked, with_risk(backup, risk, mdp), *arguments, want=want)
    if not is_traced(result, valid) and not valid:
        checks.check(mdp)
        raise ValueError("v must be finite or -inf outside terminal states, but holds NaN or +inf.")
    return result


@compiled("want")
def _back_up(
    model: Model, checked: Any, backup: Backup, v: Array, discount: Discount, terminal_value: Array | None, *, want: str
) -> tuple[Array, Array]:
    prepared, backup = backup.prepare(model, checked, dataclasses.replace(ONE_BACKUP, every_action=want == "q"))
    discount, in_range = discount.cast(model.dtype)
    backup, allowed = backup.bind(prepared)
    own = 0 if terminal_value is None else terminal_values.own(model, terminal_value)
    v = jnp.where(prepared.terminal, own, v.astype(model.dtype))
    if backup.searches(prepared):
        prepared = shortlist.greedy(model, shortlist.searchable(v), discount.gamma)
    valid = in_range & allowed & prepared.valid() & (v < jnp.inf).all() & terminal_values.valid(model, terminal_value)
    q = backup.action_values(prepared, discount, jnp.where(v == -jnp.inf, 0, finite(v)))
    doomed = prepared.doomed(v, discount.gamma)
    if want == "q":
        result = jnp.where(doomed, -jnp.inf, q + jnp.reshape(own, (-1, 1)))
        return nan_unless(valid, result, (prepared.inputs, backup)), valid
    dead = backup.dead_ends(q, doomed)
    q = ruled_out(q, doomed, dead)
    if want == "action":
        return jnp.where(valid, shortlist.taken(prepared, backup.policy(q)), -1), valid
    result = jnp.where(dead, -jnp.inf, backup.earned(finite(q), backup.policy(q)) + own)
    return nan_unless(valid, result, (prepared.inputs, backup)), valid


@plain_modes()
def state_values(q: ArrayLike, policy: ArrayLike | None = None) -> Float[Array, " S"]:
    """`v(s) = sum_a policy(a | s) q(s, a)`, or `max_a q(s, a)` with no policy.

    Examples:
        >>> jaxdp.state_values([[1, 3], [2, -jnp.inf]], [[0.5, 0.5], [1.0, 0.0]])
        Array([2., 2.], dtype=float32)
    """
    table = inputs.cast(inputs.as_array("q", q), inputs.float_dtype(q))
    if table.ndim != 2:
        raise ValueError(f"q must have shape [S, A], but has shape {table.shape}.")
    if policy is None:
        return policy_mean(table, Maximum().policy(table))
    policy = as_policy(policy, (table.shape[0], table.shape[1]))
    with eagerly_if_concrete(table, policy):
        # A row of zeros may be a terminal state, where a policy can hold anything.
        available, exempt = table != -jnp.inf, (table == 0).all(1)
        if not is_traced(table, policy):
            require_valid(policy, available, exempt)
    return _policy_values(table, policy, available, exempt)


@compiled()
def _policy_values(q: Array, policy: Array, available: Array, exempt: Array) -> Array:
    bad = bad_states(policy, available, jnp.zeros_like(exempt))
    if is_float(policy):
        policy = jnp.where(bad[:, None], 1, policy.astype(q.dtype))
        policy /= policy.sum(1, keepdims=True)
    return nan_unless(~(bad & ~exempt).any(), policy_mean(q, policy))


@plain_modes()
def uniform_policy(mdp: Model) -> Float[Array, "S A"]:
    """Equal probability on every available action.

    Examples:
        >>> jaxdp.uniform_policy(jaxdp.problems.forest())[0]
        Array([0.5, 0.5], dtype=float32)
    """
    checks.require_model(mdp)
    available = mdp.R != -jnp.inf
    if mdp.mask is not None:
        available &= mdp.mask
    weights = (available | ~available.any(1, keepdims=True)).astype(mdp.dtype)
    return weights / weights.sum(1, keepdims=True)


def under_policy(mdp: Model, policy: ArrayLike) -> Model:
    """The one-action model that a policy induces. Its rows are normalised, and zero in terminal states.

    Examples:
        >>> chain = jaxdp.under_policy(jaxdp.problems.forest(), [0, 0, 1])
        >>> chain.P[2, 0], chain.R[:, 0]
        (Array([1., 0., 0.], dtype=float32), Array([0., 0., 2.], dtype=float32))
    """
    return _under_policy(mdp, checked_policy(mdp, policy), mdp._checked)


@compiled()
def _under_policy(model: Model, policy: Array, checked: Any) -> Model:
    prepared, policy = shortlist.for_policy(model, checked, ONE_BACKUP, policy)
    policy, valid = normalised(policy, prepared)
    reward = nan_unless(valid & prepared.valid(), policy_mean(finite(prepared.R), policy))
    chain = restricted(prepared, policy, prepared.terminal)
    return chain._with(_reward=reward[:, None], _band=model._band, terminal=model.terminal, start=model.start)
