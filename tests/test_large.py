"""Models too large to tabulate, and chains too slow for sweeps, against SciPy's sparse LU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import jaxdp
from tests.models import KINDS, Arrays, build, by_default, dtype_by_default

N = 300


def chain(name, n=N):
    """Two actions, which lean opposite ways."""
    rng, s = np.random.default_rng(0), np.arange(n)[:, None]
    prob = np.broadcast_to([[0.3, 0.3, 0.4], [0.45, 0.2, 0.35]], (n, 2, 3))
    R = np.sin(6 * s / n) + 0.05 * rng.random((n, 2)) + 1
    if name == "corridor":
        next_state, R = np.minimum(s + np.array([1, 1, 1]), n - 1), (s == n - 1) * np.ones(2)
    elif name == "cycle":
        next_state = (s + np.array([1, 1, 1])) % n
    elif name == "restart":
        next_state = np.where(np.arange(2)[:, None], np.arange(3), np.minimum(s + np.arange(3), n - 1)[:, None])
        R = np.where(np.arange(2), -0.1 * n, -s / n)
    elif name == "classes":
        next_state = s % 4 + 4 * rng.integers(n // 4, size=(n, 3))
        R += s % 4
    elif name == "mixing":
        next_state = rng.integers(n, size=(n, 3))
    else:
        next_state = np.clip(s + np.array({"wide": [-5, 1, 4]}.get(name, [-1, 0, 1])), 0, n - 1)
    if name == "shuffled":
        order = rng.permutation(n)
        next_state, R = np.argsort(order)[next_state[order]], R[order]
    next_state = np.broadcast_to(next_state.reshape(n, -1, 3), prob.shape).astype(np.int32)
    return Arrays(next_state, prob, R, np.ones((n, 2), bool), np.zeros(n, bool))


def lu_solution(arrays, gamma, policy=None):
    """The optimal values, or those of a given policy, and the discounted visits from state 0."""
    n, n_actions, k = arrays.prob.shape
    prob = arrays.prob.astype(float) / arrays.prob.sum(-1, keepdims=True, dtype=float) * ~arrays.terminal[:, None, None]
    P = sparse.csr_array(
        (prob.ravel(), (np.repeat(np.arange(n * n_actions), k), arrays.next_state.ravel())),
        (n * n_actions, n),
    )
    R, given = arrays.R * ~arrays.terminal[:, None], policy is not None
    policy = np.asarray(policy) if given else np.zeros(n, int)
    while True:
        system = sparse.eye_array(n) - gamma * P[np.arange(n) * n_actions + policy]
        v = spsolve(system.tocsc(), R[np.arange(n), policy].astype(float))
        q = R + gamma * (P @ v).reshape(n, n_actions)
        better = q.max(1) > q[np.arange(n), policy] + 1e-13 * np.abs(v).max()
        if given or not better.any():
            return v, spsolve(system.T.tocsc(), np.eye(1, n)[0]) * ~arrays.terminal
        policy = np.where(better, q.argmax(1), policy)


def check(mdp, arrays, gamma, accuracy, direct=False):
    solution, slope = _solve_and_differentiate(mdp, mdp.R, gamma)
    v, visits = lu_solution(arrays, float(gamma))[0], lu_solution(arrays, float(gamma), solution.policy)[1]
    assert solution.converged
    error = np.abs(solution.value - v).max()
    assert error <= solution.error_bound + 1e-11 * np.abs(v).max()  # The reference rounds too.
    assert error <= accuracy * np.abs(v).max()
    # Iterative solves stop at a residual of 8 roundoffs of the solution and the right side together, so at most 16 of
    # the solution. The total of the visits is how much that can be amplified.
    amplified = 0 if direct else 8 * np.finfo(slope.dtype).eps * visits.sum()
    assert np.abs(slope.sum(1) - visits).sum() <= max(accuracy, amplified) * visits.sum()


@jax.jit
def _solve_and_differentiate(mdp, R, gamma):
    def first(R):
        solution = jaxdp.solve(mdp.replace(R=R), gamma)
        return solution.value[0], solution

    slope, solution = jax.grad(first, has_aux=True)(R)
    return solution, slope


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(
            kind, dtype, marks=[] if kind in ("sparse", "operator") and dtype == "float32" else [pytest.mark.full]
        )
        for kind in KINDS
        for dtype in ("float32", "float64")
    ],
    indirect=["dtype"],
)
def test_slow_chains_with_no_band(kind, dtype):
    """Built from traced indices, so sparse models too must do without a direct solve."""
    accuracy = 2e-5 if dtype == np.float32 else 1e-10
    traced = jax.jit(lambda arrays: build(kind, arrays))
    for name in ("corridor", "cycle", "classes", "mixing", "queue", "shuffled"):
        arrays = chain(name).astype(dtype)
        check(
            traced(arrays),
            arrays,
            dtype.type(0.99 if dtype == np.float32 and kind == "operator" else 0.999),
            accuracy,
        )
    arrays = chain("mixing").astype(dtype)
    arrays = arrays._replace(terminal=np.arange(N) % 20 == 1)
    check(traced(arrays), arrays, dtype.type(1), accuracy)


@pytest.mark.parametrize(
    ("kind", "name", "width"),
    [
        pytest.param("sparse", "queue", 1, marks=pytest.mark.full),
        pytest.param("sparse", "wide", 6, marks=pytest.mark.full),
        pytest.param("event", "cycle", 1, marks=pytest.mark.full),
        ("sparse", "restart", 2),
        pytest.param("sparse", "shuffled", 1, marks=pytest.mark.full),
    ],
)
def test_banded_chains(kind, name, width):
    arrays = chain(name, 5000).astype(np.float32)
    mdp = build(kind, arrays)
    assert mdp._band.width == width
    check(mdp, arrays, np.float32(0.9999), 2e-5, direct=True)


@pytest.mark.full
def test_a_queue_with_a_restart_that_leads_everywhere(x64):
    arrays, n = chain("queue", 3000), 3000
    P = sparse.lil_array(sparse.csr_array(arrays.dense().reshape(2 * n, n)))
    P[2 * n - 1] = np.full(n, 1 / n)
    R = arrays.R + 500 * (np.arange(2 * n).reshape(n, 2) == 2 * n - 1)
    mdp = jaxdp.from_scipy(P, R)
    assert mdp._band.border.tolist() == [n - 1]
    solution = jaxdp.solve(mdp, 0.9999)
    assert solution.policy[-1] == 1
    np.testing.assert_allclose(
        (R + 0.9999 * (P @ np.asarray(solution.value)).reshape(n, 2)).max(1), solution.value, 1e-14
    )


def test_a_slow_queue_in_the_long_run():
    """With a drift this slight, the uniform distribution is within rounding of being stationary."""
    n, up, down = 500, np.float32(0.3), np.float32(0.3001)
    arrays = chain("queue", n)._replace(prob=np.broadcast_to([down, 1 - up - down, up], (n, 2, 3)))
    mdp, exact = build("sparse", arrays.astype(np.float32)), (float(up) / float(down)) ** np.arange(n)
    exact /= exact.sum()
    np.testing.assert_allclose(jaxdp.stationary_distribution(mdp, np.zeros(n, int)), exact, rtol=2e-4)
    value, slope = jax.jit(jax.value_and_grad(lambda R: jaxdp.solve_average(mdp.replace(R=R)).gain[0]))(mdp.R)
    assert value == pytest.approx(exact @ arrays.R.max(1), rel=1e-5)
    np.testing.assert_allclose(slope.sum(1), exact, rtol=2e-4)


@dtype_by_default("float32")
def test_metastable_chains_with_no_direct_solve_are_right_or_refused(dtype):
    """Metropolis steps on 10 spins, whose stationary distribution is Boltzmann's."""
    s = np.arange(1024)
    spin, flips = (2 * (s[:, None] >> np.arange(10) & 1) - 1).sum(1), s[:, None] ^ (1 << np.arange(10))
    energy = -(spin**2) / 20 - 0.02 * spin
    limit = 1e-3 if dtype == np.float32 else 1e-8
    for beta in (0.5, 1.5, 4, 7, 8, 9):
        prob = np.minimum(1, np.exp(-beta * (energy[flips] - energy[:, None]))) / 10
        prob = np.c_[prob, np.maximum(1 - prob.sum(1), 0)][:, None]
        mdp = jaxdp.SparseMDP(np.c_[flips, s][:, None], prob, np.zeros((1024, 1)))
        try:
            shares = jaxdp.stationary_distribution(mdp, np.zeros(1024, int))
        except jaxdp.SolveError:
            assert beta > (2 if dtype == np.float32 else 5)
        else:
            assert np.abs(shares - np.exp(-beta * energy) / np.exp(-beta * energy).sum()).sum() < limit


@pytest.mark.full
def test_a_band_that_is_wrong_costs_only_time(x64):
    arrays = chain("wide")
    check(jax.jit(lambda arrays: build("sparse", arrays, bandwidth=1))(arrays), arrays, np.float64(0.99), 1e-10)


def test_corridor_closed_form():
    solution = jaxdp.solve(build("sparse", chain("corridor", 200)), 0.99)
    np.testing.assert_allclose(solution.value, 100 * 0.99 ** (199 - np.arange(200)), rtol=2e-6)


@pytest.mark.parametrize("kind", by_default(KINDS[1:], "sparse"))
def test_a_large_ring_needs_memory_in_proportion(kind):
    n = 100_000
    R = np.eye(n, 1, dtype=np.float32)
    arrays = Arrays(
        (np.arange(n, dtype=np.int32)[:, None, None] + 1) % n, np.ones((n, 1, 1), np.float32), R, None, None
    )
    mdp = build(kind, arrays)
    program = (
        jax.jit(jax.value_and_grad(lambda R, mdp: jaxdp.solve(mdp.replace(R=R), 0.9).value[-3])).lower(R, mdp).compile()
    )
    value, slope = program(R, mdp)
    assert value == pytest.approx(0.9**3, rel=1e-5)
    np.testing.assert_allclose(np.roll(slope[:, 0], 3)[:50], 0.9 ** np.arange(50), atol=1e-5)
    assert program.memory_analysis().temp_size_in_bytes < 500 * n


def _shuffle(p, s, a, e):
    return (7 * s + 13 * e + a) % 1000, jnp.where(e < 1500, p, 1 - p) / 1500, jnp.sin(1.0 * s + a) + e / 3000


@pytest.mark.full
def test_many_events_are_not_stored(x64):
    def first(p, n_states=1000, n_actions=2):
        return jaxdp.solve(
            jaxdp.EventMDP(_shuffle, p, n_states=n_states, n_actions=n_actions, n_events=3000), 0.9
        ).value[0]

    def exact(p):
        s, a, e = np.indices((1000, 2, 3000))
        prob = np.where(e < 1500, p, 1 - p) / 1500
        R = (prob * (np.sin(s + a) + e / 3000)).sum(-1)
        P = np.bincount(((2 * s + a) * 1000 + (7 * s + 13 * e + a) % 1000).ravel(), prob.ravel()).reshape(1000, 2, 1000)
        v = np.zeros(1000)
        for _ in range(300):
            v = (R + 0.9 * (P @ v)).max(1)
        return v[0]

    value, slope = jax.jit(jax.value_and_grad(first))(0.3)
    assert value == pytest.approx(exact(0.3), rel=1e-10)
    assert slope == pytest.approx((exact(0.3001) - exact(0.2999)) / 2e-4, rel=1e-6)
    program = jax.jit(jax.grad(lambda p: first(p, 20_000, 10))).lower(0.3).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20_000 * 10 * 3000


def test_dozens_of_events_on_many_states(x64):
    s, a, e = np.indices((4100, 2, 12))
    prob = np.broadcast_to(np.arange(1, 13) / 78, s.shape)
    arrays = Arrays(((s * s + 37 * e + a) % 4100).astype(np.int32), prob, np.sin(s + a)[..., 0], None, None)
    mdp, v = build("event", arrays), np.cos(np.arange(4100))
    q, pullback = jax.vjp(lambda v: jaxdp.action_values(mdp, v, 1), v)
    np.testing.assert_allclose(q, arrays.R + (prob * v[arrays.next_state]).sum(-1), atol=1e-14)
    np.testing.assert_allclose(
        pullback(np.ones(q.shape))[0], np.bincount(arrays.next_state.ravel(), prob.ravel(), 4100)
    )
    v = np.asarray(jaxdp.solve(mdp, 0.9).value)
    np.testing.assert_allclose((arrays.R + 0.9 * (prob * v[arrays.next_state]).sum(-1)).max(1), v, atol=1e-12)


@pytest.mark.cpu_branches
def test_a_batch_that_shares_a_dense_model_does_not_copy_it(x64):
    arrays = chain("queue", 300)
    mdp, gammas = build("dense", arrays), np.append(np.linspace(0.2, 0.8, 60), 1 - np.logspace(-1, -4, 4))
    mdp = jax.device_put(mdp, jax.devices("cpu")[0])  # An accelerator takes the whole batch at once.
    program = jax.jit(jax.vmap(jaxdp.solve, (None, 0))).lower(mdp, gammas).compile()
    values = program(mdp, gammas).value
    for i in (0, 40, 61, 63):
        np.testing.assert_allclose(values[i], lu_solution(arrays, gammas[i])[0], rtol=1e-10)
    assert program.memory_analysis().temp_size_in_bytes < 64 * 300 * 300 * 8 / 2


@dtype_by_default("float32")
def test_a_periodic_chain_at_a_discount_that_sweeps_alone_handle(dtype):
    """Pairs of states swap for ever. With a concrete discount, the program has no other linear solver."""
    n, gamma = 20_000, 0.99
    R, weights = np.random.default_rng(0).normal(size=(2, n)).astype(dtype)
    other = np.arange(n, dtype=np.int32) ^ 1

    def total(R, next_state):
        mdp = jaxdp.SparseMDP(next_state[:, None, None], np.ones((n, 1, 1), dtype), R[:, None])
        value = jaxdp.solve(mdp, gamma).value
        return value @ weights, value

    slope, value = jax.jit(jax.grad(total, has_aux=True))(R, other)
    for found, b in (value, R), (slope, weights):
        exact = (b + gamma * b[other].astype(float)) / (1 - gamma**2)
        assert np.abs(found - exact).max() <= 4 * np.finfo(dtype).eps / (1 - gamma) * np.abs(exact).max()
