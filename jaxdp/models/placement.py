"""Spreading one model over several devices."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdp.models import checks
from jaxdp.models.base import Model
from jaxdp.numerics.concrete import is_spread, to_host

Kind = TypeVar("Kind", bound=Model)


def shard(mdp: Kind, devices: Sequence[Any] | None = None) -> Kind:
    """The same model with its states divided among devices, so that each holds its share of the transitions.

    Arrays whose first axis is as long as the states are split along it, and the others are copied. Every
    function then divides its work the same way. For a model that no one device can hold, make sharded arrays
    yourself and pass them to the constructor.

    Args:
        mdp: A concrete model. With several processes, each must pass the same one.
        devices: Their number must divide the number of states. The default is the mesh of `jax.set_mesh`, or
            else all devices of all processes.

    Examples:
        >>> jaxdp.shard(jaxdp.problems.forest(), jax.devices()[:1]).n_states
        3
    """
    checks.require_model(mdp)
    mesh = _mesh(devices)
    if mdp.n_states % mesh.size:
        raise ValueError(
            f"{mdp.n_states:,} states cannot be divided evenly among {mesh.size} devices. Add "
            f"{-mdp.n_states % mesh.size} terminal states that nothing leads to, or use fewer devices."
        )
    if mdp._reward is None and mdp.mask is None:
        # A model that computes its transitions needs some array for the division of work to follow.
        if not mdp._structure.action_shape:
            mdp = mdp._with(mask=np.ones((mdp.n_states, mdp.n_actions), bool))
        elif mdp.terminal is None:
            mdp = mdp._with(terminal=np.zeros(mdp.n_states, bool))

    def place(leaf: jax.Array) -> jax.Array:
        spec = PartitionSpec(mesh.axis_names) if leaf.shape[:1] == (mdp.n_states,) else PartitionSpec()
        whole = to_host(leaf) if is_spread(leaf) else leaf
        return jax.make_array_from_callback(leaf.shape, NamedSharding(mesh, spec), lambda index: whole[index])

    placed = jax.tree.map(place, mdp)
    return placed._with(_checked=checks.check(placed))


def _mesh(devices: Sequence[Any] | None) -> Mesh:
    current = jax.sharding.get_mesh()
    if current.empty:
        return Mesh(np.array(jax.devices() if devices is None else devices), ("states",))
    if devices is not None and set(devices) != set(current.devices.flat):
        raise ValueError("Inside jax.set_mesh, a model must lie on all of that mesh's devices. Leave `devices` out.")
    return current
