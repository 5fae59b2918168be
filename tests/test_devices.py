"""Sharded models and batches give the values and gradients of SciPy's sparse LU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start(n_devices, *arguments, **settings):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(n_devices), "JAX_PLATFORMS": "cpu"} | settings
    command = [sys.executable, "-m", *arguments]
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
        "dense,sparse,example,explicit,explicit tables,batch,explicit context",
        pytest.param("event,operator,grid,unsharded,explicit batch", marks=pytest.mark.full),
    ],
)
def test_four_devices(what):
    finish(start(4, "tests.on_devices", what))


def test_two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    loopback = {"JAX_COORDINATOR_BIND_ADDRESS": address}
    finish(*(start(2, "tests.on_hosts", address, str(rank), **loopback) for rank in range(2)))
