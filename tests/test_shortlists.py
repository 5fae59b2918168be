"""Models with many actions: bounds in exact arithmetic, memory, and operators with states after the decision."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp
from jaxdp import Status, plan
from tests import grids, reference
from tests.exact import Exact, distance, loss
from tests.models import A, awkward, build, by_default, dtype_by_default


def with_more_actions(seed, dtype):
    """An awkward model whose actions are those of three, in a random order. The first is there twice, so all tie."""
    one, other = awkward(seed), awkward(seed + 1000)
    size = [np.nanmax(np.abs(x.R), initial=0) or 1 for x in (one, other)]
    other = other._replace(
        R=other.R * 2.0 ** np.round(np.log2(size[0] / size[1])), mask=other.mask & ~other.terminal[:, None]
    )
    order = np.random.default_rng(seed).permutation(3 * A)
    tables = (np.concatenate(parts, axis=1)[:, order] for parts in zip(one[:4], other[:4], one[:4], strict=True))
    return type(one)(*tables, one.terminal).astype(dtype)


@dtype_by_default("float32")
@pytest.mark.parametrize(
    "how", by_default(["full backups", "local search", "policy iteration", "traced"], "full backups")
)
def test_every_bound_holds_for_the_whole_model(how, dtype, monkeypatch):
    monkeypatch.setattr(plan, "FEW_ACTIONS", 0)
    monkeypatch.setattr(plan, "FEW_PAIRS", 0)
    monkeypatch.setattr(plan, "climbs", lambda _: how == "local search")
    # Another length of history is another program, so none is reused from before the patches.
    options = {"allow_unconverged": True, "history": len(how)}
    solver = jaxdp.policy_iteration if how == "policy iteration" else jaxdp.solve

    def solve(arrays, gamma, max_iter):
        return solver(build("grid", arrays), gamma, max_iter=max_iter, **options)

    run, gammas = (jax.jit(solve), [0.5, 0.9, 0.9999, 1]) if how == "traced" else (solve, [0, 0.5, 0.9, 0.999, 0.9999])
    for seed in range(40):
        arrays, gamma = with_more_actions(seed, dtype), dtype.type(gammas[seed % len(gammas)])
        exact = Exact(arrays.dense(), arrays.R, arrays.mask, arrays.terminal, gamma)
        values = exact.optimum()
        for max_iter in (10**9, 1 + seed % 3):
            solution, case = jax.device_get(run(arrays, gamma, max_iter)), (seed, max_iter)
            bound = float(solution.error_bound)
            if values is None:
                assert bound == np.inf and (solution.status == Status.UNBOUNDED or max_iter <= 3), case
                continue
            assert distance(solution.value, values) <= bound, case
            if bound < np.inf:
                assert loss(values, exact.evaluate(list(solution.policy))) <= 2 * bound, case
            assert solution.status == Status.CONVERGED or max_iter <= 3, case


LARGE = """
import json, jax, jax.numpy as jnp, numpy as np, jaxdp

def step(rate, state, action):
    c = rate * state["wealth"] + jnp.exp(state["log_income"]) - action["saving"]
    return {"wealth": action["saving"]}, jnp.where(c > 0, jnp.log(c), -jnp.inf)

jax.config.update("jax_enable_x64", True)
wealth, chain = np.linspace(0, 50, 1000), jaxdp.tauchen(100, 0.9, 0.1)
mdp = jaxdp.GridMDP(step, 1.03, states=jaxdp.Space(wealth=wealth, log_income=chain), actions=jaxdp.Space(saving=wealth))
solution = jaxdp.solve(mdp, 0.96)
last = np.asarray(jaxdp.backward_induction(mdp, 0.96, horizon=1, final_value=solution.value).value[0])
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
try:
    solution.q
except AttributeError as error:
    message = str(error)
v, residual = np.asarray(solution.value).reshape(1000, 100), 0
future = 0.96 * np.asarray(chain.transition) @ v.T
for i in range(0, 1000, 37):
    c = (1.03 * wealth[i] + np.exp(chain.values))[:, None] - wealth
    q = np.log(c, where=c > 0, out=np.full(c.shape, -np.inf)) + future
    residual = max(residual, np.abs(q.max(1) - v[i]).max())
print(json.dumps([peak, message, residual, np.abs(last - v.ravel()).max()]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory of a Linux process")
def test_a_hundred_million_pairs_need_less_than_one_table():
    script = "import jax; jax.config.update('jax_platforms', 'cpu')" + LARGE
    peak, message, *residuals = json.loads(subprocess.run([sys.executable, "-c", script], check=True, stdout=-1).stdout)
    assert peak < 1.1e9  # JAX and its compiler take about 0.5 GB, and one table would add 0.8.
    assert "action_values" in message
    assert max(residuals) < 1e-11


FUNCTIONS = {
    "gradient": lambda mdp, p: jax.grad(lambda x, g: jaxdp.solve(mdp.replace(params=x), g).value[0], (0, 1))(
        mdp.params, 0.9
    ),
    "average": lambda mdp, p: jaxdp.solve_average(mdp),
    "policy iteration": lambda mdp, p: jaxdp.policy_iteration(mdp, 0.9, init_policy=p),
    "policy": lambda mdp, p: (
        jaxdp.evaluate(mdp, p, 1.0),
        jaxdp.stationary_distribution(mdp, p),
        jaxdp.under_policy(mdp, p).R,
        jaxdp.simulate(jax.random.key(0), mdp, p, horizon=9),
    ),
    "operators": lambda mdp, p: (jaxdp.greedy(mdp, 1.0 * p, 0.9), jaxdp.error_bound(mdp, 1.0 * p, 0.9)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_program_holds_a_table(name):
    def program(x, policy):
        return FUNCTIONS[name](grids.build(grids.saver(4999, x)), policy)

    text = jax.jit(program).trace(0.0, np.zeros(3 * 4999, int)).lower(lowering_platforms=("cpu",)).as_text()
    assert "14997x" in text and "14997x4999" not in text and "4999x3x4999" not in text


def test_tables_that_cannot_fit_are_refused():
    with pytest.raises(ValueError, match=r"7,500,000,000 pairs.* GB"):
        jax.jit(lambda x: jaxdp.solve_soft(grids.build(grids.saver(50_000, x)), 0.9))(0.0)


def by_after_states(n, x=0.0, **keywords):
    """The saver as an operator."""
    _, _, states, _, _ = grids.saver(n)
    after = 3 * np.arange(n) + np.arange(3 * n)[:, None] % 3
    Q = states["income"][1] + x * np.array([[1, -1, 0], [0, 1, -1], [-1, 0, 1]])
    keywords = {"after": after} | keywords
    return jaxdp.OperatorMDP(
        lambda Q, v: (v.reshape(n, 3) @ Q.T).ravel(), Q, grids.tables(grids.saver, n)[1], **keywords
    )


@pytest.mark.parametrize("n", by_default([7, 110], 110))
def test_an_operator_with_states_after_the_decision(x64, n):
    (P, R), mdp = grids.tables(grids.saver, n), by_after_states(n)
    policy, solution = reference.best_policy(P, R, 0.95), jaxdp.solve(mdp, 0.95)
    assert_allclose(solution.q, R + 0.95 * P @ reference.optimum(P, R, 0.95), atol=1e-10)
    assert_allclose(jaxdp.to_dense(jaxdp.under_policy(mdp, solution.policy)).P[:, 0], reference.chain(P, policy))
    shares = reference.limit(reference.chain(P, policy)).mean(0)
    assert_allclose(jaxdp.stationary_distribution(mdp, solution.policy), shares, atol=1e-10)
    chain = jax.make_jaxpr(lambda v: jaxdp.under_policy(mdp, solution.policy).model._expect(v))(solution.value)
    assert chain.out_avals[0].shape == (3 * n, 1)


@pytest.mark.full
def test_the_derivative_of_such_an_operator(x64):
    def exact(x):
        mdp = by_after_states(110, x[0])
        return reference.optimum(np.asarray(jaxdp.to_dense(mdp).P), np.asarray(mdp.R), 0.9)[0]

    slope = jax.grad(lambda x: jaxdp.solve(by_after_states(110, x), 0.9).value[0])(0.01)
    assert_allclose(slope, reference.derivative(exact, np.array([0.01]), 1e-6)[0], rtol=1e-6)


def test_a_wrong_index_after_the_decision_is_named():
    with pytest.raises(ValueError, match=r"after\[0, 0\] is 21, which is no index"):
        by_after_states(7, after=np.full((21, 7), 21))
    with pytest.raises(ValueError, match="pass `after`"):
        by_after_states(7, after=None)
    traced = jax.jit(lambda after: jaxdp.bellman_optimality(by_after_states(7, after=after), jnp.zeros(21), 0.9))
    assert np.isnan(traced(np.full((21, 7), -1))).all()
