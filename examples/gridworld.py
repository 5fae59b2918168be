"""The Bellman equation as a linear system, on the 5 x 5 gridworld of Sutton and Barto (Example 3.5)."""

import argparse
import itertools

import jax
import numpy as np

import jaxdp

GAMMA = 0.9
REWARDS = [-1, 0, 5, 10]
A, A_PRIME, B, B_PRIME = 1, 21, 3, 13


def dynamics():
    """The table p[s', r, s, a], where r indexes REWARDS."""
    p = np.zeros((25, len(REWARDS), 25, 4))
    for s, (a, (down, right)) in itertools.product(range(25), enumerate([(-1, 0), (0, 1), (1, 0), (0, -1)])):
        row, column = s // 5 + down, s % 5 + right
        ordinary = (5 * row + column, 0) if 0 <= row < 5 and 0 <= column < 5 else (s, -1)
        next_state, reward = {A: (A_PRIME, 10), B: (B_PRIME, 5)}.get(s, ordinary)
        p[next_state, REWARDS.index(reward), s, a] = 1
    return p


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    mdp = jaxdp.from_dynamics(dynamics(), REWARDS)
    policy = jaxdp.uniform_policy(mdp)

    # Under a policy the model is a chain, and v = u + M v with M = gamma * P.
    chain = jaxdp.under_policy(mdp, policy)
    system = np.eye(25) - GAMMA * np.asarray(chain.P)[:, 0]
    v = np.linalg.solve(system, np.asarray(chain.R)[:, 0])
    print("The solution of (I - M) v = u", v.reshape(5, 5).round(4), sep="\n")

    q = jaxdp.action_values(mdp, v, GAMMA)
    again = jaxdp.state_values(q, policy)
    print(f"\nq from v, in the top left cell (N, E, S, W): {np.asarray(q)[0].round(4)}")
    print(f"v from q differs from v by {np.abs(again - v).max():.0e}\n")

    results = {"linear": v, "from_q": again}
    for method in ("direct", "iterative"):
        solution = jaxdp.evaluate(mdp, policy, GAMMA, method=method)
        print(f"{method:9} {solution} differs by {np.abs(solution.value - v).max():.0e}")
        results[method] = solution.value

    print(f"\nv(A) = 10 + {GAMMA} * v(A') = 10 + {GAMMA} * {v[A_PRIME]:.4f} = {v[A]:.4f}")
    print("A is worth less than its reward: it leads to the edge, where random moves often cost 1.")
    print(f"v(B) = 5 + {GAMMA} * v(B') = 5 + {GAMMA} * {v[B_PRIME]:.4f} = {v[B]:.4f}")
    print("B is worth more than its reward: from B' the chance of reaching A or B outweighs the edge.")

    if plot:
        ax = jaxdp.plot.matrix(system)
        ax.set_title("I - M under the uniform policy")
        ax.figure.savefig(plot, bbox_inches="tight")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the matrix I - M as a picture")
    main(**vars(parser.parse_args()))
