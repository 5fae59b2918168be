"""Perishable inventory (De Moor, Gijsbrechts and Boute, 2022) at 1,771,561 states, with checkpoints.

With --checkpoint FILE.npy, a run that is stopped carries on from that file when it is started again.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxdp


def solve_with_checkpoints(mdp, checkpoint, every):
    """Solves in stretches of `every` iterations. Returns the solution, and the bound after each stretch."""
    bounds = []
    while True:
        init = np.load(checkpoint) if checkpoint.exists() else np.zeros(mdp.n_states)
        solution = jaxdp.value_iteration(
            mdp, 0.99, tol=1e-4, init=init, max_iter=every, allow_unconverged=True, progress=True
        )
        # Renaming is atomic, so a run that is stopped while it writes leaves the last checkpoint whole.
        partial = checkpoint.with_suffix(".partial.npy")
        np.save(partial, solution.value)
        partial.replace(checkpoint)
        bounds.append(float(solution.error_bound))
        print(f"Saved {solution}")
        if solution.status != jaxdp.Status.MAX_ITER:
            return jax.device_get(solution), bounds


def main(life=5, lead_time=2, issuing="lifo", checkpoint=None, every=20):
    print(f"Device: {jax.devices()[0]}")
    with jax.enable_x64(True), tempfile.TemporaryDirectory() as folder:
        mdp = jaxdp.problems.perishable(life, lead_time, issuing)
        print(mdp)
        solution, bounds = solve_with_checkpoints(mdp, Path(checkpoint or f"{folder}/values.npy"), every)

    print(f"\nFrom an empty shelf the discounted cost is {-solution.value[0]:.4f} +- {solution.error_bound:.0e}")
    only_fresh = np.arange(11) * 11 ** (life - 1)
    print(f"Orders with 0 to 10 fresh units and nothing else: {solution.policy[only_fresh]}")
    return {"solution": solution, "bounds": bounds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--life", type=int, default=5, help="there are 11 ** (life + lead_time - 1) states")
    parser.add_argument("--lead-time", type=int, default=2)
    parser.add_argument("--issuing", choices=["fifo", "lifo"], default="lifo")
    parser.add_argument("--checkpoint", metavar="FILE", help="where to save the values, and to resume from")
    parser.add_argument("--every", type=int, default=20, help="iterations between checkpoints")
    main(**vars(parser.parse_args()))
