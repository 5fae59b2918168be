"""The rival that matters: modified policy iteration as a researcher would write it, for one stored model.

It has no checks, no rounding term and no derivatives.
"""

import jax.numpy as jnp
from jax import Array, lax


def solve(next_state: Array | None, prob: Array, R: Array, gamma: float, tol: float, sweeps: int) -> Array:
    """The optimal values, within `tol`. With no `next_state`, `prob` is a dense P."""
    states = jnp.arange(len(R))

    def expect(next_state: Array | None, prob: Array, v: Array) -> Array:
        return prob @ v if next_state is None else (prob * v[next_state]).sum(-1)

    def one_round(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v = state[0] - state[0].mean()
        q = R + gamma * expect(next_state, prob, v)
        policy, backed_up = q.argmax(1), q.max(1)
        low, high = (gamma / (1 - gamma) * extreme(backed_up - v) for extreme in (jnp.min, jnp.max))
        rows = None if next_state is None else next_state[states, policy], prob[states, policy]
        reward = R[states, policy]
        v = lax.fori_loop(0, sweeps, lambda _, v: reward + gamma * expect(*rows, v), backed_up)
        return v, backed_up + (low + high) / 2, (high - low) / 2

    zeros = jnp.zeros(len(R), R.dtype)
    return lax.while_loop(lambda state: state[2] > tol, one_round, (zeros, zeros, jnp.array(jnp.inf, R.dtype)))[1]
