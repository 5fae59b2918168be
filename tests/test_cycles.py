"""At a discount of 1: cycles that earn rarely or little, shaped rewards, and chances near the dtype's limit."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests.exact import distance
from tests.models import KINDS, awkward, build, by_default, padded, random_policy
from tests.test_solver_table import program


def solved(kind, states, dtype, solver="solve"):
    arrays = padded(states).astype(dtype)
    return program(kind, solver)(arrays, np.eye(4, dtype=dtype)[[0] * 9], 1)


def waiting(pay, chance, toll, prize, end=None):
    """State 0 pays and goes to state 1, which waits to return, at a toll. Either can take the prize and end."""
    leave = (prize, {2: 1})
    return [[(pay, {1: 1}), leave], [(0, {1: 1 - chance, 3: chance}), leave], end, [(-toll, {0: 1}), leave]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cycle_that_earns_is_found(kind, dtype):
    for end in (None, [(0, {2: 1})]):
        for prize in (0, 1000, 1e9):
            for pay in (1, 1e-6):
                for chance in (1, 1e-3, 1e-9, 1e-30):
                    assert solved(kind, waiting(pay, chance, 0, prize, end), dtype).status == Status.UNBOUNDED
        for prize in (0, 1000, 1e5):
            for pay, toll in [(1, 0.5), (1, 0.9999), (1e-4, 5e-5)]:
                for chance in (1, 1e-3):
                    status = solved(kind, waiting(pay, chance, toll, prize, end), dtype).status
                    assert status == Status.UNBOUNDED, (end, prize, pay, toll, chance)
                for chance in (1e-9, 1e-20):
                    status = solved(kind, waiting(pay, chance, toll, prize, end), dtype).status
                    assert status in (Status.UNBOUNDED, Status.PRECISION), (end, prize, pay, toll, chance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cycle_that_earns_nothing_solves(kind, dtype):
    for chance in (1, 2**-10):
        for toll in (1, 2):
            solution = solved(kind, waiting(1, chance, toll, 1000), dtype)
            assert solution.converged
            assert distance(solution.value[:4], [1001, 1000, 0, 1000]) <= solution.error_bound


@pytest.mark.parametrize("kind", KINDS)
def test_shaped_rewards_solve(kind, dtype):
    """A potential shifts the values by itself (Ng, Harada and Russell, 1999). Every cycle here gains 0."""
    converged = 0
    for seed in range(60):
        rng, arrays = np.random.default_rng(seed), awkward(seed)
        terminal = np.arange(9) == 8
        next_state, prob = arrays.next_state.copy(), np.nan_to_num(arrays.prob, nan=1 / 3)
        next_state[:, 0] = 8
        potential = np.where(terminal, 0, rng.normal(size=9) * 10.0 ** rng.integers(-3, 4))
        prize = 3 * np.abs(potential).max()
        R = (prob * potential[next_state]).sum(-1) - potential[:, None] + prize * (prob * (next_state == 8)).sum(-1)
        shaped = arrays._replace(next_state=next_state, prob=prob, R=R, mask=np.ones((9, 4), bool), terminal=terminal)
        solution = program(kind, "solve")(shaped.astype(dtype), random_policy(shaped.astype(dtype), 0), 1)
        # Every action ties, so rare moves can make episodes too long for float32 to bound.
        assert solution.converged or (dtype == np.float32 and solution.status == Status.PRECISION), seed
        converged += solution.converged
        np.testing.assert_allclose(solution.value[:8], (prize - potential)[:8], rtol=200 * np.finfo(dtype).eps)
    assert converged >= 54


@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        pytest.param(kind, solver, marks=[] if solver == "solve" or kind == "sparse" else [pytest.mark.full])
        for kind in KINDS[1:]
        for solver in ("solve", "auto")
    ],
)
def test_a_way_out_however_unlikely_is_right_or_refused(kind, solver, dtype):
    tiny = float(np.finfo(dtype).tiny)
    for chance in (1e-3, 1e-10, 1e-14, 1e-20, 1e-35, 10 * tiny, tiny / 100):
        stay = 1 - 4 * chance
        for states in (
            [[(chance, {0: stay, 1: chance, 2: 3 * chance})], None, None],
            [[(0, {0: stay, 1: chance, 2: 3 * chance})], [(1, {2: 1})], None],
            [[(0, {3: stay, 1: chance, 2: 3 * chance})], [(1, {2: 1})], [(0, {2: 1})], [(0, {0: 1})]],
            [[(0, {0: stay, 1: chance, 2: 3 * chance})], [(1, {2: 1}), (0, {1: 1})], [(0, {2: 1})]],
        ):
            solution = solved(kind, states, dtype, solver)
            assert solution.status in (Status.CONVERGED, Status.PRECISION), (chance, states)
            assert abs(solution.value[0] - 0.25) <= solution.error_bound + 1e-7, (chance, states)
            assert solution.converged or chance < 1e-3


def test_rare_moves_that_change_nothing_are_no_obstacle(dtype):
    """Waiting risks a fall to a state that pays nothing, or soon reaches one where it no longer ties."""
    sell, ruin = (1, {1: 1}), [(0, {2: 1})]
    for chance in (1e-11, 1e-30):
        for states in (
            [[sell, (0, {0: 1 - chance, 2: chance})], None, ruin],
            [[(0, {0: 0.5, 3: 0.5, 2: chance}), sell], None, ruin, [(0, {0: 0.5, 2: 0.5}), sell]],
        ):
            solution = solved("sparse", states, dtype)
            assert solution.converged, (chance, states)
            assert solution.value[0] == pytest.approx(1)


@pytest.mark.parametrize("kind", by_default(["dense", "sparse", "event"], "sparse"))
def test_a_payment_that_underflows_is_not_nothing(kind):
    prob, paid = np.float32([[[1, 1e-40, 3e-40]]] * 3), np.float32([[[0, 1, 0]]] * 3)
    terminal = [False, True, True]
    if kind == "event":
        sizes = {"n_states": 3, "n_actions": 1, "n_events": 3}
        mdp = jaxdp.EventMDP(lambda p, s, a, e: (e, p[e], 1.0 * (e == 1)), prob[0, 0], **sizes, terminal=terminal)
    else:
        mdp = jaxdp.MDP(prob, paid, terminal=terminal)
        mdp = mdp if kind == "dense" else jaxdp.to_sparse(mdp)
    with pytest.raises(jaxdp.SolveError, match="PRECISION"):
        jaxdp.solve(mdp, 1)


def test_visits_with_a_subnormal_way_out_are_refused():
    run = jax.jit(
        lambda mdp: (jaxdp.stationary_distribution(mdp, [0] * 9, start=0), jaxdp.occupancy(mdp, [0] * 9, 1, start=0))
    )

    def visits(states):
        return run(build("sparse", padded(states).astype(np.float32)))

    assert np.isnan(np.c_[visits([[(0, {0: 1, 1: 1e-40})], [(0, {1: 1})]])]).all()
    # Such tails are ordinary where they change nothing.
    shares, _ = visits([[(0, {0: 0.5, 1: 0.5, 2: 1e-40})], [(0, {2: 1})], [(0, {0: 1})], [(0, {3: 1})]])
    np.testing.assert_allclose(shares[:4], [0.5, 0.25, 0.25, 0], rtol=1e-6)
