"""Runs the workloads beside their peers, and lays out the result."""

import importlib.util
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import markdown, ours, peers, rival
from benchmarks.markdown import ratio, seconds, size, target
from benchmarks.measure import Row, isolated, stream
from benchmarks.workloads import WORKLOADS

_HEADER = ["Workload", "jaxdp", "Outside jit", "The loop", "Ratio", "Fastest peer", "Its time", "Ratio", "Target"]
_HEADER += ["Share of floor", "First call", "Working memory", "The loop's", "Target", "Peak memory"]


def run(names: list[str], seed: int, scale: float, with_peers: bool, limit: float) -> dict[str, Row]:
    results: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            print(f"{name}: jaxdp", file=sys.stderr)
            task_file = Path(folder, name) if with_peers else None
            try:
                row = results[name] = isolated(ours.run, name, seed, scale, limit, task_file) | {"peers": {}}
            except (TimeoutError, ChildProcessError) as error:
                results[name] = {"failure": str(error), "peers": {}}
                continue
            if task_file is None:
                continue
            # The two forms of De Moor's model are one problem, so one run of the slow peer serves both.
            if name == "perishable_events" and _same_answer(task_file, Path(folder, "perishable")):
                row["peers"] = results["perishable"]["peers"]
                continue
            for peer, candidates in WORKLOADS[name].peers.items():
                print(f"{name}: {peer}", file=sys.stderr)
                row["peers"][peer] = try_peer(peer, candidates, task_file, limit)
    return results


def _same_answer(*files: Path) -> bool:
    tasks = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
    return len(tasks) == 2 and np.abs(tasks[0].value - tasks[1].value).max() <= 2 * tasks[0].tol


def try_peer(peer: str, candidates: list[Row], task_file: Path, limit: float) -> list[Row]:
    """One row for each of the peer's settings."""
    if importlib.util.find_spec(peer) is None:
        return [{"settings": {}, "note": "not installed, so skipped"}]
    rows = [{"settings": settings, "note": "not tried"} for settings in candidates]
    try:
        for row in stream(peers.search, peer, candidates, task_file, limit):
            rows[candidates.index(row["settings"])] = row
    except TimeoutError:
        pass  # The row of the settings that overran already says so.
    except ChildProcessError as error:
        return [row if "time" in row else row | {"note": f"failed: {error}"} for row in rows]
    return rows


def failed(results: dict[str, Row]) -> bool:
    """Whether jaxdp failed, or gave an answer that a peer disputes at every setting that it finished."""
    for row in results.values():
        finished = [[trial for trial in trials if "error" in trial] for trials in row["peers"].values()]
        if "failure" in row or any(some and not any("time" in t for t in some) for some in finished):
            return True
    return False


def _label(settings: Row) -> str:
    return " ".join(
        str(value) if key in ("method", "algorithm") else f"{key}={value}" for key, value in settings.items()
    )


def _summary(name: str, row: Row, machine: Row) -> list[str]:
    if "failure" in row:
        return [name, f"**failed**: {row['failure']}", *[""] * (len(_HEADER) - 2)]
    goal = WORKLOADS[name].target
    timed = [(peer, trial) for peer, trials in row["peers"].items() for trial in trials if "time" in trial]
    against = ["", "", "", f"{goal}x" if goal else ""]
    if timed:
        peer, best = min(timed, key=lambda pair: pair[1]["time"])
        speedup = best["time"] / row["time"]
        met = target(against[3], speedup >= goal) if goal else ""
        against = [f"{peer} {_label(best['settings'])}", seconds(best["time"]), ratio(speedup), met]
    floor = max(row["bytes"] / machine["bandwidth"], row["operations"] / machine["matrix_rate"])
    share = f"{floor / row['time']:.1%} ({row['iterations']:.3g} passes)"
    times = seconds(row["time"]), seconds(row.get("eager")), *rival.cells(row["loop"], row["time"])
    allowed = 3 * row["loop"]["temp"] + row["model_bytes"]
    memory = size(row["temp"]), size(row["loop"]["temp"]), target(size(allowed), row["temp"] <= allowed)
    return [name, *times, *against, share, seconds(row["first"]), *memory, size(row["peak"])]


def report(results: dict[str, Row], machine: Row) -> str:
    parts = [markdown.table(_HEADER, [_summary(name, row, machine) for name, row in results.items()])]
    rows = [
        [name, peer, "; ".join(map(_outcome, trials))]
        for name, row in results.items()
        for peer, trials in row["peers"].items()
    ]
    return "\n\n".join(parts + ([markdown.table(["Workload", "Peer", "Times"], rows)] if rows else []))


def _outcome(trial: Row) -> str:
    return f"{_label(trial['settings'])}: {trial.get('note') or seconds(trial['time'])}".removeprefix(": ")
