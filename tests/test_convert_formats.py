"""The converters from arrays and rows, against hand-built tables, QuantEcon and pymdptoolbox."""

import copy
import subprocess
import sys

import jax
import jax.numpy as jnp
import mdptoolbox.mdp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP

import jaxdp

# As many actions as states, so that no shape can give away a swapped axis.
S = A = 4


def random_rows(seed, shape):
    rng = np.random.default_rng(seed)
    weights = rng.random(shape)
    weights[weights < np.sort(weights)[..., -2:-1]] = 0
    return weights / weights.sum(-1, keepdims=True)


def objects(items):
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


def test_import_loads_no_optional_library():
    code = (
        "import sys, jaxdp; jaxdp.plot.grid, jaxdp.problems.forest; "
        "assert not {'matplotlib', 'gymnasium', 'quantecon', 'mdptoolbox', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_all_lists_every_public_name():
    exported = {name for name, x in vars(jaxdp).items() if callable(x) and not name.startswith("_")}
    assert set(jaxdp.__all__) == exported | {"plot", "problems"}


class TestDynamics:
    rewards = np.array([-1.0, 0.5, 3.0])
    p = random_rows(0, (S, A, S * 3)).reshape(S, A, S, 3).transpose(2, 3, 0, 1)

    def test_tables(self, x64):
        mdp = jaxdp.from_dynamics(self.p, self.rewards)
        assert_allclose(mdp.P, np.einsum("trsa->sat", self.p))
        assert_allclose(mdp.P * mdp._reward, np.einsum("trsa,r->sat", self.p, self.rewards), atol=1e-15)

    def test_derivatives_are_right_at_zero_and_tiny_probabilities(self):
        def converted(p, rewards):
            return jaxdp.from_dynamics(p, rewards).R[0, 1]

        def direct(p, rewards):
            return (p[:, :, 0, 1] @ rewards).sum() / p[:, :, 0, 1].sum()

        def derivatives(f):
            first = jax.grad(f, (0, 1))
            return jax.jit(lambda *x: jax.jvp(first, x, (jnp.ones_like(p), self.rewards)))(p, self.rewards)

        p = self.p.copy()
        p[np.argmin(p[:, :, 0, 1].sum(1)), 0, 0, 1] = 1e-30
        jax.tree.map(lambda x, y: assert_allclose(x, y, atol=2e-5), *map(derivatives, (converted, direct)))

    def test_ignored_rows_and_rewards(self, x64):
        p, mask = self.p.copy(), np.ones((S, A), bool)
        p[:, :, 1, 2], p[:, :, 3], mask[1, 2] = np.nan, 0, False
        p[:, :, :3, 0] = np.outer(np.eye(S)[0], [0, 0, 1])[..., None]
        mdp = jaxdp.from_dynamics(p, [-np.inf, 0.5, 3], mask=mask, terminal=np.arange(S) == 3, start=2)
        assert_array_equal(np.isneginf(mdp.R[0]), p[:, 0, 0].any(0))
        assert mdp.R[0, 0] == 3
        assert_array_equal(mdp.start, [0, 0, 1, 0])

    def test_a_fair_bet_pays_nothing(self):
        assert jaxdp.from_dynamics(np.reshape([0.1, 0.9], (1, 2, 1, 1)), [0.9, -0.1]).R == 0

    @pytest.mark.parametrize(
        ("p", "rewards", "message"),
        [
            (np.ones((2, 1, 3, 1)), [0], r"p\[s', r, s, a\]"),
            (np.ones((1, 1, 1, 1)), [0, 1], "rewards must have shape"),
            (np.reshape([1.5, -0.5], (1, 2, 1, 1)), [0, 1], "probability -0.5"),
        ],
    )
    def test_errors(self, p, rewards, message):
        with pytest.raises(ValueError, match=message):
            jaxdp.from_dynamics(p, rewards)


MATRIX_FORMS = {
    "array": np.array,
    "list": list,
    "tuple": tuple,
    "objects": objects,
    "sparse list": lambda x: [sp.csr_matrix(m) for m in x],
    "sparse objects": lambda x: objects([sp.coo_array(m) for m in x]),
    "mixed": lambda x: [sp.csc_matrix(x[0]), *x[1:]],
    "nested lists": lambda x: x.tolist(),
}


@pytest.mark.usefixtures("x64")
class TestToolbox:
    P = random_rows(1, (A, S, S))
    R = np.random.default_rng(2).normal(size=(A, S, S))

    def assert_agrees(self, mdp, P, R):
        theirs = mdptoolbox.mdp.MDP(P, R, 0.9, 0.01, 10)
        assert_allclose(jaxdp.to_dense(mdp).P, np.stack(theirs.P, 1))
        assert_allclose(mdp.R, np.stack(theirs.R, 1))

    @pytest.mark.parametrize("moves", MATRIX_FORMS)
    def test_every_form(self, moves):
        # pymdptoolbox cannot multiply sparse matrices with today's SciPy, so it gets the dense equivalent.
        P = MATRIX_FORMS[moves](self.P)
        forms = [(form(self.R), self.R) for form in MATRIX_FORMS.values()]
        forms += [(form(self.R[0]), self.R[0]) for form in (np.array, sp.csr_matrix, np.ndarray.tolist)]
        for R, plain in forms:
            mdp = jaxdp.from_toolbox(P, R)
            self.assert_agrees(mdp, self.P, plain)
            assert isinstance(mdp, jaxdp.SparseMDP) == ("sparse" in moves or moves == "mixed")
        for form in (np.array, tuple, objects):
            assert_array_equal(jaxdp.from_toolbox(P, form(self.R[0, 0])).R, np.tile(self.R[0, 0], (A, 1)).T)

    @pytest.mark.parametrize("shape", [(3,), (3, 2), (2, 3, 3)])
    def test_fewer_actions_than_states(self, shape):
        P, R = random_rows(3, (2, 3, 3)), np.random.default_rng(4).normal(size=shape)
        self.assert_agrees(jaxdp.from_toolbox(P, R), P, R)

    def test_solution(self):
        theirs = mdptoolbox.mdp.PolicyIteration(self.P, self.R[0], 0.9)
        theirs.run()
        ours = jaxdp.solve(jaxdp.from_toolbox(self.P, self.R[0]), 0.9)
        assert_allclose(ours.value, theirs.V, atol=1e-10)
        assert_array_equal(ours.policy, theirs.policy)

    @pytest.mark.parametrize("moves", ["array", "sparse list"])
    def test_traced_rewards(self, moves):
        P = MATRIX_FORMS[moves](self.P)
        gradient = jax.jit(jax.grad(lambda r: jaxdp.from_toolbox(P, r).R[1].sum()))(np.zeros(S))
        assert_array_equal(gradient, [0, A, 0, 0])

    def test_keeps_float32(self):
        assert jaxdp.from_toolbox(self.P.astype(np.float32), [0.5] * S).dtype == np.float32

    @pytest.mark.parametrize(
        ("P", "R", "message"),
        [
            (np.eye(3), np.zeros(3), r"pass \[P\]"),
            (sp.eye(3), np.zeros(3), "from_scipy"),
            (np.ones((3, 2, 3)) / 3, np.zeros((3, 2)), "use jaxdp.MDP"),
            ([np.eye(3)] * 2, np.zeros((2, 3)), "Pass R.T"),
            ([np.eye(3)] * 2, [np.eye(3)], "each of P's 2 actions"),
        ],
    )
    def test_errors(self, P, R, message):
        with pytest.raises(ValueError, match=message):
            jaxdp.from_toolbox(P, R)


@pytest.mark.usefixtures("x64")
class TestScipy:
    P = random_rows(5, (S * A, S))
    R = np.random.default_rng(6).normal(size=(S * A, S))

    @pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_matrix, sp.dok_array])
    def test_every_form(self, form):
        mean = (self.P * self.R).sum(1)
        for R in (mean, mean.reshape(S, A), self.R, form(self.R)):
            mdp = jaxdp.from_scipy(form(self.P), R)
            assert_allclose(jaxdp.to_dense(mdp).P, self.P.reshape(S, A, S))
            assert_allclose(mdp.R, mean.reshape(S, A))

    def test_repeats_add_up_and_the_input_is_untouched(self):
        P = sp.csr_matrix(([0.25, 0.5, 0.25, 0.0, 1.0], [1, 0, 1, 0, 1], [0, 3, 5]), shape=(2, 2))
        before = copy.deepcopy(P)
        mdp = jaxdp.from_scipy(P, P, start=1)
        assert_allclose(mdp.R, [[0.5], [1]])
        for name in ("data", "indices", "indptr"):
            assert_array_equal(getattr(P, name), getattr(before, name))

    def test_errors(self):
        with pytest.raises(TypeError, match=r"jaxdp\.MDP"):
            jaxdp.from_scipy(self.P, self.R)
        with pytest.raises(ValueError, match="Give every pair a row"):
            jaxdp.from_scipy(sp.csr_array(self.P[1:]), self.R)
        with pytest.raises(ValueError, match="R must have shape"):
            jaxdp.from_scipy(sp.csr_array(self.P), self.R[0])
        with pytest.raises(ValueError, match=r"state 0, action 0\) sums to 0.5"):
            jaxdp.from_scipy(sp.csr_array(self.P / 2), self.R)


@pytest.mark.usefixtures("x64")
class TestQuantEcon:
    Q = random_rows(7, (S, A, S))
    R = np.random.default_rng(8).normal(size=(S, A))
    R[[0, 1, 1, 3], [0, 1, 3, 2]] = -np.inf

    def ddp(self, form):
        if form == "product":
            return DiscreteDP(self.R, self.Q, 0.9)
        # One pair is listed with its reward of -inf, and the other three are left out.
        listed = np.isfinite(self.R)
        listed[0, 0] = True
        pairs = np.argwhere(listed)
        s, a = (np.random.default_rng(9).permutation(pairs) if "unsorted" in form else pairs).T
        Q = sp.csr_matrix(self.Q[s, a]) if "sparse" in form else self.Q[s, a]
        return DiscreteDP(self.R[s, a], Q, 0.9, s, a)

    @pytest.mark.parametrize("form", ["product", "pairs", "unsorted", "sparse", "sparse unsorted"])
    def test_every_form(self, form):
        mdp = jaxdp.from_quantecon(self.ddp(form))
        assert isinstance(mdp, jaxdp.SparseMDP) == ("sparse" in form)
        v = np.array([1.0, -2.0, 0.5, 7.0])
        assert_allclose(jaxdp.action_values(mdp, v, 0.9), self.R + 0.9 * self.Q @ v)

    def test_solution(self):
        ddp = self.ddp("product")
        theirs, ours = ddp.solve("policy_iteration"), jaxdp.solve(jaxdp.from_quantecon(ddp), ddp.beta)
        assert_allclose(ours.value, theirs.v, atol=1e-10)
        assert_array_equal(ours.policy, theirs.sigma)

    def test_few_dense_rows_are_not_padded(self):
        mdp = jaxdp.from_quantecon(DiscreteDP([1, 2], np.eye(2), 0.9, [0, 1], [0, 9]))
        assert isinstance(mdp, jaxdp.SparseMDP)
        assert np.argwhere(mdp.mask).tolist() == [[0, 0], [1, 9]]

    def test_refuses_other_objects(self):
        with pytest.raises(TypeError, match="DiscreteDP"):
            jaxdp.from_quantecon((self.R, self.Q))


class TestTransitions:
    rows = (
        ("in", "stay", "in", 0.25, 0),
        ("in", "stay", "in", 0.25, 3),
        ("in", "stay", ("out", 1), 0.5, 0),
        ("door", None, "in", 1, -1),
    )

    @pytest.mark.parametrize("form", [list, iter, lambda x: pd.DataFrame(x, dtype=object).itertuples(False)])
    def test_labels_mask_and_terminal(self, form):
        mdp, states, actions = jaxdp.from_transitions(form(self.rows), start={"in": 0.25, "door": 0.75})
        assert (states, actions) == (["in", ("out", 1), "door"], ["stay", None])
        assert_array_equal(mdp.terminal, [False, True, False])
        assert_array_equal(mdp.start, [0.25, 0, 0.75])
        q = jaxdp.action_values(mdp, np.array([10.0, 0, 0]), 1.0)
        assert_allclose(q, [[5.75, -np.inf], [0, 0], [-np.inf, 9]])

    def test_numbers_are_sorted(self):
        mdp, states, actions = jaxdp.from_transitions([(2, 1, 0, 1, 5), (0, 0, 1, 1, 7)], start=2)
        assert (states, actions) == ([0, 1, 2], [0, 1])
        assert (mdp.R[2, 1], mdp.start[2]) == (5, 1)

    @pytest.mark.parametrize(
        ("rows", "message"),
        [
            ([], "empty"),
            ([("a", "go", "b", 0.7, 0)], "state 'a', action 'go' sum to 0.7"),
            ([("a", "go", "b", 1, -np.inf)], "State 'a' has no available action"),
            ([("a", "go", "b", -1, 0)], "'go'.*probability -1"),
            ([("a", "go", "b", 1, np.nan)], "'go'.*reward nan"),
            ([("a", "go", np.nan, 1, 0)], "missing next_state"),
            ([(("a", np.nan), "go", "b", 1, 0)], "missing state"),
            ([("a", pd.NA, "b", 1, 0)], "missing action"),
            ([(["a"], "go", "b", 1, 0)], "not hashable"),
            ([("a", "go", "b", "1", "0")], "string '1' as its prob"),
            ([("a", "go", "b", 1, None)], "two numbers"),
            ([{"state": "a"}], "is a dict"),
            (list(pd.DataFrame(rows).itertuples()), r"6 fields.*index=False"),
        ],
    )
    def test_errors(self, rows, message):
        with pytest.raises(ValueError, match=message):
            jaxdp.from_transitions(rows)

    def test_dataframe_and_unknown_start(self):
        with pytest.raises(TypeError, match="itertuples"):
            jaxdp.from_transitions(pd.DataFrame(self.rows))
        with pytest.raises(ValueError, match="'attic'"):
            jaxdp.from_transitions(self.rows, start="attic")
