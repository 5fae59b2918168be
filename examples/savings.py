"""The interest rate at which households' savings meet firms' demand for capital, as in Aiyagari (1994).

The bisection, with a solve and a stationary distribution at each of its steps, is one compiled program.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

PATIENCE, CAPITAL_SHARE, DEPRECIATION = 0.96, 0.33, 0.05
ASSETS, INCOME = np.linspace(0, 20, 200), np.array([0.1, 1.0])
LABOUR = INCOME.mean()  # The default income chain spends half of its time at each level.


def firms(interest):
    """The capital that Cobb-Douglas firms demand, and the wage that they pay."""
    per_worker = (CAPITAL_SHARE / (interest + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))
    return LABOUR * per_worker, (1 - CAPITAL_SHARE) * per_worker**CAPITAL_SHARE


@jax.jit
def equilibrium():
    def bisect(carry, _):
        low, high, value = carry
        interest = (low + high) / 2
        demand, wage = firms(interest)
        household = jaxdp.problems.savings(interest, wage, assets=ASSETS, income=INCOME)
        solution = jaxdp.solve(household, PATIENCE, init=value)
        wealth = jaxdp.stationary_distribution(household, solution.policy).reshape(len(ASSETS), -1).sum(1)
        supply = (wealth * ASSETS).sum()
        low, high = jnp.where(supply < demand, interest, low), jnp.where(supply < demand, high, interest)
        return (low, high, solution.value), (interest, supply, demand, wealth)

    # At a rate of 1 / PATIENCE - 1, households would save without limit.
    first = 0.0, 1 / PATIENCE - 1, jnp.zeros(ASSETS.size * INCOME.size)
    return jax.lax.scan(bisect, first, length=12)[1]


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    rates, supplies, demands, wealths = jax.device_get(equilibrium())
    print("\ninterest   supply   demand")
    for row in zip(rates, supplies, demands, strict=True):
        print("{:8.3%} {:8.3f} {:8.3f}".format(*row))
    print("Assets lie on a grid, so supply rises in small jumps, and may step over demand.")

    wealth = wealths[-1]
    quantiles = ASSETS[np.searchsorted(wealth.cumsum(), [0.1, 0.5, 0.9])]
    print(f"\nWealth at the 10th, 50th and 90th percentiles: {quantiles.round(1)}")
    print(f"Share of households at the borrowing limit: {wealth[0]:.1%}")

    if plot:
        ax = jaxdp.plot.line(wealth.cumsum(), ASSETS, xlabel="assets", ylabel="share of households with no more")
        ax.set_title(f"Stationary wealth at an interest rate of {rates[-1]:.2%}")
        ax.figure.savefig(plot, bbox_inches="tight")
    return {"interest": rates[-1], "supplies": supplies, "wealth": wealth}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the wealth distribution as a picture")
    main(**vars(parser.parse_args()))
