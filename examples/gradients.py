"""Exact derivatives: of an optimal value in a model's parameters, and of a policy's value in the policy."""

import jax
import jax.numpy as jnp

import jaxdp


def forest_value(reward, gamma, fire):
    """The optimal value of a newly planted forest."""
    return jaxdp.solve(jaxdp.problems.forest(wait_reward=reward, fire=fire), gamma).value[0]


@jax.jit
def ascend(mdp, gamma):
    """Gradient ascent on a softmax policy's logits. Returns the last policy, and each step's mean value."""

    def mean_value(logits):
        return jaxdp.evaluate(mdp, jax.nn.softmax(logits), gamma).value.mean()

    def step(logits, _):
        value, gradient = jax.value_and_grad(mean_value)(logits)
        # The gradient fades as the policy hardens, so steps have a fixed length.
        return logits + 0.5 * gradient / (jnp.linalg.norm(gradient) + 1e-12), value

    logits, values = jax.lax.scan(step, jnp.zeros(mdp.R.shape), length=300)
    return jax.nn.softmax(logits), values


def main():
    print(f"Device: {jax.devices()[0]}")
    value, slopes = jax.jit(jax.value_and_grad(forest_value, argnums=(0, 1, 2)))(4.0, 0.9, 0.1)
    print(f"\nThe forest is worth {value:.3f}. Its derivative in")
    for name, slope in zip(("the oldest age's reward", "the discount", "the chance of fire"), slopes, strict=True):
        print(f"  {name:24} {slope:8.3f}")

    mdp = jaxdp.problems.gridworld()
    policy, values = jax.device_get(ascend(mdp, 0.9))
    print("\nPolicy gradient on the gridworld: the mean value over states")
    for step in (0, 10, 30, 100, 299):
        print(f"  step {step:3}  {values[step]:.4f}")
    print(f"  optimum   {jaxdp.solve(mdp, 0.9).value.mean():.4f}")
    return {"slopes": slopes, "policy": policy, "values": values}


if __name__ == "__main__":
    main()
