"""Control of queues."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.dense import MDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.concrete import is_traced
from jaxdp.problems.building import arrays_for, as_sparse, floats, real, reals, require_room, special_for


def queue(
    n_states: int,
    arrival: ArrayLike = 0.4,
    *,
    rates: ArrayLike | Sequence[ArrayLike] = (0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55),
    holding_cost: ArrayLike = 10.0,
    service_cost: ArrayLike = 20.0,
) -> SparseMDP:
    """A single queue with a choice of service rate: a birth and death chain, which mixes very slowly.

    The state s is the queue's length. In one step it grows by one with probability `arrival`, shrinks by one
    with probability `rates[a]`, or stays. The step costs
    `holding_cost * s / n_states + service_cost * (rates[a] - min(rates)) ** 2`.

    Examples:
        >>> jaxdp.problems.queue(1000)
        SparseMDP(1,000 states, 8 actions, 3 successors, float32)
    """
    S = inputs.count("n_states", n_states)
    up, down = real("arrival", arrival, 0, 1), reals("rates", rates, low=0)
    holding = real("holding_cost", holding_cost)
    effort = real("service_cost", service_cost)
    require_room(S, len(down), 7, floats=4, other=35 + 40 / len(down))
    prob = arrays_for(up, down).stack([down, _chance_of_no_event(up, down), up * np.ones(len(down))], axis=1)
    length = np.arange(S, dtype=np.int32)[:, None]
    moves = (length + np.array([-1, 0, 1], np.int32)).clip(0, S - 1)
    reward = -holding * (length / S) - effort * (down - down.min())[None, :] ** 2
    return as_sparse(np.broadcast_to(moves[:, None], (S, len(down), 3)), prob, reward)


def tandem(
    length: int,
    arrival: ArrayLike = 0.25,
    *,
    rates: ArrayLike | Sequence[ArrayLike] = (0.2, 0.35),
    holding_costs: ArrayLike | Sequence[ArrayLike] = (10.0, 15.0),
    service_cost: ArrayLike = 100.0,
) -> SparseMDP:
    """Two queues in a row, each with a choice of service rate. It mixes slowly, and has no narrow band.

    In state `i * length + j` the queues hold i and j jobs. Action `k * len(rates) + l` serves them at `rates[k]` and
    `rates[l]`. In one step a job arrives, moves on to the second queue, or leaves, unless that needs a job or a place
    that is not there. The step costs `(holding_costs[0] * i + holding_costs[1] * j) / length`, and for each server
    `service_cost * (rate - min(rates)) ** 2`.

    Examples:
        >>> jaxdp.problems.tandem(30)
        SparseMDP(900 states, 4 actions, 4 successors, float32)
    """
    n = inputs.count("length", length)
    up, speeds = real("arrival", arrival, 0, 1), reals("rates", rates, low=0)
    holding = reals("holding_costs", holding_costs)
    effort = real("service_cost", service_cost)
    inputs.shaped("holding_costs", holding, (2,), "[queues]")
    A = len(speeds) ** 2
    require_room(n**2, A, 9, floats=5, other=45 + 80 / A)
    first, second = (speeds[k] for k in np.divmod(np.arange(A), len(speeds)))
    stay = _chance_of_no_event(up, first, second)
    prob = arrays_for(stay).stack([up * np.ones(A), first, second, stay], axis=1)
    state = np.arange(n**2, dtype=np.int32)[:, None]
    i, j = np.divmod(state, n)
    moves = state + np.c_[n * (i < n - 1), (1 - n) * ((i > 0) & (j < n - 1)), -1 * (j > 0), 0 * j].astype(np.int32)
    service = effort * ((first - speeds.min()) ** 2 + (second - speeds.min()) ** 2)
    reward = -(holding[0] * i + holding[1] * j) / n - service[None]
    return as_sparse(np.broadcast_to(moves[:, None], (n**2, A, 4)), prob, reward)


def _chance_of_no_event(arrival: Any, *servers: Any) -> Any:
    """For each action, what the chances of an arrival and of each server's finishing leave of 1."""
    stay = 1 - arrival
    for rates in servers:
        stay = stay - rates
    # Rounding can take a probability of exactly 0 just below it.
    if not is_traced(stay) and stay.min() < -1e-6:
        total = " + ".join(f"{x:g}" for x in (arrival, *(rates.max() for rates in servers)))
        raise ValueError(
            f"arrival and rates are probabilities of one step, but {total} is more than 1. Use a shorter step: "
            "divide them all by the same number."
        )
    return arrays_for(stay).where(stay < 0, 0, stay)


def access_control(
    n_servers: int = 10,
    p_free: ArrayLike = 0.06,
    *,
    payments: ArrayLike | Sequence[ArrayLike] = (1.0, 2.0, 4.0, 8.0),
    free_at_once: bool = True,
) -> MDP:
    """The access-control queue of Sutton and Barto (2018), Example 10.2, for `solve_average`.

    In state `free * len(payments) + i`, that many servers are free and a customer offers `payments[i]`.
    Action 0 rejects the customer. Action 1 takes the payment and a server, if one is free.

    Args:
        n_servers: The number of servers.
        p_free: The probability that a busy server frees in a step.
        payments: What customers offer, each equally likely.
        free_at_once: Whether the server just taken can free in the same step. The book leaves this open.

    Examples:
        >>> jaxdp.problems.access_control()
        MDP(44 states, 2 actions, float32, with mask)
    """
    n = inputs.count("n_servers", n_servers)
    p = real("p_free", p_free, 0, 1, open_below=True)
    offers = reals("payments", payments)
    kinds = len(offers)
    S = (n + 1) * kinds
    # The binomial law, which the payments share, takes five float64 temporaries.
    require_room(S, 2, S, floats=3 * S, other=42 * S / kinds**2)
    xp = arrays_for(p)
    special = special_for(p)
    log_gamma = special_for().gammaln

    free, action, free_next = np.ogrid[: n + 1, :2, : n + 1]
    taken = action * (free > 0)
    busy, freed = np.broadcast_arrays(n - free + taken * bool(free_at_once), free_next - (free - taken))
    possible = (freed >= 0) & (freed <= busy)
    freed = freed * possible * 1.0
    log_ways = log_gamma(busy + 1) - log_gamma(freed + 1) - log_gamma(busy - freed + 1)
    binomial = possible * xp.exp(log_ways + special.xlogy(freed, p) + special.xlog1py(busy - freed, -p))
    binomial /= binomial.sum(-1, keepdims=True)  # In float32, the exponentials round by more than a row may.

    P = xp.broadcast_to(binomial[:, None, :, :, None] / kinds, (n + 1, kinds, 2, n + 1, kinds))
    R = offers[None, :, None] * taken[:, None, :, 0]
    mask = np.repeat((action <= free)[..., 0], kinds, axis=0)
    return MDP(floats(P).reshape(S, 2, S), floats(R).reshape(S, 2), mask=mask)
