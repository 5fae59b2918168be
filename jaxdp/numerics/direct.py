"""Direct solves of x = b + Q x, where Q >= 0 and row s of Q sums to 1 - leak[s].

They follow Grassmann, Taksar and Heyman (1985): each pivot is the sum of what leaves its state, never
1 - Q[s, s]. Nothing is subtracted, so every entry of the inverse is accurate however slow the chain, where
LU loses a factor of 1 / leak. The diagonal of Q is not read.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.numerics.arrays import matmul, pick, take

Solver = Callable[[Array], Array]

_BLOCK = 32
_PANELS = 4


def _product(a: Array, b: Array) -> Array:
    """A matrix product. Tiny ones are written out, so that they fuse with the loop around them."""
    if a.shape[1] > 4:
        return matmul(a, b)
    return sum((a[:, k, None] * b[None, k] for k in range(1, a.shape[1])), a[:, :1] * b[:1])


def _apply(a: Array, x: Array) -> Array:
    return _product(a, x[:, None])[:, 0]


def inverse(Q: Array, leak: Array) -> Array:
    """(I - Q)^-1 by Gauss-Jordan elimination, in blocks when Q is large."""
    n = len(leak)
    if n == 1:
        return 1 / leak[:, None]
    width = 1 if n <= 2 * _BLOCK else _BLOCK
    padding = -n % width
    Q, leak = jnp.pad(Q, (0, padding)), jnp.pad(leak, (0, padding), constant_values=1)
    index = jnp.arange(n + padding)

    def eliminate(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, leak = state
        first = block * width
        inside = (index >= first) & (index < first + width)
        rows = lax.dynamic_slice_in_dim(table, first, width, axis=0)
        columns = lax.dynamic_slice_in_dim(table, first, width, axis=1)
        own_leak = lax.dynamic_slice_in_dim(leak, first, width)
        onward = jnp.where((index >= first + width)[None], rows, 0).sum(1)
        pivot = inverse(lax.dynamic_slice_in_dim(rows, first, width, axis=1), own_leak + onward)
        unit = index[:, None] == first + jnp.arange(width)[None]
        columns = _product(jnp.where(inside[:, None], unit, columns), pivot)
        rows = jnp.where(inside[None], unit.T, rows)
        table = jnp.where(inside[:, None] | inside[None], 0, table) + _product(columns, rows)
        return table, leak + _apply(columns, own_leak)

    return lax.fori_loop(0, len(index) // width, eliminate, (Q, leak))[0][:n, :n]


def dense(Q: Array, leak: Array, panels: int = _PANELS) -> Solver:
    """Factors a full matrix. Eliminating a large one in panels takes a third of the work of inverting it."""
    n = len(leak)
    if panels == 1 or n <= 512:
        whole = inverse(Q, leak)
        return lambda b: matmul(whole, b)
    k = n // panels
    head = inverse(Q[:k, :k], leak[:k] + Q[:k, k:].sum(1))
    onward, back = matmul(head, Q[:k, k:]), Q[k:, :k]
    rest = dense(Q[k:, k:] + matmul(back, onward), leak[k:] + matmul(back, matmul(head, leak[:k])), panels - 1)

    def solve(b: Array) -> Array:
        upper = matmul(head, b[:k])
        lower = rest(b[k:] + matmul(back, upper))
        return jnp.concatenate([upper + matmul(onward, lower), lower])

    return solve


def bordered(factor: Callable[[Solver, Array], Solver], step: Solver, leak: Array, hubs: Array) -> Solver:
    """Factors Q, given as `step(x) = Q x`, where `factor` suits all but the rows and columns of a few hubs.

    Among the other states, reaching a hub counts as a leak. What is left is a small chain on the hubs alone.
    """
    units = (hubs[:, None] == jnp.arange(len(leak))[None]).astype(leak.dtype)
    is_hub = units.any(0)

    def outside(x: Array) -> Array:
        return jnp.where(is_hub, 0, x)

    into = lax.map(step, units)
    elsewhere = factor(lambda x: outside(step(outside(x))), jnp.where(is_hub, 1, leak + into.sum(0)))

    def until_hub(b: Array) -> tuple[Array, Array]:
        """The sum of b until a hub is reached: from each other state, and from each hub."""
        x = elsewhere(outside(b))
        return x, take(b + step(x), hubs)

    arrivals, trips = lax.map(until_hub, jnp.concatenate([into, leak[None]]))
    among_hubs = inverse(trips[:-1].T, trips[-1])

    def solve(b: Array) -> Array:
        x, trip = until_hub(b)
        return x + matmul(matmul(among_hubs, trip), arrivals[:-1] + units)

    return solve


def probed(step: Solver, leak: Array, width: int, place: Array | None) -> Solver:
    """Factors Q, given as `step(x) = Q x`, which is banded once each state is put in its `place`."""
    n, n_blocks = len(leak), -(-len(leak) // width)
    order = None if place is None else jnp.zeros_like(place).at[place].set(jnp.arange(n, dtype=place.dtype))
    column = (jnp.arange(n) if place is None else place) % (3 * width)

    def arrange(x: Array, padding: float = 0) -> Array:
        return jnp.pad(x if order is None else take(x, order), (0, -n % width), constant_values=padding)

    # A row reaches three blocks of columns, so one product for each column modulo three blocks reads it.
    probes = lax.map(lambda k: arrange(step((column == k).astype(leak.dtype))), jnp.arange(3 * width))
    probes = probes.reshape(3, width, n_blocks, width).transpose(2, 0, 3, 1)
    below, within, above = (pick(probes, (jnp.arange(n_blocks) + shift) % 3) for shift in (-1, 0, 1))
    blocks = below, within, above, arrange(leak, 1).reshape(n_blocks, width)
    # A CPU runs a long loop of tiny steps well. An accelerator pays a launch for each. The factors that the
    # program's platform does not read are dropped when it is compiled.
    solve = partial(lax.platform_dependent, cpu=in_sequence(*blocks), default=by_halves(*blocks))
    return lambda b: solve(arrange(b))[:n] if place is None else take(solve(arrange(b)), place)


def _halves(x: Array, padding: float = 0) -> tuple[Array, Array]:
    x = jnp.pad(x, [(0, len(x) % 2)] + [(0, 0)] * (x.ndim - 1), constant_values=padding)
    return x[::2], x[1::2]


def _previous(x: Array) -> Array:
    return jnp.roll(x, 1, axis=0)  # What wraps round meets the zeros of the first `below`.


def by_halves(below: Array, within: Array, above: Array, leak: Array) -> Solver:
    """Cyclic reduction: eliminates every other block at once, which leaves half as many. See `in_sequence`."""
    return partial(_solve_by_halves, *_factor_by_halves(below, within, above, leak))


@jax.jit  # Its levels are written out, so it is slow to trace, and one solve factors in several places.
def _factor_by_halves(below: Array, within: Array, above: Array, leak: Array) -> tuple[list, Array]:
    product, apply, levels = jax.vmap(_product), jax.vmap(_apply), []
    while len(leak) > 1:
        (below, odd_below), (within, odd_within), (above, odd_above) = map(_halves, (below, within, above))
        leak, odd_leak = _halves(leak, 1)
        pivots = jax.vmap(inverse)(odd_within, odd_leak + odd_below.sum(2) + odd_above.sum(2))
        down, up = product(below, _previous(pivots)), product(above, pivots)
        levels.append((down, up, pivots, odd_below, odd_above))
        below, above = product(down, _previous(odd_below)), product(up, odd_above)
        within += product(down, _previous(odd_above)) + product(up, odd_below)
        leak += apply(down, _previous(odd_leak)) + apply(up, odd_leak)
    return levels, inverse(within[0], leak[0])


@jax.jit
def _solve_by_halves(levels: list, last: Array, b: Array) -> Array:
    apply = jax.vmap(_apply)

    def solve(levels: list, b: Array) -> Array:
        if not levels:
            return _apply(last, b[0])[None]
        down, up, pivots, below, above = levels[0]
        even, odd = _halves(b)
        even = solve(levels[1:], even + apply(down, _previous(odd)) + apply(up, odd))
        odd = apply(pivots, odd + apply(below, even) + apply(above, jnp.roll(even, -1, axis=0)))
        return jnp.stack([even, odd], axis=1).reshape(-1, len(last))[: len(b)]

    return solve(levels, b.reshape(-1, len(last))).ravel()


def in_sequence(below: Array, within: Array, above: Array, leak: Array) -> Solver:
    """Factors a block tridiagonal matrix, given as three arrays `[n, m, m]` and `leak[n, m]`, a block at a time."""

    def eliminate(previous: tuple[Array, Array], blocks: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        returns, lost = previous
        below, within, above, leak = blocks
        leak = leak + _apply(below, lost)
        pivot = inverse(within + _product(below, returns), leak + above.sum(1))
        return (_product(pivot, above), _apply(pivot, leak)), pivot

    nothing = jnp.zeros_like(leak[0])
    pivots = lax.scan(eliminate, (jnp.zeros_like(above[0]), nothing), (below, within, above, leak))[1]

    def down(previous: Array, blocks: tuple[Array, ...]) -> tuple[Array, Array]:
        pivot, below, b = blocks
        y = _apply(pivot, b + _apply(below, previous))
        return y, y

    def up(following: Array, blocks: tuple[Array, ...]) -> tuple[Array, Array]:
        pivot, above, y = blocks
        x = y + _apply(pivot, _apply(above, following))
        return x, x

    def solve(b: Array) -> Array:
        y = lax.scan(down, nothing, (pivots, below, b.reshape(leak.shape)))[1]
        return lax.scan(up, nothing, (pivots, above, y), reverse=True)[1].ravel()

    return solve
