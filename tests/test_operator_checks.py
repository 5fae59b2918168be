"""What is checked about an `expect`, concrete or traced, and how its rounding is kept out of answers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

import jaxdp
from jaxdp import OperatorMDP, Status
from jaxdp.numerics.convolution import convolve_directly

P = np.float32([[0.25, 0.75, 0], [0, 0.5, 0.5], [1, 0, 0]])
ZEROS = np.zeros((3, 1), np.float32)


def operator(expect, params=P, R=ZEROS):
    return OperatorMDP(lambda params, v: expect(params, v)[:, None], params, R)


def on_host(fn, v):
    return jax.pure_callback(lambda v: fn(np.asarray(v)), v, v, vmap_method="sequential")


REFUSED = [
    (lambda P, v: 0.9 * P @ v + 0.1 * v.min(), "not linear.*reduce_min"),
    (lambda P, v: P @ jnp.clip(v, -1e6, 1e6), "not linear"),
    (lambda P, v: P @ jnp.where(v > 100, 100, v), "not linear"),
    (lambda P, v: P @ (v * v), "not linear.*mul"),
    (lambda P, v: P @ (1 / v), "not linear.*div"),
    (lambda P, v: P @ v.astype(int), "not linear.*int32"),
    (lambda P, v: P @ jax.nn.relu(v), "not linear"),
    (lambda P, v: lax.scan(lambda c, _: ((c[1], jnp.abs(c[1]) + 0 * v), None), (v, 0 * P[0]), None, 3)[0][0], "abs"),
    (lambda P, v: lax.cond(v[0] > 5, lambda: v, lambda: P @ v), "not linear"),
    (lambda P, v: P @ v.astype(jnp.bfloat16), "rounds v from float32 to bfloat16"),
    (lambda P, v: P @ lax.stop_gradient(v), "stop_gradient"),
    (lambda P, v: jax.scipy.signal.fftconvolve(jnp.pad(v, 1, "edge"), P[0], "valid"), "FFT"),
]


@pytest.mark.parametrize(("expect", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_the_trace_shows_what_is_not_linear(expect, message):
    with pytest.raises(ValueError, match=message):
        operator(expect)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda P: operator(expect, P))(P)


LINEAR = {
    "nansum": lambda P, v: jnp.nansum(jnp.where(P > 0, P, jnp.nan) * v[None], axis=1),
    "nan_to_num": lambda P, v: jnp.nan_to_num(P @ v),
    "differences": lambda P, v: v + (P * (v[None] - v[:, None])).sum(1),
    "interp": lambda P, v: jnp.interp(P @ jnp.arange(3.0), jnp.arange(3.0), v),
    "loop": lambda P, v: lax.fori_loop(0, 3, lambda k, total: total + P[:, k] * v[k], jnp.zeros(3)),
    "carry": lambda P, v: lax.fori_loop(0, 2, lambda _, c: (c[0] / 2, c[1] + c[0] @ v), (P / 1.5, 0 * v))[1],
    "branch": lambda P, v: lax.cond(P[0, 0] > 0, jax.checkpoint(lambda v: P @ v), lambda v: v, v),
    "while": lambda P, v: lax.while_loop(lambda c: c[0] < P[2, 0], lambda c: (c[0] + 1, P @ c[1]), (0.0, v))[1],
    "scatter": lambda P, v: jnp.zeros(3).at[jnp.arange(9) // 3].add((P * v[None]).ravel()),
    "cumsum": lambda P, v: jnp.diff(jnp.cumsum(jnp.append(0, P * v[None]))[::3]),
    "sparse": lambda P, v: sparse.BCOO.fromdense(P, nse=5) @ v,
    "solve": lambda P, v: jnp.linalg.solve(jnp.linalg.inv(P), v),
    "batched branch": lambda P, v: jax.vmap(lambda s: lax.cond(s == 2, lambda: v[0], lambda: P[s] @ v))(jnp.arange(3)),
    "sort": lambda P, v: P @ lax.sort_key_val(jnp.arange(3.0), v)[1],
    "callback": lambda _, v: on_host(lambda v: P @ v, v),
}  # fmt: skip


@pytest.mark.parametrize("name", LINEAR)
def test_any_way_to_write_a_linear_map_is_accepted(name):
    mdp, v = operator(LINEAR[name]), np.float32([3, -5, 7])
    np.testing.assert_allclose(jaxdp.action_values(mdp, v, 1)[:, 0], P @ v, atol=1e-5)


def is_valid(expect, params, n):
    """Whether the model passes its checks when traced."""
    backup = jax.jit(lambda params: jaxdp.greedy(operator(expect, params, jnp.zeros((n, 1))), jnp.zeros(n), 0.5))
    return bool(backup(params)[0] == 0)


@pytest.mark.parametrize(
    "expect", [lambda P, v: 0.99999 * P @ v + 1e-5, lambda _, v: on_host(lambda v: 0.9 * P @ v + 0.1 * v.min(), v)]
)
def test_what_the_trace_cannot_show_is_probed(expect):
    with pytest.raises(ValueError, match="not linear"):
        operator(expect)
    assert not is_valid(expect, P, 3)


@pytest.mark.parametrize(("n", "weight"), [(4, -0.5), (256, -1e-6), (600, -1e-3)])
def test_one_negative_weight_is_found(n, weight):
    rows = np.full((n, n), 1 / n, np.float32)
    assert is_valid(jnp.matmul, rows, n)
    rows[2, 2:4] = weight, 2 / n - weight
    with pytest.raises(ValueError, match=r"\(state 2, action 0\) has a negative weight"):
        operator(jnp.matmul, rows, np.zeros((n, 1)))
    assert not is_valid(jnp.matmul, rows, n)


def test_an_extrapolation_in_a_large_operator_is_found():
    def expect(weight, v):
        return v + weight * (jnp.roll(v, -1) - v)

    weights = np.linspace(0, 1, 5000, dtype=np.float32)
    assert is_valid(expect, weights, 5000)
    weights[1234] = -0.01
    assert not is_valid(expect, weights, 5000)


def test_a_traced_fault_is_invalid():
    rows = np.float32([[1, 0, 0], [0, -0.5, 1.5], [0, 0, 1]])
    solution = jax.jit(lambda rows: jaxdp.backward_induction(operator(jnp.matmul, rows), horizon=2))(rows)
    assert solution.status == Status.INVALID


def by_edges(n, v):
    rows, columns = np.r_[np.zeros(n, int), 1:n], np.r_[:n, np.zeros(n - 1, int)]
    return jax.ops.segment_sum(np.where(rows, 1, 1 / n) * v[columns], rows, n)


LONG_SUMS = {
    "segment_sum": by_edges,
    "dot": lambda n, v: jnp.full(n, v[0]).at[0].set(jnp.full(n, 1 / n) @ v),
}


@pytest.mark.parametrize(("name", "n"), [("segment_sum", 65_536), ("dot", 300_001)])
def test_the_bound_holds_for_long_sums(name, n):
    """State 0 pays nothing and goes anywhere. The others pay 1.7 and go to state 0."""
    R = np.full((n, 1), 1.7, np.float32) * (np.arange(n) > 0)[:, None]
    solution = jaxdp.solve(operator(lambda _, v: LONG_SUMS[name](n, v), (), R), 0.99)
    away, pay = 0.99 * (1 - 1 / n), float(R[1, 0])
    first = away * pay / (1 - 0.99 / n - 0.99 * away)
    exact = np.where(np.arange(n), pay + 0.99 * first, first)
    assert np.abs(solution.value - exact).max() <= min(solution.error_bound, 1e-5 * first)


@pytest.mark.parametrize("n", [20, 400])
def test_rounding_noise_is_no_transition(n):
    """Each state falls by 0 to 3, so all end in state 0. Taking the mean out and back in leaves noise everywhere."""

    def expect(_, v):
        centred = v - v.mean()
        return v.mean() + jnp.convolve(jnp.append(jnp.full(3, centred[0]), centred), jnp.full(4, 0.25), "valid")

    shares = jaxdp.stationary_distribution(operator(expect, (), np.zeros((n, 1))), np.zeros(n, int))
    np.testing.assert_allclose(shares, np.eye(n)[0], atol=1e-4)


@pytest.mark.parametrize("n", [4, 40, 300])
def test_a_converted_operator_gets_no_transition_from_noise(n):
    """Two closed classes, stored in a rotated basis."""
    routes = jaxdp.to_dense, jax.jit(jaxdp.to_dense), lambda mdp: jaxdp.to_dense(jaxdp.to_sparse(mdp))
    rng, half = np.random.default_rng(0), n // 2
    for _ in range(20):
        P = np.kron(np.eye(2), rng.dirichlet(np.full(half, 9), half))
        basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
        mdp = operator(lambda p, v: p[0] @ (p[1] @ v), np.float32([basis, basis.T @ P]), np.zeros((n, 1)))
        for convert in routes:
            np.testing.assert_allclose(convert(mdp).P[:, 0], P, rtol=1e-5, atol=0)
    shares = jaxdp.stationary_distribution(jaxdp.to_dense(mdp), np.zeros(n, int), start=0)
    assert shares[:half].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("rare", [1e-6, 1e-7, 2**-24])
def test_a_converted_operator_keeps_its_rare_moves(rare):
    stay = np.float32(1 - rare)
    mdp = operator(lambda p, v: jnp.stack([v[1] + p * (v[0] - v[1]), v[1] + 1e-30 * v[0]]), stay, [[0], [1]])
    for table in jaxdp.to_dense(mdp), jaxdp.to_dense(jaxdp.to_sparse(mdp)):
        np.testing.assert_array_equal(table.P[:, 0], np.float32([[stay, 1 - stay], [1e-30, 1]]))


def test_a_weight_as_small_as_noise_still_counts():
    stay = np.float32(0.999999)
    mdp = operator(lambda p, v: jnp.stack([v[1] + p * (v[0] - v[1]), v[1]]), stay, [[0], [1]])
    solution = jaxdp.solve(mdp, 0.9999)
    assert abs(solution.value[0] - 9999 * (1 - float(stay)) / (1 - 0.9999 * float(stay))) <= solution.error_bound
    with pytest.raises(jaxdp.SolveError, match="too unlikely"):
        jaxdp.stationary_distribution(mdp, [0, 0], start=0)


@pytest.mark.full
def test_a_way_out_as_small_as_noise_is_right_or_refused():
    mdp = operator(lambda p, v: jnp.stack([v[1] + p * (v[0] - v[1]), v[1]]), np.float32(0.999999), [[0], [0]])
    ending, options = mdp.replace(terminal=[False, True]), {"terminal_value": [0, 1], "allow_unconverged": True}
    for solution in (
        jaxdp.solve(ending, 1, **options),
        jaxdp.evaluate(ending, [0, 0], 1, **options),
        jaxdp.solve_reach(mdp, [False, True], allow_unconverged=True),
    ):
        assert abs(solution.value[0] - 1) <= solution.error_bound
    assert jaxdp.solve_shortest_path(mdp, [False, True], allow_unconverged=True).error_bound == np.inf


@pytest.mark.parametrize(
    "options",
    [
        {"window_strides": (1, 1), "padding": "SAME"},
        {"window_strides": (2, 1), "padding": [(2, -1), (0, 3)], "lhs_dilation": (1, 2), "rhs_dilation": (2, 1)},
    ],
)
def test_the_convolution_for_accelerators(options):
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(2, 9, 7, 4))), np.float32(rng.normal(size=(3, 2, 2, 6)))
    options = options | {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    convolve = jax.jit(lambda x, kernel: lax.conv_general_dilated(x, kernel, **options, precision="highest"))
    (equation,) = convolve.trace(x, kernel).jaxpr.eqns
    np.testing.assert_allclose(convolve_directly(x, kernel, **equation.params), convolve(x, kernel), atol=1e-5)


@jax.custom_jvp
def product(P, v):
    return P @ v


product.defjvp(lambda x, dx: (product(*x), dx[0] @ x[1] + x[0] @ dx[1]))


@pytest.mark.parametrize(
    "expect",
    [
        product,
        lambda P, v: lax.map(lambda row: jnp.dot(row, v, precision="default"), P),
        lambda P, v: jnp.convolve(jnp.pad(v, 1, "edge"), P[0], "valid"),
    ],
)
def test_a_program_for_cuda_keeps_every_digit(expect):
    def visits(P):
        return jaxdp.occupancy(operator(expect, P), [0, 0, 0], 0.9)[0, 0]

    program = jax.jit(jax.value_and_grad(visits)).trace(P).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "stablehlo.convolution" not in program


def by_blocks(weights, v):
    return lax.fori_loop(0, 2, lambda k, total: total + weights[k] * jnp.roll(v, -k), jnp.zeros_like(v))


def by_scatter(weights, v):
    rows = jnp.arange(2 * len(v)) % len(v)
    return jax.ops.segment_sum((weights[:, None] * jnp.stack([v, jnp.roll(v, -1)])).ravel(), rows, len(v))


def by_long_products(weights, v):
    eye = jnp.eye(len(v), dtype=v.dtype)
    return (weights[0] * eye) @ v + (weights[1] * jnp.roll(eye, 1, 1) * v[None]).sum(1)


# Each stays, or else moves on round a ring.
RINGS = {
    "loop": by_blocks,
    "scatter": by_scatter,
    "long products": by_long_products,
    "interp": lambda w, v: jnp.interp(jnp.arange(len(v)) + w[1], jnp.arange(len(v) + 1.0), jnp.append(v, v[0])),
    "convolve": lambda w, v: jnp.convolve(jnp.append(v, v[0]), w[::-1], "valid"),
    "cumsum": lambda w, v: jnp.cumsum(w[:, None] * jnp.stack([v, jnp.roll(v, -1)]), axis=0)[1],
}


@pytest.mark.parametrize(
    "name", [name if name == "scatter" else pytest.param(name, marks=pytest.mark.full) for name in RINGS]
)
def test_a_large_operator_under_vmap_of_grad(name):
    """Parts of these programs run in float64, whatever the mode. Only state 0 pays, and seldom comes round again."""
    n, gamma = 1100, 0.9

    def value(p):
        return jaxdp.solve(operator(RINGS[name], jnp.stack([1 - p, p]), np.eye(n, 1)), gamma).value[0]

    p = np.float32([0.25, 0.5])
    traced = jax.jit(jax.vmap(jax.value_and_grad(value))).trace(p)
    values, slopes = traced.lower().compile()(p)
    np.testing.assert_allclose(values, 1 / (1 - gamma * (1 - p)), rtol=1e-5)
    np.testing.assert_allclose(slopes, -gamma / (1 - gamma * (1 - p)) ** 2, rtol=1e-4)
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
