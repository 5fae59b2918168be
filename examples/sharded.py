"""One model divided among devices by its states, and a batch of discounts divided among them too.

To try it on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/sharded.py
"""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxdp


def main():
    devices = jax.devices()
    print(f"Running on {len(devices)} x {devices[0].device_kind}")
    mdp = jaxdp.problems.garnet(0, n_states=5000 * len(devices), n_actions=4)

    sharded = jaxdp.shard(mdp)
    print("Transitions on each device:", [part.data.size for part in sharded.prob.addressable_shards])
    solution = jaxdp.solve(sharded, 0.99)
    print(solution)

    split = NamedSharding(Mesh(devices, ("batch",)), PartitionSpec("batch"))
    gammas = jax.device_put(jnp.linspace(0.5, 0.99, 2 * len(devices)), split)
    batch = jax.vmap(jaxdp.solve, in_axes=(None, 0))(mdp, gammas)
    print(batch)
    return solution, batch


if __name__ == "__main__":
    main()
