"""Tables and pictures show no action where the episode has ended, and call a bias a bias."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdp
from jaxdp import Space, plot

pytest.importorskip("pandas")
plt = pytest.importorskip("matplotlib.pyplot")

# Stay or move on, along four cells. In the last, which is terminal, the actions tie; in the third they tie too.
ENDED = np.arange(4) == 3
P = np.stack([np.eye(4), np.eye(4)[[1, 2, 3, 3]]], 1)
R = [[-2, -1], [-2, -1], [0, 0], [0, 0]]
MOVES = Space(move=2)


@pytest.fixture
def corridor():
    yield jaxdp.MDP(P, R, terminal=ENDED)
    plt.close("all")


@pytest.mark.parametrize("actions", [None, MOVES, Space(move=[0.5, 1.5]), ["stay", "go"]], ids=str)
def test_a_table_has_no_action_in_a_terminal_state(corridor, actions):
    frame = jaxdp.to_frame(jaxdp.solve(corridor, 0.5), None, actions)
    assert frame.isna().to_numpy().tolist() == [[False, False, ended] for ended in ENDED]
    assert str(frame.iloc[0, 2]) in ("1", "1.5", "go")


def test_every_solver_knows_where_episodes_end(corridor):
    def missing(solution):
        return jaxdp.to_frame(solution)["action"].isna().tolist()

    soft = jaxdp.solve_soft(corridor, 0.5)
    assert jaxdp.to_frame(soft)["probability"].isna().tolist() == missing(soft) == ENDED.tolist()
    assert missing(jaxdp.backward_induction(corridor, horizon=2)) == 2 * ENDED.tolist()
    assert missing(jaxdp.backward_induction([jaxdp.MDP(P, R), corridor], horizon=2)) == [False] * 7 + [True]
    assert missing(jaxdp.solve_reach(corridor, np.arange(4) == 2)) == [False, False, True, True]
    batch = jax.vmap(lambda gamma: jaxdp.backward_induction(corridor, gamma, horizon=1))(np.array([0.5, 0.9]))
    assert missing(batch[1]) == ENDED.tolist()


def test_pictures_leave_terminal_states_blank(corridor):
    solution = jaxdp.solve(corridor, 0.5, terminal_value=[0, 0, 0, 5])
    (steps,) = plot.line(solution, actions=MOVES).lines
    assert_array_equal(steps.get_ydata(), [1, 1, 1, np.nan])
    assert steps.get_drawstyle() == "steps-mid"
    cells = plot.plane(solution, Space(row=2, column=2), actions=MOVES).collections[0].get_array()
    assert_array_equal(np.ma.getmaskarray(cells).ravel(), ENDED)
    for options in ({}, {"policy": solution.policy}):
        assert plot.grid(solution, (1, 4), moves="WE", **options).collections[0].N == 3
    assert np.isfinite(plot.line(solution).lines[0].get_ydata()).all()


def test_the_bias_is_not_called_a_value(corridor):
    solution = jaxdp.Solution(np.zeros(4), np.zeros(4, int), np.zeros((4, 2)), 0.0, 1, np.int32(0), gain=np.ones(4))
    assert list(jaxdp.to_frame(solution)) == ["state", "bias", "gain", "action"]
    assert plot.line(solution).get_ylabel() == "bias"


def test_an_axis_with_repeated_levels_can_be_drawn(corridor):
    states = Space(stock=2, price=jaxdp.Markov([1.0, 1.0], np.eye(2)))
    assert [line.get_ydata().tolist() for line in plot.line([0.0, 1, 2, 3], states).lines] == [[0, 2], [1, 3]]
