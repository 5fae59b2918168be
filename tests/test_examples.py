"""Every example, checked against published figures, closed forms or plain NumPy."""

import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, ndtr

from jaxdp import from_step, problems
from tests import reference
from tests.lotteries import Lotteries, error

ROOT = Path(__file__).parent.parent


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(f"example_{name}", ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(capsys, tmp_path):
    """Runs an example's `main`, and checks what all examples promise. Returns its results and its output."""

    def run(name, plot=False, **arguments):
        picture = tmp_path / f"{name}.png"
        results = example(name).main(**arguments, **({"plot": picture} if plot else {}))
        output = capsys.readouterr().out
        print(output)
        assert f"Device: {jax.devices()[0]}" in output
        assert not jax.config.jax_enable_x64
        if plot:
            pyplot = importlib.import_module("matplotlib.pyplot")
            assert pyplot.imread(picture).std() > 0
            pyplot.close("all")
        return results, output

    return run


def arrays(mdp):
    return np.asarray(mdp.P, float), np.asarray(mdp.R, float)


def policy_value(P, R, policy, gamma):
    states = np.arange(len(P))
    return np.linalg.solve(np.eye(len(P)) - gamma * P[states, policy], R[states, policy])


def optimum(P, R, gamma):
    """Values and policy, by policy iteration."""
    policy = R.argmax(1)
    while True:
        v = policy_value(P, R, policy, gamma)
        q = R + gamma * P @ v
        better = q.max(1) > v + 1e-9
        if not better.any():
            return v, policy
        policy = np.where(better, q.argmax(1), policy)


def forest(fire):
    P, R = np.zeros((10, 2, 10)), np.zeros((10, 2))
    P[:, 0, 0], P[:, 1, 0] = fire, 1
    P[np.arange(10), 0, np.minimum(np.arange(10) + 1, 9)] = 1 - fire
    R[1:, 1], R[-1] = 1, (4, 2)
    return P, R


def test_quickstart(run):
    results, output = run("quickstart", plot=True)
    assert "\n3.3090 8.7893 4.4276 5.3224 1.4922\n" in output
    assert "\n>    ^>v< <    ^>v< <" in output
    # From A the best plan returns to A every five steps.
    assert_allclose(results["sweep"], 10 / (1 - np.asarray(results["gammas"], float) ** 5), rtol=1e-5)
    assert results["visits"] == pytest.approx(1 / (1 - 0.9**5), rel=1e-5)


def test_quickstart_needs_no_extras(tmp_path):
    """In a new process, from another folder. The solves themselves are run by the test above."""
    code = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT)!r}); "
        "sys.modules.update(dict.fromkeys(['matplotlib', 'optax', 'gymnasium', 'pandas', 'quantecon'])); "
        f"runpy.run_path({str(ROOT / 'examples' / 'quickstart.py')!r}, run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code, "--help"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "--plot FILE" in done.stdout, done.stderr


def test_gridworld(run):
    results, _ = run("gridworld", plot=True)
    assert_allclose(results["linear"][:5], [3.309, 8.7893, 4.4276, 5.3224, 1.4922], atol=5e-5, rtol=0)
    for name in ("from_q", "direct", "iterative"):
        assert_allclose(results[name], results["linear"], atol=1e-5 * 8.79, rtol=0)
    assert results["linear"][21] < 0 < results["linear"][13]


@pytest.mark.full  # `test_published.py` has the same figures.
def test_gambler(run):
    results, _ = run("gambler", plot=True)
    r = 0.45 / 0.55
    for method in ("value_iteration", "policy_iteration"):
        for p in (0.4, 0.25):
            assert_allclose(results[p][method][[25, 50, 75]], [p * p, p, p + (1 - p) * p], atol=1e-12, rtol=0)
        assert_allclose(results[0.55][method][:100], (1 - r ** np.arange(100)) / (1 - r**100), atol=1e-10, rtol=0)
    capital = np.arange(1, 100)
    assert_array_equal(np.argwhere(results[0.55]["stakes"]), np.c_[capital, np.ones(99)])
    assert_array_equal(results[0.4]["stakes"], results[0.25]["stakes"])
    assert results[0.4]["stakes"][capital, np.minimum(capital, 100 - capital)].all()
    assert [np.flatnonzero(results[0.4]["stakes"][s]).tolist() for s in (50, 51)] == [[50], [1, 49]]


def test_batched(run):
    results, _ = run("batched")
    expected = {
        "discounts": lambda gamma: optimum(*forest(0.1), float(np.float32(gamma)))[0],
        "policies": lambda policy: policy_value(*forest(0.1), policy, 0.9),
        "models": lambda fire: optimum(*forest(fire), 0.9)[0],
    }
    for name, (batch, solution) in results.items():
        exact = np.array([expected[name](member) for member in batch])
        assert (np.abs(solution.value - exact).max(1) <= 1e-5 * exact.max(1)).all(), name


def test_gradients(run):
    results, _ = run("gradients")
    assert_allclose(results["slopes"], [6.561, 320.76, -58.32], rtol=1e-5)
    P, R = arrays(problems.gridworld())
    best = optimum(P, R, 0.9)[0]
    assert results["values"][0] < 1 and results["values"][-1] == pytest.approx(best.mean(), rel=1e-4)
    assert_allclose(policy_value(P, R, results["policy"].argmax(1), 0.9), best, atol=1e-9)


def test_inventory_resumes_from_its_checkpoint(run, tmp_path):
    arguments = {"life": 2, "lead_time": 2, "checkpoint": tmp_path / "values.npy", "every": 10}
    first, _ = run("inventory", **arguments)
    assert len(first["bounds"]) > 1 and first["bounds"] == sorted(first["bounds"], reverse=True)
    again, _ = run("inventory", **arguments)
    assert len(again["bounds"]) == 1 and again["solution"].iterations <= 2
    for results in (first, again):
        assert results["solution"].converged
        assert results["solution"].value[0] == pytest.approx(-1615.069554, abs=1e-3)


def rust_errors(theta, counts):
    """Outer-product standard errors, by soft policy iteration and central differences."""

    def log_probabilities(theta):
        x, increments = np.arange(90), [theta[2], theta[3], 1 - theta[2] - theta[3]]
        keep = sum(p * np.eye(90)[np.minimum(x + j, 89)] for j, p in enumerate(increments))
        P, R = np.stack([keep, keep[0 * x]]), np.stack([-0.001 * theta[1] * x, np.full(90, -theta[0])])
        log_policy = np.full((2, 90), np.log(0.5))
        for _ in range(20):
            policy = np.exp(log_policy)
            M, reward = (policy[..., None] * P).sum(0), (policy * (R - log_policy)).sum(0)
            v = np.linalg.solve(np.eye(90) - 0.9999 * M, reward)
            q = R + 0.9999 * P @ (v - v[0])
            log_policy = q - logsumexp(q, axis=0)
        return np.r_[log_policy.ravel(), np.log(increments)]

    scores = np.array([log_probabilities(theta + d) - log_probabilities(theta - d) for d in 1e-5 * np.eye(4)])
    return 2e-5 * np.sqrt(np.diag(np.linalg.inv(counts * scores @ scores.T)))


def test_rust_matches_the_published_estimates(run):
    results, _ = run("rust", plot=True)
    assert_allclose(results["theta"][:2], [10.075, 2.293], atol=5e-4, rtol=0)
    assert_allclose(results["theta"][2:], [0.3919, 0.5953], atol=5e-5, rtol=0)
    # The paper's outer product has cross terms that these counts cannot give. Without them 0.639 is 0.6384.
    assert_allclose(results["errors"][:2], [1.582, 0.639], atol=1e-3, rtol=0)
    assert_allclose(results["errors"], rust_errors(results["theta"], example("rust").COUNTS), rtol=1e-5)
    assert_allclose(results["errors"][2:], [0.0075, 0.0075], atol=5e-5, rtol=0)
    assert results["log_likelihood"] == pytest.approx(-3304.155, abs=5e-4)
    assert results["choice"] == pytest.approx(-163.584, abs=5e-4)


def test_rust_likelihood_in_float32_agrees_with_float64():
    rust, theta = example("rust"), np.array([10.075, 2.293, 0.3919, 0.5953])
    single = np.asarray(jax.jit(rust.log_probabilities)(theta))
    with jax.enable_x64(True):
        double = np.asarray(rust.scores(theta)[1])
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    assert rust.COUNTS @ single == pytest.approx(rust.COUNTS @ double, abs=1e-2)


def test_inverse_rl_recovers_the_costs_and_the_behaviour(run):
    results, _ = run("inverse_rl", plot=True)
    irl, world = example("inverse_rl"), results["world"]
    assert_allclose(results["costs"], irl.TRUE_COSTS, rtol=0.05)
    P, live, v = np.asarray(world.P, float), ~np.asarray(world.terminal), np.zeros(world.n_states)
    for _ in range(500):
        q = -(irl.FEATURES @ irl.TRUE_COSTS)[:, None] + irl.GAMMA * P @ v
        v = live * logsumexp(q, axis=1)
    assert_allclose(np.asarray(results["policy"])[live], np.exp(q - v[:, None])[live], atol=0.03)


def test_successor_features_keep_their_guarantee(run):
    results, _ = run("successor_features")
    module, P = example("successor_features"), np.asarray(results["world"].P, float)
    P[np.asarray(results["world"].terminal)] = 0
    shares = []
    for w, policy, floor, optimal in zip(*map(results.get, ("weights", "policies", "floor", "optimal")), strict=True):
        R = np.tensordot(w, module.FEATURES, 1)
        earned, best = policy_value(P, R, policy, module.GAMMA), optimum(P, R, module.GAMMA)[0]
        assert_allclose(optimal, best, atol=2e-4, rtol=0)
        assert (earned >= floor - 2e-4).all()
        shares.append((floor.sum(), best.sum()))
    assert len(shares) == 50 and np.divide(*np.sum(shares, 0)) > 0.95


def test_posterior_sampling_learns_to_swim(run):
    results, _ = run("posterior_sampling")
    P, R = arrays(results["world"])
    best = optimum(P, R, 0.95)[0][0]
    shares = np.array([policy_value(P, R, policy, 0.95)[0] / best for policy in results["policies"]])
    assert shares[:5].mean() < 0.9 and shares[-100:].mean() > 0.99


def test_savings_satisfies_its_bellman_equation(run):
    results, _ = run("savings", plot=True)
    wealth, log_income = np.linspace(0.01, 5, 150), np.linspace(-3, 3, 100) * 0.1 / (1 - 0.9**2) ** 0.5
    borders = np.r_[-np.inf, (log_income[1:] + log_income[:-1]) / 2, np.inf]
    Q = np.diff(ndtr((borders - 0.9 * log_income[:, None]) / 0.1))
    c = np.add.outer(1.01 * wealth, np.exp(log_income))[..., None] - wealth
    R, v, shares = np.where(c > 0, -1 / c, -np.inf), np.zeros((150, 100)), np.full((150, 100), 1 / 15000)
    for _ in range(14):
        policy = (R + 0.98 * Q @ v.T).argmax(2)
        for _ in range(100):
            v = np.take_along_axis(R, policy[..., None], 2)[..., 0] + 0.98 * (v @ Q.T)[policy, np.arange(100)]
    for _ in range(400):
        shares = np.bincount((100 * policy + np.arange(100)).ravel(), shares.ravel(), 15000).reshape(150, 100) @ Q
    assert np.abs(results["solution"].value - v.ravel()).max() <= min(results["solution"].error_bound, 1e-3)
    # In float32, a few near ties go the other way.
    assert_allclose(results["shares"] @ wealth, shares.sum(1) @ wealth, rtol=1e-3)


def test_aiyagari_finds_the_published_rate(run):
    results, output = run("aiyagari")
    # Aiyagari (1994), Table II, for sigma = 0.2, rho = 0.6 and mu = 3. The example's grids cost about a basis point.
    assert results["interest"] == pytest.approx(0.038767, abs=2e-4)
    # Only exact slopes make Newton's method this fast.
    assert abs(results["excess"]) < 1e-8 and output.count("e-0") + output.count("e-1") <= 6


def test_regret_is_what_the_agents_lose_in_the_environment(run):
    pytest.importorskip("gymnax")
    results, _ = run("regret", plot=True)
    # DeepSea pays 1 for going right all the way, which costs 0.01 (Osband and others, 2020).
    assert_allclose([results["optimum"], results["played"]], 0.99, rtol=1e-6)
    for name in ("optimistic", "epsilon-greedy"):
        values, returns = map(np.asarray, results[name])
        assert abs((returns - values).mean()) <= 4 * (returns - values).std() / returns.size**0.5 + 1e-4
    assert_allclose(results["optimistic"][0][:, -1], 0.99, rtol=1e-5)


def test_four_rooms_is_worth_what_is_earned_in_the_environment(run):
    pytest.importorskip("gymnax")
    (value, returns), _ = run("four_rooms")
    assert abs(returns.mean() - value) <= 4 * returns.std() / len(returns) ** 0.5 < 0.01
    rooms = example("four_rooms")

    def slipping(params, state, action):
        return rooms.env.step_env(jax.random.key(0), state, action, params)[1:4]

    with pytest.raises(ValueError, match="n_events"):
        from_step(slipping, rooms.env.default_params, rooms.first, n_actions=4)


def test_life_cycle_recovers_the_preferences(run):
    results, _ = run("life_cycle")
    module, experience = example("life_cycle"), np.arange(40)

    def loss(theta):
        v, total, wage = np.zeros((40, 2)), 0, 1 + 0.1 * experience - 0.0015 * experience**2
        for age in range(39, -1, -1):
            ill, recovers = 0.05 + 0.005 * age, 0.5 - 0.01 * age
            later = theta[2] * module.SURVIVAL[age] * (v @ np.array([[1 - ill, ill], [recovers, 1 - recovers]]).T)
            works = wage[:, None] - theta[0] - theta[1] * np.arange(2) + later[np.minimum(experience + 1, 39)]
            v = np.logaddexp(later, works)
            total -= results["counts"][age].ravel() @ (np.stack([later, works], -1) - v[..., None]).ravel()
        return total

    theta = results["theta"]
    assert results["loss"] * results["counts"].sum() == pytest.approx(loss(theta), rel=1e-12)
    covariance = np.linalg.inv(reference.derivative(lambda x: reference.derivative(loss, x), theta))
    errors = np.sqrt(np.diag(covariance))
    assert (np.abs(covariance @ reference.derivative(loss, theta)) < 0.01 * errors).all()
    assert (np.abs(theta - list(module.TRUTH.values())) < 3 * errors).all() and (errors < 0.02 * theta).all()


def test_interest_rates_agrees_with_value_iteration(run):
    results, _ = run("interest_rates", plot=True)
    beta, Q = (np.asarray(x, float) for x in jax.tree.leaves(results["states"]._axes["beta"]))
    stock, order, demand = np.ogrid[:41, :41, :101]
    prob, left = 0.6 * 0.4 ** demand.ravel(), np.maximum(stock - demand, 0)
    R = np.where(stock + order <= 40, stock - left - 0.2 * order - 0.8 * (order > 0), -1e9) @ prob
    P, v = np.eye(41)[np.minimum(left + order, 40)].mT @ prob, np.zeros((41, 20))
    for _ in range(1200):
        v = (R[..., None] + beta * (P @ (v @ (Q / Q.sum(1, keepdims=True)).T))).max(1)
    assert beta.max() > 1 and np.abs(results["solution"].value - v.ravel()).max() <= results["solution"].error_bound


def test_cliff_risk_moves_inland(run):
    results, _ = run("cliff_risk", plot=True)
    module = example("cliff_risk")
    assert results["inland"] == [2, 3, 4, 5]
    next_state, R = np.zeros((72, 4, 4), int), np.zeros((72, 4, 4))
    for s, a, gust in np.ndindex(R.shape):
        row, column = np.clip(np.add(divmod(s, 12), module.MOVES[a]), 0, [5, 11])
        row += gust * (0 < column < 11)
        next_state[s, a, gust], R[s, a, gust] = (60, -30) if row >= 5 and 0 < column < 11 else (12 * row + column, -1)
    model = Lotteries.of(next_state, np.broadcast_to(np.float32(module.GUSTS), R.shape), R, True, np.arange(72) == 71)
    for alpha, solution in zip(np.float32(module.ALPHAS), results["solutions"], strict=True):
        assert error(solution.value, model.solve(0.98, ("CVaR", alpha))) <= solution.error_bound


def test_budget_agrees_with_the_linear_program(run):
    results, _ = run("budget")
    program = results["program"]
    assert_allclose(results["times"].ravel(), program.x, atol=1e-6)
    assert results["price"] == pytest.approx(-program.ineqlin.marginals[0], rel=1e-6)
    assert (results["policy"].max(1) < 1).sum() == 1
