"""A kind of model and some backups that the package does not know, written as `docs/architecture.md` says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxdp
from jaxdp.backups.base import Backup
from jaxdp.backups.maximum import Maximum
from jaxdp.criteria.discounted import Discounted, solve_with
from jaxdp.criteria.total import Total
from jaxdp.models import checks
from jaxdp.models.base import Differences
from jaxdp.models.matrix_free import MatrixFree
from tests import reference
from tests.models import build, padded
from tests.test_solver_table import TRAPS


class LowRankMDP(MatrixFree):
    """Each pair picks one of a few regimes, and the regime picks the next state."""

    _leaves = ("regime", "landing")

    def __init__(self, regime, landing, R, **keywords):
        vars(self).update(regime=jnp.asarray(regime), landing=jnp.asarray(landing), _reward=jnp.asarray(R))
        checks.finish(self, **keywords)

    def _expect(self, v):
        return jnp.matmul(self.regime, jnp.matmul(self.landing, v, precision="highest"), precision="highest")


class Best(Backup):
    """The maximum, written anew."""

    def policy(self, q):
        return jnp.argmax(q, axis=1).astype(jnp.int32)


class Cautious(Best):
    """For dense models, -log E[exp(-theta X)] / theta in place of the mean of X = gamma v(s')."""

    theta: jax.Array
    risk_neutral = False

    def _weights(self, discount, v):
        return jnp.exp(-self.theta * discount.gamma * v)

    def future(self, prepared, discount, v):
        return -jnp.log(jnp.where(prepared.live, prepared.mean(self._weights(discount, v)), 1)) / self.theta

    def linearised(self, prepared, discount, v):
        tilted = prepared.model.P * self._weights(discount, v)[None, None]
        model = prepared.model._with(P=tilted / tilted.sum(-1, keepdims=True))
        return prepared._replace(model=model, mass=jnp.ones_like(prepared.mass))

    def differences(self, prepared, discount, high, low):
        change = self.future(prepared, discount, high + low) / discount.gamma - (high + low)[:, None]
        size = jnp.full_like(change, jnp.abs(high).max())
        return Differences(change, size, self.rounding(change, high)[:, None] + 8 * jnp.finfo(high.dtype).eps * size)

    def rounding(self, q, value):
        """The logarithm turns the relative rounding of the sum into an absolute one."""
        return jnp.full_like(value, (len(q) + 8) * jnp.finfo(q.dtype).eps / self.theta)


def factors(n):
    rng = np.random.default_rng(n)
    return rng.dirichlet(np.ones(3), (n, 2)), rng.dirichlet(np.full(n, 0.2), 3), rng.random((n, 2))


@pytest.mark.parametrize("n", [pytest.param(12, marks=pytest.mark.full), 300])
def test_a_new_kind_of_model(n, x64):
    regime, landing, R = factors(n)
    mdp, P, gammas = LowRankMDP(regime, landing, R), regime @ landing, np.array([0.5, 0.999])

    def first(R, gamma):
        solution = jaxdp.solve(mdp.replace(R=R), gamma)
        return solution.value[0], solution

    slopes, solutions = jax.jit(jax.vmap(jax.grad(first, has_aux=True), (None, 0)))(R, gammas)
    for gamma, slope, solution in zip(gammas, slopes, solutions, strict=True):
        exact = reference.optimum(P, R, gamma)
        assert np.abs(solution.value - exact).max() <= solution.error_bound + 1e-13 * exact.max()
        assert solution.error_bound < 1e-8
        visits = reference.occupancy(P, reference.best_policy(P, R, gamma), gamma, np.eye(n)[0])
        np.testing.assert_allclose(slope, visits, atol=1e-9)
    with pytest.raises(ValueError, match="sums to 2"):
        mdp.replace(landing=2 * landing)


def test_no_backup_or_criterion_can_be_given_the_program_of_another():
    assert jax.tree.structure(Best()) != jax.tree.structure(Maximum())
    assert jax.tree.structure(Discounted(1, 2, 3, 4)) != jax.tree.structure(Total(1, 2, 3, 4))


def test_a_copy_of_the_maximum_meets_every_trap(x64):
    run = jax.jit(lambda arrays, gamma: solve_with(build("dense", arrays), Best(), gamma))
    for name, (states, gamma, values, _) in TRAPS.items():
        solution = run(padded(states), gamma)
        if values is None:
            assert solution.status == jaxdp.Status.UNBOUNDED, name
        else:
            np.testing.assert_allclose(solution.value[: len(values)], values, 1e-8, 1e-10, err_msg=name)


def test_a_backup_that_is_not_linear_in_the_outcomes(x64):
    regime, landing, R = factors(6)
    P, thetas = regime @ landing, np.array([0.1, 2.0])

    def exact(theta):
        v = np.zeros(6)
        for _ in range(400):
            v = (R - logsumexp(-theta * 0.9 * v, b=P, axis=-1) / theta).max(1)
        return v

    def first(theta):
        solution = solve_with(jaxdp.MDP(P, R), Cautious(theta), 0.9)
        return solution.value[0], solution

    slopes, solutions = jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(thetas)
    for theta, slope, solution in zip(thetas, slopes, solutions, strict=True):
        assert np.abs(solution.value - exact(theta)).max() <= solution.error_bound < 1e-11
        assert slope == pytest.approx(reference.derivative(lambda x: exact(x[0])[0], theta[None]).item(), rel=1e-6)
