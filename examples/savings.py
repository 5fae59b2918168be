"""How much to save out of a risky income: the model of QuantEcon's lectures on optimal savings in JAX."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

PATIENCE, GROSS_RETURN = 0.98, 1.01


def step(gross_return, state, action):
    c = gross_return * state["wealth"] + state["income"] - action["saving"]
    return {"wealth": action["saving"]}, jnp.where(c > 0, -1 / c, -jnp.inf)


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    wealth, log_income = np.linspace(0.01, 5, 150), jaxdp.tauchen(100, rho=0.9, sigma=0.1)
    states = jaxdp.Space(wealth=wealth, income=jaxdp.Markov(jnp.exp(log_income.values), log_income.transition))
    mdp = jaxdp.GridMDP(step, GROSS_RETURN, states=states, actions=jaxdp.Space(saving=wealth))

    solution = jaxdp.solve(mdp, PATIENCE)
    print(mdp, solution, sep="\n")
    saving = np.asarray(mdp.actions.state(solution.policy)["saving"]).reshape(states.shape)
    print("\nwealth   saved at the lowest, middle and highest income")
    for i in (0, 30, 75, 149):
        print(f"{wealth[i]:6.2f}   {saving[i, [0, 50, -1]].round(2)}")

    shares = np.asarray(jaxdp.stationary_distribution(mdp, solution.policy)).reshape(states.shape).sum(1)
    print(f"\nIn the long run mean wealth is {shares @ wealth:.3f}, and {shares[0]:.1%} hold the least.")

    if plot:
        ax = jaxdp.plot.line(solution, states, actions=mdp.actions, linewidth=0.8)
        ax.plot(wealth, wealth, "k--", linewidth=1)
        ax.set_title("Optimal saving. Above the dashed line, wealth grows")
        ax.figure.savefig(plot, bbox_inches="tight")
    return {"solution": solution, "shares": shares}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the policy as a picture")
    main(**vars(parser.parse_args()))
