"""Two queues in a row: a slow chain with no band, beside the loop, QuantEcon and SciPy."""

import contextlib
import functools

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spsolve

import jaxdp
from benchmarks import loop, markdown, peers
from benchmarks.markdown import ratio, seconds, target
from benchmarks.measure import Row, in_turn
from benchmarks.tables import Tables

GAMMA, TOL = 0.9999, 1e-6
SWEEPS = (100, 400)
LOOP, QUANTECON, SCIPY = "the loop", "QuantEcon PI", "SciPy's sparse LU"
TARGETS = {LOOP: 2, QUANTECON: 1, SCIPY: 0.5}


def run(scale: float) -> Row:
    """The times of each task, in float64. Raises if the answers differ."""
    jax.config.update("jax_enable_x64", True)
    mdp = jaxdp.problems.tandem(max(4, round(200 * scale**0.5)))
    tables = Tables(*jax.device_get((mdp.next_state, mdp.prob, mdp.R)), GAMMA, None)
    ours = jax.jit(lambda mdp: jaxdp.solve(mdp, GAMMA, tol=TOL).value)
    by_hand = jax.jit(
        lambda mdp, m: loop.solve(loop.stored(mdp.next_state, mdp.prob), mdp.R, GAMMA, TOL, m)[0], static_argnums=1
    )
    calls = {"jit": lambda: ours(mdp), "plain": lambda: jaxdp.solve(mdp, GAMMA, tol=TOL).value}
    calls |= {m: functools.partial(by_hand, mdp, m) for m in SWEEPS}
    with contextlib.suppress(ImportError):
        calls[QUANTECON] = peers.quantecon(peers.Task(tables, TOL, None), method="pi").run
    solve, values = in_turn(calls, repeats=3)
    for value in values.values():
        np.testing.assert_allclose(np.ravel(value), values["jit"], rtol=0, atol=2 * TOL)
    solve[LOOP] = min(solve.pop(m) for m in SWEEPS)

    policy, S = np.asarray(jaxdp.solve(mdp, GAMMA).policy), mdp.n_states
    P = tables.matrix()[np.arange(S) * mdp.n_actions + policy]
    # SciPy is told the likeliest state. With a way out from there the system is regular, and gives mean visits.
    home = np.eye(1, S, jaxdp.stationary_distribution(mdp, policy).argmax())[0]
    system = (scipy.sparse.diags(1 + home) - P.T).tocsc()
    calls = {"plain": lambda: jaxdp.stationary_distribution(mdp, policy), SCIPY: lambda: spsolve(system, home)}
    stationary, shares = in_turn(calls)
    np.testing.assert_array_less(np.abs(shares["plain"] - shares[SCIPY] / shares[SCIPY].sum()).sum(), TOL)
    return {"tasks": {"solve": solve, "stationary distribution": stationary}}


def report(result: Row) -> str:
    if "failure" in result:
        return f"tandem **failed**: {result['failure']}"
    rows = []
    for task, times in result["tasks"].items():
        ours = [seconds(times[how]) if how in times else "" for how in ("jit", "plain")]
        for rival in (name for name in TARGETS if name in times):
            speedup = times[rival] / times.get("jit", times["plain"])
            met = target(f"{TARGETS[rival]}x", speedup >= TARGETS[rival])
            rows.append([f"tandem, {task}", *ours, rival, seconds(times[rival]), ratio(speedup), met])
    return markdown.table(["Workload", "jaxdp", "Outside jit", "Rival", "Its time", "Ratio", "Target"], rows)
