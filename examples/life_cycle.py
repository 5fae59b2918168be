"""Work over a life of 40 ages, with health and death. Preferences are recovered from simulated choices.

Each year a person works or stays at home. Work adds experience, which raises later wages, so it pays the patient more.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import jaxdp

AGES, PEOPLE = 40, 5000
TRUTH = {"effort": 2.5, "effort when ill": 1.0, "patience": 0.93}
# The chance of living to the next age, in good and in bad health.
SURVIVAL = 1 - 0.002 * np.exp(0.08 * np.arange(AGES))[:, None] * np.array([1, 3])


def step(params, state, action):
    wage = 1 + 0.1 * state["experience"] - 0.0015 * state["experience"] ** 2
    utility = action["work"] * (wage - params[0] - params[1] * state["ill"])
    return {"experience": jnp.minimum(state["experience"] + action["work"], AGES - 1)}, utility


def model_at(theta, age):
    falls_ill, recovers = 0.05 + 0.005 * age, 0.5 - 0.01 * age
    health = jaxdp.Markov(np.arange(2), jnp.array([[1 - falls_ill, falls_ill], [recovers, 1 - recovers]]))
    states = jaxdp.Space(experience=AGES, ill=health)
    return jaxdp.GridMDP(step, theta, states=states, actions=jaxdp.Space(work=2), start=0)


def solve(theta):
    models = jax.vmap(model_at, (None, 0))(theta, jnp.arange(AGES))
    gamma = theta[2] * np.tile(SURVIVAL, AGES)[:, :, None]  # [age, state, 1]
    return models, jaxdp.backward_induction(models, gamma, horizon=AGES, temperature=1.0)


@jax.jit
def observe(key, theta):
    """How often each choice is seen, by age and state. Nobody is seen after their death."""
    (models, solution), ages = solve(theta), jnp.arange(AGES)

    def one_life(key):
        choices, deaths = jax.random.split(key)
        life = jaxdp.simulate(choices, models, solution.policy, horizon=AGES)
        survives = jax.random.bernoulli(deaths, jnp.asarray(SURVIVAL)[ages, life.states[:-1] % 2])
        return life.states[:-1], life.actions, jnp.cumprod(jnp.append(True, survives[:-1]))

    states, actions, alive = jax.vmap(one_life)(jax.random.split(key, PEOPLE))
    return jnp.zeros_like(solution.policy).at[ages[None], states, actions].add(alive)


@jax.jit
@jax.value_and_grad
def loss(theta, counts):
    return -(counts * solve(theta)[1].log_policy).sum() / counts.sum()


def main():
    print(f"Device: {jax.devices()[0]}")
    with jax.enable_x64(True):
        counts = np.asarray(observe(jax.random.key(0), np.array(list(TRUTH.values()))))
        limits = [(None, None), (None, None), (0, 1)]
        fit = minimize(
            lambda theta: jax.device_get(loss(theta, counts)), [1, 0, 0.5], jac=True, bounds=limits, tol=1e-12
        )

    print(f"\n{counts.sum():,.0f} choices of {PEOPLE:,} people, of whom {counts[-1].sum():,.0f} reach the last age")
    print(f"{'':16} {'truth':>6} {'estimate':>9}")
    for (name, truth), estimate in zip(TRUTH.items(), fit.x, strict=True):
        print(f"{name:16} {truth:6.3f} {estimate:9.3f}")
    return {"theta": fit.x, "loss": fit.fun, "counts": counts}


if __name__ == "__main__":
    main()
