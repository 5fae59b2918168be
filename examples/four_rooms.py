"""A JAX environment with chance: gymnax's FourRooms, where a move may slip. It needs the extra `gymnax`.

Its step draws the slip from a key, which `from_step` refuses. So the slip is turned off, and stated as events: each is
the move that is really made.
"""

import jax
import jax.numpy as jnp
from gymnax.environments import FourRooms

import jaxdp

GAMMA, EPISODES, STEPS = 0.95, 4000, 150

env = FourRooms()
first = env.reset(jax.random.key(0), env.default_params)[1]


def step(params, state, action, made):
    # With no slips left, the draw changes nothing, so any key will do.
    _, after, reward, done, _ = env.step_env(jax.random.key(0), state, made, params.replace(fail_prob=0.0))
    prob = jnp.where(made == action, 1 - params.fail_prob, params.fail_prob / 3)
    # Only the limit of 500 steps reads the clock. Holding it fixed leaves that limit out of the model.
    return after.replace(time=state.time), prob, reward, done


def play(key, states, policy):
    """The discounted return of one episode in the real environment, slips included."""

    def act(carry, key):
        state, weight = carry
        action = policy[states.index(state.replace(time=0))]
        _, after, reward, done, _ = env.step_env(key, state, action, env.default_params)
        return (after, GAMMA * weight * ~done), weight * reward

    return jax.lax.scan(act, (first, 1.0), jax.random.split(key, STEPS))[1].sum()


def main():
    print(f"Device: {jax.devices()[0]}")
    mdp, states = jaxdp.from_step(step, env.default_params, first, n_actions=4, n_events=4, ignore_draws=True)
    solution = jaxdp.solve(mdp, GAMMA)
    keys = jax.random.split(jax.random.key(1), EPISODES)
    returns = jax.jit(jax.vmap(play, (0, None, None)))(keys, states, solution.policy)
    print(f"{mdp}\nThe optimal value is {solution.value[0]:.4f}.")
    print(f"Playing that policy returns {returns.mean():.4f} +- {returns.std() / EPISODES**0.5:.4f}.")
    return solution.value[0], returns


if __name__ == "__main__":
    main()
