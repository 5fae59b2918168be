"""The exact regret of Q-learning on gymnax's DeepSea, over a batch of seeds. It needs the extra `gymnax`.

The agents play the real environment. The model, found by exploring its step function, only grades them: an episode's
regret is the optimal value less the exact value of the policy that was played, with no sampling noise.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import DeepSea

import jaxdp

SIZE, EPISODES, SEEDS = 10, 300, 32
# name: (the first action values, the chance of a random action)
AGENTS = {"optimistic": (1.0, 0.0), "epsilon-greedy": (0.0, 0.1)}

env, unused_key = DeepSea(SIZE), jax.random.key(0)  # With the default parameters, no draw changes a step.
first = env.reset(unused_key, env.default_params)[1]


def step(params, state, action):
    _, after, reward, done, _ = env.step_env(unused_key, state, action, params)
    return after, reward, done


def play(key, states, policy):
    """One episode in the environment: its states' indices, actions and rewards."""

    def act(state, key):
        index = states.index(state)
        action = jax.random.choice(key, 2, p=policy[index])
        after, reward, _ = step(env.default_params, state, action)
        return after, (index, action, reward)

    return jax.lax.scan(act, first, jax.random.split(key, SIZE))[1]


def learn(key, mdp, states, optimism, epsilon):
    """For each episode, the exact value of the agent's policy, and the return that it happened to get."""

    def episode(q, key):
        best = q == q.max(1, keepdims=True)
        policy = (1 - epsilon) * best / best.sum(1, keepdims=True) + epsilon / 2
        visited, actions, rewards = play(key, states, policy)
        targets = rewards + jnp.append(q[visited[1:]].max(1), 0)
        return q.at[visited, actions].set(targets), (jaxdp.evaluate(mdp, policy, 1.0).value[0], rewards.sum())

    return jax.lax.scan(episode, jnp.full((mdp.n_states, 2), optimism), jax.random.split(key, EPISODES))[1]


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    mdp, states = jaxdp.from_step(step, env.default_params, first, n_actions=2, ignore_draws=True)
    solution = jaxdp.solve(mdp, 1.0)
    optimum, played = solution.value[0], play(unused_key, states, jax.nn.one_hot(solution.policy, 2))[2].sum()
    print(f"{mdp}\nThe optimal value is {optimum:.4f}, and playing that policy returns {played:.4f}.\n")

    batch, keys = jax.jit(jax.vmap(learn, (0, None, None, None, None))), jax.random.split(jax.random.key(1), SEEDS)
    results, ax = {"optimum": optimum, "played": played}, None
    for name, settings in AGENTS.items():
        values, _ = results[name] = batch(keys, mdp, states, *settings)
        regret = np.cumsum(optimum - values, axis=1)
        print(f"{name:15} regret after {EPISODES} episodes: {regret[:, -1].mean():6.1f} +- {regret[:, -1].std():.1f}")
        if plot:
            ax = jaxdp.plot.line(regret.mean(0), xlabel="episode", ylabel="total regret", label=name, ax=ax)
    if plot:
        ax.figure.savefig(plot, bbox_inches="tight")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the regret as a picture")
    main(**vars(parser.parse_args()))
