"""A program's branches and limits are those of the platform that it is for, not the process's default."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxdp
from tests.models import build
from tests.test_large import chain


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
