"""Inventories of goods and of rental cars."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.problems.building import (
    arrays_for,
    as_dense,
    distribution,
    floats,
    real,
    require_room,
    require_table,
    special_for,
)


def inventory(
    capacity: int = 3,
    demand: ArrayLike | Sequence[ArrayLike] = (0.25, 0.5, 0.25),
    *,
    price: ArrayLike = 8.0,
    fixed_cost: ArrayLike = 4.0,
    unit_cost: ArrayLike = 2.0,
    holding_cost: ArrayLike = 1.0,
) -> MDP:
    """The inventory problem of Puterman (1994), section 4.6.1, for `backward_induction` over 3 steps.

    The state is the stock, and the action is the order, which arrives at once. Unmet demand is lost.

    Args:
        capacity: The most stock that can be held.
        demand: The probabilities of a demand of 0, 1, 2, ... units.
        price: Earned for each unit sold.
        fixed_cost: Paid for placing an order.
        unit_cost: Paid for each unit ordered.
        holding_cost: Paid for each unit held once the order has arrived.

    Examples:
        >>> jaxdp.problems.inventory()
        MDP(4 states, 4 actions, float32, with mask)
    """
    S = inputs.count("capacity", capacity) + 1
    prob = distribution("demand", demand)
    require_table(S, S, len(prob), by_outcome=True)
    stock, order, wanted = np.ogrid[:S, :S, : len(prob)]
    held = np.minimum(stock + order, S - 1)
    sold = np.minimum(held, wanted)
    reward = (
        real("price", price) * sold
        - real("fixed_cost", fixed_cost) * (order > 0)
        - real("unit_cost", unit_cost) * order
        - real("holding_cost", holding_cost) * held
    )
    return as_dense(held - sold, prob, reward, mask=(stock + order < S)[..., 0])


def car_rental(
    max_cars: int = 20,
    max_move: int = 5,
    *,
    requests: Sequence[ArrayLike] = (3.0, 4.0),
    returns: Sequence[ArrayLike] = (3.0, 2.0),
    price: ArrayLike = 10.0,
    move_cost: ArrayLike = 2.0,
) -> MDP:
    """Jack's car rental, from Sutton and Barto (2018), Example 4.2. Their discount is 0.9.

    State `n1 * (max_cars + 1) + n2` counts the cars at two locations in the evening. Action a moves
    `a - max_move` cars from the first to the second overnight. The Poisson tails are kept, not cut off.

    Args:
        max_cars: The most cars at a location. Any more vanish.
        max_move: The most cars moved in a night.
        requests: The mean number of requests a day at each location.
        returns: The same for returns, which can be rented from the next day.
        price: Earned for each request met.
        move_cost: Paid for each car moved.

    Examples:
        >>> jaxdp.problems.car_rental(max_cars=4, max_move=1)
        MDP(25 states, 3 actions, float32, with mask)
    """
    n = inputs.count("max_cars", max_cars)
    most = inputs.count("max_move", max_move, least=0)
    S, A = (n + 1) ** 2, 2 * most + 1
    require_room(S, A, S, floats=S, other=16 * S)
    rates = [_pair("requests", requests), _pair("returns", returns)]
    (day1, rented1), (day2, rented2) = (_rental_day(n, *pair) for pair in zip(*rates, strict=True))

    first, second, move = np.ogrid[: n + 1, : n + 1, -most : most + 1]
    mask = (move <= first) & (-move <= second)
    first, second = (first - move).clip(0, n), (second + move).clip(0, n)
    P = day1[first][..., :, None] * day2[second][..., None, :]
    R = real("price", price) * (rented1[first] + rented2[second]) - real("move_cost", move_cost) * abs(move)
    return MDP(floats(P).reshape(S, A, S), floats(R).reshape(S, A), mask=mask.reshape(S, A))


def _pair(name: str, rates: Sequence[ArrayLike]) -> list[Any]:
    return [real(name, rate, 0, open_below=True) for rate in inputs.shaped(name, rates, (2,), "[locations]")]


def _rental_day(n: int, requests: Any, returns: Any) -> tuple[Any, Any]:
    """For each number of cars in the morning: the distribution in the evening, and the mean number rented."""
    cars = np.arange(n + 1)
    left = _poisson_steps(n, requests)[::-1, ::-1]
    evening = (left[:, :, None] * _poisson_steps(n, returns)[None]).sum(1)
    return evening, (left * (cars[:, None] - cars)).sum(1)


def _poisson_steps(n: int, rate: Any) -> Any:
    """`[i, j]`, the probability that min(i + X, n) = j for a Poisson X."""
    xp, k = arrays_for(rate), np.arange(n + 1.0)
    exactly = xp.exp(k * xp.log(rate) - rate - special_for().gammaln(k + 1))
    at_least = xp.concatenate([xp.ones(1), special_for(rate).gammainc(k[1:], rate)])
    i, j = np.ogrid[: n + 1, : n + 1]
    steps = (j >= i) * xp.where(j == n, at_least[abs(j - i)], exactly[abs(j - i)])
    return steps / steps.sum(1, keepdims=True)  # In float32, the exponentials round by more than a row may.
