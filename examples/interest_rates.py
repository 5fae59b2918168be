"""Inventory when the discount moves with the interest rate, and exceeds 1 where that is negative.

The model and its parameters are from Sargent and Stachurski, Dynamic Programming, volume 1, chapter 6.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

CAPACITY, UNIT_COST, FIXED_COST, NO_DEMAND = 40, 0.2, 0.8, 0.6


def step(_, state, action, event):
    stock, order, demand = state["stock"], action["order"], event["demand"]
    # Demand is geometric. No more than the capacity can be sold, so the last event holds the whole tail.
    prob = (1 - NO_DEMAND) ** demand * jnp.where(demand < CAPACITY, NO_DEMAND, 1)
    sold = jnp.minimum(stock, demand)
    profit = sold - UNIT_COST * order - FIXED_COST * (order > 0)
    return {"stock": stock - sold + order}, prob, jnp.where(stock + order <= CAPACITY, profit, -jnp.inf)


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    shocks, n = jaxdp.tauchen(20, rho=0.98, sigma=0.002), CAPACITY + 1
    states = jaxdp.Space(stock=n, beta=jaxdp.Markov(0.97 + shocks.values, shocks.transition))
    mdp = jaxdp.GridMDP(step, None, states=states, actions=jaxdp.Space(order=n), events=jaxdp.Space(demand=n))

    beta = states.state(np.arange(states.size))["beta"]
    solution = jaxdp.solve(mdp, beta[:, None])
    print(solution)
    orders = np.asarray(solution.policy).reshape(states.shape)
    print("\ninterest   discount   order when empty   reorder up to a stock of")
    for k in (0, 6, 13, 19):
        print(f"{1 / beta[k] - 1:8.3%} {beta[k]:10.5f} {orders[0, k]:18} {np.flatnonzero(orders[:, k]).max():26}")

    if plot:
        ax = jaxdp.plot.line(
            orders[0], np.asarray(100 / states["beta"] - 100), xlabel="interest rate, %", ylabel="order when empty"
        )
        ax.figure.savefig(plot, bbox_inches="tight")
    return {"solution": solution, "states": states}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the orders as a picture")
    main(**vars(parser.parse_args()))
