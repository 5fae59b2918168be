"""The entropy-regularised optimum."""

from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.solvers import engine
from jaxdp.solvers.problem import Method
from jaxdp.solvers.rules import Soft
from jaxdp.solvers.solution import Solution


def soft_rule(temperature: ArrayLike) -> Soft:
    """The soft maximum at a temperature, which is checked if it is concrete."""
    return Soft(inputs.scalar("temperature", temperature, 0, float("inf"), open_below=True))


def solve_soft(
    mdp: Model,
    gamma: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    history: int = 0,
    progress: bool = False,
    allow_unconverged: bool = False,
) -> Solution:
    """The soft optimum, v(s) = temperature * log sum_a exp(q(s, a) / temperature).

    This is the maximum-causal-entropy policy of Ziebart (2010), and the logit model of Rust (1987) without
    Euler's constant. A few rounds of sweeps are followed by Newton steps, which are soft policy iteration.

    Args:
        temperature: Positive. Near 0 the result approaches that of `solve`.

    The other arguments are those of `solve`.

    Returns:
        A `Solution` whose `policy` and `log_policy` are `[S, A]`, and smooth in everything.

    Example:
        >>> jaxdp.solve_soft(jaxdp.MDP([[[1], [1]]], [[0, 0]]), 0.9).policy
        Array([[0.5, 0.5]], dtype=float32)
    """
    rule = soft_rule(temperature)
    return engine.run(mdp, rule, gamma, Method.AUTO, tol, max_iter, init, history, progress, allow_unconverged)
