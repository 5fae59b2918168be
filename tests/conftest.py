"""Settings for the whole suite.

Nearly all of its time is compilation. So by default the largest tables run a subset that covers each row and column.
`pytest --full` runs them whole.
"""

import gc
import os

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"
OPTIONAL = {"cloudpickle", "gymnasium", "matplotlib", "optax", "pandas"}
# The tests of one file run in one process, to share compiled programs. So do these files.
SHARES_PROGRAMS_WITH = {
    "test_cycles": "test_solver_table",
    "test_dead_ends": "test_solver_table",
    "test_docs": "test_examples",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every table entry")
    parser.addoption("--as-accelerator", action="store_true", help="take an accelerator's branches, even on a CPU")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Shares the whole suite between two processes, unless `-n` says otherwise or they would share a GPU."""
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True  # A worker parses the command line anew, so it misses the choice below.
        return
    unset = getattr(config.option, "numprocesses", 0) is None
    if unset and not config.option.file_or_dir and not config.option.usepdb and jax.default_backend() == "cpu":
        config.option.numprocesses, config.option.dist = 2, "loadgroup"


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    if config.getoption("--as-accelerator"):
        jax.lax.platform_dependent = _accelerators_branch


def _accelerators_branch(*arguments, cpu, default):
    return default(*arguments)


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", _accelerators_branch)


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
