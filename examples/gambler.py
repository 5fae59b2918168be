"""The gambler's problem of Sutton and Barto (Example 4.3): values, and every optimal stake.

The ragged policy in the book is one choice among many ties. Telling a tie from a small loss takes float64.
"""

import argparse

import jax
import numpy as np

import jaxdp


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    results = {}
    for p in (0.4, 0.25, 0.55):
        with jax.enable_x64(True):
            mdp = jaxdp.problems.gambler(p)
            by_values = jax.device_get(jaxdp.value_iteration(mdp, 1.0))
            by_policies = jax.device_get(jaxdp.policy_iteration(mdp, 1.0))
        optimal = (by_policies.advantage > -1e-12) & ~np.asarray(mdp.terminal)[:, None]
        results[p] = {
            "value_iteration": by_values.value,
            "policy_iteration": by_policies.value,
            "stakes": optimal,
        }

        print(f"\np = {p}\nvalue iteration:  {by_values}\npolicy iteration: {by_policies}")
        print("capital  P(win)    optimal stakes")
        for capital in (1, 13, 25, 37, 50, 51, 68, 75, 99):
            print(f"{capital:7}  {by_policies.value[capital]:.6f}  {np.flatnonzero(optimal[capital]).tolist()}")

    if plot:
        from matplotlib import pyplot

        figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
        for p, result in results.items():
            value = result["policy_iteration"][:-1]
            jaxdp.plot.line(value, xlabel="capital", ylabel="P(win)", label=f"p = {p}", ax=left)
        jaxdp.plot.line(results[0.4]["stakes"], xlabel="capital", ylabel="optimal stakes at p = 0.4", ax=right)
        figure.savefig(plot)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the values and the stakes as a picture")
    main(**vars(parser.parse_args()))
