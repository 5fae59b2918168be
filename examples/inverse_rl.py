"""Maximum-causal-entropy inverse RL (Ziebart, 2010): terrain costs from demonstrations. Needs optax."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdp

GAMMA = 0.95
MAP = [
    "S..,,,.G",
    ".#.~~~..",
    ".#,~~,,.",
    "S#,,,,#.",
    ".,~~,,#.",
    "S.......",
]
TERRAIN = {"road": "S.", "grass": ",", "mud": "~"}
# A step earns up to log 4 of entropy, so at much lower costs the demonstrator would wander and never end.
TRUE_COSTS = np.array([2.5, 3.0, 4.0])
FEATURES = np.array([[cell in marks for marks in TERRAIN.values()] for cell in "".join(MAP)], float)


@jax.jit
def behaviour(world, costs):
    """The soft-optimal solution when each step costs that of the terrain which it leaves."""
    reward = -(FEATURES * costs[None]).sum(1, keepdims=True)
    return jaxdp.solve_soft(world.replace(R=jnp.tile(reward, (1, world.n_actions))), GAMMA)


@jax.jit
def demonstrate(key, world, policy):
    """How often each action is taken in each state, over 2,000 episodes."""
    runs = jax.vmap(lambda key: jaxdp.simulate(key, world, policy, horizon=50))(jax.random.split(key, 2000))
    states = runs.states[:, :-1]
    return jnp.zeros(policy.shape).at[states, runs.actions].add(1.0 * ~world.terminal[states])


@jax.jit
def learn(world, counts):
    """Maximises the likelihood of the demonstrated actions. Returns the costs, and the loss at each step."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.2, 300))

    def loss(costs):
        return -(counts * behaviour(world, costs).log_policy).sum() / counts.sum()

    def step(carry, _):
        costs, state = carry
        value, gradient = jax.value_and_grad(loss)(costs)
        update, state = optimiser.update(gradient, state)
        return (optax.apply_updates(costs, update), state), value

    costs = jnp.full(len(TERRAIN), 5.0)
    (costs, _), losses = jax.lax.scan(step, (costs, optimiser.init(costs)), length=300)
    return costs, losses


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    world = jaxdp.problems.grid(MAP, slip=0.1)
    expert = behaviour(world, TRUE_COSTS)
    counts = demonstrate(jax.random.key(0), world, expert.policy)
    costs, losses = jax.device_get(learn(world, counts))
    learned = behaviour(world, costs)

    print(f"\n{counts.sum():.0f} demonstrated steps. The loss fell from {losses[0]:.4f} to {losses[-1]:.4f}.")
    print("terrain  true cost  learned")
    for name, true, found in zip(TERRAIN, TRUE_COSTS, costs, strict=True):
        print(f"{name:8} {true:9.2f} {found:8.2f}")
    gap = np.abs(np.subtract(learned.policy, expert.policy)).max()
    print(f"No action's probability differs from the demonstrator's by more than {gap:.3f}.")

    if plot:
        walls = np.array([list(row) for row in MAP]) == "#"
        arrows = np.where(np.asarray(world.terminal)[:, None], 0, learned.policy)
        ax = jaxdp.plot.grid(learned.value, walls.shape, policy=arrows, walls=walls, fmt=".0f")
        ax.set_title("The learned soft values and policy")
        ax.figure.savefig(plot, bbox_inches="tight")
    return {"world": world, "costs": costs, "policy": learned.policy}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the learned policy as a picture")
    main(**vars(parser.parse_args()))
