"""Random models, for tests and benchmarks.

Numbers are drawn with 23 bits, so that a seed gives the same model, up to rounding, in either precision.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.compiling import compiled
from jaxdp.problems.building import as_sparse, require_room
from jaxdp.problems.grids import destinations, slip_probabilities

# How many numbers to draw at a time. The model for a seed depends on it.
_BLOCK_ENTRIES = 2**18
# The floats that a constructor's checks hold for each pair, and the generator for each entry of one state.
_CHECKS = 4
_DRAWS = 6


def random_dense(key_or_seed: Array | int, n_states: int, n_actions: int) -> MDP:
    """A model whose rows are `uniform ** 8`, normalised, with rewards uniform in (0, 1). It mixes fast.

    Examples:
        >>> jax.vmap(lambda seed: jaxdp.problems.random_dense(seed, 10, 3))(jnp.arange(8))
        MDP(10 states, 3 actions, float32, batch (8,))
    """
    S = inputs.count("n_states", n_states)
    A = inputs.count("n_actions", n_actions)
    require_room(S, A, S + _CHECKS + _DRAWS, remedy="Use garnet, which is sparse.")
    return MDP(*_draw(_key(key_or_seed), S=S, A=A, K=None))


def garnet(key_or_seed: Array | int, n_states: int, n_actions: int, n_successors: int = 5) -> SparseMDP:
    """A Garnet model (Archibald, McKinnon and Thomas, 1995), with rewards uniform in (0, 1).

    Each pair has `n_successors` successors, drawn uniformly with replacement, with Dirichlet(1) weights.

    Examples:
        >>> jaxdp.problems.garnet(0, 1000, 4)
        SparseMDP(1,000 states, 4 actions, 5 successors, float32)
    """
    S = inputs.count("n_states", n_states)
    A = inputs.count("n_actions", n_actions)
    K = inputs.count("n_successors", n_successors)
    # Beside the floats are the successors, and what the search for a band holds: 6.5 bytes for each.
    require_room(S, A, K + _CHECKS + _DRAWS * K / S + 6.5 * K / jnp.result_type(float).itemsize)
    return SparseMDP(*_draw(_key(key_or_seed), S=S, A=A, K=K))


def slippery_grid(key_or_seed: Array | int, size: int, *, slip: ArrayLike = 0.2) -> SparseMDP:
    """A `size` x `size` grid in which a step from each cell costs a number drawn uniformly from (1, 2).

    States, actions and `slip` are as for `grid`. The bottom right corner is absorbing and free. It is not
    flagged as terminal, so the arrays mean the same to any other solver.

    Examples:
        >>> jaxdp.problems.slippery_grid(0, 10)
        SparseMDP(100 states, 4 actions, 3 successors, float32)
    """
    size = inputs.count("size", size)
    require_room(size**2, 4, 7, floats=6, other=112)
    next_state, _ = destinations(np.zeros((size, size), bool), 4, True, np.zeros(size, np.int8))
    next_state[-1] = size**2 - 1
    return as_sparse(next_state, slip_probabilities(slip), _cell_rewards(_key(key_or_seed), n_states=size**2))


def _key(key_or_seed: Any) -> Array:
    dtype = getattr(key_or_seed, "dtype", None)
    shape = getattr(key_or_seed, "shape", None)
    if isinstance(key_or_seed, int) or (shape == () and jnp.issubdtype(dtype, jnp.integer)):  # type: ignore[arg-type]
        return jax.random.key(key_or_seed)
    if (shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key)) or (shape == (2,) and dtype == np.uint32):  # type: ignore[arg-type]
        return key_or_seed
    raise ValueError(
        f"key_or_seed must be one integer or one JAX random key, but is {key_or_seed!r}. For several, use jax.vmap."
    )


def _uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Uniform numbers strictly between 0 and 1, so that no weight made from them is 0 or infinite."""
    return ((jax.random.bits(key, shape, jnp.uint32) >> 9).astype(float) + 0.5) / 2**23


@compiled("n_states")
def _cell_rewards(key: Array, *, n_states: int) -> Array:
    reward = (-1 - _uniform(key, (n_states, 1))).at[-1].set(0)
    return jnp.broadcast_to(reward, (n_states, 4))


@compiled("S", "A", "K")
def _draw(key: Array, *, S: int, A: int, K: int | None) -> tuple[Array, ...]:
    """The arrays of a model with K successors, or of a dense one."""
    rows = max(1, min(S, _BLOCK_ENTRIES // (A * (K or S))))

    def block(key: Array) -> tuple[Array, ...]:
        # Each call of the generator is slow to compile, so one draw gives the rewards with the weights.
        value_key, index_key = jax.random.split(key)
        u = _uniform(value_key, (rows, A, 1 + (K or S)))
        weights = u[..., 1:] ** 8 if K is None else -jnp.log(u[..., 1:])
        if K is None:
            weights = jnp.maximum(weights, 1e-30)  # An eighth power can underflow in float32.
        arrays = weights / weights.sum(-1, keepdims=True), u[..., 0]
        return arrays if K is None else (jax.random.randint(index_key, (rows, A, K), 0, S, jnp.int32), *arrays)

    def fill(i: Array, tables: tuple[Array, ...]) -> tuple[Array, ...]:
        # The last block is moved back to fit.
        parts = zip(tables, block(jax.random.fold_in(key, i)), strict=True)
        return tuple(lax.dynamic_update_slice_in_dim(table, part, i * rows, 0) for table, part in parts)

    # Drawn at once, the generator's temporaries would take several times the memory of the model.
    empty = tuple(jnp.zeros((S, *part.shape[1:]), part.dtype) for part in jax.eval_shape(block, key))
    return lax.fori_loop(0, -(-S // rows), fill, empty)
