"""Inventories: of goods, of goods that perish, and of rental cars."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.models.event import EventMDP
from jaxdp.models.operator import OperatorMDP
from jaxdp.numerics.arrays import take
from jaxdp.numerics.memory import MAX_INDEX
from jaxdp.problems.building import (
    arrays_for,
    as_dense,
    distribution,
    floats,
    option,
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
    """
    n, most = inputs.count("max_cars", max_cars), inputs.count("max_move", max_move, least=0)
    S, A = (n + 1) ** 2, 2 * most + 1
    require_room(S, A, floats=S, other=16 * S)
    rates = [_pair("requests", requests), _pair("returns", returns)]
    (day1, rented1), (day2, rented2) = (_rental_day(n, *pair) for pair in zip(*rates, strict=True))

    first, second, move = np.ogrid[: n + 1, : n + 1, -most : most + 1]
    mask = (move <= first) & (-move <= second)
    first, second = (first - move).clip(0, n), (second + move).clip(0, n)
    P = day1[first][..., :, None] * day2[second][..., None, :]
    R = real("price", price) * (rented1[first] + rented2[second]) - real("move_cost", move_cost) * abs(move)
    return MDP(floats(P).reshape(S, A, S), floats(R).reshape(S, A), mask=mask.reshape(S, A))


def _pair(name: str, rates: Sequence[ArrayLike]) -> list[Any]:
    array = inputs.as_array(name, rates)
    inputs.require_shape(name, array, (2,), "[locations]")
    return [real(name, rate, 0, open_below=True) for rate in array]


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
    return (j >= i) * xp.where(j == n, at_least[abs(j - i)], exactly[abs(j - i)])


class _Costs(NamedTuple):
    order: Any
    shortage: Any
    waste: Any
    holding: Any

    def reward(self, ordered: Any, unmet: Any, wasted: Any, carried: Any) -> Any:
        return -(self.shortage * unmet + self.waste * wasted + self.holding * carried) - self.order * ordered


def perishable(
    life: int = 2,
    lead_time: int = 1,
    issuing: Literal["fifo", "lifo"] = "fifo",
    waste_cost: ArrayLike = 7.0,
    form: Literal["factored", "events"] = "factored",
    *,
    order_cost: ArrayLike = 3.0,
    shortage_cost: ArrayLike = 5.0,
    holding_cost: ArrayLike = 1.0,
    mean_demand: ArrayLike = 4.0,
    demand_cv: ArrayLike = 0.5,
    max_order: int = 10,
    max_demand: int = 100,
) -> OperatorMDP | EventMDP:
    """The perishable inventory of De Moor, Gijsbrechts and Boute (2022). Their discount is 0.99.

    A state's digits, in base `max_order + 1` from the most significant, are the `lead_time - 1` orders in
    transit (newest first) and the stock at each of `life` ages (freshest first). The model starts in state 0,
    which is empty. Each day an order is placed (the action), demand is met from stock or lost, what is left
    of the oldest age is wasted, and the rest grows a day older.

    Args:
        life: How many days a unit can be sold, at least 2.
        lead_time: The days from an order to its first day on sale.
        issuing: "fifo" sells the oldest units first, and "lifo" the freshest.
        waste_cost: Paid for each unit wasted.
        form: "factored" gives an `OperatorMDP`, which is far faster to solve. "events" gives an `EventMDP`
            with one event for each demand, which can be simulated.
        order_cost: Paid for each unit ordered.
        shortage_cost: Paid for each unit of demand that is lost.
        holding_cost: Paid for each unit carried over to the next day.
        mean_demand: The mean of the gamma distribution that is rounded to give the demand.
        demand_cv: Its standard deviation over its mean. JAX gives only first derivatives in this one.
        max_order: The largest order.
        max_demand: The largest demand, which takes the distribution's tail.

    Example:
        >>> jaxdp.problems.perishable(life=3, lead_time=2)
        OperatorMDP(14,641 states, 11 actions, float32, with start)
    """
    option("issuing", issuing, ("fifo", "lifo"))
    option("form", form, ("factored", "events"))
    kind: type[_Step | _Expect] = _Step if form == "events" else _Expect
    day = kind(
        life=inputs.count("life", life, least=2),
        lead_time=inputs.count("lead_time", lead_time),
        base=inputs.count("max_order", max_order) + 1,
        fifo=issuing == "fifo",
    )
    largest = inputs.count("max_demand", max_demand)
    day.require_room(largest + 1)
    costs = _Costs(
        real("order_cost", order_cost),
        real("shortage_cost", shortage_cost),
        real("waste_cost", waste_cost),
        real("holding_cost", holding_cost),
    )
    demand = _rounded_gamma(
        real("mean_demand", mean_demand, 0, open_below=True),
        real("demand_cv", demand_cv, 0, open_below=True),
        largest,
    )
    if isinstance(day, _Step):
        params = floats(demand), _Costs(*map(floats, costs))
        return EventMDP(day, params, n_states=day.n_states, n_actions=day.base, n_events=len(demand), start=0)
    return OperatorMDP(day, day.factors(demand), day.mean_reward(demand, costs), start=0)


def _rounded_gamma(mean: Any, cv: Any, largest: int) -> Any:
    xp = arrays_for(mean, cv)
    beyond = special_for(mean, cv).gammaincc(1 / cv**2, (np.arange(largest) + 0.5) / (mean * cv**2))
    # Rounding can make the survival function rise slightly where it is flat.
    return xp.maximum(-xp.diff(xp.concatenate([xp.ones(1), beyond, xp.zeros(1)])), 0)


@dataclasses.dataclass(frozen=True)
class _Day:
    """The dynamics of `perishable`. Equal sizes compare equal, so their models share compiled programs."""

    life: int
    lead_time: int
    base: int
    fifo: bool

    @property
    def n_states(self) -> int:
        return self.base ** (self.life + self.lead_time - 1)

    def require_room(self, n_demands: int) -> None:
        remedy = "Use a smaller life, lead_time, max_order or max_demand."
        # The exact count of states could itself take minutes to work out.
        if (places := self.life + self.lead_time - 1) >= MAX_INDEX.bit_length():
            raise ValueError(f"The count of states, {self.base}**{places:,}, overflows int32 indices. {remedy}")
        floats, earlier = self.peak(n_demands)
        require_room(self.n_states, self.base, floats=floats, earlier=earlier, remedy=remedy)

    def peak(self, n_demands: int) -> tuple[int, int]:
        """The `floats` and `earlier` of `require_room`."""
        raise NotImplementedError

    def digits(self, number: Any, count: int) -> list[Any]:
        return [number // self.base**place % self.base for place in reversed(range(count))]

    def number(self, digits: list[Any]) -> Any:
        return sum(digit * self.base**place for place, digit in enumerate(reversed(digits)))

    def issue(self, stock: list[Any], demand: Any) -> tuple[list[Any], Any]:
        """The stock left at each age, and the demand that is not met."""
        xp, left = arrays_for(stock, demand), list(stock)
        for age in range(len(stock))[:: -1 if self.fifo else 1]:
            sold = xp.minimum(stock[age], demand)
            left[age], demand = stock[age] - sold, demand - sold
        return left, demand


class _Step(_Day):
    """The `step` of the event form."""

    def peak(self, n_demands: int) -> tuple[int, int]:
        return 15, 24 * n_demands

    def __call__(self, params: Any, s: Array, order: Array, event: Array) -> tuple[Array, Array, Array]:
        demand, costs = params
        left, unmet = self.issue(self.digits(s, self.life), event)
        pipeline = order * self.base ** (self.lead_time - 1) + s // self.base**self.life
        next_state = pipeline * self.base ** (self.life - 1) + self.number(left[:-1])
        return next_state, demand[event], costs.reward(order, unmet, left[-1], sum(left[:-1]))


class _Expect(_Day):
    """The `expect` of the factored form."""

    def peak(self, n_demands: int) -> tuple[int, int]:
        length = (self.base - 1) * (self.life - 1) + 1
        paths = 8 * self.base ** (self.life - 2) * length * (self.life + 3)
        weights = self.base ** (2 if self.fifo else 1) * n_demands * (9 * length + 8)
        rewards = 8 * self.base**self.life * (self.life + 4 + 2 * self.base) + 32 * self.life * self.base * n_demands
        return 9, max(paths, weights, rewards)

    def __call__(self, params: Any, v: Array) -> Array:
        paths, weights = params
        # Axes: a order, t in transit, r rest, f front, o oldest, j place on the path.
        by_stock = v.reshape(self.base, -1, self.base ** (self.life - 1))
        on_path = take(by_stock.transpose(2, 1, 0), paths)
        axes = "trfoa" if self.fifo else "tfroa"
        mean = jnp.einsum(f"rjta,foj->{axes}", on_path, weights, precision=lax.Precision.HIGHEST)
        return jnp.broadcast_to(mean, (*mean.shape[:3], self.base, self.base)).reshape(-1, self.base)

    def factors(self, demand: Any) -> tuple[np.ndarray, Any]:
        """The distribution of the stock carried over, as points on paths and the weights of those points.

        Of the ages that can be carried over, call the one that is issued first the front, and the others the
        rest. Selling one unit at a time from a full front traces a path to no stock, and every stock with
        the same rest lies on that path. So `paths[rest, j]` is the stock after j sales, and the chance of
        stopping there, `weights[front, oldest, j]`, does not depend on the rest.
        """
        full, length = self.base - 1, (self.base - 1) * (self.life - 1) + 1
        rest = self.digits(np.arange(self.base ** (self.life - 2))[:, None], self.life - 2)
        top = [np.full((self.base ** (self.life - 2), 1), full)]
        paths = self.number(self.issue(rest + top if self.fifo else top + rest, np.arange(length))[0])
        # The oldest units shield the others from demand only if they are issued first.
        front, shield, wanted = np.ogrid[: self.base, : self.base if self.fifo else 1, : len(demand)]
        stop = np.minimum(full - front + np.maximum(wanted - shield, 0), length - 1)
        weights = ((stop[..., None] == np.arange(length)) * demand[None, None, :, None]).sum(2)
        return paths.astype(np.int32), floats(weights)

    def mean_reward(self, demand: Any, costs: _Costs) -> Any:
        stock = self.digits(np.arange(self.base**self.life)[:, None], self.life)
        total, oldest = sum(stock), stock[-1]
        surplus = np.arange(self.life * self.base)[:, None] - np.arange(len(demand))
        left, unmet = ((np.maximum(x, 0) * demand[None]).sum(1) for x in (surplus, -surplus))
        wasted = left[oldest] if self.fifo else left[total] - left[total - oldest]
        reward = costs.reward(np.arange(self.base)[None], unmet[total], wasted, left[total] - wasted)
        return arrays_for(reward).tile(floats(reward), (self.base ** (self.lead_time - 1), 1))
