"""Evaluate, solve, batch and differentiate the 5 x 5 gridworld of Sutton and Barto."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp


def show(title, cells):
    print(f"\n{title}")
    for row in np.reshape(cells, (5, 5)):
        print(" ".join(row))


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    mdp = jaxdp.problems.gridworld()

    uniform = jaxdp.evaluate(mdp, jaxdp.uniform_policy(mdp), 0.9)
    show("Values of the uniform policy", [f"{v:.4f}" for v in uniform.value.tolist()])

    best = jaxdp.solve(mdp, 0.9)
    show(f"Optimal values, each within {best.error_bound:.0e}", [f"{v:.4f}" for v in best.value.tolist()])
    tied = np.asarray(best.advantage) > -1e-4
    show("Best actions", ["".join(np.array(list("^>v<"))[actions]).ljust(4) for actions in tied])

    gammas = jnp.array([0.5, 0.9, 0.99, 0.999])
    sweep = jax.vmap(lambda gamma: jaxdp.solve(mdp, gamma).value[1])(gammas)
    print("\nThe value of cell A, in one vmap over discounts")
    for gamma, value in zip(gammas.tolist(), sweep.tolist(), strict=True):
        print(f"{gamma:.3f} {value:9.2f}")

    # The derivative in a reward is the discounted number of times that the reward is collected.
    visits = jax.jit(jax.grad(lambda reward: jaxdp.solve(jaxdp.problems.gridworld(reward), 0.9).value[1]))(10.0)
    print(f"\nd value(A) / d reward(A) = {visits:.4f}")

    if plot:
        jaxdp.plot.grid(best, fmt=".1f").figure.savefig(plot, bbox_inches="tight")
    return {"uniform": uniform.value, "best": best.value, "gammas": gammas, "sweep": sweep, "visits": visits}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the optimal values and actions as a picture")
    main(**vars(parser.parse_args()))
