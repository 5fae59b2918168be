"""The suite's own settings for a card, with a mock in the card's place."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests import conftest

needs_the_flag = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="XLA ignores --xla_cpu_ftz=false")


@pytest.mark.parametrize(("backend", "cores", "processes"), [("gpu", 16, 8), ("gpu", 2, 2), ("cpu", 16, 2)])
def test_processes_share_a_card(backend, cores, processes, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    option = SimpleNamespace(numprocesses=None, file_or_dir=[], usepdb=False)
    conftest.pytest_cmdline_main(SimpleNamespace(option=option, getoption=lambda _: False))
    assert option.numprocesses == processes
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@needs_the_flag
def test_only_an_accelerator_keeps_subnormals(on_accelerator):
    assert (float(jax.jit(lambda x: x * 0.25)(np.finfo(np.float32).tiny)) > 0) == on_accelerator


@needs_the_flag
def test_as_accelerator_keeps_them_on_a_cpu():
    test = f"{__file__}::test_only_an_accelerator_keeps_subnormals"
    command = [sys.executable, "-m", "pytest", "-q", "--as-accelerator", test]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
