"""Turning a concrete failure into an error that says what to do."""

import numpy as np

from jaxdp.models import checks
from jaxdp.models.base import Model
from jaxdp.numerics.arrays import is_traced
from jaxdp.solvers.solution import Solution, SolveError, Status

_LAST_ITERATE = "allow_unconverged=True returns the last iterate with its bound."


def more_precision(dtype: np.dtype) -> str:
    """The advice for a failure that rounding caused."""
    if dtype == np.float32:
        return 'Use float64: call jax.config.update("jax_enable_x64", True) before building the model.'
    return "Ask for less accuracy, or make the episodes or the horizon 1 / (1 - gamma) shorter."


def raise_if_failed(solution: Solution, mdp: Model, tol: object = None, allow_unconverged: bool = False) -> None:
    """Raises SolveError for a failed solve, unless part of it is traced."""
    if is_traced(solution):
        return
    status = Status(int(solution.status))
    if status is Status.CONVERGED or (allow_unconverged and status <= Status.PRECISION):
        return
    raise SolveError(f"{status.name}: {_explain(status, solution, mdp, tol)}", solution)


def _explain(status: Status, solution: Solution, mdp: Model, tol: object) -> str:
    if status is Status.INVALID:
        try:
            checks.check(mdp)
        except ValueError as error:
            return str(error)
        return "An argument is out of range, or is NaN."
    if status is Status.UNBOUNDED:
        extra = " Entropy counts as reward, so a lower temperature may help." if solution.log_policy is not None else ""
        return (
            "At a discount of 1, some state can earn without limit, or can neither end nor idle where nothing is "
            f"paid. Mark the states that end an episode in `terminal`, discount below 1, or use solve_average.{extra}"
        )
    state = f"the error bound is {float(solution.error_bound):.3g} after {int(solution.iterations)} iterations"
    state += "" if tol is None else f", above tol={tol:.3g}"
    if status is Status.MAX_ITER:
        return f"{state}. Raise max_iter, or go on from here with init=error.solution.value. {_LAST_ITERATE}"
    advice = more_precision(solution.value.dtype)
    if solution.gain is not None:
        return (
            f"{state}. The best gain may differ between states (a multichain model), so that no one number fits: "
            f"solve each closed class apart, or use solve with a discount near 1. If not, rounding is the "
            f"cause. {advice}"
        )
    if not np.isfinite(solution.error_bound) and not np.isfinite(solution.value).all():
        return f"the values overflow {solution.value.dtype}. Scale the rewards down."
    if len(solution.value.shape) > 1:
        return f"rounding in {solution.value.dtype} adds up over so long a horizon: {state}. {advice}"
    return f"{state}, and rounding in {solution.value.dtype} keeps it from falling. {advice} {_LAST_ITERATE}"
