"""The rival that matters: modified policy iteration as a researcher would write it, for one model.

It has no checks, no rounding term and no derivatives.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

Mean = Callable[[Array | None], Callable[[Array], Array]]
"""Gives the map from v to its mean at the next state: for a policy's actions, or with None for all."""


def solve(
    mean: Mean, R: Array, gamma: float, tol: float, sweeps: int, weights: Array | None = None, most: float = jnp.inf
) -> tuple[Array, Array]:
    """The optimal values, or those of a policy's `weights`, and their error. It gives up after `most` rounds."""

    def one_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
        v = state[0] - state[0].mean()
        q = R + gamma * mean(None)(v)
        backed_up = q.max(1) if weights is None else (weights * q).sum(1)
        low, high = (gamma / (1 - gamma) * extreme(backed_up - v) for extreme in (jnp.min, jnp.max))
        policy = q.argmax(1)
        reward, follow = R[jnp.arange(len(R)), policy], mean(policy)
        v = lax.fori_loop(0, sweeps, lambda _, v: reward + gamma * follow(v), backed_up) if sweeps else backed_up
        return v, backed_up + (low + high) / 2, (high - low) / 2, state[3] + 1

    zeros = jnp.zeros(len(R), R.dtype)
    start = zeros, zeros, jnp.array(jnp.inf, R.dtype), 0
    with jax.named_scope("rounds"):
        return lax.while_loop(lambda state: (state[2] > tol) & (state[3] < most), one_round, start)[1:3]


def stored(next_state: Array | None, prob: Array) -> Mean:
    """With no `next_state`, `prob` is a dense P."""

    def mean(policy: Array | None) -> Callable[[Array], Array]:
        rows = ... if policy is None else (jnp.arange(len(prob)), policy)
        if next_state is None:
            return partial(jnp.matmul, prob[rows], precision="highest")
        chances, successors = prob[rows], next_state[rows]
        return lambda v: (chances * v[successors]).sum(-1)

    return mean


def by_operator(expect: Callable[[Array], Array]) -> Mean:
    return lambda policy: expect if policy is None else lambda v: expect(v)[jnp.arange(len(v)), policy]


def argmax_in_blocks(q: Callable[[Array | int, int], Array], n: int) -> Array:
    """What an expert on XLA would write in place of `argmax`: a CPU vectorises it over rows of 8, but not longer."""

    def block(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        first = jnp.minimum(8 * i, n - 8)
        table = q(first, 8).reshape(-1, 8)
        columns = first + lax.broadcasted_iota(int, table.shape, 1)
        return better(best, lax.reduce((table, columns), (-jnp.inf, 0), better, (1,)))

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(b[0] > a[0], b[0], a[0]), jnp.where(b[0] > a[0], b[1], a[1])

    like = q(0, 1).ravel()
    return lax.fori_loop(0, -(-n // 8), block, (jnp.full_like(like, -jnp.inf), jnp.zeros(like.shape, int)))[1]


def solve_household(
    wealth: Array, cash: Array, Q: Array, utility: Callable, gamma: float, tol: float, sweeps: int, blocks: bool
) -> tuple[Array, Array]:
    """The values and the savings `[wealth, income]` of a household that has this `cash`, and saves on the grid."""

    def one_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
        v = state[0] - state[0].mean()
        future = gamma * Q @ v.T

        def q(first: Array | int, n: int) -> Array:
            c = cash[..., None] - lax.dynamic_slice_in_dim(wealth, first, n)[None, None]
            return jnp.where(c > 0, utility(c), -jnp.inf) + lax.dynamic_slice_in_dim(future, first, n, 1)[None]

        policy = argmax_in_blocks(q, len(wealth)).reshape(cash.shape) if blocks else q(0, len(wealth)).argmax(2)
        reward, after = utility(cash - wealth[policy]), policy * len(Q) + jnp.arange(len(Q))[None]

        def sweep(_: int, v: Array) -> Array:
            return reward + (v @ (gamma * Q.T)).ravel().at[after].get(mode="clip", wrap_negative_indices=False)

        backed_up = sweep(0, v)
        low, high = (gamma / (1 - gamma) * extreme(backed_up - v) for extreme in (jnp.min, jnp.max))
        return lax.fori_loop(0, sweeps, sweep, backed_up), backed_up + (low + high) / 2, policy, (high - low) / 2

    zeros = jnp.zeros_like(cash)
    return lax.while_loop(lambda state: state[3] > tol, one_round, (zeros, zeros, zeros.astype(int), jnp.inf))[1:3]


def household_distribution(policy: Array, Q: Array, tol: float) -> Array:
    """Forward iteration by scatter, until one step moves less mass than `tol`."""
    after = (policy * len(Q) + jnp.arange(len(Q))[None]).ravel()

    def forward(state: tuple[Array, Array]) -> tuple[Array, Array]:
        saved = jnp.zeros_like(state[0]).at[after].add(state[0], mode="clip", wrap_negative_indices=False)
        shares = (saved.reshape(policy.shape) @ Q).ravel()
        return shares, jnp.abs(shares - state[0]).sum()

    return lax.while_loop(lambda state: state[1] > tol, forward, (jnp.ones(after.size) / after.size, jnp.inf))[0]
