"""An inventory of goods that perish, as an operator and as events."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.event import EventMDP
from jaxdp.models.operator import OperatorMDP
from jaxdp.numerics.arrays import take
from jaxdp.numerics.memory import MAX_INDEX
from jaxdp.problems.building import arrays_for, floats, option, real, require_room, special_for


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

    Examples:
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
        require_room(self.n_states, self.base, floats, floats=floats, earlier=earlier, remedy=remedy)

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
