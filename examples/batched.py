"""One vmap each over discounts, over policies and over models, on the forest management problem."""

import itertools

import jax
import numpy as np

import jaxdp

AGES = 10


def first_cut(policy):
    """The age at which a policy cuts. At age 0 there is nothing to cut."""
    ages = np.flatnonzero(policy[1:]) + 1
    return f"cut at age {ages[0]}" if len(ages) else "never cut"


def main():
    print(f"Device: {jax.devices()[0]}")
    mdp = jaxdp.problems.forest(AGES)

    gammas = np.array([0.5, 0.8, 0.9, 0.99, 0.9999])
    by_discount = jax.device_get(jax.vmap(lambda gamma: jaxdp.solve(mdp, gamma))(gammas))
    print(f"\nDiscounts: {by_discount}")
    for gamma, value, policy in zip(gammas, by_discount.value, by_discount.policy, strict=True):
        print(f"  gamma {gamma:<6}  value {value[0]:9.2f}  {first_cut(policy)}")

    # Every deterministic policy there is. The best of them is the one that `solve` found.
    policies = np.array(list(itertools.product([0, 1], repeat=AGES)))
    by_policy = jax.device_get(jax.vmap(lambda policy: jaxdp.evaluate(mdp, policy, 0.9))(policies))
    winner = by_policy.value.sum(1).argmax()
    print(f"\nPolicies: {by_policy}")
    print(f"  the best is {policies[winner]}, with value {by_policy.value[winner, 0]:.2f}")

    # Models are pytrees, so a batch of them is built by vmap and then mapped over like an array.
    fires = np.array([0.0, 0.05, 0.1, 0.2, 0.4])
    models = jax.jit(jax.vmap(lambda fire: jaxdp.problems.forest(AGES, fire=fire)))(fires)
    by_model = jax.device_get(jax.vmap(lambda model: jaxdp.solve(model, 0.9))(models))
    print(f"\nModels: {models}")
    for fire, value, policy in zip(fires, by_model.value, by_model.policy, strict=True):
        print(f"  fire {fire:<4}  value {value[0]:6.2f}  {first_cut(policy)}")

    return {
        "discounts": (gammas, by_discount),
        "policies": (policies, by_policy),
        "models": (fires, by_model),
    }


if __name__ == "__main__":
    main()
