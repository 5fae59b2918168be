"""Successor features (Barreto et al., 2017): four solved tasks give good policies for 50 new rewards."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

GAMMA = 0.95
MAP = [
    "a..#..b",
    ".......",
    "...#...",
    "#.###.#",
    "...#...",
    ".......",
    "c..#..d",
]
# FEATURES[k, s, a] says that s is the k-th corner. A task pays a weighted sum of the features.
FEATURES = np.array([[[cell == corner] * 4 for cell in "".join(MAP)] for corner in "abcd"], float)


def mix(weights, tables):
    return jnp.tensordot(weights, tables, 1, precision="highest")


@jax.jit
def solve_tasks(world, weights):
    return jax.vmap(lambda w: jaxdp.solve(world.replace(R=mix(w, FEATURES)), GAMMA))(weights)


@jax.jit
def transfer(world, policies, weights):
    """For each task, the policy that is greedy over the given ones, and a value that it is sure to reach."""

    def successor_features(feature, policy):  # A policy's action values when a feature is the reward.
        return jaxdp.evaluate(world.replace(R=feature), policy, GAMMA).q

    def improve(w):  # Values are linear in the reward, so a new task needs no solve.
        q = mix(w, psi).max(0)
        return q.argmax(1), q.max(1)

    k, i = np.indices((len(FEATURES), len(policies)))
    psi = jax.vmap(successor_features)(FEATURES[k.ravel()], policies[i.ravel()])
    psi = psi.reshape(*k.shape, *world.R.shape)  # [feature, policy, s, a]
    return jax.vmap(improve)(weights)


def main():
    print(f"Device: {jax.devices()[0]}")
    world = jaxdp.problems.grid(MAP, slip=0.2)
    weights = np.random.default_rng(0).uniform(-0.5, 1, (50, 4))

    # The new tasks are solved only for comparison. They share one batch with the four that are reused.
    solved = jax.device_get(solve_tasks(world, np.concatenate([np.eye(4), weights])))
    policies, floor = jax.device_get(transfer(world, solved.policy[:4], weights))

    optimal = solved.value[4:]
    gap = (optimal - floor).max(1)
    print(f"\nOver 50 tasks, the optimal value of a state averages {optimal.mean():.2f}.")
    print(f"With no further solve, the transferred policies reach at least {floor.mean():.2f}.")
    print(f"The loss in any state is at most {np.median(gap):.2f} in half the tasks, {gap.max():.2f} in all.")
    return {"world": world, "weights": weights, "policies": policies, "floor": floor, "optimal": optimal}


if __name__ == "__main__":
    main()
