"""Functions of whole rows, which no sum over outcomes can give. They take a block of pairs at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxdp.numerics.arrays import take
from jaxdp.plan import ROW_BLOCK_ENTRIES

# From the `Outcomes` [n, K] of some pairs, and their actions [n, 1], to a pytree of arrays whose first axis is n.
RowFunction = Callable[[Any, Array], Any]


def map_rows(model: Any, fn: RowFunction, states: Array | None = None, actions: Int[Array, " S"] | None = None) -> Any:
    """`fn` for these states, or all, each with its given action, or all. Its results get those two axes."""
    shape = model.n_states if states is None else len(states), model.n_actions if actions is None else 1
    n = shape[0] * shape[1]
    n_blocks = min(n, -(-n * model._n_outcomes // ROW_BLOCK_ENTRIES))
    size = -(-n // n_blocks)

    def block(first: Array) -> Any:
        # The last block is filled with copies of the last pair.
        state, action = divmod(jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), n - 1), shape[1])
        action = action if actions is None else take(actions, state)
        state = state if states is None else take(states, state)
        return fn(model._outcomes(state, action), action[:, None])

    if n_blocks == 1:
        results = block(jnp.int32(0))
    else:
        results = lax.map(jax.checkpoint(block), jnp.arange(0, n, size, dtype=jnp.int32))
        results = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], results)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)
