"""Posterior sampling (Osband, Russo and Van Roy, 2013) on RiverSwim, with the whole agent in one lax.scan.

Each episode draws a model from the posterior, solves it from the last episode's values, and acts on it.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

GAMMA, STATES, EPISODES, STEPS = 0.95, 6, 200, 20


def river():
    """Drifting left is sure and pays a little at the mouth. Swimming right is hard and pays at the source."""
    P, R = np.zeros((STATES, 2, STATES)), np.zeros((STATES, 2))
    for s in range(STATES):
        left, right = max(s - 1, 0), min(s + 1, STATES - 1)
        P[s, 0, left] = 1
        np.add.at(P[s, 1], [left, s, right], [0.05, 0.6, 0.35])
    R[0, 0], R[-1, 1] = 0.005, 1
    return jaxdp.MDP(P, R)


@jax.jit
def run(key, world):
    """The agent knows the rewards, and has a Dirichlet prior over each row of transitions."""

    def episode(carry, key):
        counts, value = carry
        model_key, step_key = jax.random.split(key)
        sampled = jaxdp.MDP(jax.random.dirichlet(model_key, counts), world.R)
        plan = jaxdp.solve(sampled, GAMMA, init=value)
        states, actions, rewards, _ = jaxdp.simulate(step_key, world, plan.policy, horizon=STEPS, start=0)
        counts = counts.at[states[:-1], actions, states[1:]].add(1)
        return (counts, plan.value), (plan.policy, rewards.sum())

    first = jnp.full(world.P.shape, 1 / STATES), jnp.zeros(STATES)
    return jax.lax.scan(episode, first, jax.random.split(key, EPISODES))[1]


def main():
    print(f"Device: {jax.devices()[0]}")
    world = river()
    policies, returns = jax.device_get(run(jax.random.key(0), world))
    print("\nepisodes   mean return   share that always swims right")
    for first, last in ((0, 5), (5, 20), (20, 50), (50, EPISODES)):
        share = policies[first:last].all(1).mean()
        print(f"{first:3} to {last:3} {returns[first:last].mean():12.2f}   {share:.0%}")
    return {"world": world, "policies": policies, "returns": returns}


if __name__ == "__main__":
    main()
