"""Every function under every transform, against finite differences of a NumPy solver."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdp
from tests import reference
from tests.models import KINDS, Arrays, build

S, A, K = 5, 3, 3
rng = np.random.default_rng(0)
NEXT = np.argsort(rng.random((S, A, S)))[..., :K].astype(np.int32)
BASE, TILT = rng.dirichlet(np.ones(K), (2, S, A))
REWARD, FEATURE = rng.normal(size=(2, S, A))
MASK = np.arange(S * A).reshape(S, A) % 4 != 1
LOGITS, WEIGHTS, START = rng.normal(size=(S, A)), rng.normal(size=S), rng.dirichlet(np.ones(S))
# A reward, the discount, a transition parameter, and one for the policy and the temperature.
THETAS = np.array([[0.5, 0.9, 0.3, 0.7], [-1.0, 0.6, 0.8, 1.5]])


def inputs(theta, xp):
    prob = (1 - theta[2]) * BASE + theta[2] * TILT + np.where(MASK, 0, np.nan)[..., None]
    policy = xp.exp(theta[3] * LOGITS) * MASK
    arrays = Arrays(NEXT, prob, REWARD + theta[0] * FEATURE, MASK, np.zeros(S, bool))
    return arrays, policy / policy.sum(1, keepdims=True), theta[1], theta[3]


def hard(solver, **options):
    return (
        lambda mdp, policy, gamma, _: _with_q(solver(mdp, gamma, **options)),
        lambda P, R, policy, gamma, _: _plus_q(P, R, gamma, reference.optimum(P, R, gamma)),
    )


def evaluation(method):
    return (
        lambda mdp, policy, gamma, _: _with_q(jaxdp.evaluate(mdp, policy, gamma, method=method)),
        lambda P, R, policy, gamma, _: _plus_q(P, R, gamma, reference.evaluate(P, R, policy, gamma)),
    )


def _with_q(solution):
    return solution.value + jnp.where(MASK, solution.q, 0).sum(1)


def _plus_q(P, R, gamma, v):
    return v + np.where(MASK, R + gamma * P @ v, 0).sum(1)


def _soft(v, log_policy):
    return v + np.where(MASK, log_policy, 0).sum(1) + np.exp(log_policy)[:, 0]


def soft(mdp, policy, gamma, temperature):
    solution = jaxdp.solve_soft(mdp, gamma, temperature=temperature)
    return solution.value + jnp.where(MASK, solution.log_policy, 0).sum(1) + solution.policy[:, 0]


def average(mdp, *_):
    solution = jaxdp.solve_average(mdp)
    return solution.gain + solution.bias


FUNCTIONS = {
    "solve": hard(jaxdp.solve),
    "value_iteration": hard(jaxdp.value_iteration),
    "policy_iteration": hard(jaxdp.policy_iteration),
    "generalised": hard(jaxdp.policy_iteration, sweeps=4),
    "auto": evaluation("auto"),
    "direct": evaluation("direct"),
    "iterative": evaluation("iterative"),
    "soft": (soft, lambda P, R, policy, gamma, t: _soft(*reference.soft(P, R, gamma, t))),
    "average": (average, lambda P, R, *_: sum(reference.gain_and_bias(P, R))),
    "horizon": (
        lambda mdp, policy, gamma, t: jaxdp.backward_induction(mdp, gamma, horizon=4, temperature=t).value[0],
        lambda P, R, policy, gamma, t: reference.induction(P, [R] * 4, gamma, np.zeros(S), t)[0],
    ),
    "occupancy": (
        lambda mdp, policy, gamma, _: jaxdp.occupancy(mdp, policy, gamma, start=START)[:, 0],
        lambda P, R, policy, gamma, _: reference.occupancy(P, policy, gamma, START)[:, 0],
    ),
    "stationary": (
        lambda mdp, policy, *_: jaxdp.stationary_distribution(mdp, policy),
        lambda P, R, policy, *_: reference.limit(reference.chain(P, policy))[0],
    ),
}


def losses(name, kind):
    ours, theirs = FUNCTIONS[name]

    def loss(theta):
        arrays, *rest = inputs(theta, jnp)
        return (WEIGHTS * ours(build(kind, arrays), *rest)).sum()

    def expected(theta):
        arrays, *rest = inputs(theta, np)
        return WEIGHTS @ theirs(np.nan_to_num(arrays.dense()), np.where(MASK, arrays.R, -np.inf), *rest)

    return loss, expected


def table(shift, only_if_full=()):
    """All functions on all kinds, of which each function by default takes one kind in turn."""
    for i, name in enumerate(FUNCTIONS):
        for j, kind in enumerate(KINDS):
            chosen = (i + shift) % len(KINDS) == j and name not in only_if_full
            yield pytest.param(name, kind, marks=[] if chosen else [pytest.mark.full])


@pytest.mark.parametrize(("name", "kind"), list(table(0, only_if_full=("value_iteration", "direct", "iterative"))))
def test_jit_of_scan_of_vmap_of_grad(name, kind):
    """In float32, with a member that is invalid, which must not touch the others or what they share."""
    loss, expected = losses(name, kind)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(batches):
        return lax.scan(lambda _, batch: (None, jax.vmap(jax.value_and_grad(loss))(batch)), None, batches)[1]

    for thetas in (THETAS, THETAS[::-1] + 0.05):
        batch = np.concatenate([thetas, [[0.5, 0.9, np.nan, 0.7]]])
        values, gradients = jax.device_get(run(batch[None]))
        for theta, value, gradient in zip(thetas, values[0], gradients[0], strict=False):
            np.testing.assert_allclose(value, expected(theta), rtol=2e-5, atol=2e-5)
            truth = reference.derivative(expected, theta)
            np.testing.assert_allclose(gradient, truth, rtol=1e-4, atol=1e-5 * np.abs(truth).max())
        assert np.isnan(values[0, 2])
        assert np.isnan(gradients[0, 2]).any()

    program = run.trace(batch[None]).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in program
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert products or kind != "dense"


# The derivative rule does not depend on the method that found the solution.
METHODS = ("value_iteration", "policy_iteration", "generalised", "direct", "iterative")


@pytest.mark.parametrize(("name", "kind"), list(table(2, only_if_full=METHODS)))
def test_jacfwd_and_hessian(name, kind, x64):
    loss, expected = losses(name, kind)

    def with_gradient(theta):
        value, gradient = jax.value_and_grad(loss)(theta)
        return jnp.append(gradient, value)

    # The last row is jacfwd of the loss, and the others are its Hessian, as jax.hessian computes it.
    both = jax.jit(jax.jacfwd(with_gradient))(THETAS[0])
    np.testing.assert_allclose(both[-1], reference.derivative(expected, THETAS[0]), rtol=1e-7, atol=1e-8)
    hessian = reference.derivative(lambda x: reference.derivative(expected, x), THETAS[0])
    np.testing.assert_allclose(both[:-1], hessian, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (jax.jacrev, jax.jacrev),
        *(pytest.param(outer, jax.jacfwd, marks=pytest.mark.full) for outer in (jax.jacfwd, jax.jacrev)),
    ],
)
def test_other_orders_of_second_derivative(outer, inner, x64):
    _, expected = losses("soft", "dense")
    fixed = THETAS[0].copy()
    direction = np.array([1.0, 0.0, 0.5, -0.3])
    truth = reference.derivative(
        lambda x: reference.derivative(lambda y: expected(fixed + y[0] * direction), x), np.zeros(1)
    )

    def along(x):
        arrays, policy, _, temperature = inputs(fixed + x * direction, jnp)
        return (WEIGHTS * soft(build("dense", arrays), policy, fixed[1], temperature)).sum()

    np.testing.assert_allclose(jax.jit(outer(inner(along)))(0.0), truth.item(), rtol=1e-5)


def test_grad_of_nested_vmap_ignores_failed_members():
    loss, expected = losses("solve", "dense")
    grid = np.array([[[0, 0, 0, 0], [0, 0.1, 0, 0]], [[0, 0, np.nan, 0], [np.nan, 5, 0, 0]]])

    def total(theta):
        values = jax.vmap(jax.vmap(loss))(theta[None, None] + grid)
        return values[0, 0], values

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(THETAS[0])
    assert np.isnan(values).tolist() == [[False, True], [True, True]]
    np.testing.assert_allclose(gradient, reference.derivative(expected, THETAS[0]), rtol=1e-4)
