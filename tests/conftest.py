"""Settings for the whole suite. Nearly all of its time is compilation, so programs are compiled with little
optimisation; set JAXDP_TEST_OPTIMISED=1 to test them as users get them."""

import os

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_disable_most_optimizations", not os.environ.get("JAXDP_TEST_OPTIMISED"))


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test in JAX's default mode and with 64-bit types on."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
