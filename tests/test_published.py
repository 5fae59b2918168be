"""Published results, each in float64 to its printed precision, and in float32 at default settings.

Figures from books were taken from public transcriptions, and confirmed by an independent float64 computation.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdp
from jaxdp import problems


class Solved:
    """One problem solved in both precisions. The float32 answer must lie within its own bound."""

    def __init__(self, build, solver, field="value"):
        with jax.enable_x64(False):
            self.single_model = build()
            self.single = jax.device_get(solver(self.single_model))
        with jax.enable_x64(True):
            self.double_model = build()
            self.double = jax.device_get(solver(self.double_model))
            # A bound refers to the stored arrays, so its reference is the rounded model, solved in float64.
            widened = jax.tree.map(lambda x: np.asarray(x, float) if x.dtype == np.float32 else x, self.single_model)
            rounded = jax.device_get(solver(widened.replace()))
        self.field = field
        single, double = getattr(self.single, field), getattr(self.double, field)
        assert (single.dtype, double.dtype) == (np.float32, np.float64)
        assert self.single.converged and self.double.converged
        assert_within(single, getattr(rounded, field), self.single.error_bound + rounded.error_bound)
        self.float32_error = 1e-5 * np.abs(double).max()
        assert_within(single, double, self.float32_error)

    def has(self, expected, tolerance, at=None):
        """Compares values: by default the first states, since any others are padding."""
        at = slice(np.size(expected)) if at is None else at
        for solution, slack in ((self.double, 0), (self.single, self.float32_error)):
            assert_within(getattr(solution, self.field)[at], expected, tolerance + slack)

    def chooses(self, expected, at=None):
        for solution in (self.double, self.single):
            assert_array_equal(solution.policy[slice(len(expected)) if at is None else at], expected)


def assert_within(actual, expected, tolerance):
    assert np.size(actual) == np.size(expected)
    assert np.abs(np.ravel(actual).astype(float) - np.ravel(expected)).max() <= tolerance


def padded(mdp, n_states=101, n_actions=51):
    """The same problem at a common size, so that models share a compiled solver.

    The added actions are unavailable, and the added states are copies of state 0 that are never entered.
    """
    S, A = mdp.n_states, mdp.n_actions
    copied = np.r_[:S, np.zeros(n_states - S, int)]
    mask = np.ones((S, A), bool) if mdp.mask is None else mdp.mask
    if isinstance(mdp, jaxdp.SparseMDP):
        P = np.einsum("sak,sakt->sat", mdp.prob, np.eye(S, dtype=mdp.dtype)[np.asarray(mdp.next_state)])
    else:
        P = np.asarray(mdp.P)
    return jaxdp.MDP(
        np.pad(P[copied], [(0, 0), (0, n_actions - A), (0, n_states - S)]),
        np.pad(np.asarray(mdp.R)[copied], [(0, 0), (0, n_actions - A)]),
        mask=np.pad(np.asarray(mask)[copied], [(0, 0), (0, n_actions - A)]),
        terminal=None if mdp.terminal is None else np.asarray(mdp.terminal)[copied],
    )


def optimum(build, gamma):
    return Solved(lambda: padded(build()), lambda mdp: jaxdp.solve(mdp, gamma))


def uniform(build, gamma):
    return Solved(build, lambda mdp: jaxdp.evaluate(mdp, np.full((mdp.n_states, 4), 0.25), gamma))


def test_gridworld_under_the_uniform_policy():
    """Sutton and Barto, Reinforcement Learning, 2nd edition, Figure 3.2."""
    solved = uniform(problems.gridworld, 0.9)
    printed = [
        [3.3, 8.8, 4.4, 5.3, 1.5],
        [1.5, 3.0, 2.3, 1.9, 0.5],
        [0.1, 0.7, 0.7, 0.4, -0.4],
        [-1.0, -0.4, -0.4, -0.6, -1.2],
        [-1.9, -1.3, -1.2, -1.4, -2.0],
    ]
    solved.has(printed, 0.05)
    four_decimals = [
        [3.309, 8.7893, 4.4276, 5.3224, 1.4922],
        [1.5216, 2.9923, 2.2501, 1.9076, 0.5474],
        [0.0508, 0.7382, 0.6731, 0.3582, -0.4031],
        [-0.9736, -0.4355, -0.3549, -0.5856, -1.1831],
        [-1.8577, -1.3452, -1.2293, -1.4229, -1.9752],
    ]
    solved.has(four_decimals, 5e-5)


def test_gridworld_optimum():
    """Sutton and Barto, Figure 3.5."""
    solved = optimum(problems.gridworld, 0.9)
    printed = [
        [22.0, 24.4, 22.0, 19.4, 17.5],
        [19.8, 22.0, 19.8, 17.8, 16.0],
        [17.8, 19.8, 17.8, 16.0, 14.4],
        [16.0, 17.8, 16.0, 14.4, 13.0],
        [14.4, 16.0, 14.4, 13.0, 11.7],
    ]
    solved.has(printed, 0.05)
    solved.has(10 / (1 - 0.9**5), 1e-12, at=1)


def test_small_gridworld():
    """Sutton and Barto, Figure 4.1."""
    uniform(problems.small_gridworld, 1.0).has(
        [[0, -14, -20, -22], [-14, -18, -20, -20], [-20, -20, -18, -14], [-22, -20, -14, 0]], 1e-10
    )
    optimum(problems.small_gridworld, 1.0).has(
        [[0, -1, -2, -3], [-1, -2, -3, -2], [-2, -3, -2, -1], [-3, -2, -1, 0]], 1e-10
    )


def test_small_gridworld_after_ten_sweeps(dtype):
    """Sutton and Barto, Figure 4.1."""
    mdp, v = problems.small_gridworld(), np.zeros(16, dtype)
    for _ in range(10):
        v = jaxdp.bellman_expectation(mdp, np.full((16, 4), 0.25), v, 1.0)
    assert_within(
        v,
        [[0, -6.1, -8.4, -9.0], [-6.1, -7.7, -8.4, -8.4], [-8.4, -8.4, -7.7, -6.1], [-9.0, -8.4, -6.1, 0]],
        0.05,
    )


# Rows are the cars at the first location, and columns those at the second.
CARS_MOVED = """
     0  0  0  0  0  0  0  0 -1 -1 -2 -2 -2 -3 -3 -3 -3 -3 -4 -4 -4
     0  0  0  0  0  0  0  0  0 -1 -1 -1 -2 -2 -2 -2 -2 -3 -3 -3 -3
     0  0  0  0  0  0  0  0  0  0  0 -1 -1 -1 -1 -1 -2 -2 -2 -2 -2
     0  0  0  0  0  0  0  0  0  0  0  0  0  0  0 -1 -1 -1 -1 -1 -2
     0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0 -1 -1
     1  1  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     2  2  1  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     3  2  2  1  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     3  3  2  2  1  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     4  3  3  2  2  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     4  4  3  3  2  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  4  4  3  2  1  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  4  3  2  2  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  4  3  3  2  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  4  4  3  2  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  5  4  3  2  1  0  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  5  4  3  2  1  1  0  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  5  4  3  2  2  1  1  0  0  0  0  0  0  0  0  0  0  0  0
     5  5  5  4  3  3  2  2  1  1  1  1  0  0  0  0  0  0  0  0  0
     5  5  5  4  4  3  3  2  2  2  2  1  1  1  1  1  0  0  0  0  0
     5  5  5  5  4  4  3  3  3  3  2  2  2  2  2  1  1  1  0  0  0
"""


def test_car_rental():
    """Sutton and Barto, Example 4.2. The table is a third party's printed solution."""
    move_nothing = np.full(441, 5)
    solved = Solved(problems.car_rental, lambda mdp: jaxdp.policy_iteration(mdp, 0.9, init_policy=move_nothing))
    solved.chooses(np.array(CARS_MOVED.split(), int) + 5)
    for solution in (solved.double, solved.single):
        assert solution.iterations == 5  # Policies evaluated: the first, and four improvements.
        assert (int(solution.value.min()), int(solution.value.max())) == (421, 636)


@pytest.mark.parametrize("allow_zero", [False, True])
def test_gambler_plays_boldly_against_the_odds(allow_zero):
    """Sutton and Barto, Example 4.3, and the closed form of bold play."""
    s, bold = np.arange(101), np.r_[np.zeros(100), 1]
    for _ in range(100):
        bold = np.where(s <= 50, 0.4 * bold[np.minimum(2 * s, 100)], 0.4 + 0.6 * bold[np.maximum(2 * s - 100, 0)])
    solved = optimum(lambda: problems.gambler(0.4, allow_zero=allow_zero), 1.0)
    solved.has([0.16, 0.4, 0.64], 1e-12, at=[25, 50, 75])
    solved.has([0.002065624776544316, 0.9643329672271289], 1e-11, at=[1, 99])
    solved.has(bold[:100], 1e-11)
    assert solved.double.policy[1:100].all() and solved.single.policy[1:100].all()


@pytest.mark.parametrize("allow_zero", [False, True])
def test_gambler_plays_timidly_with_the_odds(allow_zero):
    """Sutton and Barto, Exercise 4.9, and the gambler's ruin formula."""
    r = 0.45 / 0.55
    solved = optimum(lambda: problems.gambler(0.55, allow_zero=allow_zero), 1.0)
    solved.has((1 - r ** np.arange(100)) / (1 - r**100), 1e-10)


@pytest.mark.parametrize(("kings_moves", "value"), [(False, -15), (True, -7)])
def test_windy_gridworld(kings_moves, value):
    """Sutton and Barto, Example 6.5."""
    optimum(lambda: problems.windy_gridworld(kings_moves), 1.0).has(value, 1e-10, at=30)


def test_cliff():
    """Sutton and Barto, Example 6.6."""
    optimum(problems.cliff, 1.0).has(-13, 1e-10, at=36)


def test_russell_norvig():
    """Russell and Norvig, Artificial Intelligence, 3rd edition, Figure 17.3."""
    solved, cells = optimum(problems.russell_norvig, 1.0), [0, 1, 2, 4, 6, 8, 9, 10, 11]
    solved.has([0.812, 0.868, 0.918, 0.762, 0.66, 0.705, 0.655, 0.611, 0.388], 5e-4, at=cells)
    solved.chooses([1, 1, 1, 0, 0, 0, 3, 3, 3], at=cells)


def test_puterman_two_states():
    """Puterman, Markov Decision Processes, Example 6.2.1, as QuantEcon's tests state it."""
    P, R = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]], [[5, 10], [-1, 0]]
    solved = optimum(lambda: jaxdp.MDP(P, R, mask=[[True, True], [True, False]]), 0.95)
    solved.has([-8.571428571428571, -20], 1e-11)
    solved.chooses([0, 0])


def test_puterman_inventory():
    """Puterman, section 4.6.1, as QuantEcon's tests state it."""
    solved = Solved(problems.inventory, lambda mdp: jaxdp.backward_induction(mdp, horizon=3))
    solved.has([[4.1875, 8.0625, 12.125, 14.1875], [2, 6.25, 10, 10.5], [0, 5, 6, 5], [0, 0, 0, 0]], 1e-12)
    solved.chooses([[3, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]])
    for mdp in (solved.double_model, solved.single_model):
        assert_within(np.asarray(mdp.R)[np.asarray(mdp.mask)], [0, -1, -2, -5, 5, 0, -3, 6, -1, 5], 1e-12)


FOREST_OF_TEN = [
    26.8301859311444, 28.0723241686974, 29.5099841658652, 31.1739424959205, 33.0998201927438,
    35.3288453048078, 37.9087354808078, 40.8947194808078, 44.3507194808078, 48.3507194808078,
]  # fmt: skip


@pytest.mark.parametrize(
    ("ages", "gamma", "values"),
    [(3, 0.9, [26.244, 29.484, 33.484]), (3, 0.96, [74.6496, 78.1056, 82.1056]), (10, 0.96, FOREST_OF_TEN)],
)
def test_forest(ages, gamma, values):
    """pymdptoolbox's documented results."""
    solved = optimum(lambda: problems.forest(ages), gamma)
    solved.has(values, 1e-11)
    solved.chooses([0] * ages)


def test_forest_over_three_steps():
    """pymdptoolbox's documented results."""
    solved = Solved(problems.forest, lambda mdp: jaxdp.backward_induction(mdp, 0.9, horizon=3))
    solved.has([[2.6973, 5.9373, 9.9373], [0.81, 3.24, 7.24], [0, 1, 4], [0, 0, 0]], 1e-12)


def test_forest_gain():
    """pymdptoolbox's documented results."""
    Solved(lambda: padded(problems.forest(), 44, 2), jaxdp.solve_average, "gain").has([3.24] * 3, 1e-12)


@pytest.mark.parametrize(("free_at_once", "gain"), [(True, 2.747641950572486), (False, 2.6731922050681876)])
def test_access_control(free_at_once, gain):
    """Sutton and Barto, Example 10.2. These gains are computed: the book's 2.31 is a learned estimate."""
    solved = Solved(lambda: problems.access_control(free_at_once=free_at_once), jaxdp.solve_average, "gain")
    solved.has([gain] * 44, 1e-9)


# (life, lead time, issuing): the value of the empty state, which is computed, and the published return.
# The model is from De Moor, Gijsbrechts and Boute (2022), and the returns from Farrington, Wong, Li and Utley
# (2025), Table 3. Each is the rounded mean of 10,000 runs that start empty, skip 100 days and sum the next
# 365. Its standard error is 0.6.
DE_MOOR = {
    (2, 1, "lifo"): (-1603.597427, -1553),
    (2, 1, "fifo"): (-1510.470056, -1457),
    (2, 2, "lifo"): (-1615.069554, -1551),
    (3, 1, "fifo"): (-1479.058898, -1424),
    (3, 2, "fifo"): (-1504.697999, -1435),
    (4, 2, "fifo"): (-1501.964821, -1432),
}
SMALL, MEDIUM, LARGE = list(DE_MOOR)[:4], (3, 2, "fifo"), (4, 2, "fifo")


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (MEDIUM, "factored"),
        *(pytest.param(case, "factored", marks=pytest.mark.full) for case in [*SMALL, LARGE]),
        *(pytest.param(case, "events", marks=pytest.mark.full) for case in [*SMALL, MEDIUM]),
    ],
    ids=str,
)
def test_perishable(case, form):
    empty, published_return = DE_MOOR[case]
    solved = Solved(lambda: problems.perishable(*case, form=form), lambda mdp: jaxdp.solve(mdp, 0.99))
    assert solved.double.value.shape == (11 ** (case[0] + case[1] - 1),)
    solved.has(empty, 1e-3)
    with jax.enable_x64(True):
        mdp = solved.double_model
        for policy in {x.policy.tobytes(): x.policy for x in (solved.double, solved.single)}.values():
            skipped, whole = (np.asarray(jaxdp.occupancy(mdp, policy, 0.99, horizon=T)) for T in (100, 465))
            assert_within(((whole - skipped) * np.asarray(mdp.R)).sum() / 0.99**100, published_return, 1.5)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_small_perishable_as_a_table(case):
    """The same figures from the events, tabulated at one size so that these cases share a compiled solver."""
    with jax.enable_x64(True):
        mdp = problems.perishable(*case, form="events")
    state, order, event = np.ogrid[:1331, :11, :101]
    next_state, prob, reward = mdp.step(jax.device_get(mdp.params), state % mdp.n_states, order, event)
    R = (prob * reward).sum(-1)
    # Any demand of 30 or more empties the shelf.
    next_state, prob = next_state[..., :31], np.add.reduceat(prob, np.arange(31), axis=-1)
    # A band found for each case would be part of its structure, so the widest is stated for all.
    table = next_state, np.broadcast_to(prob, next_state.shape), R
    solved = Solved(lambda: jaxdp.SparseMDP(*table, bandwidth=1330), lambda mdp: jaxdp.solve(mdp, 0.99))
    empty, published_return = DE_MOOR[case]
    solved.has(empty, 1e-3)
    for solution in (solved.double, solved.single):
        chosen, here, paid = (np.arange(1331), solution.policy), np.eye(1, 1331)[0], []
        successors = next_state[chosen].ravel()
        for _ in range(465):
            paid.append(here @ R[chosen])
            here = np.bincount(successors, np.outer(here, prob).ravel(), 1331)
        assert_within(paid[100:] @ 0.99 ** np.arange(365), published_return, 1.5)
