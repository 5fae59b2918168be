"""The benchmark commands run, and their answers are right. Nothing here depends on how long they take."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import compare
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import steps
from benchmarks.peers import Task
from benchmarks.tables import Tables


def run(*arguments: str) -> str:
    settings = {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_gpu_check_passes_at_its_small_setting() -> None:
    count = len(steps.plan(small=True))
    assert f"{count} of {count} steps passed" in run("benchmarks.gpu", "--small")


def test_the_gpu_check_begins_with_the_answers_and_the_batches(capsys) -> None:
    def listed(*arguments):
        assert gpu.main(["--list", *arguments]) == 0
        return capsys.readouterr().out.split()

    assert list(dict.fromkeys(label.split("/")[0] for label in listed())) == ["answers", "batches", "backups", "models"]
    assert listed("models/queue/float64", "backups") == [
        "backups/dense/float32",
        "backups/sparse/float32",
        "models/queue/float64",
    ]
    with pytest.raises(SystemExit):
        listed("batch")
    assert "unknown: batch." in capsys.readouterr().err


def test_the_gpu_check_stops_in_time_and_resumes(capsys, monkeypatch) -> None:
    """On a mock card, each step takes 80 s, and the third hangs."""
    clock, started = [0.0], []

    def stream(_, plan, small, patience):
        yield {"description": "A card.", "platform": "gpu"}
        for step in plan:
            shown.append(capsys.readouterr().out)
            assert all(label in "".join(shown) for label in started)  # Each result is printed as it comes.
            started.append(step.label)
            clock[0] += patience if len(started) == 3 else 80
            if len(started) == 3:
                raise TimeoutError("stopped")
            yield {"cells": ["right"]}

    monkeypatch.setattr(gpu, "stream", stream)
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    arguments, codes, shown = [], [], []
    while arguments is not None:
        clock[0] = 0
        codes.append(gpu.main(arguments))
        assert clock[0] < 600
        shown.append(capsys.readouterr().out)
        resume = shown[-1].partition("To go on: python -m benchmarks.gpu ")[2]
        arguments = resume.split() or None
    assert started == [step.label for step in steps.plan(small=False)] and codes == [1, 0, 0, 0]


def test_a_workload_agrees_with_its_peer(tmp_path: Path) -> None:
    output = run(
        "benchmarks",
        "policy_batch",
        "--scale",
        "1e-4",
        "--limit",
        "600",
        "--json",
        str(tmp_path / "results.json"),
    )
    (trial,) = json.loads((tmp_path / "results.json").read_text())["results"]["policy_batch"]["peers"]["numpy"]
    assert trial["error"] <= 1e-6
    assert "| numpy LU |" in output


def test_a_peer_that_disagrees_is_not_timed_and_fails_the_run(tmp_path: Path) -> None:
    earns_one = Tables(None, np.ones((1, 1, 1)), np.ones((1, 1)), 0.5, np.ones((1, 1)))
    task_file = tmp_path / "task"
    task_file.write_bytes(pickle.dumps(Task(earns_one, tol=1e-6, value=np.array([[2.001]]))))
    (trial,) = compare.try_peer("numpy", [{"method": "LU"}], task_file, limit=600)
    assert "time" not in trial
    assert compare.failed({"workload": {"peers": {"numpy": [trial]}}})


@pytest.mark.full
def test_the_households_agree_with_their_loops() -> None:
    assert "aiyagari, stationary distribution |" in run("benchmarks", "savings", "aiyagari", "--scale", "0.1")


@pytest.mark.full
def test_the_tandem_queue_agrees_with_its_rivals() -> None:
    assert "tandem, stationary distribution |" in run("benchmarks", "tandem", "--scale", "0.02")


@pytest.mark.full
def test_the_life_cycle_agrees_with_its_scan() -> None:
    assert "life_cycle, value and gradient |" in run("benchmarks", "life_cycle", "--scale", "0.02")
