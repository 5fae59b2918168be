"""Run by test_devices.py in each of two processes: the manual's program for several hosts, and what it promises."""

import importlib.util
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from tests.models import Arrays, build
from tests.on_devices import ARRAYS, VALUES, agree, check_bands, check_model, divided
from tests.test_large import lu_solution


def check_manual():
    page = (Path(__file__).parents[1] / "docs" / "large-models.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"## Several hosts.*?```py\n(.*?)```", page, re.DOTALL)[1], names)
    queue = names["queue"]
    arrays = Arrays(*map(np.asarray, (queue.next_state, queue.prob, queue.R)), None, np.zeros(queue.n_states, bool))
    assert not names["mdp"].prob.is_fully_addressable and not names["batch"].value.is_fully_addressable
    assert "8 of 8 converged" in names["summary"]
    for loaded, gamma in (pickle.loads(names["saved"]), 0.9), (pickle.loads(pickle.dumps(names["batch"]))[0], 0.5):
        assert np.abs(loaded.value - lu_solution(arrays, gamma)[0]).max() <= loaded.error_bound < 1e-3


def check_calls(mesh):
    """A terminal state worth c / (1 - gamma) adds as much to every state as c does on each reward."""
    arrays = ARRAYS._replace(terminal=np.arange(1000) % 7 == 3)
    mdp, exact = build("sparse", divided(arrays, mesh)), lu_solution(arrays, 0.9)[0]
    worth, gamma = divided((np.full(1000, 10, "f"), np.full((1000, 1), 0.9, "f")), mesh)
    solution = jaxdp.solve(mdp.replace(R=arrays.R + 1), 0.9, terminal_value=worth)
    agree(solution.value, exact + 10)
    assert "CONVERGED, value 10 to" in repr(solution)
    agree(jaxdp.bellman_optimality(mdp, exact, gamma), exact)
    assert_array_equal(pickle.loads(pickle.dumps(mdp)).prob, arrays.prob)
    if importlib.util.find_spec("pandas"):
        frame = jaxdp.to_frame(solution)
        assert_allclose(frame["value"], exact + 10, rtol=1e-5)
        assert_array_equal(frame["action"].isna(), arrays.terminal)
    with pytest.raises(ValueError, match=r"P\[0, 0\].* sums to 0\.5"):
        mdp.replace(prob=mdp.prob / 2)
    with pytest.raises(ValueError, match=r"policy\[0\] is action 7"):
        jaxdp.evaluate(mdp, divided(np.full(1000, 7, np.int32), mesh), 0.9)

    listed = jaxdp.to_sparse(jaxdp.shard(build("dense", ARRAYS)))
    agree(jaxdp.bellman_optimality(listed, VALUES, 0.9), VALUES)


if __name__ == "__main__":
    check_manual()
    assert (jax.process_count(), jax.device_count()) == (2, 4)
    mesh = Mesh(jax.devices(), ("x",))
    check_calls(mesh)
    check_bands(mesh)
    check_model(jaxdp.shard(build("sparse", ARRAYS)))
