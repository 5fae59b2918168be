"""Run by test_devices.py in processes of their own, since JAX fixes its devices at start-up."""

import re
import sys
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxdp
from jaxdp.models import band
from tests import grids, reference
from tests.models import build
from tests.test_large import chain, lu_solution

ARRAYS = chain("mixing", 1000).astype(np.float32)
ARRAYS = ARRAYS._replace(
    next_state=np.fromfunction(lambda s, a, e: (s * s + 37 * e) % 1000, (1000, 2, 3), dtype=np.int32)
)
VALUES, VISITS = lu_solution(ARRAYS, 0.9)


def step(params, s, a, e):
    return (s * s + 37 * e) % 1000, params[a, e], 0.0


def value_and_slope(R, mdp):
    def first(R):
        value = jaxdp.solve(mdp.replace(R=R), 0.9).value
        return value[0], value

    slope, value = jax.grad(first, has_aux=True)(R)
    return value, slope.sum(1)


def agree(found, expected):
    for part in found.addressable_shards:
        np.testing.assert_allclose(part.data, expected[part.index], rtol=1e-5, atol=1e-6)


def check_model(mdp):
    program = jax.jit(value_and_slope).lower(mdp.R, mdp).compile()
    for found, expected in zip(program(mdp.R, mdp), (VALUES, VISITS), strict=True):
        agree(found, expected)
    # The compiled program is that of one device: nothing in it has a row for every state and action.
    whole = re.findall(r"\[1000,2,(?:3|1000)\]|\[2000,1000\]|\[6000[,\]]", program.as_text())
    assert not whole, set(whole)
    assert program.memory_analysis().argument_size_in_bytes < 0.6 * sum(x.nbytes for x in jax.tree.leaves((mdp, mdp.R)))


def divided(arrays, mesh):
    """Each process provides only its own rows."""
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays)


def check_bands(mesh):
    for name in ("queue", "restart", "shuffled", "mixing"):
        arrays = chain(name, 4000).astype(np.float32)
        expected = build("sparse", arrays)._band
        with mock.patch.object(band, "in_host_memory", lambda _: False):  # As on a card.
            found = build("sparse", divided(arrays, mesh))._band
        assert jax.tree.all(jax.tree.map(np.array_equal, found, expected)) and (found is None) == (name == "mixing")


def check_tables(mesh):
    """No device gets a whole copy of a table over the states."""
    mdp, policy = build("sparse", divided(ARRAYS, mesh)), np.ones(1000, int)
    q, under = jaxdp.action_values(mdp, VALUES, 0.9), jaxdp.under_policy(mdp, policy)
    for table in (q, under.prob, under.R, mdp._checked.mass):
        assert {len(part.data) for part in table.addressable_shards} == {250}
    agree(q, ARRAYS.R + 0.9 * (ARRAYS.prob * VALUES[ARRAYS.next_state]).sum(-1))
    agree(under.R, ARRAYS.R[:, 1:])
    batch = jaxdp.Solution(*[divided(np.arange(8), mesh)] * 6)
    assert batch[5].value == 5 and jaxdp.shard(mdp).n_states == 1000
    check_bands(mesh)


def check_grid():
    mdp = jaxdp.shard(grids.build(grids.saver(120)))
    solution = jaxdp.solve(mdp, 0.9)
    assert not solution.advantage.sharding.is_fully_replicated
    assert max(x.size for x in jax.tree.leaves(mdp)) == mdp.n_states
    agree(solution.value, reference.optimum(*grids.tables(grids.saver, 120), 0.9))


def check_batch(mesh):
    """Half of the members need policy iteration."""
    arrays, gammas = chain("queue", 40).astype(np.float32), np.float32([0.5, 0.999, 0.999, 0.5] * 2)
    split = divided(gammas, mesh)
    mdp = build("dense", arrays)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda g: jaxdp.solve(mdp, g).value[0])))(split)
    assert not values.sharding.is_fully_replicated

    def exact(shift):
        return np.array([lu_solution(arrays, float(g) + shift)[0][0] for g in gammas])

    agree(values, exact(0))
    agree(slopes, (exact(1e-7) - exact(-1e-7)) / 2e-7)


def check_unsharded_batch():
    """Devices that hold no part of a batch must not stop it from being taken in chunks."""
    mdp, gammas = build("sparse", chain("mixing", 20_000).astype(np.float32)), np.ones(256, np.float32)
    program = jax.jit(jax.vmap(jaxdp.solve, (None, 0))).lower(mdp, gammas).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * program.memory_analysis().output_size_in_bytes


def main(what):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Explicit if "explicit" in what else AxisType.Auto,))
    if what == "unsharded":
        check_unsharded_batch()
    elif what == "explicit context":
        with jax.set_mesh(mesh):
            mdp = jaxdp.shard(build("sparse", ARRAYS))
            assert not mdp.prob.sharding.is_fully_replicated
            agree(jaxdp.solve(mdp, 0.9).value, VALUES)
    elif what.endswith("batch"):
        check_batch(mesh)
    elif what == "explicit":
        check_model(build("sparse", jax.device_put(ARRAYS, NamedSharding(mesh, PartitionSpec("x")))))
    elif what == "explicit tables":
        check_tables(mesh)
    elif what == "event":
        sizes = {"n_states": 1000, "n_actions": 2, "n_events": 3}
        check_model(jaxdp.shard(jaxdp.EventMDP(step, ARRAYS.prob[0], R=ARRAYS.R, **sizes)))
    elif what == "grid":
        check_grid()
    elif what == "example":
        from examples import sharded

        solution, batch = sharded.main()
        np.testing.assert_allclose(solution.value, batch.value[-1], rtol=1e-5)
    else:
        check_model(jaxdp.shard(build(what, ARRAYS)))


if __name__ == "__main__":
    assert jax.device_count() == 4
    for name in sys.argv[1].split(","):
        main(name)
