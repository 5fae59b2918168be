"""Derivatives are finite wherever the value is, and accurate to 1e-3 in float32 and 1e-8 in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.special import softmax

import jaxdp
from tests import reference
from tests.models import Arrays, build
from tests.test_large import chain


def limit(dtype):
    return 1e-3 if dtype == np.float32 else 1e-8


@pytest.mark.parametrize(
    ("kind", "dtype"), [("dense", "float32"), ("dense", "float64"), ("operator", "float32")], indirect=["dtype"]
)
def test_a_fresh_network_under_least_squares(kind, dtype):
    """Nearly uniform rows and errors that sum to 0 leave a linear system whose right side is nearly all rounding."""
    S, A = 100, 4

    @jax.jit
    @jax.grad
    def gradient(R, P, e):
        mdp = jaxdp.MDP(P, R) if kind == "dense" else jaxdp.OperatorMDP(jnp.matmul, P, R)
        return (jaxdp.solve(mdp, 0.95).q * e).sum()

    for seed in range(40):
        rng = np.random.default_rng(seed)
        P = softmax([0.01, 1e-4, 0, 1][seed % 4] * rng.normal(size=(S, A, S)), axis=2).astype(dtype)
        R, e = rng.normal(size=(2, S, A)).astype(dtype)
        e -= e.mean()
        rows = P / P.sum(-1, keepdims=True, dtype=float)
        exact = e + reference.occupancy(rows, reference.best_policy(rows, R, 0.95), 0.95, 0.95 * np.tensordot(e, rows))
        assert np.abs(gradient(R, P, e) - exact).sum() <= limit(dtype) / 100 * np.abs(exact).sum(), seed


def test_training_a_network_through_solve():
    optax = pytest.importorskip("optax")
    S, A, width = 100, 4, 16
    keys = jax.random.split(jax.random.key(0), 4)
    features = jax.random.normal(keys[0], (S, A, width))
    target = jnp.sin(features[..., 0] + features[..., 1])
    weights = [jax.random.normal(keys[1], (width, width)) / 4, jax.random.normal(keys[2], (width, S + 1)) / 400]
    optimiser = optax.adam(3e-3)

    def loss(weights):
        out = jnp.tanh(features @ weights[0]) @ weights[1]
        return jnp.mean((jaxdp.solve(jaxdp.MDP(jax.nn.softmax(out[..., 1:]), out[..., 0]), 0.95).q - target) ** 2)

    def step(state, _):
        value, gradient = jax.value_and_grad(loss)(state[0])
        change, moments = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], change), moments), value

    losses = jax.lax.scan(step, (weights, optimiser.init(weights)), None, 2000)[1]
    assert np.isfinite(losses).all()
    assert losses[-1] < losses[0] / 10


def visits_by_lu(arrays, gamma, start):
    n, _, k = arrays.prob.shape
    prob = arrays.prob[:, 0] / arrays.prob[:, 0].sum(-1, keepdims=True, dtype=float)
    P = sparse.csc_array((prob.ravel(), (arrays.next_state[:, 0].ravel(), np.repeat(np.arange(n), k))), (n, n))
    return spsolve(sparse.eye_array(n, format="csc") - gamma * P, start)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("sparse", "float32"),
        ("sparse", "float64"),
        *(pytest.param(kind, "float32", marks=pytest.mark.full) for kind in ("event", "operator")),
    ],
    indirect=["dtype"],
)
def test_occupancies_of_slow_chains_with_no_band(kind, dtype):
    gammas = dtype.type([0.999, 0.99999] if dtype == np.float32 else [0.999, 1 - 1e-7])
    policy = np.zeros(300, int)

    def visits(arrays, gamma):
        return jaxdp.occupancy(build(kind, arrays), policy, gamma, start=5)[:, 0]

    run = jax.jit(jax.vmap(visits, (None, 0)))
    for name in ("cycle", "classes", "queue", "shuffled"):
        arrays = chain(name).astype(dtype)
        for found, gamma in zip(run(arrays, gammas), gammas, strict=True):
            exact = visits_by_lu(arrays, float(gamma), np.eye(300)[5])
            assert np.abs(found - exact).sum() <= limit(dtype) * exact.sum(), (name, gamma)


@pytest.mark.parametrize("kind", ["sparse", "operator"])
def test_a_state_that_very_many_lead_to(kind):
    """In float32, 300,000 equal flows into one state add up with an error of some tenths of a percent."""
    n, gamma = 300_000, 0.9
    s = np.arange(n, dtype=np.int32)
    prob = np.broadcast_to(np.float32([0.7, 0.3]), (n, 1, 2))
    arrays = Arrays(np.c_[s, 0 * s][:, None], prob, np.zeros((n, 1), np.float32), None, None)
    mdp = jax.jit(lambda arrays: build(kind, arrays))(arrays)
    exact = np.full(n, 1 / n / (1 - 0.7 * gamma))
    exact[0] = 1 / (1 - gamma) - exact[1:].sum()
    for horizon in (None, 200):
        np.testing.assert_allclose(jaxdp.occupancy(mdp, 0 * s, gamma, horizon=horizon)[:, 0], exact, rtol=1e-4)


def test_every_tolerance_of_an_occupancy_is_met():
    arrays = chain("queue", 400)
    arrays = arrays._replace(prob=np.broadcast_to([0.36, 0.1, 0.54], (400, 2, 3))).astype(np.float32)
    run = jax.jit(lambda arrays, tol: jaxdp.occupancy(build("sparse", arrays), [0] * 400, 0.9999, start=3, tol=tol))
    exact = visits_by_lu(arrays, 0.9999, np.eye(400)[3])
    for tol in np.geomspace(0.1, 1000, 25):
        assert np.abs(run(arrays, tol)[:, 0] - exact).sum() <= tol


def test_two_halves_that_barely_meet_are_right_or_refused():
    """Whatever the halves, and so however little of their difference the vector that probes for it holds."""
    n, half = 600, 300
    s = np.arange(n)[:, None]
    cross = 1e-8 * np.where(s < half, 1, 3)
    prob = np.float32(np.c_[np.tile((1 - cross) / 5, 5), cross][:, None])
    shares = jax.jit(lambda arrays: jaxdp.stationary_distribution(build("sparse", arrays), np.zeros(n, int)))
    for seed in range(20):
        within = np.c_[np.random.default_rng(seed).integers(half, size=(n, 4)), (s + 1) % half] + s // half * half
        next_state = np.c_[within, (s + half) % n][:, None].astype(np.int32)
        first = shares(Arrays(next_state, prob, np.zeros((n, 1), np.float32), None, None))[:half].sum()
        assert np.isnan(first) or abs(first - 0.75) < 1e-3, seed
