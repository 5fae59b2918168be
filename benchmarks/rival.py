"""The hand-written loop on a workload, and the search for its best number of sweeps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxdp
from benchmarks import loop
from benchmarks.markdown import ratio, seconds, size
from benchmarks.measure import Row, in_turn, timed
from benchmarks.workloads import Answer, Case

# A setting that takes this many times the best so far is no contender, whatever the noise.
_BEHIND = 1.5


def _solve(sweeps: int, model: Any, gamma: Array, policy: Array | None, tol: Array, most: Array) -> tuple[Array, Array]:
    if isinstance(model, jaxdp.OperatorMDP):
        mean, R = loop.by_operator(partial(model.expect, model.params)), model.R
    elif isinstance(model, jaxdp.EventMDP):  # The quickest way to solve it is to store it first.
        indices = jnp.ogrid[: model.n_states, : model.n_actions, : model.n_events]
        next_state, prob, reward = jnp.vectorize(partial(model.step, model.params))(*indices)
        mean, R = loop.stored(next_state.astype(jnp.int32), prob), (prob * reward).sum(-1)
    elif isinstance(model, jaxdp.SparseMDP):
        mean, R = loop.stored(model.next_state, model.prob), model.R
    elif policy is not None and sweeps:  # The sweeps of a given policy need its own matrix.
        P = jnp.einsum("sa,sat->st", policy, model.P, precision="highest")
        mean, R, policy = loop.stored(None, P[:, None]), (policy * model.R).sum(1, keepdims=True), None
    else:
        mean, R = loop.stored(None, model.P), model.R
    return loop.solve(mean, R, gamma, tol, sweeps, policy, most)


def program(case: Case, sweeps: int) -> Any:
    """The jitted loop. It takes `case.arguments`, and then the most rounds."""
    return jax.jit(lambda *given: case.mapped(lambda *member: _solve(sweeps, *member, most=given[-1]))(*given[:-1]))


def _trial(case: Case, sweeps: int, value: Array, limit: float, room: float) -> tuple[Row, Callable | None]:
    """Allows more and more rounds, until the loop finishes or would pass the limit. Also returns the call, if so."""
    compiled = program(case, sweeps).lower(*case.arguments, 1).compile()
    row: Row = {"sweeps": sweeps, "temp": compiled.memory_analysis().temp_size_in_bytes}
    if row["temp"] > room:
        return row | {"note": f"needs {size(row['temp'])}"}, None
    most = 1
    while True:

        def call(most: int = most) -> tuple[Array, Array]:
            return jax.block_until_ready(compiled(*case.arguments, most))

        time, (found, error) = timed(call)
        if (error <= case.tol).all():
            break
        if time > limit:
            return row | {"note": f"over {seconds(time)}", "over": time}, None
        most = min(int(most * min(30, max(2, 1.2 * limit / time))), 2**30)
    if not (difference := jnp.abs(found - value).max()) <= 2 * case.tol:
        raise AssertionError(f"the loop differs by {difference:.1e}")
    return row | {"time": min(time, timed(call)[0])}, call


def compare(
    case: Case, candidates: Sequence[int], ours: Callable[[], Answer], limit: float, room: float
) -> tuple[float, Row]:
    """Our time and the loop's row, from calls in turn. The loop has `limit` seconds, and `room` bytes.

    Raises:
        AssertionError: If the answers differ.
    """
    value, rows, calls = ours().value, [], {}
    for sweeps in candidates:
        best = min((row.get("time", limit) for row in rows), default=limit)
        row, calls[sweeps] = _trial(case, sweeps, value, min(limit, _BEHIND * best), room)
        rows.append(row)
    best_row = min(rows, key=lambda row: (row.get("time", jnp.inf), row.get("over", jnp.inf)))
    contenders = [row for row in rows if "time" in row and row["time"] <= _BEHIND * best_row["time"]]
    times = in_turn({"ours": ours} | {row["sweeps"]: calls[row["sweeps"]] for row in contenders})[0]
    for row in contenders:
        row["time"] = times[row["sweeps"]]
    return times["ours"], min(contenders, key=lambda row: row["time"], default=best_row) | {"trials": rows}


def cells(row: Row, ours: float) -> list[str]:
    """The loop's time with its number of sweeps, and that over ours."""
    if "time" in row:
        return [f"{seconds(row['time'])} (m={row['sweeps']})", ratio(row["time"] / ours)]
    return [row["note"], f"over {ratio(row['over'] / ours)}" if "over" in row else ""]
