"""Finite horizons, by backward induction."""

from collections.abc import Sequence

from jax.typing import ArrayLike

from jaxdp.backups.maximum import Maximum
from jaxdp.backups.measure import Measure
from jaxdp.backups.risky import with_risk
from jaxdp.backups.soft import SoftMaximum
from jaxdp.induction import backward
from jaxdp.induction.horizon import Given
from jaxdp.models import inputs, shortlist, terminal_values
from jaxdp.models.base import Model
from jaxdp.models.planning import plan_for
from jaxdp.models.timeline import Timeline
from jaxdp.numerics.concrete import is_traced
from jaxdp.numerics.memory import require_memory
from jaxdp.solvers.failure import raise_if_failed
from jaxdp.solvers.solution import Solution


def backward_induction(
    mdp: Model | Sequence[Model],
    gamma: ArrayLike = 1.0,
    *,
    horizon: int,
    rewards: ArrayLike | None = None,
    final_value: ArrayLike | None = None,
    terminal_value: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    risk: Measure | None = None,
) -> Solution:
    """The optimum over T steps: `v[t](s) = max_a rewards[t](s, a) + gamma * E[v[t + 1](s')]`.

    Args:
        mdp: Any kind of model, or a stack or a list of T, of which model t leads from time t to t + 1.
        gamma: The discount, in [0, 1], or an array of two or three axes that broadcasts to `[T, S, A]`, whose
            entries may exceed 1.
        horizon: T, the number of decisions.
        rewards: `[T, S, A]`, in place of the model's. Its unavailable actions stay so, and `-inf` adds more.
        final_value: `[S]`, what each state is worth at the end. The default is 0. -inf rules a state out, and
            so makes every state that cannot be sure to avoid it worth -inf.
        terminal_value: `[S]`, what each terminal state is worth at any time, in place of 0.
        temperature: If given, the maximum is soft, as in `solve_soft`.
        risk: A measure from `jaxdp.risk`, to replace the mean of `reward + gamma * v[t + 1](s')` at each step.

    Returns:
        A `Solution` with `value[T + 1, S]`, `q[T, S, A]`, `advantage[T, S, A]` and `policy[T, S]`. If soft, `policy`
        and `log_policy` are `[T, S, A]`. The bound is on the rounding of all the values. In float32, some tens of
        thousands of undiscounted steps can lose so much that the status is `PRECISION`.

    Examples:
        >>> jaxdp.backward_induction(jaxdp.problems.forest(), 0.9, horizon=2).policy
        Array([[0, 0, 0],
               [0, 1, 0]], dtype=int32)
    """
    T = inputs.count("horizon", horizon, least=0)
    timeline, discount = Timeline.of(mdp, T, gamma)
    mdp, model = timeline.model, timeline.at(0)
    S, A = model.n_states, model.n_actions
    # Under `jit` the tables over actions are dropped if nothing reads them.
    traced = is_traced(mdp, gamma, rewards, final_value, terminal_value, temperature, risk)
    # The advantages, and a soft policy with its logarithm.
    tables = 0 if traced else (not shortlist.spares_tables(model)) + 2 * (temperature is not None)
    size = T * (S * (tables * A + 3) + 1) * mdp.dtype.itemsize
    require_memory(size, f"A solution for {T:,} steps of {S:,} states", "Use solve for a long horizon.", mdp)
    if rewards is not None:
        rewards = inputs.shaped("rewards", rewards, (T, S, A), "[T, S, A]")
    if final_value is not None:
        final_value = inputs.values("final_value", final_value, S)
    backup = with_risk(Maximum() if temperature is None else SoftMaximum.at(temperature), risk, model)
    given = Given(rewards, final_value, terminal_values.checked(mdp, terminal_value))
    solution, faults, blame = backward.run(timeline, plan_for(model), backup, discount, given, horizon=T)
    if not is_traced(faults):
        step, state = faults.tolist()
        if 0 <= step < T:
            timeline.check()
        if step == T:
            raise ValueError(f"final_value[{state}] is NaN or +inf. It must be finite, or -inf to rule the state out.")
        if step >= 0 and rewards is not None:
            raise ValueError(f"rewards[{step}, {state}] holds NaN or +inf, or leaves the state no available action.")
    raise_if_failed(solution, model, blame)
    return solution
