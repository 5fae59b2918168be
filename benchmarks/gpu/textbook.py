"""Value and policy iteration as anyone would write them in JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.tables import Tables

Result = tuple[Array, Array, Array]
"""The values, the number of steps, and whether the method finished."""


def _q(one: Tables, v: Array) -> Array:
    dense = one.next_state is None
    mean = jnp.matmul(one.prob, v, precision="highest") if dense else (one.prob * v[one.next_state]).sum(-1)
    return one.R + one.gamma * mean


def _backup(one: Tables, v: Array) -> Array:
    return _q(one, v).max(1) if one.policy is None else (one.policy * _q(one, v)).sum(1)


def residual(one: Tables, v: Array) -> Array:
    return jnp.abs(_backup(one, v) - v).max()


def _backups(one: Tables, v: Array, tol: Array, most: Array) -> Result:
    def step(state: Result) -> Result:
        new = _backup(one, state[0])
        return new, state[1] + 1, one.gamma * jnp.abs(new - state[0]).max() <= tol * (1 - one.gamma)

    return _until_done(step, v, most)


def _until_done(step: Callable[[Result], Result], v: Array, most: Array) -> Result:
    return lax.while_loop(lambda state: ~state[2] & (state[1] < most), step, (v, 0, False))


def value_iteration(one: Tables, tol: Array, most: Array) -> Result:
    return _backups(one, jnp.zeros_like(one.R[:, 0]), tol, most)


def policy_iteration(one: Tables, tol: Array, most: Array) -> Result:
    """Evaluates by LU if the model is dense. Otherwise it uses backups, and those count as its steps."""
    states = jnp.arange(len(one.R))

    def by_lu(P: Array, R: Array) -> Array:
        return jnp.linalg.solve(jnp.eye(len(R)) - one.gamma * P, R)

    if one.policy is not None:
        P = jnp.einsum("sa,sat->st", one.policy, one.prob, precision="highest")
        return by_lu(P, (one.policy * one.R).sum(1)), jnp.array(1), jnp.array(True)

    def step(state: Result) -> Result:
        v, count, _ = state
        q = _q(one, v)
        next_state, prob, R = jax.tree.map(lambda x: x[states, q.argmax(1)][:, None], one[:3])
        done = jnp.abs(q.max(1) - v).max() <= tol * (1 - one.gamma)

        def improve() -> Result:
            if next_state is None:
                return by_lu(prob[:, 0], R[:, 0]), count + 1, done
            new, steps, _ = _backups(Tables(next_state, prob, R, one.gamma, None), v, tol / 2, most - count)
            return new, count + steps, done

        return lax.cond(done, lambda: (v, count, done), improve)

    return _until_done(step, jnp.zeros_like(one.R[:, 0]), most)


@partial(jax.jit, static_argnums=0)
def run(method: Callable[..., Result], tables: Tables, tol: float, most: int) -> Result:
    """The method on one problem, or under `vmap` on a batch."""
    return _mapped(method, tables, None, None)(tables, tol, most)


@jax.jit
def residuals(tables: Tables, value: Array) -> Array:
    return _mapped(residual, tables, 0)(tables, value)


def _mapped(function: Callable[..., Any], tables: Tables, *other_axes: int | None) -> Callable[..., Any]:
    return jax.vmap(function, in_axes=(tables.axes, *other_axes)) if 0 in tables.axes else function
