"""The branches that only an accelerator takes, run on whatever device there is.

Each model has a shape of its own, so that no program is shared with a test of the CPU's branches.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp
from jaxdp.linear import dense
from jaxdp.models import band
from jaxdp.numerics.by_row import accurate_totals
from tests import reference
from tests.models import build
from tests.test_large import chain, lu_solution

pytestmark = pytest.mark.usefixtures("as_accelerator")


@pytest.mark.parametrize("n", [19, 531])
@pytest.mark.parametrize("leak", [1e-2, 1e-9, 1e-25])
def test_squaring_keeps_every_digit_of_a_slow_chain(n, leak, dtype):
    """On a ring, the visits to the state k steps ahead are a geometric series."""
    Q, exits = np.roll(np.eye(n), 1, 1) * (1 - leak), np.full(n, leak)
    ahead = (np.arange(n)[None] - np.arange(n)[:, None]) % n
    exact = np.exp(ahead * np.log1p(-leak)) / -np.expm1(n * np.log1p(-leak))
    assert_allclose(jax.jit(dense.inverse)(Q.astype(dtype), exits.astype(dtype)), exact, rtol=n * np.finfo(dtype).eps)


def test_squaring_ends_with_no_answer_if_there_is_no_exit():
    x = jax.jit(dense.solve)(jnp.full((21, 21), 1 / 21), jnp.zeros(21), jnp.ones(21))
    assert not np.isfinite(x).any()


def test_a_long_row_is_rounded_once():
    rows = np.random.default_rng(0).random((3, 200_001), np.float32)
    rows[2, 5] = -np.inf
    assert_allclose(accurate_totals(jnp.asarray(rows))[0], [math.fsum(row) for row in rows.astype(float)], rtol=2**-23)


@pytest.mark.parametrize(
    ("kind", "name", "n"), [("dense", "queue", 83), ("sparse", "mixing", 1013), ("sparse", "cycle", 1013)]
)
def test_a_solve_and_its_gradient(kind, name, n, x64):
    arrays = chain(name, n)
    mdp = build(kind, arrays)._with(_band=None)
    value, slope = jax.value_and_grad(lambda R: jaxdp.solve(mdp.replace(R=R), 0.999).value[0])(mdp.R)
    exact, visits = lu_solution(arrays, 0.999)
    assert_allclose(value, exact[0], rtol=1e-11)
    assert_allclose(slope.sum(1), visits, atol=1e-6)


def test_wide_rows_and_a_head_start(x64):
    rng, S, A, K = np.random.default_rng(0), 521, 16, 150
    next_state, prob, R = rng.integers(S, size=(S, A, K)), rng.dirichlet(np.ones(K), (S, A)), rng.random((S, A))
    P = np.zeros((S, A, S))
    np.add.at(P, (*np.indices(prob.shape)[:2], next_state), prob)
    exact = reference.optimum(P, R, 0.9)
    for mdp in (jaxdp.SparseMDP(next_state, prob, R), jaxdp.MDP(P, R)):
        for solver in (jaxdp.solve, jaxdp.policy_iteration):
            assert_allclose(solver(mdp, 0.9).value, exact, rtol=1e-12)


@pytest.mark.parametrize("name", ["queue", "wide", "restart", "cycle", "mixing", "grid", "shuffled"])
def test_a_band_is_found_with_the_table_on_its_device(name, monkeypatch):
    if name == "grid":
        grid = jaxdp.problems.slippery_grid(0, 310)
        tables = grid.next_state, grid.prob, grid.R
    else:
        tables = chain(name, 20_000)[:3]
    on_host, fetched, fetch = jaxdp.SparseMDP(*tables), [0], jax.device_get
    monkeypatch.setattr(band, "in_host_memory", lambda _: False)
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.extend(y.size for y in jax.tree.leaves(x)) or fetch(x))
    on_device = jaxdp.SparseMDP(*tables)
    assert jax.tree.all(jax.tree.map(np.array_equal, on_device._band, on_host._band))
    assert (on_device._band is None) == (name in ("mixing", "grid"))
    # Only states that are out of order need the whole graph on the host.
    assert (max(fetched) > on_device.prob.size / 2) == (name == "shuffled")
