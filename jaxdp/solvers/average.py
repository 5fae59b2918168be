"""The best long-run reward a step."""

from jax.typing import ArrayLike

from jaxdp.models.base import Model
from jaxdp.solvers import engine
from jaxdp.solvers.problem import Method
from jaxdp.solvers.rules import Best
from jaxdp.solvers.solution import Solution


def solve_average(
    mdp: Model,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    history: int = 0,
    progress: bool = False,
    allow_unconverged: bool = False,
) -> Solution:
    """The best average reward: gain + bias(s) = max_a R(s, a) + E[bias(s')].

    The gain lies between the least and the greatest change that a backup makes (Odoni, 1969). Periodic chains
    work. A terminal state has a gain of 0. If the best gain differs between states, the solve fails.

    The arguments are those of `solve`, with `tol` and `history` for the gain and `init` for the bias.

    Returns:
        A `Solution` with `gain[S]`, `bias[S]` (0 at state 0) and `policy`. Its bound is on the gain.

    Example:
        >>> round(float(jaxdp.solve_average(jaxdp.problems.forest()).gain[0]), 2)
        3.24
    """
    return engine.run(mdp, Best(), None, Method.AUTO, tol, max_iter, init, history, progress, allow_unconverged)
