"""What XLA's CUDA backend makes of the main programs. They are compiled for an H100, and never run."""

import importlib.util

import jax
import pytest

import jaxdp
from benchmarks.gpu import h100
from benchmarks.measure import isolated

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs benchmarks/gpu/h100-requirements.txt"
)


def _solve_and_gradient(kind):
    mdp = {"dense": h100.dense(3000, 10), "small": h100.dense(83, 2), "sparse": h100.sparse(10**6, 10, 16)}[kind]
    gradient = jax.grad(lambda R, mdp: jaxdp.solve(mdp.replace(R=R), 0.999 if kind == "small" else 0.99).value.mean())
    program = h100.compiled(gradient, mdp.R, mdp)
    innermost = [loop.trips for loop in program.loops() if not program.loops(loop)]
    return {"innermost": innermost, "round": program.round(h100.entries(mdp))}


@pytest.mark.parametrize("kind", ["dense", "small", "sparse"])
def test_a_solve_and_its_gradient_wait_for_the_host_only_between_strides(kind):
    found = isolated(_solve_and_gradient, kind)
    # None would be a test after every step, and a large count a step for each state or outcome.
    others = [trips for trips in found["innermost"] if trips not in (2, 4, 8)]
    assert others == ([None] if kind == "small" else [])  # That one refines a direct solve, in a step or two.
    assert found["round"].stride >= 4
    assert found["round"].reads == 2  # The backup, and the copy of the policy's rows.


def _backup(n_outcomes):
    mdp = h100.sparse(2 * 10**7 // n_outcomes, 10, n_outcomes)
    program = h100.compiled(lambda mdp, v: jaxdp.action_values(mdp, v, 0.9), mdp, h100.array(mdp.n_states))
    reads = sum(h100.entries(mdp) in kernel.operand_sizes for kernel in program.kernels())
    return {"loops": len(program.loops()), "reads": reads, "bytes an entry": program.temp / h100.entries(mdp)}


@pytest.mark.parametrize("n_outcomes", [16, 1000])
def test_a_backup_of_wide_rows_is_one_pass(n_outcomes):
    found = isolated(_backup, n_outcomes)
    assert (found["loops"], found["reads"]) == (0, 2)  # One of the two checks the traced model.
    assert found["bytes an entry"] < 2


def _kernels():
    return {"count": len(h100.compiled(lambda mdp: jaxdp.solve(mdp, 0.95).value, h100.sparse(10**6, 10, 5)).kernels())}


def test_the_number_of_kernels_does_not_grow():
    """A tenth above the count for a short horizon."""
    assert 0 < isolated(_kernels)["count"] <= 116


def _round(name):
    case = h100.cases()[name]
    return h100.compiled(case.program(), *case.arguments).round(h100.entries(case.model))._asdict()


def test_a_batch_of_discounts_reads_its_model_once_a_round():
    assert isolated(_round, "discount_sweep")["reads"] == 1
