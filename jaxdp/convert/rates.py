"""Models in continuous time, by uniformisation."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host


def from_rates(
    rates: ArrayLike | list,
    reward_rate: ArrayLike | list,
    *,
    mask: ArrayLike | list | None = None,
    terminal: ArrayLike | list | None = None,
    start: ArrayLike | list | None = None,
) -> tuple[MDP, Any]:
    """A dense model from the rates of a process in continuous time. It works under any transform.

    A step is one tick of a Poisson clock, which is as fast as the fastest way out of any state (Puterman, 1994, section
    11.5). `P[s, a, s'] = rates[s, a, s'] / clock`, and the rest of the row stays put. `solve_average` then gives the
    reward per unit of time. For a discount rate rho, solve at `clock / (clock + rho)`, and divide by `clock + rho`.

    Args:
        rates: `[S, A, S]`, the rate of jumping to each other state. The diagonal is ignored, so a generator will do.
        reward_rate: `[S, A]`, the reward per unit of time. It is the model's `R`.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Returns:
        The model, and the clock's rate: a Python float, unless it is traced. It is 1 if nothing ever moves.

    Examples:
        >>> machine, clock = jaxdp.from_rates([[[0, 1]], [[4, 0]]], [[10], [0]])  # It fails, and is repaired.
        >>> clock, round(float(jaxdp.solve_average(machine).gain[0]), 3)
        (4.0, 8.0)
    """
    with eagerly_if_concrete(rates, reward_rate, mask, terminal, start):
        dtype = inputs.float_dtype(rates, reward_rate)
        table = inputs.as_array("rates", rates)
        if table.ndim != 3 or table.shape[0] != table.shape[2] or not table.size:
            hint = " For a chain with one action, pass rates[:, None, :] and reward_rate[:, None]." * (table.ndim == 2)
            raise ValueError(f"rates must have shape [S, A, S], but has shape {table.shape}.{hint}")
        S, A, _ = table.shape
        R = inputs.cast(inputs.shaped("reward_rate", reward_rate, (S, A), "[S, A]"), dtype)
        flags = inputs.flags("mask", mask, (S, A), "[S, A]"), inputs.flags("terminal", terminal, (S,), "[S]")
        P, clock, bad = _uniformised(inputs.cast(table, dtype), R, *flags)
        if not is_traced(bad) and bad.any():
            s, a = map(int, np.argwhere(to_host(bad))[0])
            row = np.where(np.arange(S) == s, 0, to_host(table)[s, a])
            to = int(np.where(row >= 0, row, np.inf).argmax())
            raise ValueError(
                f"rates[{s}, {a}, {to}] is {row[to]:.6g}. Off the diagonal, rates must not be negative, and their "
                f"sum must be finite in {dtype}. If the action is unavailable, say so in `mask`."
            )
        return MDP(P, R, mask=mask, terminal=terminal, start=start), clock if is_traced(clock) else float(clock)


@compiled()
def _uniformised(rates: Array, R: Array, mask: Array | None, terminal: Array | None) -> tuple[Array, Array, Array]:
    """The probabilities, the clock's rate, and the rows with a bad rate. Those hold NaN."""
    live = (R != -jnp.inf) & (True if mask is None else mask) & (True if terminal is None else ~terminal[:, None])
    stays = lax.broadcasted_iota(jnp.int32, rates.shape, 0) == lax.broadcasted_iota(jnp.int32, rates.shape, 2)
    rates = jnp.where(live[..., None] & ~stays, rates, 0)
    bad = ~((rates >= 0).all(-1) & (rates.sum(-1) < jnp.inf))
    rates = overwrite(rates, bad[..., None], 0.0)
    leaving = rates.sum(-1, keepdims=True)
    clock = jnp.where(leaving.max() > 0, leaving.max(), 1)
    rest = clock - leaving
    P = jnp.where(stays, overwrite(rest, rest < 0, 0.0), rates) / clock
    return overwrite(P, bad[..., None], jnp.nan), clock, bad
