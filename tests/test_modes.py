"""JAX's debugging and export modes, batched solutions, and sizes that cannot fit."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests.models import KINDS, build, padded

FOREST = padded(
    [[(pay, {0: 0.1, min(s + 1, 2): 0.9}), (s, {0: 1})] for s, pay in enumerate([0, 0, 4])], (3, 2, 2)
).astype(np.float32)
VALUES = [26.244, 29.484, 33.484]
WAIT = [0, 0, 0]


@contextlib.contextmanager
def debugging():
    with jax.disable_jit(), jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_solve_while_debugging(kind):
    with debugging():
        solution = jaxdp.solve(build(kind, FOREST).replace(start=0), 0.9, history=20)
        assert solution.q.shape == (3, 2)
    np.testing.assert_allclose(solution.value, VALUES, rtol=1e-6)
    assert np.isnan(solution.history.value[-1]).all()


def test_every_function_while_debugging():
    with debugging():
        mdp, v = jaxdp.problems.forest(), np.float32(VALUES)
        np.testing.assert_allclose(jaxdp.state_values(jaxdp.action_values(mdp, v, 0.9), np.eye(2)[WAIT]), v, 1e-6)
        np.testing.assert_allclose(jaxdp.bellman_optimality(jaxdp.under_policy(mdp, WAIT), v, 0.9), v, 1e-6)
        np.testing.assert_allclose(jaxdp.uniform_policy(jaxdp.to_dense(jaxdp.to_sparse(mdp))), 0.5)
        np.testing.assert_allclose(jaxdp.backward_induction(mdp, 0.9, horizon=200).value[0], v, 1e-6)
        assert jaxdp.backward_induction(mdp, horizon=0).value.tolist() == [[0, 0, 0]]
        assert jaxdp.error_bound(mdp, v, 0.9) < 1e-3
        assert float(jaxdp.occupancy(mdp, WAIT, 0.9).sum()) == pytest.approx(10)
        assert jaxdp.simulate(jax.random.key(0), mdp, [1, 1, 1], horizon=2, start=2).states.tolist() == [2, 0, 0]
        with pytest.raises(jaxdp.SolveError, match="UNBOUNDED"):
            jaxdp.solve(mdp, 1)


@pytest.mark.parametrize("outer", [pytest.param(jax.jit, marks=pytest.mark.full), jax.disable_jit()])
def test_transforms_while_debugging(outer):
    def first(P, gamma):
        solution = jaxdp.solve(jaxdp.MDP(P, FOREST.R), gamma, history=20)
        return solution.value[0], solution.history

    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        run = outer(jax.vmap(jax.grad(jax.jit(first), 1, has_aux=True), (None, 0)))
        slopes, history = run(FOREST.dense(), np.float32([0.9, 0.9]))
    np.testing.assert_allclose(slopes, 320.76, rtol=1e-5)
    np.testing.assert_allclose(history.value[0, -1], VALUES, rtol=1e-6)


@pytest.mark.parametrize("kind", ["dense", "operator"])
def test_an_exported_function_takes_models_and_returns_solutions(kind):
    pytest.importorskip("flatbuffers")
    mdp = build(kind, FOREST)
    exported = jax.export.export(jax.jit(lambda mdp: jaxdp.solve(mdp, 0.9, history=2)))(mdp)
    solution = jax.export.deserialize(exported.serialize()).call(mdp)
    assert solution.converged
    np.testing.assert_allclose(solution.value, VALUES, rtol=1e-6)


def test_an_exported_batch_of_any_size():
    mdp = build("dense", FOREST)
    rewards = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 2"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(lambda R: jaxdp.solve(mdp.replace(R=R), 0.9))))(rewards)
    solution = exported.call(np.stack([FOREST.R, 2 * FOREST.R]))
    np.testing.assert_allclose(solution.value, np.outer([1, 2], VALUES), rtol=1e-6)


@pytest.fixture(scope="module")
def batch():
    mdp = build("dense", FOREST)
    solve = jax.vmap(jax.vmap(lambda gamma: jaxdp.backward_induction(mdp, gamma, horizon=2)))
    return solve(np.float32([[0, 0.5, 2], [1, 1, 1]]))


def test_a_batch_is_indexed_by_its_own_axes(batch):
    np.testing.assert_allclose(batch[0, 1].value[0], [0.45, 1.8, 5.8], rtol=1e-6)
    assert (len(batch), len(batch[0]), bool(batch[0, 0])) == (2, 3, True)
    assert batch[0][-1].status == Status.INVALID
    assert batch[..., 0].value.shape == (2, 3, 3)
    assert batch[batch.converged].value.shape == (5, 3, 3)
    assert [member.converged.tolist() for member in batch] == [[True, True, False], [True] * 3]
    np.testing.assert_array_equal(jax.jit(lambda batch, i: batch[i, 1].q)(batch, 1), batch.q[1, 1])
    for index in (2, (0, 0, 0)):
        with pytest.raises(IndexError):
            batch[index]
    with pytest.raises(TypeError, match="no batch"):
        batch[0, 0][0]


def test_a_status_prints_by_name_and_is_still_an_integer(batch):
    status = batch[0, 2].status
    assert str(status) == repr(status) == f"{status}" == f"{Status.INVALID}" == str(batch.status[0, 2]) == "INVALID"
    assert str(batch[0].status) == "[CONVERGED CONVERGED INVALID]"
    assert (int(status), f"{status:d}", Status(status), batch[0].status.tolist()) == (4, "4", Status.INVALID, [0, 0, 4])
    assert str(batch.status.sum()) == "4"
    assert jax.jit(lambda status: jnp.where(status == Status.INVALID, 1, 0).sum())(batch.status) == 1


def endless(*_):
    return 0, 1.0, 0.0


HUGE = np.broadcast_to(np.float32(1e-6), (10**6, 1, 10**6))
TOO_LARGE = {
    "simulate": lambda mdp: jaxdp.simulate(jax.random.key(0), mdp, WAIT, horizon=10**12),
    "traced": lambda mdp: jax.jit(lambda m: jaxdp.simulate(jax.random.key(0), m, WAIT, horizon=10**12))(mdp),
    "occupancy": lambda mdp: jaxdp.occupancy(mdp, WAIT, 0.9, horizon=10**12),
    "events": lambda _: jaxdp.EventMDP(endless, (), n_states=1, n_actions=1, n_events=10**12),
    "dense": lambda _: jaxdp.MDP(HUGE, HUGE[..., 0]),
    "sparse": lambda _: jaxdp.SparseMDP(np.broadcast_to(0, HUGE.shape), HUGE, HUGE[..., 0]),
    "params": lambda _: jaxdp.OperatorMDP(jnp.matmul, HUGE, HUGE[..., 0]),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_size_that_cannot_fit_is_refused(name):
    with pytest.raises(ValueError, match=r"\d GB|1,000,000,000,000"):
        TOO_LARGE[name](build("dense", FOREST))


def test_a_masked_array_is_refused():
    R = np.ma.masked_equal(FOREST.R, 4)
    for rewards in (R, list(R)):
        with pytest.raises(ValueError, match="R is a NumPy masked array"):
            jaxdp.MDP(FOREST.dense(), rewards)
    with pytest.raises(ValueError, match="params is a NumPy masked array"):
        jaxdp.EventMDP(endless, R, n_states=1, n_actions=1, n_events=1)
    np.testing.assert_array_equal(jaxdp.MDP(FOREST.dense(), np.ma.masked_equal(FOREST.R, 9)).R, FOREST.R)
