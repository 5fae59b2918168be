"""Bets, harvests, replacement and saving."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.models.grid import GridMDP
from jaxdp.models.space import Markov, Space
from jaxdp.models.sparse import SparseMDP
from jaxdp.problems.building import (
    arrays_for,
    as_dense,
    as_sparse,
    distribution,
    floats,
    real,
    reals,
    require_room,
    require_table,
)


def gambler(p: ArrayLike = 0.4, goal: int = 100, allow_zero: bool = False) -> SparseMDP:
    """The gambler's problem of Sutton and Barto (2018), Example 4.3, for a discount of 1.

    The state is the capital, 0 to `goal`, and the action is the stake, at most `min(s, goal - s)`. Reaching
    the goal pays 1, so a value is the probability of doing so.

    Args:
        p: The probability of winning a bet.
        goal: The capital at which the gambler stops.
        allow_zero: Whether a stake of 0 is available. It ties for best everywhere, and never ends.

    Examples:
        >>> jaxdp.problems.gambler(goal=8).mask[3]
        Array([False,  True,  True,  True, False], dtype=bool)
    """
    win, goal = real("p", p, 0, 1), inputs.count("goal", goal, least=2)
    require_room(goal + 1, goal // 2 + 1, 6, floats=10, other=48, remedy="Use a smaller goal.")
    capital, stake = np.ogrid[: goal + 1, : goal // 2 + 1]
    terminal = (capital == 0) | (capital == goal)
    mask = (stake <= np.minimum(capital, goal - capital)) & ((stake > 0) | terminal | bool(allow_zero))
    next_state = np.stack([capital + stake * mask, capital - stake * mask], axis=-1)
    reward = (next_state == goal) & ~terminal[..., None]
    prob = arrays_for(win).stack([win, 1 - win])
    return as_sparse(next_state, prob, reward, mask=mask, terminal=terminal[:, 0])


def forest(n_states: int = 3, wait_reward: ArrayLike = 4.0, cut_reward: ArrayLike = 2.0, fire: ArrayLike = 0.1) -> MDP:
    """The forest management problem of the MDP toolbox (pymdptoolbox's `example.forest`).

    The state is the forest's age. Action 0 waits, and the forest grows a year older unless it burns. Action 1
    cuts it, which pays 0 at age 0 and 1 at any later age but the last.

    Args:
        n_states: The number of ages.
        wait_reward: Paid for waiting at the oldest age.
        cut_reward: Paid for cutting at the oldest age.
        fire: The probability of a fire, which sets the age to 0.

    Examples:
        >>> jaxdp.problems.forest().R
        Array([[0., 0.],
               [0., 1.],
               [4., 2.]], dtype=float32)
    """
    S = inputs.count("n_states", n_states, least=2)
    require_table(S, 2, 2, by_outcome=False)
    wait = real("wait_reward", wait_reward)
    cut = real("cut_reward", cut_reward)
    burn = real("fire", fire, 0, 1)
    age = np.arange(S)
    oldest = age == S - 1
    next_state = np.zeros((S, 2, 2), int)
    next_state[:, 0, 1] = np.minimum(age + 1, S - 1)
    prob = arrays_for(burn).asarray([[burn, 1 - burn], [1.0, 0.0]])
    reward = arrays_for(wait, cut).stack([wait * oldest, cut * oldest + ((age > 0) & ~oldest)], axis=1)
    return as_dense(next_state, prob, reward)


def bus_engine(
    replacement_cost: ArrayLike = 10.075,
    maintenance_cost: ArrayLike = 2.293,
    increments: ArrayLike | Sequence[ArrayLike] = (0.3919, 0.5953, 0.0128),
    *,
    n_states: int = 90,
) -> MDP:
    """The bus engine replacement model of Rust (1987), for `solve_soft` at a discount of 0.9999.

    The state x counts the miles since the last replacement, in bins of 5,000. Action 0 keeps the engine, and
    action 1 replaces it, so the month's miles count from 0. The defaults are Rust's estimates for group 4.

    Args:
        replacement_cost: RC.
        maintenance_cost: theta_11. Keeping the engine costs `0.001 * maintenance_cost * x`.
        increments: theta_3, the probabilities that a month adds 0, 1, 2, ... bins.
        n_states: The number of bins. The last holds all higher mileages.

    Examples:
        >>> jaxdp.problems.bus_engine()
        MDP(90 states, 2 actions, float32)
    """
    S = inputs.count("n_states", n_states)
    replace = real("replacement_cost", replacement_cost)
    upkeep = real("maintenance_cost", maintenance_cost)
    prob = distribution("increments", increments)
    require_table(S, 2, len(prob), by_outcome=False)
    miles = np.arange(S)
    origin = np.stack([miles, np.zeros(S, int)], axis=1)
    next_state = np.minimum(origin[..., None] + np.arange(len(prob)), S - 1)
    cost = arrays_for(replace, upkeep).stack([upkeep * (0.001 * miles), replace * np.ones(S)], axis=1)
    return as_dense(next_state, prob, -cost)


def savings(
    interest: ArrayLike = 0.03,
    wage: ArrayLike = 1.0,
    *,
    assets: ArrayLike | Sequence[ArrayLike] | None = None,
    income: ArrayLike | Sequence[ArrayLike] = (0.1, 1.0),
    transition: ArrayLike | Sequence[Sequence[ArrayLike]] = ((0.9, 0.1), (0.1, 0.9)),
    risk_aversion: ArrayLike = 1.0,
) -> GridMDP:
    """A household that saves against Markov income risk, as in Aiyagari (1994).

    State `i * len(income) + j` holds `assets[i]` and earns `wage * income[j]`. Action k carries `assets[k]`
    into the next period, and is available if it leaves something to consume:
    `c = (1 + interest) * assets[i] + wage * income[j] - assets[k]`. The reward is
    `(c^(1 - risk_aversion) - 1) / (1 - risk_aversion)`, or `log c` at 1.

    Args:
        interest: The rate paid on assets.
        wage: The pay for a unit of `income`.
        assets: The levels to choose from; the least is the borrowing limit. The default is 200, from 0 to 20.
        income: The levels of income.
        transition: `[j, j']`, the Markov chain of income.
        risk_aversion: The coefficient of relative risk aversion.

    Examples:
        >>> jaxdp.problems.savings(0.02)
        GridMDP(400 states, 200 actions, float32, with mask)
    """
    rate, pay = real("interest", interest, -1), real("wage", wage, 0)
    aversion = real("risk_aversion", risk_aversion, 0)
    levels = reals("assets", np.linspace(0, 20, 200) if assets is None else assets)
    earnings = reals("income", income)
    chain = distribution("transition", transition, ndim=2)
    inputs.shaped("transition", chain, (len(earnings),) * 2, "[len(income), len(income)]")
    require_room(len(levels) * len(earnings), len(levels), 1 / 4, floats=1, other=3, remedy="Use fewer assets.")

    cash = floats((1 + rate) * levels[:, None] + pay * earnings[None, :])
    levels = floats(levels)
    states = Space(asset_level=len(levels), income_level=Markov(len(earnings), floats(chain)))
    params = (cash, levels, floats(aversion))
    affordable = cash.reshape(-1, 1) > levels[None, :]
    return GridMDP(_save, params, states=states, actions=Space(next_asset_level=len(levels)), mask=affordable)


def _save(params: Any, state: dict[str, Array], action: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    cash, levels, aversion = params
    saved = action["next_asset_level"]
    consumption = cash[state["asset_level"], state["income_level"]] - levels[saved]
    log_c = jnp.log(jnp.where(consumption > 0, consumption, 1))
    # expm1(x) / x, by its series near 0, so that log utility is an ordinary point for derivatives too.
    x = (1 - aversion) * log_c
    small = jnp.abs(x) < 1e-4
    safe = jnp.where(small, 1, x)
    ratio = jnp.where(small, 1 + x / 2 * (1 + x / 3 * (1 + x / 4)), jnp.expm1(safe) / safe)
    return {"asset_level": saved}, log_c * ratio
