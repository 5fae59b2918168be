"""The interest rate at which households' savings meet firms' demand for capital (Aiyagari, 1994), by Newton's method.

A hard choice on a grid moves in jumps, which a derivative cannot see. So two things make this model smooth. Households
choose their consumption softly, at a temperature low enough to keep to the few points around the best. And what they
have left is interpolated between the points of the asset grid. The slope then comes from `jax.grad`, through the
solve and the stationary distribution.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

PATIENCE, RISK_AVERSION, CAPITAL_SHARE, DEPRECIATION = 0.96, 3, 0.36, 0.08
PERSISTENCE, DEVIATION = 0.6, 0.2  # Of log labour.
ASSETS, CONSUMPTION, TEMPERATURE = 40 * np.linspace(0, 1, 150) ** 2, np.linspace(0.5, 4, 150), 2e-4
PUBLISHED = 0.038767  # Table II.


def step(prices, state, action):
    c = action["consumption"]
    left = (1 + prices["interest"]) * state["assets"] + prices["wage"] * jnp.exp(state["log_labour"]) - c
    utility = c ** (1 - RISK_AVERSION) / (1 - RISK_AVERSION)
    return {"assets": jnp.minimum(left, ASSETS[-1])}, jnp.where(left >= 0, utility, -jnp.inf)


def excess_demand(interest):
    """The log of firms' demand for capital over households' supply, which is nearer to a line than their difference."""
    per_worker = (CAPITAL_SHARE / (interest + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))
    prices = {"interest": interest, "wage": (1 - CAPITAL_SHARE) * per_worker**CAPITAL_SHARE}
    log_labour = jaxdp.tauchen(7, PERSISTENCE, DEVIATION * (1 - PERSISTENCE**2) ** 0.5)
    states = jaxdp.Space(assets=ASSETS, log_labour=log_labour)
    households = jaxdp.GridMDP(step, prices, states=states, actions=jaxdp.Space(consumption=CONSUMPTION))

    policy = jaxdp.solve_soft(households, PATIENCE, temperature=TEMPERATURE).policy
    shares = jaxdp.stationary_distribution(households, policy)
    state = states.state(np.arange(states.size))
    return jnp.log(per_worker * (shares @ jnp.exp(state["log_labour"])) / (shares @ state["assets"]))


@jax.enable_x64(True)
def main():
    print(f"Device: {jax.devices()[0]}\n\ninterest   excess demand     slope")
    interest, with_slope = 0.04, jax.jit(jax.value_and_grad(excess_demand))
    for _ in range(10):
        excess, slope = map(float, with_slope(interest))
        print(f"{interest:8.4%} {excess:15.1e} {slope:9.1f}")
        if abs(excess) < 1e-6:
            break
        interest -= excess / slope
    print(f"\nThe market clears at {interest:.2%}. Aiyagari found {PUBLISHED:.2%}; with no risk it is 4.17%.")
    return {"interest": interest, "excess": excess, "slope": slope}


if __name__ == "__main__":
    main()
