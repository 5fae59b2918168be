"""A program's branches and limits are those of the platform that it is for, not the process's default."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxdp
from jaxdp.numerics import memory
from tests.models import build
from tests.test_large import chain


@pytest.mark.cpu_branches
def test_one_trace_lowers_to_each_platforms_own_branches():
    mdp = build("sparse", chain("queue", 5000).astype(np.float32))
    traced = jax.jit(jax.vmap(lambda R: jaxdp.solve(mdp.replace(R=R), 0.9).value)).trace(np.ones((64, 5000, 2), "f"))
    on_cpu, on_cuda = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))

    def solves_by_halves(text):
        return bool(re.search(r"call @_solve_by_halves", text))

    def finishes_all_at_once(text):
        return bool(re.search(r"func.func private @_finish.*tensor<64x5000x2xf32>", text))

    assert (solves_by_halves(on_cpu), finishes_all_at_once(on_cpu)) == (False, False)
    assert (solves_by_halves(on_cuda), finishes_all_at_once(on_cuda)) == (True, True)


def test_the_memory_limit_is_that_of_the_models_device(monkeypatch):
    """With a tiny card as the default device, a model on the CPU still has the host's memory."""
    mdp = jax.device_put(jaxdp.problems.forest(), jax.devices("cpu")[0])
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**24})
    monkeypatch.setattr(jax, "local_devices", lambda **_: [card])
    key = jax.random.key(0)
    assert not jaxdp.simulate(key, mdp, [1, 1, 1], horizon=400_000, start=0).states.any()
    with pytest.raises(ValueError, match=r"the device has 0\.0 GB"):
        jaxdp.simulate(key, jaxdp.problems.forest(), [1, 1, 1], horizon=400_000)


def test_progress_without_a_cpu_backend_is_explained(monkeypatch):
    def only_cuda(backend=None):
        raise RuntimeError(f"Unknown backend {backend}. Available backends are ['cuda']")

    mdp = jaxdp.problems.forest()
    monkeypatch.setattr(jax, "local_devices", only_cuda)
    with pytest.raises(ValueError, match="JAX_PLATFORMS=cuda,cpu"):
        jaxdp.solve(mdp, 0.9, progress=True)


@pytest.fixture
def machine(monkeypatch):
    """Sets the memory, in GB, of the host and of a card that is the default device."""

    def machine(host, card):
        device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": card * 1e9})
        monkeypatch.setattr(jax, "local_devices", lambda **_: [device])
        monkeypatch.setattr(memory, "_host_bytes", lambda: host * 1e9)

    return machine


# Each model takes about 20 MB, and over 50 MB while NumPy builds it.
BUILT_ON_THE_HOST = {
    "forest": lambda: jaxdp.problems.forest(1600),
    "queue": lambda: jaxdp.problems.queue(100_000),
    "tauchen": lambda: jaxdp.tauchen(2300, 0.5, 1),
    "to_sparse": lambda: jaxdp.to_sparse(jaxdp.MDP(np.full((1250, 1, 1250), 1 / 1250), np.ones((1250, 1)))),
}


@pytest.mark.parametrize("name", BUILT_ON_THE_HOST)
def test_the_host_and_the_card_each_have_their_own_limit(machine, name):
    machine(host=0.04, card=64)
    with pytest.raises(ValueError, match="the host has"):
        BUILT_ON_THE_HOST[name]()
    machine(host=25, card=0.01)
    with pytest.raises(ValueError, match="the device has"):
        BUILT_ON_THE_HOST[name]()
    machine(host=25, card=0.04)
    assert BUILT_ON_THE_HOST[name]()


def test_a_large_card_does_not_excuse_the_host(machine):
    machine(host=25, card=64)
    for build_35_gb in (
        lambda: jaxdp.MDP(np.broadcast_to(np.float32(1e-5), (93_500, 1, 93_500)), np.ones((93_500, 1))),
        lambda: jaxdp.problems.forest(66_000),
        lambda: jaxdp.from_scipy(sparse.coo_array((4 * 10**8, 10**8)), sparse.coo_array((4 * 10**8, 1))),
    ):
        with pytest.raises(ValueError, match=r"the host has 25\.0 GB"):
            build_35_gb()


def test_a_model_that_is_drawn_on_the_card_needs_no_room_on_the_host(machine):
    machine(host=0.01, card=64)
    assert jaxdp.problems.random_dense(0, 1600, 2).n_states == 1600
