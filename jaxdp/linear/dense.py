"""The inverse of I - Q, where Q >= 0 and row s of Q sums to 1 - exits[s].

It follows Grassmann, Taksar and Heyman (1985): each pivot is the sum of what leaves its state, never 1 - Q[s, s].
Nothing is subtracted, so every entry of the inverse is accurate however slow the chain, where LU loses a factor of
1 / exits. The diagonal of Q is not read.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp import plan
from jaxdp.numerics.arrays import matmul, with_column


def product(a: Array, b: Array) -> Array:
    """A matrix product. Tiny ones are written out, so that they fuse with the loop around them."""
    if a.shape[1] > 4:
        return matmul(a, b)
    return sum((a[:, k, None] * b[None, k] for k in range(1, a.shape[1])), a[:, :1] * b[:1])


def inverse(Q: Array, exits: Array) -> Array:
    return 1 / exits[:, None] if len(Q) == 1 else _eliminate(Q, exits)[: len(Q), : len(Q)]


def solve(Q: Array, exits: Array, b: Array) -> Array:
    """The x with x = b + Q x. Unlike a product with the inverse, it is rounded only relative to x itself."""
    return _eliminate(Q, exits, b)[: len(Q), -1]


def _eliminate(Q: Array, exits: Array, *right_sides: Array) -> Array:
    """Gauss-Jordan elimination of the table [Q, exits, right sides] in place, a block of states at a time."""
    width = plan.block_size(len(Q))
    padding = -len(Q) % width
    n = len(Q) + padding
    table = jnp.pad(Q, (0, padding))
    for values, filler in zip((exits, *right_sides), (1, 0), strict=False):
        table = with_column(table, jnp.pad(values, (0, padding), constant_values=filler))

    def eliminate(block: Array, table: Array) -> Array:
        def place(axis: int, like: Array) -> Array:
            """Along this axis, how far each entry is past the block's first state."""
            return lax.broadcasted_iota(jnp.int32, like.shape, axis) - block * width

        def in_block(axis: int, like: Array) -> Array:
            return (place(axis, like) >= 0) & (place(axis, like) < width)

        def unit(axis: int, like: Array) -> Array:
            """The block's rows or columns, with the identity where they cross."""
            across = lax.broadcasted_iota(jnp.int32, like.shape, 1 - axis)
            return jnp.where(in_block(axis, like), place(axis, like) == across, like)

        rows, columns = (lax.dynamic_slice_in_dim(table, block * width, width, axis) for axis in (0, 1))
        # What leaves the block goes to the states that are still to be eliminated, or to the exits in column n.
        leaving = jnp.where((place(1, rows) >= width) & (place(1, rows) <= n - block * width), rows, 0).sum(1)
        pivot = inverse(lax.dynamic_slice_in_dim(rows, block * width, width, axis=1), leaving)
        rest = jnp.where(in_block(0, table) | in_block(1, table), 0, table)
        return rest + product(product(unit(0, columns), pivot), unit(1, rows))

    return lax.fori_loop(jnp.int32(0), jnp.int32(n // width), eliminate, table)
