"""Markov chains that stand in for the process y' = mu + rho y + sigma e, where e is a standard normal."""

import functools
from typing import Any

import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.space import Markov
from jaxdp.numerics.concrete import is_traced
from jaxdp.numerics.memory import require_memory
from jaxdp.problems.building import arrays_for, floats, real, special_for

# The float64 matrices that are held while one is built.
_WORKING_BYTES = 6 * 8


def tauchen(n: int, rho: ArrayLike, sigma: ArrayLike, mu: ArrayLike = 0.0, n_std: ArrayLike = 3.0) -> Markov:
    """Tauchen's (1986) chain for `y' = mu + rho y + sigma e`: even levels, each with the chance that y' is nearest it.

    Args:
        n: The number of levels.
        rho: The persistence, between -1 and 1.
        sigma: The standard deviation of the shock, not of y.
        mu: The constant. The mean of y is mu / (1 - rho).
        n_std: How many standard deviations of y the levels reach on each side of the mean.

    Examples:
        >>> jaxdp.tauchen(5, 0.6, 0.8, n_std=2)
        Markov(5 levels from -2 to 2)
    """
    n, persistence, mean, deviation = _process(n, rho, sigma, mu)
    reach = real("n_std", n_std, 0, open_below=True)
    xp = arrays_for(persistence, reach)
    normal = special_for(persistence, reach).ndtr
    levels = reach * np.linspace(-1, 1, n)
    # In units of the shock, from the mean of y' to each border between two levels.
    borders = ((levels[1:] + levels[:-1])[None] / 2 - persistence * levels[:, None]) / xp.sqrt(1 - persistence**2)
    below, above = (
        xp.hstack([np.full((n, 1), end), normal(x), np.full((n, 1), 1 - end)])
        for end, x in ((0, borders), (1, -borders))
    )
    # Each chance is a difference of the nearer tail, so that a tiny one keeps its digits.
    transition = xp.where(below[:, :-1] < 0.5, xp.diff(below), -xp.diff(above))
    return Markov(floats(mean + deviation * levels), floats(xp.maximum(transition, 0)))


def rouwenhorst(n: int, rho: ArrayLike, sigma: ArrayLike, mu: ArrayLike = 0.0) -> Markov:
    """Rouwenhorst's (1995) chain for the same process, with its exact mean, variance and persistence.

    It is the better choice for rho near 1 (Kopecky and Suen, 2010). The arguments are those of `tauchen`.

    Examples:
        >>> jaxdp.rouwenhorst(2, 0.5, 1.0).transition
        Array([[0.75, 0.25],
               [0.25, 0.75]], dtype=float32)
    """
    n, persistence, mean, deviation = _process(n, rho, sigma, mu)
    # The level counts how many of n - 1 switches are on, and each stays as it is with this chance.
    stay, level = (1 + persistence) / 2, np.arange(n)

    def add_switch(k: Any, chances: Any) -> Any:
        xp = arrays_for(k, chances, stay)
        ends_on = xp.where(k < level, stay, 1 - stay)[:, None]
        return (1 - ends_on) * chances + ends_on * xp.roll(chances, 1, axis=1)

    transition = np.tile(level == 0, (n, 1)) * 1.0
    if is_traced(stay):
        transition = lax.fori_loop(0, n - 1, add_switch, floats(transition))
    else:
        transition = functools.reduce(lambda chances, k: add_switch(k, chances), range(n - 1), transition)
    return Markov(floats(mean + deviation * (n - 1) ** 0.5 * np.linspace(-1, 1, n)), floats(transition))


def _process(n: int, rho: ArrayLike, sigma: ArrayLike, mu: ArrayLike) -> tuple[int, Any, Any, Any]:
    """The number of levels, and the persistence, mean and standard deviation of y."""
    n, persistence = inputs.count("n", n, least=2), real("rho", rho, -1, 1)
    if not is_traced(persistence) and abs(persistence) == 1:
        raise ValueError(f"rho must lie strictly between -1 and 1 for y to have a variance, but is {persistence}.")
    require_memory(4 * n**2, f"A chain of {n:,} levels", "Use fewer.", on_host=_WORKING_BYTES * n**2)
    shock = real("sigma", sigma, 0)
    shock = arrays_for(shock).where(shock >= 0, shock, np.nan)
    return n, persistence, real("mu", mu) / (1 - persistence), shock / (1 - persistence**2) ** 0.5
