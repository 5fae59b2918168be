"""The converters from arrays, against hand-built tables, QuantEcon and pymdptoolbox."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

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


def toolbox():
    return pytest.importorskip("mdptoolbox.mdp")


def DiscreteDP(*arguments):
    return pytest.importorskip("quantecon.markov").DiscreteDP(*arguments)


def repeated(data, form="coo"):
    """A matrix [2, 2] whose four entries are at (0, 1), (0, 0), (0, 1) and (1, 1)."""
    matrix = sp.csr_array((data, [1, 0, 1, 1], [0, 3, 4]), shape=(2, 2))
    return matrix.tocoo() if form == "coo" else matrix.asformat(form)


def test_import_loads_no_optional_library():
    code = (
        "import sys, jaxdp; jaxdp.plot.grid, jaxdp.problems.forest; "
        "assert not {'matplotlib', 'gymnasium', 'quantecon', 'mdptoolbox', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_all_lists_every_public_name():
    exported = {name for name, x in vars(jaxdp).items() if callable(x) and not name.startswith("_")}
    assert set(jaxdp.__all__) == exported | {"plot", "problems", "risk"}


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
        theirs = toolbox().MDP(P, R, 0.9, 0.01, 10)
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
        theirs = toolbox().PolicyIteration(self.P, self.R[0], 0.9)
        theirs.run()
        ours = jaxdp.solve(jaxdp.from_toolbox(self.P, self.R[0]), 0.9)
        assert_allclose(ours.value, theirs.V, atol=1e-10)
        assert_array_equal(ours.policy, theirs.policy)

    @pytest.mark.parametrize("moves", ["array", "sparse list"])
    def test_traced_rewards(self, moves):
        P = MATRIX_FORMS[moves](self.P)
        gradient = jax.jit(jax.grad(lambda r: jaxdp.from_toolbox(P, r).R[1].sum()))(np.zeros(S))
        assert_array_equal(gradient, [0, A, 0, 0])

    # pymdptoolbox itself cannot take rewards by state when S equals A.
    @pytest.mark.parametrize(("n_actions", "axes"), [(2, 1), (2, 2), (2, 3), (S, 2), (S, 3)])
    def test_a_solvers_own_arrays(self, n_actions, axes):
        P = self.P[:n_actions]
        R = [self.R[0, 0], self.R[0, :, :n_actions], self.R[:n_actions]][axes - 1]
        theirs = toolbox().PolicyIteration(P, R, 0.9)
        theirs.run()
        for moves in (theirs.P, [sp.csr_array(x) for x in theirs.P]):
            mdp = jaxdp.from_toolbox(moves, theirs.R)
            # Their values are the fixed point of this model's backup, and it has only one.
            assert_allclose((np.asarray(mdp.R) + 0.9 * (P @ theirs.V).T).max(1), theirs.V, atol=1e-10)

    def test_only_a_tuple_of_arrays_is_by_action(self):
        R = self.R[0]
        for form in (list(R), objects(R), tuple(map(tuple, R))):
            assert_array_equal(jaxdp.from_toolbox(self.P, form).R, R)
        assert_array_equal(jax.jit(lambda R: jaxdp.from_toolbox(self.P, R).R)(tuple(R)), R.T)
        assert_array_equal(jaxdp.from_toolbox(self.P[:2], tuple(R[:, :2])).R, R[:, :2])

    @pytest.mark.parametrize("moves", ["array", "sparse list"])
    def test_a_reward_by_state_in_a_terminal_state(self, moves):
        P, ends, R = MATRIX_FORMS[moves](self.P), np.arange(S) == 3, np.array([1.0, 0, 0, 5])
        for form in (R, list(R), (R,) * A):
            with pytest.raises(ValueError, match=r"R\[3\] is 5, but state 3 is terminal.*on the way in"):
                jaxdp.from_toolbox(P, form, terminal=ends)
        by_pair = jaxdp.from_toolbox(P, np.tile(R, (A, 1)).T, terminal=ends)
        assert_array_equal(jaxdp.bellman_optimality(by_pair, np.zeros(S), 0.9), [1, 0, 0, 0])
        backup = jax.jit(lambda R, e: jaxdp.bellman_optimality(jaxdp.from_toolbox(P, R, terminal=e), np.zeros(S), 0.9))
        assert np.isnan(backup(R, ends)[:3]).all()
        assert_array_equal(backup(R * ~ends, ends), [1, 0, 0, 0])

    def test_repeated_successors(self):
        P, R = repeated([0.25, 0.5, 0.25, 1]), repeated([4.0, -1, 8, -1])
        assert_allclose(jaxdp.from_toolbox([P], [R]).R, [[2.5], [-1]])
        with pytest.raises(ValueError, match=r"R\[0\] lists the entry \(0, 1\) more than once"):
            jaxdp.from_toolbox([P.toarray()], [R])

    def test_a_huge_sparse_reward_of_the_wrong_shape_is_not_made_dense(self):
        with pytest.raises(ValueError, match="R must have shape"):
            jaxdp.from_toolbox(self.P, sp.coo_array((10**6, 10**6)))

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
        for R in (mean, mean.reshape(S, A), self.R, form(self.R), form(mean[:, None]), form(mean[None])):
            mdp = jaxdp.from_scipy(form(self.P), R)
            assert_allclose(jaxdp.to_dense(mdp).P, self.P.reshape(S, A, S))
            assert_allclose(mdp.R, mean.reshape(S, A))

    def test_repeats_add_up_and_the_input_is_untouched(self):
        P = sp.csr_matrix(([0.25, 0.5, 0.25, 0.0, 1.0], [1, 0, 1, 0, 1], [0, 3, 5]), shape=(2, 2))
        before = copy.deepcopy(P)
        assert_allclose(jaxdp.from_scipy(P, P.toarray()).R, [[0.5], [1]])
        assert_allclose(jaxdp.from_scipy(P, P, start=1).R, [[0.375], [1]])
        for name in ("data", "indices", "indptr"):
            assert_array_equal(getattr(P, name), getattr(before, name))

    @pytest.mark.parametrize("form", ["coo", "csr", "csc"])
    def test_rewards_of_a_repeated_successor_do_not_add_up(self, form):
        P = repeated([0.125, 0.5, 0.375, 1], form)
        assert_allclose(jaxdp.from_scipy(P, repeated([-1.0] * 4, form)).R, [[-1], [-1]])
        assert_allclose(jaxdp.from_scipy(P, repeated([8.0, 2, 0, 3], form)).R, [[2], [3]])

    def test_repeated_rewards_that_match_no_outcomes_are_refused(self):
        P = sp.csr_array([[0.5, 0.5], [0, 1]])
        for R in (repeated([-1.0] * 4), sp.coo_array(([-1, -1], ([0, 0], [0, 0])), shape=(2, 1))):
            with pytest.raises(ValueError, match=r"more than once.*sum_duplicates"):
                jaxdp.from_scipy(P, R)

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

    def test_repeated_successors_add_up_and_repeated_pairs_are_refused(self):
        ddp = DiscreteDP([-1.0, 2], repeated([0.25, 0.5, 0.25, 1], "csr"), 0.9, [0, 1], [0, 0])
        assert_allclose(jaxdp.action_values(jaxdp.from_quantecon(ddp), np.array([0, 4.0]), 1.0), [[1], [6]])
        ddp.s_indices = np.array([1, 1])
        with pytest.raises(ValueError, match="State 1, action 0 is listed more than once"):
            jaxdp.from_quantecon(ddp)

    def test_refuses_other_objects(self):
        with pytest.raises(TypeError, match="DiscreteDP"):
            jaxdp.from_quantecon((self.R, self.Q))


def masked(x):
    """The same numbers, with the first hidden."""
    return np.ma.array(x, mask=np.arange(np.size(x)).reshape(np.shape(x)) == 0)


EYE, SPARSE_EYE, PAIRS = np.eye(2), sp.csr_array(np.eye(2)), {"s_indices": [0, 1], "a_indices": [0, 0]}


@pytest.mark.parametrize(
    "convert",
    [
        lambda: jaxdp.from_toolbox(masked([EYE]), [0, 1]),
        lambda: jaxdp.from_toolbox([masked(EYE), SPARSE_EYE], [0, 1]),
        lambda: jaxdp.from_toolbox([EYE], masked([0, 1])),
        lambda: jaxdp.from_toolbox([EYE], (masked([0, 1]),)),
        lambda: jaxdp.from_toolbox([SPARSE_EYE], [masked(EYE)]),
        lambda: jaxdp.from_toolbox([EYE], [0, 0], terminal=masked([True, False])),
        lambda: jaxdp.from_scipy(SPARSE_EYE, masked([0, 1])),
        lambda: jaxdp.from_scipy(SPARSE_EYE, masked(EYE)),
        lambda: jaxdp.from_dynamics(masked(np.ones((1, 1, 1, 1))), [0]),
        lambda: jaxdp.from_dynamics(np.ones((1, 1, 1, 1)), masked([0])),
        lambda: jaxdp.from_quantecon(SimpleNamespace(R=masked([0, 1]), Q=EYE, **PAIRS)),
        lambda: jaxdp.from_quantecon(SimpleNamespace(R=np.zeros(2), Q=masked(EYE), **PAIRS)),
        lambda: jaxdp.from_gymnasium(SimpleNamespace(P=[[[(1, 0, 0, True)]]], initial_state_distrib=masked([1]))),
        lambda: jaxdp.problems.grid("S.", wind=masked([0, 1])),
    ],
)
def test_masked_entries_are_refused(convert):
    with pytest.raises(ValueError, match="masked"):
        convert()
