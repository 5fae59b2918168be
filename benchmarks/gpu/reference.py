"""Checks that share nothing with jaxdp: policy iteration by NumPy and SciPy, and a residual for larger models."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax import Array

from benchmarks.tables import Tables


def on_host(tables: Tables) -> Tables:
    """The problem that jaxdp's bound refers to: the stored numbers, with each row divided by its sum."""
    prob, R, gamma, policy = (None if x is None else np.asarray(x, np.float64) for x in tables[1:])
    prob, policy = (None if x is None else x / x.sum(-1, keepdims=True) for x in (prob, policy))
    return Tables(None if tables.next_state is None else np.asarray(tables.next_state), prob, R, gamma, policy)


def values(tables: Tables) -> np.ndarray:
    """`[members, S]`."""
    return np.array([_optimum(one)[0] if one.policy is None else one.evaluate_by_lu() for one in tables.members()])


def gradient(one: Tables) -> np.ndarray:
    """Of the mean optimal value of a dense model with respect to `R`: the optimal policy's occupancy."""
    S, policy = len(one.R), _optimum(one)[1]
    visits = np.linalg.solve(np.eye(S) - one.gamma * one.prob[np.arange(S), policy].T, np.full(S, 1 / S))
    return visits[:, None] * np.eye(one.R.shape[1])[policy]


def _optimum(one: Tables) -> tuple[np.ndarray, np.ndarray]:
    (S, A), dense = one.R.shape, one.next_state is None
    P = one.prob.reshape(S * A, S) if dense else one.matrix()
    identity = np.eye(S) if dense else scipy.sparse.identity(S, format="csr")
    solve = np.linalg.solve if dense else scipy.sparse.linalg.spsolve
    states, policy = np.arange(S), one.R.argmax(1)
    while True:
        value = solve(identity - one.gamma * P[states * A + policy], one.R[states, policy])
        q = one.R + one.gamma * (P @ value).reshape(S, A)
        # Keep the current action on a tie, or policy iteration can cycle for ever.
        better = q.max(1) > q[states, policy] + 1e-14 * np.abs(value).max()
        if not better.any():
            return value, policy
        policy = np.where(better, q.argmax(1), policy)


@jax.jit
def residuals(tables: Tables, value: Array) -> Array:
    """The largest Bellman residual of each member, taken on the device."""

    def residual(one: Tables, v: Array) -> Array:
        dense = one.next_state is None
        mean = jnp.matmul(one.prob, v, precision="highest") if dense else (one.prob * v[one.next_state]).sum(-1)
        q = one.R + one.gamma * mean
        return jnp.abs((q.max(1) if one.policy is None else (one.policy * q).sum(1)) - v).max()

    return (jax.vmap(residual, (tables.axes, 0)) if 0 in tables.axes else residual)(tables, value)
