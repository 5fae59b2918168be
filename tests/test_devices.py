"""Sharded models and batches give the values and gradients of SciPy's sparse LU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start(n_devices, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(n_devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.on_devices", *arguments]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parents[1],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=400)[0]
            assert process.returncode == 0, output[-4000:]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    "what",
    [
        "dense,sparse,example,explicit,batch,explicit context",
        pytest.param("event,operator,grid,unsharded,explicit batch", marks=pytest.mark.full),
    ],
)
def test_four_devices(what):
    finish(start(4, what))


@pytest.mark.full
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    finish(*(start(2, "sparse", address, str(rank)) for rank in range(2)))
