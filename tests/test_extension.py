"""A kind of model, a backup and a risk measure from outside the package, written as `docs/architecture.md` says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.backups.base import Backup
from jaxdp.backups.maximum import Maximum
from jaxdp.backups.measure import Measure
from jaxdp.criteria.discounted import Discounted, solve_with
from jaxdp.criteria.total import Total
from jaxdp.models import checks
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


class Blend(Measure):
    """So much of the way from the mean to the best outcome."""

    _leaves, _range, _direction = ("hope",), "in [0, 1]", 1

    @staticmethod
    def _allows(hope):
        return (hope >= 0) & (hope <= 1)

    def _weights(self, prob, x):
        best = jax.nn.one_hot(jnp.where(prob > 0, x, -jnp.inf).argmax(1), x.shape[1], dtype=x.dtype)
        return (1 - self.hope) * prob / prob.sum(1, keepdims=True) + self.hope * best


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


def test_a_new_risk_measure(x64):
    regime, landing, R = factors(6)
    P, hopes = regime @ landing, np.array([0.1, 0.7])

    def exact(hope):
        v = np.zeros(6)
        for _ in range(400):
            v = (R + 0.9 * ((1 - hope) * P @ v + hope * v.max())).max(1)
        return v

    def first(hope):
        solution = jaxdp.solve(jaxdp.MDP(P, R), 0.9, risk=Blend(hope))
        return solution.value[0], solution

    slopes, solutions = jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(hopes)
    for hope, slope, solution in zip(hopes, slopes, solutions, strict=True):
        assert np.abs(solution.value - exact(hope)).max() <= solution.error_bound < 1e-11
        assert slope == pytest.approx(reference.derivative(lambda x: exact(x[0])[0], hope[None]).item(), rel=1e-6)
