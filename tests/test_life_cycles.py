"""Models and discounts that change with time, against NumPy in extended precision."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdp
from jaxdp import Status, plan
from tests import grids, lotteries, reference
from tests.lotteries import MEAN, Lotteries, error
from tests.models import KINDS, A, Arrays, S, awkward, build, by_default, dtype_by_default, random_policy
from tests.test_discounts import PAID, mixing

T = 6
SHAPES = [(), (T, 1, 1), (S, 1), (T, S, A), (1, 1, A)]


def ages(seed, dtype):
    """Each has its own transitions, masks and terminal states, with NaN in what it ignores."""
    rng = np.random.default_rng(seed)
    steps = [awkward(seed + t) for t in range(T)]
    return [x._replace(R=np.where(np.isnan(x.R), np.nan, rng.normal(size=(S, A)))).astype(dtype) for x in steps]


def stacked(steps):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


VALUES = list(itertools.product([*KINDS, "grid"], [None, 0.5], SHAPES, [True, False], ["float32", "float64"]))
CHOSEN = [
    ("dense", 0.5, (T, 1, 1), True, "float32"),
    ("sparse", None, (T, S, A), False, "float64"),
    ("event", 0.5, (S, 1), False, "float32"),
    ("operator", None, (), True, "float64"),
    ("grid", None, (1, 1, A), True, "float32"),
]


@pytest.mark.parametrize("case", by_default(VALUES, *CHOSEN), ids=str)
def test_every_bound_holds(case):
    kind, temperature, shape, traced, dtype = case

    def solve(models, gamma, final):
        options = {"final_value": final, "terminal_value": PAID, "temperature": temperature}
        return jaxdp.backward_induction(models, gamma, horizon=T, **options)

    in_one = jax.jit(lambda arrays, *rest: solve(jax.vmap(lambda x: build(kind, x))(arrays), *rest))
    for seed in range(5):
        steps, rng = ages(10 * seed, dtype), np.random.default_rng(seed)
        gamma, final = rng.uniform(0, 1.3 if shape else 1, shape).astype(dtype), rng.normal(size=S).astype(dtype)
        with jax.enable_x64(dtype == "float64"):
            if traced:
                solution = jax.device_get(in_one(stacked(steps), gamma, final))
            else:
                solution = jax.device_get(solve(stacked([build(kind, x) for x in steps]), gamma, final))
            found = np.asarray(solution.q)
        models, gammas = [Lotteries.of(*x) for x in steps], np.broadcast_to(gamma, (T, S, A))
        values, q = lotteries.induction(models, gammas, final, MEAN, temperature, PAID.astype(dtype))
        assert solution.converged
        assert error(solution.value, values) <= solution.error_bound < 3e3 * np.finfo(dtype).eps * abs(values).max()
        assert_allclose(found, q.astype(float), atol=2 * solution.error_bound)
        live = ~stacked(steps).terminal
        expected = q.argmax(-1) if temperature is None else np.exp((q - values[:-1, :, None]) / temperature)
        assert_allclose(solution.policy[live], expected[live].astype(float), atol=1e-5)


SLOPES = list(itertools.product([*KINDS, "grid"], [None, 0.5], [(), (T, 1, 1), (T, S, A)], [None, "Entropic", "CVaR"]))
SLOPES = [case for case in SLOPES if case[0] != "operator" or not case[3]]


@pytest.mark.parametrize(
    "case",
    by_default(SLOPES, ("sparse", 0.5, (T, 1, 1), None), ("dense", None, (), None), ("event", 0.5, (T, S, A), "CVaR")),
    ids=str,
)
@dtype_by_default("float64")
def test_derivatives(case, dtype):
    """First and second, in everything at once. With a scalar discount nothing ends, so the values have an offset."""
    (kind, temperature, shape, risk), rng = case, np.random.default_rng(0)
    base = stacked([mixing(t)._replace(terminal=(np.arange(S) == t) & bool(shape)) for t in range(T)])
    mask = (rng.random((T, S, A)) < 0.7) | (np.arange(A) < 2)
    tilt, gammas, final = rng.random(base.prob.shape), rng.uniform(0.7, 0.9, shape), 5 + rng.random(S)

    def at(x, xp):
        prob = base.prob * (1 + x[1] * tilt)
        prob = xp.where(mask[..., None], prob / prob.sum(-1, keepdims=True), np.nan)
        arrays = base._replace(prob=prob, R=base.R + x[0] * tilt[..., 0], mask=mask)
        return arrays, gammas + x[2], final * (1 + x[3]), PAID * (1 + x[3]), temperature and temperature + x[4]

    def ours(x):
        arrays, gamma, final, paid, warmth = at(x, jnp)
        options = {"final_value": final, "terminal_value": paid, "temperature": warmth}
        options["risk"] = risk and getattr(jaxdp.risk, risk)(0.6 + x[5])
        solution = jaxdp.backward_induction(jax.vmap(lambda x: build(kind, x))(arrays), gamma, horizon=T, **options)
        shares = 0 if warmth is None else solution.log_policy[1, 3, 0] + solution.policy[2, 4, 1]
        return solution.value.sum() + solution.q[0, 2, 1] + shares

    def exact(x):
        arrays, gamma, final, paid, warmth = at(x, np)
        models = [Lotteries.of(*step) for step in zip(*arrays, strict=True)]
        measure = (risk, 0.6 + x[5]) if risk else MEAN
        v, q = lotteries.induction(models, np.broadcast_to(gamma, (T, S, A)), final, measure, warmth, paid)
        shares = 0 if warmth is None else (q[1, 3, 0] - v[1, 3]) / warmth + np.exp((q[2, 4, 1] - v[2, 4]) / warmth)
        return v.sum() + q[0, 2, 1] + shares

    x, along = np.zeros(6), np.linspace(1, 0.2, 6)
    slope, curvature = jax.jit(lambda x: jax.jvp(jax.grad(ours), (x,), (along.astype(dtype),)))(x.astype(dtype))
    expected, single = reference.derivative(exact, x, 1e-6).astype(float), dtype == np.float32
    assert_allclose(slope, expected, atol=(1e-5 if single else 1e-10) * np.abs(expected).max())
    second = reference.derivative(lambda t: reference.derivative(exact, t * along, 2e-6), np.zeros(1), 2e-6)[:, 0]
    assert_allclose(curvature, second.astype(float), atol=1e-4 * np.abs(second).max())


@pytest.mark.parametrize("name", by_default(["Entropic", "CVaR", "L1Ball"], "Entropic"))
@dtype_by_default("float32")
def test_risk_with_rewards_by_outcome_or_by_time(name, dtype):
    arrays, rng = mixing(0).astype(dtype), np.random.default_rng(0)
    paid, rewards = rng.normal(size=arrays.prob.shape).astype(dtype), rng.normal(size=(T, S, A)).astype(dtype)
    mdp, risk = jaxdp.SparseMDP(*arrays[:2], paid), getattr(jaxdp.risk, name)(0.5)
    for given in (None, rewards):
        solution = jaxdp.backward_induction(mdp, 0.75, horizon=T, rewards=given, risk=risk)
        models = [Lotteries.of(*arrays[:2], R) for R in ([paid] * T if given is None else given)]
        values = lotteries.induction(models, [0.75] * T, np.zeros(S), (name, 0.5))[0]
        assert error(solution.value, values) <= solution.error_bound < 1e-3


@pytest.mark.parametrize("case", by_default(list(itertools.product(KINDS, SHAPES)), ("sparse", (T, S, A))), ids=str)
def test_visits_by_time_are_the_slope_of_the_value(case, dtype):
    (kind, shape), steps = case, ages(0, dtype)
    gamma, start = np.random.default_rng(0).uniform(0, 1.3 if shape else 1, shape), np.full(S, 1 / S)
    models, policies = stacked([build(kind, x) for x in steps]), np.array([random_policy(x, 1) for x in steps])
    exact = lotteries.visits([Lotteries.of(*x) for x in steps], np.broadcast_to(gamma, (T, S, A)), policies, start)
    visits = jax.jit(lambda *given: jaxdp.occupancy(*given, start=start, horizon=T, by_time=True))
    close = {"atol": 10 * np.finfo(dtype).eps}
    assert_allclose(visits(models, policies, gamma), exact, **close)
    assert_allclose(jaxdp.occupancy(models, policies, gamma, start=start, horizon=T), exact.sum(0), **close)

    def first(rewards):
        solution = jaxdp.backward_induction(models, gamma, horizon=T, rewards=rewards, temperature=1.0)
        return solution.value[0] @ start.astype(dtype), solution.policy

    slope, policies = jax.grad(first, has_aux=True)(np.nan_to_num(stacked(steps).R))
    assert_allclose(slope, visits(models, policies, gamma), **close)


@pytest.mark.parametrize("kind", by_default(["dense", "sparse", "event", "grid"], "event"))
def test_simulated_visits_match(kind):
    steps, n = ages(0, np.float32), 20_000
    models, policies = stacked([build(kind, x) for x in steps]), np.array([random_policy(x, 1) for x in steps])
    start, (_, _, R, _, terminal) = np.full(S, 1 / S), stacked(steps)
    sample = jax.vmap(lambda key: jaxdp.simulate(key, models, policies, horizon=T, start=start))
    states, actions, rewards, done = jax.device_get(sample(jax.random.split(jax.random.key(0), n)))
    # A state that was terminal once stays so, even if a later model does not say so.
    ended = np.logical_or.accumulate(terminal[[*range(T), T - 1], states], axis=1)
    assert (done == ended[:, 1:]).all() and (np.diff(states)[ended[:, :-1]] == 0).all()
    pairs, counts = (np.broadcast_to(np.arange(T), actions.shape), states[:, :-1], actions), np.zeros((T, S, A))
    np.add.at(counts, pairs, ~ended[:, :-1])
    assert_allclose(
        counts / n, lotteries.visits([Lotteries.of(*x) for x in steps], [1] * T, policies, start), atol=0.012
    )
    assert (rewards == np.where(ended[:, :-1], 0, R[pairs])).all()


@pytest.mark.parametrize("spared", by_default([False, True], True))
def test_stacked_grids_with_many_actions(spared, x64, monkeypatch):
    """Wages, grids and income processes change with age. A large model is searched, and keeps no tables."""
    if spared:
        monkeypatch.setattr(plan, "TABLE_PAIRS", 1000)
    n, shifts = 111 + spared, [0, 0.02, 0.05]
    models = stacked([grids.build(grids.saver(n, x)) for x in shifts])
    tables, survival = [grids.tables(grids.saver, n, x) for x in shifts], np.random.default_rng(0).random((3, 3 * n, n))

    def exact(scale):
        v = np.zeros(3 * n)
        for (P, R), gamma in zip(tables[::-1], survival[::-1], strict=True):
            v = (R + scale[0] * gamma * (P @ v)).max(1)
        return v

    def total(scale):
        solution = jaxdp.backward_induction(models, scale * survival, horizon=3)
        return solution.value[0].mean(), solution

    slope, solution = jax.grad(total, has_aux=True)(1.0)
    assert np.abs(solution.value[0] - exact([1])).max() <= solution.error_bound < 1e-11
    assert_allclose(slope, reference.derivative(exact, np.ones(1), 1e-7).mean(), rtol=1e-6)
    visits = jaxdp.occupancy(models, solution.policy, survival, horizon=3, by_time=True)
    assert_allclose((visits * np.nan_to_num([R for _, R in tables], neginf=0)).sum(), exact([1]).mean(), rtol=1e-12)


def test_a_discount_that_only_sometimes_exceeds_one_keeps_its_bound_over_many_steps():
    swap = jaxdp.MDP([[[0, 1]], [[1, 0]]], [[1], [1]])
    solution = jaxdp.backward_induction(swap, [[1.5], [0.5]], horizon=1000)
    assert np.abs(solution.value[0] - np.array([10, 6])).max() <= solution.error_bound < 1e-3
    with pytest.raises(jaxdp.SolveError, match="values overflow"):
        jaxdp.backward_induction(swap, [[1.5], [1.5]], horizon=1000)
    with pytest.raises(jaxdp.SolveError, match="visits overflow"):
        jaxdp.occupancy(swap, [0, 0], [[1.5]], horizon=1000)


def test_a_bad_step_is_named_and_spoils_only_its_own_member():
    steps = [mixing(t).astype(np.float32) for t in range(T)]
    good, policy = stacked(steps), np.zeros(S, int)
    bad = good._replace(prob=np.where(np.arange(T)[:, None, None, None] == 2, 2 * good.prob - 1 / 3, good.prob))
    for kind in ("dense", "sparse"):
        models = jax.vmap(lambda x, kind=kind: build(kind, x))(bad)
        with pytest.raises(ValueError, match=r"At step 2: P\[.*not negative"):
            jaxdp.backward_induction(models, horizon=T)
    with pytest.raises(ValueError, match="At step 2"):
        jaxdp.occupancy(models, policy, 1, horizon=T)

    def first(shared, arrays):
        models = jax.vmap(lambda x: build("sparse", x._replace(R=shared * x.R)))(arrays)
        solution = jaxdp.backward_induction(models, shared * np.ones((T, 1, 1)), horizon=T, temperature=shared)
        return solution.value[0, 0], solution.status

    values, pullback, status = jax.vjp(lambda x: jax.vmap(first, (None, 0))(x, stacked([good, bad])), 1.0, has_aux=True)
    assert status.tolist() == [Status.CONVERGED, Status.INVALID] and np.isnan(values[1])
    assert np.isfinite(pullback(jnp.array([1.0, 0]))[0]) and np.isnan(pullback(jnp.array([0, 1.0]))[0])


def test_bad_calls_are_refused():
    steps = [
        Arrays(*mixing(t).astype(np.float32)[:3], np.arange(A) != np.full((S, 1), t), np.zeros(S, bool))
        for t in range(T)
    ]
    models, key = stacked([build("dense", x) for x in steps]), jax.random.key(0)
    for call, message in [
        (lambda: jaxdp.backward_induction(models, horizon=T + 1), "stack of 6 models, but the horizon is 7"),
        (lambda: jaxdp.backward_induction(models, np.ones(T), horizon=T), r"by time gamma\[:, None, None\]"),
        (lambda: jaxdp.backward_induction(models, np.ones((T, 1)), horizon=T), r"By time, use \[T, 1, 1\]"),
        (
            lambda: jaxdp.backward_induction(models, 3 - np.arange(T)[:, None, None], horizon=T),
            r"gamma\[4, 0, 0\] is -1",
        ),
        (lambda: jaxdp.simulate(key, models, np.full(S, 3), horizon=T), r"At step 3: policy\[0\] uses action 3"),
        (lambda: jaxdp.solve(models, 0.9), "stack of models.*backward_induction"),
        (lambda: models.replace(start=0), "stack of models.*vmap"),
        (lambda: jaxdp.occupancy(build("dense", steps[0]), np.ones(S, int), 0.9, by_time=True), "needs a horizon"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_one_bad_reward_among_many_is_found_though_only_values_are_read(temperature):
    R = np.ones((2, 3000, 20), np.float32)
    R[1, 77, 13] = np.nan
    stay = jaxdp.SparseMDP(np.zeros((3000, 20, 1), np.int32), np.ones((3000, 20, 1), np.float32), R[0])
    values = jax.jit(lambda R: jaxdp.backward_induction(stay, horizon=2, rewards=R, temperature=temperature).value)
    assert np.isnan(values(R)).all()


def test_a_list_of_models_whose_bands_differ():
    n, rng = 300, np.random.default_rng(0)
    moves = [(np.arange(n)[:, None, None] + rng.integers(reach, size=(n, 2, 2))).clip(0, n - 1) for reach in (2, 30, n)]
    tables = [(next_state, np.full((n, 2, 2), 0.5), rng.random((n, 2), np.float32)) for next_state in moves]
    models = [jaxdp.SparseMDP(*table) for table in tables]
    models[1] = models[1].replace(start=0, mask=np.ones((n, 2), bool))
    solution = jaxdp.backward_induction(models, horizon=3)
    values = lotteries.induction([Lotteries.of(*table) for table in tables], [1] * 3, np.zeros(n))[0]
    assert error(solution.value, values) <= solution.error_bound
    with pytest.raises(ValueError, match=r"step 1, MDP.*is not laid out as the first"):
        jaxdp.backward_induction([models[0], jaxdp.to_dense(models[1])], horizon=2)
    with pytest.raises(ValueError, match="only one has rewards by outcome"):
        jaxdp.backward_induction([models[0], models[0].replace(R=np.ones((n, 2, 2)))], horizon=2)


@pytest.mark.parametrize("case", [(5, None, True), (5, 0.7, True), (4, 0.7, False)], ids=["hard", "soft", "soft again"])
def test_derivatives_beside_states_that_are_ruled_out(case, x64, monkeypatch):
    """-inf is the limit of a large penalty. Each case has its own program, since the last keeps no policies."""
    horizon, temperature, keeps = case
    if not keeps:
        monkeypatch.setattr(plan, "TABLE_PAIRS", 1)
    arrays = mixing(5)._replace(terminal=np.zeros(S, bool))
    arrays.next_state[1] = 0  # State 1 cannot avoid state 0.
    mdp, final = build("sparse", arrays), np.arange(S) == 0

    def exact(x):
        models = [Lotteries.of(*arrays._replace(R=x[0] * arrays.R))] * horizon
        return lotteries.induction(models, [x[1]] * horizon, -1e9 * final, MEAN, temperature)[0]

    def ours(x):
        options = {"final_value": np.where(final, -np.inf, 0), "temperature": temperature}
        return jaxdp.backward_induction(mdp.replace(R=x[0] * arrays.R), x[1], horizon=horizon, **options).value

    x = np.array([1, 0.9])
    dead = exact(x) < -1e3
    assert (np.isinf(ours(x)) == dead).all() and dead[-2, 1] and not dead[0].all()
    assert_allclose(
        jax.jacrev(ours)(x), np.where(dead[..., None], 0, reference.derivative(exact, x).astype(float)), atol=1e-7
    )
