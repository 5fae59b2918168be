"""Turning a concrete failure into an error that names a state, one cause, and what to do."""

import jax
import numpy as np

from jaxdp.methods.problem import Blame, Cause
from jaxdp.models import checks
from jaxdp.models.base import Model
from jaxdp.numerics.concrete import is_traced, to_host
from jaxdp.solvers.solution import Solution, SolveError, Status

_LAST_ITERATE = "allow_unconverged=True returns the last iterate with its bound."
_FLOAT64 = 'Use float64: call jax.config.update("jax_enable_x64", True) before building the model.'


def more_precision(dtype: np.dtype, otherwise: str) -> str:
    """The advice for a failure that rounding caused."""
    if dtype != np.float32:
        return otherwise
    enabled = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    return "Build the model from float64 arrays." if enabled else _FLOAT64


def raise_if_failed(
    solution: Solution, mdp: Model, blame: Blame, tol: object = None, allow_unconverged: bool = False
) -> None:
    """Raises SolveError for a failed solve, unless part of it is traced."""
    if is_traced(solution):
        return
    status = Status(int(solution.status))
    if status is Status.CONVERGED or (allow_unconverged and status <= Status.PRECISION):
        return
    state = mdp._name(int(blame.state))
    if status is Status.INVALID:
        reason = _invalid(mdp)
    elif status is Status.UNBOUNDED:
        reason = _unbounded(Cause(int(blame.cause)), state, mdp, soft=solution.log_policy is not None)
    elif status is Status.PRECISION and blame.cause == Cause.UNBRACKETED:
        reason = (
            f"under this risk measure, an episode from {state} may never end, or may last too long for {mdp.dtype}. "
            "At a discount of 1 the measure's own weights must end it, and every other way to go on for ever must "
            "lose, so none may be free. Use a discount below 1; or charge for each step, mark where episodes end in "
            "`terminal`, and fear risk less."
        )
    else:
        reason = _unconverged(status, state, solution, tol)
    raise SolveError(f"{status.name}: {reason}", solution)


def _invalid(mdp: Model) -> str:
    try:
        checks.check(mdp)
    except ValueError as error:
        return str(error)
    return "An argument is out of range, or is NaN."


def _unbounded(cause: Cause, state: str, mdp: Model, soft: bool) -> str:
    if cause is Cause.NO_END:
        marked = mdp.terminal is not None and to_host(mdp.terminal).any()
        remedy = "solve_reach gives the chance of ending" if marked else "mark where episodes end in `terminal`"
        return (
            f"no value is finite: from {state}, as from the others, the episode may go on losing for ever. Use a "
            f"discount below 1, or {remedy}."
        )
    if cause is Cause.GROWS:
        return (
            f"the discount exceeds 1 in {state}, and a policy's discounted visits are infinite, or too many to count "
            f"in {mdp.dtype}. Lower the discounts there or in the states that follow, or give a horizon."
        )
    if cause is Cause.CANCELS:
        return (
            f"from {state} the episode can go on for ever without losing, and cannot be sure to end, so its total "
            "has no limit. Give that state a way to end, or use solve_average for the reward a step."
        )
    if soft:
        return (
            f"from {state}, putting off the end earns without limit, since entropy counts as reward. Make each step "
            "cost more than the temperature times log(actions), or use a discount below 1."
        )
    return f"from {state} a cycle earns without limit. Check the rewards there, or use solve_average."


def _unconverged(status: Status, state: str, solution: Solution, tol: object) -> str:
    dtype, bound = solution.value.dtype, float(solution.error_bound)
    reached = f"the error bound is {bound:.3g} after {int(solution.iterations)} iterations"
    reached += "" if tol is None else f", above tol={tol:.3g}"
    if status is Status.MAX_ITER:
        return (
            f"{reached}, and {state} has the furthest to go. Raise max_iter, or go on from here with "
            f"init=error.solution.value. {_LAST_ITERATE}"
        )
    if not np.isfinite(bound) and np.isnan(to_host(solution.value)).any():
        return f"the values overflow {dtype}, as in {state}. Scale the rewards down."
    if solution.value.ndim > 1:
        advice = more_precision(dtype, "Use fewer steps.")
        return f"rounding in {dtype} adds up over so long a horizon, most in {state}: {reached}. {advice}"
    if not np.isfinite(bound):
        advice = more_precision(dtype, "Check for a move of tiny chance near there.")
        return f"from {state}, episodes can last too long for {dtype} to bound the error. {advice} {_LAST_ITERATE}"
    advice = more_precision(dtype, f"Pass tol={2 * bound:.1g} or more.")
    return f"{reached}, and rounding in {dtype} keeps it from falling, most in {state}. {advice} {_LAST_ITERATE}"
