"""A discount that varies by state or pair, split into one number and what each pair's row keeps of its mass.

With gamma(s, a) = top * survival(s, a), the model is one that has the single discount `top`, and whose rows end the
episode with what they lose. So every method and bound for a model that ends applies as it is.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.discount import Discount, Survival
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host

# Any `top` that is at least the greatest entry will do. This one is safe to divide by, and 1 - top is exact from here.
_LEAST_TOP = 0.5


def split(mdp: Model, gamma: Any, horizon: int | None = None, *, no_growth: str = "") -> tuple[Model, Discount]:
    """The model with the survival of a user's discount, if that varies, and the one discount that is left.

    Args:
        horizon: If given, the discount may have a time axis, and so will the survival.
        no_growth: If given, the reason that no entry may exceed 1.
    """
    given = gamma if type(gamma) is float else inputs.as_array("The discount gamma", gamma)
    if not np.ndim(given):
        if horizon is not None and not is_traced(given) and float(given) > 1:
            raise ValueError(f"A scalar discount must lie in [0, 1], but is {given}. If you mean it, pass [[{given}]].")
        return mdp, Discount.of(given)
    table = _shaped(given if is_traced(given) else to_host(given, float), mdp, horizon)
    most = 1.0 if no_growth else float(jnp.finfo(mdp.dtype).max)
    top: Any
    if is_traced(table):
        top, factor, loss = _traced_parts(table, mdp.mask, mdp.terminal, most=most, timed=horizon is not None)
        survival = Survival(factor, loss, may_grow=not no_growth)
    else:
        with eagerly_if_concrete():
            _require_in_range(table, mdp, most, no_growth)
        known = (None if is_traced(x) or x is None else to_host(x) for x in (mdp.mask, mdp.terminal))
        usable = (table >= 0) & (table <= most)
        top = 1.0 if horizon is not None else float(_top(np, np.where(usable, table, 0), *known))
        factor, loss = _parts(np.where(usable, table, np.nan), top)
        survival = Survival(factor, loss, may_grow=top == 1 and bool((loss < 0).any()))
    survival = survival.map(functools.partial(inputs.cast, dtype=mdp.dtype))
    return mdp._with(_survival=survival, _checked=mdp._checked), Discount.of(top)


@compiled("most", "timed")
def _traced_parts(table: Array, mask: Any, terminal: Any, *, most: float, timed: bool) -> tuple[Array, ...]:
    table = table.astype(inputs.float_dtype(table))
    usable = (table >= 0) & (table <= min(most, float(jnp.finfo(table.dtype).max)))
    fixed = lax.stop_gradient(jnp.where(usable, table, 0))
    top = jnp.ones((), table.dtype) if timed else _top(jnp, fixed, mask, terminal)
    return top, *_parts(overwrite(table, ~usable, jnp.nan), top)


def _top(xp: Any, table: Any, mask: Any, terminal: Any) -> Any:
    """The greatest entry that counts, or 1 if that is less."""
    table = table if mask is None else xp.where(mask, table, 0)
    table = table if terminal is None else xp.where(terminal[:, None], 0, table)
    return xp.clip(table.max(), _LEAST_TOP, 1)


def _parts(table: Any, top: Any) -> tuple[Any, Any]:
    return table / top, (top - table) / top


def _shaped(table: Any, mdp: Model, horizon: int | None) -> Any:
    """The table with two axes, or with three if there is a horizon."""
    S, A = mdp.n_states, mdp.n_actions
    whole = (S, A) if horizon is None else (horizon, S, A)
    if table.ndim == 1:
        by_time = "" if horizon is None else ", by time gamma[:, None, None]"
        raise ValueError(
            f"The discount gamma has shape {table.shape}, and one axis could mean several things. For a discount by "
            f"state pass gamma[:, None]{by_time}, and by action gamma[None, :]. For a batch of discounts, use "
            "jax.vmap(lambda gamma: ...)(gamma)."
        )
    if table.ndim > len(whole) or any(n not in (1, m) for n, m in zip(table.shape[::-1], whole[::-1], strict=False)):
        axes = "[S, A]" if horizon is None else "[T, S, A]"
        hint = "For several, use jax.vmap." if horizon is None else "By time, use [T, 1, 1]."
        raise ValueError(
            f"The discount gamma must be a scalar or broadcast to {axes} = {whole}, but has shape {table.shape}. {hint}"
        )
    return table[None] if table.ndim < len(whole) else table


def _require_in_range(table: np.ndarray, mdp: Model, most: float, no_growth: str) -> None:
    """Raises ValueError for a bad entry that counts. A traced model may ignore any, so its solve decides."""
    bad = ~((table >= 0) & (table <= most))
    if not bad.any() or is_traced(mdp):
        return
    if mdp.terminal is not None:
        bad = bad & ~to_host(mdp.terminal)[..., None]
    if table.shape[-1] > 1:
        bad = bad & (to_host(mdp.R) != -np.inf) & (True if mdp.mask is None else to_host(mdp.mask))
    if bad.any():
        index = tuple(map(int, np.minimum(np.unravel_index(bad.argmax(), bad.shape), np.array(table.shape) - 1)))
        shown = index[1:] if len(table) == 1 and table.ndim == 3 else index
        reason = no_growth if no_growth and table[index] > 1 else "A discount must be finite and not negative."
        raise ValueError(f"gamma{list(shown)} is {table[index]:.9g}. {reason}")
