"""Settings for the whole suite.

Nearly all of its time is compilation. So by default programs are compiled with little optimisation, and the
largest tables run a subset that covers each row and column. `pytest --full` does neither, and takes hours.
"""

import os

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"
OPTIONAL = {"gymnasium", "matplotlib", "optax", "pandas"}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every table entry, fully optimised")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")


def pytest_collection_modifyitems(config, items):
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
