"""Values of -inf, and terminal states that are worth something, in every function that meets them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import Status
from tests import reference
from tests.models import KINDS, S, awkward, build, by_default, padded
from tests.test_cycles import solved

# State 0 exits for -3, or pays 1 and risks the pit, which is state 1.
RISKY = [[(-3, {2: 1}), (-1, {1: 0.5, 2: 0.5})], [(-1, {1: 1})], None]


def trap(*rewards):
    """State 0 can exit, or enter a cycle of these rewards that has no way out."""
    cycle = [[(r, {2 + (k + 1) % len(rewards): 1})] for k, r in enumerate(rewards)]
    return [[(-3, {1: 1}), (0, {2: 1})], None, *cycle]


@pytest.mark.parametrize(("kind", "solver"), [(kind, "solve") for kind in KINDS] + [("sparse", "auto")])
def test_a_pit_is_avoided(kind, solver, dtype):
    assert_array_equal(solved(kind, RISKY, dtype, solver).value[:3], [-3, -np.inf, 0])
    unreached = solved(kind, [RISKY[0][:1], *RISKY[1:]], dtype, solver)
    assert unreached.converged and unreached.error_bound < 1e-4
    assert_array_equal(unreached.q[:2, 0], [-3, -np.inf])
    for rewards in ((1, -2), (5, 0, -5.01), (1e-9, -1e-8)):
        assert_array_equal(solved(kind, trap(*rewards), dtype, solver).value[:4], [-3, 0, -np.inf, -np.inf])
    for rewards in ((2, -1), (1, -1), (0.1, 0.2, -0.3), (1e-9, 0)):
        assert solved(kind, trap(*rewards), dtype, solver).status == Status.UNBOUNDED, rewards
    rarely = [[(-1, {1: 1e-30 if kind == "dense" else 1e-40, 2: 1})], *RISKY[1:], [(-1, {2: 1})]]
    assert_array_equal(solved(kind, rarely, dtype, solver).value[:4], [-np.inf, -np.inf, 0, -1])


def test_what_a_user_does_next_with_a_dead_end():
    mdp = build("dense", padded(RISKY).astype(np.float32), start=0)
    solution = jaxdp.solve(mdp, 1)
    assert jaxdp.start_value(mdp, solution.value) == -3
    assert_array_equal(jaxdp.start_value(mdp, np.stack([solution.value] * 2), start=1), [-np.inf] * 2)
    assert_array_equal(jaxdp.action_values(mdp, solution.value, 1), solution.q)
    assert_array_equal(jaxdp.bellman_optimality(mdp, solution.value, 1), solution.value)
    assert_array_equal(jaxdp.greedy(mdp, solution.value, 1), solution.policy)
    assert jaxdp.bellman_expectation(mdp, jaxdp.uniform_policy(mdp), solution.value, 1)[0] == -np.inf
    assert jaxdp.solve(mdp, 1, init=solution.value).iterations <= 2


@pytest.mark.full
def test_error_bound_and_a_first_policy_with_a_dead_end():
    mdp = build("dense", padded(RISKY).astype(np.float32))
    value = jaxdp.policy_iteration(mdp, 1, init_policy=np.eye(S, dtype=int)[0]).value
    assert_array_equal(value[:2], [-3, -np.inf])
    assert jaxdp.error_bound(mdp, value, 1) < 1e-4
    assert jaxdp.error_bound(mdp, jnp.nan_to_num(value, neginf=-5), 1) == np.inf


@pytest.mark.parametrize("soft", by_default([False, True], True))
def test_a_dead_end_has_no_derivative_and_spoils_none(soft):
    arrays = padded([[(-1, {0: 0.5, 2: 0.5}), *RISKY[0]], [(-1, {1: 1})] * 2, None]).astype(np.float32)

    def total(R):
        mdp = build("sparse", arrays._replace(R=R))
        value = (jaxdp.solve_soft if soft else jaxdp.solve)(mdp, 1.0).value[:2]
        return value.sum(), value

    R = np.nan_to_num(arrays.R)
    slope, value = jax.jit(jax.grad(total, has_aux=True))(R)
    v = 0
    for _ in range(100):
        v = np.logaddexp(-1 + v / 2, -3) if soft else -2
    stays = np.exp(-1 - v / 2)
    assert_allclose(value, [v, -np.inf], rtol=1e-6)
    assert_allclose(slope[:2], np.array([[stays, 1 - stays, 0, 0], [0] * 4]) / (1 - stays / 2), atol=1e-6)


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([[(0, {1: 1})], [(1, {1: 1}), (0, {2: 1})], None], "from state 1 a cycle earns without limit"),
        ([[(0, {3: 1})], [(2, {2: 1}), (0, {3: 1})], [(-1, {1: 1})], None], "from state [12] a cycle earns"),
        (trap(1, -1), "from state 2 the episode can go on for ever without losing"),
        ([[(-1, {1: 0.5, 2: 0.5})], *RISKY[1:]], r"no value is finite: from state 0.*or solve_reach gives"),
        ([[(-1, {0: 1})]], "mark where episodes end"),
        ([[(-1, {2: 1})], [(-1, {1: 1, 2: 1e-30})], None], "from state 1, episodes can last too long for float32"),
    ],
)
def test_a_failure_names_a_state_and_one_cause(states, message):
    with pytest.raises(jaxdp.SolveError, match=message):
        jaxdp.solve(build("dense", padded(states).astype(np.float32), start=0), 1)


def with_worth(seed):
    """A model with terminal states and their values, and the reference's arrays, in which they pay for ever."""
    arrays = awkward(seed)
    if not arrays.terminal.any():
        return with_worth(seed + 100)
    arrays = arrays._replace(R=arrays.R / (np.nanmax(np.abs(arrays.R)) or 1))
    worth = np.where(arrays.terminal, np.random.default_rng(seed).normal(size=S) * 5, np.nan)
    P = np.where(arrays.terminal[:, None, None], np.eye(S)[:, None], np.nan_to_num(arrays.dense()))
    return arrays, worth, P, np.where(arrays.mask, arrays.R, -np.inf)


@pytest.mark.parametrize("kind", by_default([*KINDS, "grid"], "event"))
def test_terminal_values_with_a_discount(kind, x64):
    @jax.jit
    def run(arrays, worth):
        def mean(worth):
            solution = jaxdp.solve(mdp, 0.9, terminal_value=worth, history=1)
            return solution.value.mean(), solution

        mdp = build(kind, arrays)
        slope, solution = jax.grad(mean, has_aux=True)(worth)
        q = jaxdp.action_values(mdp, jnp.where(arrays.terminal, 99, solution.value), 0.9, terminal_value=worth)
        return slope, solution, q, jaxdp.backward_induction(mdp, 0.9, horizon=300, terminal_value=worth).value[0]

    for seed in range(10):
        arrays, worth, P, R = with_worth(seed)
        R = np.where(arrays.terminal[:, None], 0.1 * worth[:, None], R)
        slope, solution, q, by_induction = run(arrays, worth)
        exact = reference.optimum(P, R, 0.9)
        assert np.abs(solution.value - exact).max() <= solution.error_bound + 1e-14 < 1e-10
        assert_allclose(by_induction, exact, atol=1e-11)
        assert_allclose([q, solution.q], [R + 0.9 * P @ exact] * 2, atol=1e-11)
        assert_array_equal(solution.history.value[0][arrays.terminal], worth[arrays.terminal])
        visits = reference.occupancy(P, np.eye(4)[solution.policy], 0.9, np.full(S, 1 / S)).sum(1)
        assert_allclose(slope, 0.1 * visits * arrays.terminal, atol=1e-11)


def test_bad_terminal_values():
    forest = jaxdp.problems.forest()
    with pytest.raises(ValueError, match="marks none"):
        jaxdp.solve(forest, 0.9, terminal_value=[0, 0, 1])
    ending = forest.replace(terminal=[False, False, True])
    with pytest.raises(ValueError, match=r"terminal_value\[2\] is -inf"):
        jaxdp.solve(ending, 0.9, terminal_value=[0, 0, -np.inf])
    backup = jax.jit(lambda worth: jaxdp.bellman_optimality(ending, [0, 0, 0], 0.9, terminal_value=worth))
    assert np.isnan(backup(np.array([0, 0, np.nan]))).all()


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_a_final_value_can_rule_states_out(temperature):
    """One must be in state 2 at the end. Dashing there may fail, and state 3 never gets there."""
    walk = [
        [(1, {0: 1}), (-1, {1: 1}), (9, {2: 0.5, 0: 0.5})],
        [(-1, {2: 1}), (0, {3: 1})],
        [(0, {2: 1})],
        [(5, {3: 1})],
    ]
    arrays = padded(walk, (4, 3, 2)).astype(np.float32)
    final = np.float32([-np.inf, -np.inf, 7, -np.inf])

    def first(R):
        solution = jaxdp.backward_induction(
            build("sparse", arrays._replace(R=R)), horizon=3, final_value=final, temperature=temperature
        )
        return solution.value[0, 0], solution

    slope, solution = jax.jit(jax.grad(first, has_aux=True))(np.nan_to_num(arrays.R))
    R = np.where(arrays.mask, arrays.R, -np.inf)
    with_penalty = reference.induction(
        np.nan_to_num(arrays.dense()), [R] * 3, 1, np.maximum(final, -1e9, dtype=float), temperature
    )
    assert_allclose(solution.value, np.where(with_penalty < -1e6, -np.inf, with_penalty), rtol=1e-6)
    assert solution.error_bound < 1e-3
    assert not np.isnan(solution.q).any()
    assert_allclose(slope.sum(), 3, rtol=1e-6)  # One reward for each step.
