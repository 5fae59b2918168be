"""Settings for the whole suite.

Nearly all of its time is compilation. So by default the largest tables run a subset that covers each row and column.
`pytest --full` runs them whole.
"""

import gc
import os

import jax
import numpy as np
import pytest

from jaxdp.models import band

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"
# Or else the first process to touch a card reserves 75% of it, and leaves none for the others or their subprocesses.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With a card, the time goes to compiling on the host. More processes would wait for the longest file.
MOST_PROCESSES_ON_A_CARD = 8
OPTIONAL = {"cloudpickle", "gymnasium", "matplotlib", "optax", "pandas"}
# The tests of one file run in one process, to share compiled programs. So do these files.
SHARES_PROGRAMS_WITH = {
    "test_cycles": "test_solver_table",
    "test_dead_ends": "test_solver_table",
    "test_docs": "test_examples",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every table entry")
    parser.addoption("--as-accelerator", action="store_true", help="take a card's branches, and keep subnormals")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Shares the whole suite among two processes, or more on a card, unless `-n` says otherwise."""
    if config.getoption("--as-accelerator"):  # XLA reads its flags when it starts.
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_ftz=false"
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True  # A worker parses the command line anew, so it misses the choice below.
        return
    unset = getattr(config.option, "numprocesses", 0) is None
    if unset and not config.option.file_or_dir and not config.option.usepdb:
        most = 2 if jax.default_backend() == "cpu" else MOST_PROCESSES_ON_A_CARD
        config.option.numprocesses, config.option.dist = max(2, min(most, os.cpu_count() // 2)), "loadgroup"


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "cpu_branches: reads a program for a CPU, which --as-accelerator cannot make")
    if config.getoption("--as-accelerator"):
        jax.lax.platform_dependent, band.in_host_memory = _accelerators_branch, lambda _: False


def _accelerators_branch(*arguments, cpu, default):
    return default(*arguments)


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", _accelerators_branch)


@pytest.fixture
def on_accelerator(request):
    return jax.default_backend() != "cpu" or request.config.getoption("--as-accelerator")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_branches") and item.config.getoption("--as-accelerator"):
        pytest.skip("needs a CPU's branches")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(SHARES_PROGRAMS_WITH.get(item.path.stem, item.path.stem)))
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test whose example or page needs a package that is missing, as on a machine with little but JAX."""
    try:
        return (yield)
    except ImportError as error:
        missing = (error.__cause__ if isinstance(error.__cause__, ImportError) else error).name
        if missing in OPTIONAL:
            pytest.skip(f"needs {missing}")
        raise


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test in JAX's default mode and with 64-bit types on."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def freeze_the_heap():
    """JAX's caches hold millions of objects, which Python would search for garbage again and again."""
    gc.collect()
    gc.freeze()
