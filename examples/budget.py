"""Keep a queue short on a budget for energy: a constrained MDP in continuous time (Altman, 1999).

A price on energy, the Lagrange multiplier, makes the problem an ordinary one. At the right price two policies tie, one
on each side of the budget, and the optimum is their mixture.
"""

import jax
import numpy as np
from scipy.optimize import linprog

import jaxdp

PLACES, ARRIVALS, INTEREST, BUDGET = 20, 1.0, 0.05, 30.0
SPEEDS = np.array([0, 0.8, 1.5, 3])
RATES = ARRIVALS * np.eye(PLACES, k=1)[:, None] + SPEEDS[None, :, None] * np.eye(PLACES, k=-1)[:, None]
WAITING, ENERGY = np.meshgrid(np.arange(PLACES), SPEEDS**2, indexing="ij")  # Each for a unit of time.


def best_within_budget(mdp, clock):
    """The discounted time spent in each pair under the best policy, and the price of energy."""
    gamma = clock / (clock + INTEREST)

    def times(R):
        policy = jaxdp.solve(mdp.replace(R=R), gamma).policy
        return np.asarray(jaxdp.occupancy(mdp, policy, gamma)) / (clock + INTEREST)

    thrifty, lavish = times(-ENERGY), times(-WAITING)
    while True:
        price = np.vdot(WAITING, thrifty - lavish) / np.vdot(ENERGY, lavish - thrifty)  # At which those two tie.
        best = times(-WAITING - price * ENERGY)
        if np.vdot(WAITING + price * ENERGY, thrifty - best) < 1e-9:
            break
        thrifty, lavish = (best, lavish) if np.vdot(ENERGY, best) <= BUDGET else (thrifty, best)
    share = (BUDGET - np.vdot(ENERGY, thrifty)) / np.vdot(ENERGY, lavish - thrifty)
    return thrifty + share * (lavish - thrifty), price


def linear_program():
    """The same times, from the balance of flows. It uses the rates as they are, and nothing of jaxdp."""
    leaving = (INTEREST + RATES.sum(2))[..., None] * np.eye(PLACES)[:, None]
    balance = (leaving - RATES).reshape(-1, PLACES).T
    return linprog(WAITING.ravel(), [ENERGY.ravel()], [BUDGET], balance, np.eye(PLACES)[0])


def main():
    print(f"Device: {jax.devices()[0]}")
    with jax.enable_x64(True):
        times, price = best_within_budget(*jaxdp.from_rates(RATES, -WAITING, start=0))
    program, policy = linear_program(), times / times.sum(1, keepdims=True)

    print(f"\n{'':16} {'waiting':>10} {'energy':>10} {'its price':>10}")
    print(f"{'two policies':16} {np.vdot(WAITING, times):10.6f} {np.vdot(ENERGY, times):10.6f} {price:10.6f}")
    spent, dual = ENERGY.ravel() @ program.x, -program.ineqlin.marginals[0]
    print(f"{'linear program':16} {program.fun:10.6f} {spent:10.6f} {dual:10.6f}")
    print(f"\nThe chance of each speed in {SPEEDS}, with 0 to 5 in the queue:\n{policy[:6].round(3)}")
    return {"times": times, "price": price, "policy": policy, "program": program}


if __name__ == "__main__":
    main()
