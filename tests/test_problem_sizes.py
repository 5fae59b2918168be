"""Problems and converters refuse what cannot be built in the memory that there is, and nothing else."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets and reads the limits of a Linux process")

# Each takes over 2 GB at its peak. Many of the finished models would fit in that.
TOO_LARGE = [
    "gambler(goal=60000)",
    "gambler(goal=8000)",
    "forest(10000)",
    "bus_engine(increments=even(10**6))",
    "savings(assets=np.arange(20000.0))",
    "queue(6 * 10**6)",
    "access_control(6000, payments=[1])",
    "inventory(450)",
    "inventory(19, even(900))",
    "car_rental(60)",
    "perishable(7)",
    "perishable(22, max_order=1)",
    "perishable(6, 2, form='events')",
    "perishable(max_demand=10**6)",
    "perishable(max_demand=10**9, form='events')",
    "random_dense(0, 2, 10**8)",
    "garnet(0, 10**7, 4)",
    "garnet(0, 1, 1, 10**8)",
    "slippery_grid(0, 2200)",
    "grid(['.' * 90] * 90)",
    "grid(['.' * 10**4] * 10**4, sparse=True)",
    "jaxdp.from_transitions((s, s, s, 1, 0) for s in range(6000))",
    "jaxdp.from_scipy(sp.coo_array((10**9, 10**5)), sp.coo_array((10**9, 1)))",
    "jaxdp.from_toolbox([sp.coo_array((10**8, 10**8))] * 4, sp.coo_array((10**8, 4)))",
    "jaxdp.from_gymnasium(Holder(P={0: {10**9: [(1, 0, 0, True)]}}))",
    "jaxdp.from_quantecon(Holder(R=np.ones(1), Q=np.ones((1, 1)), s_indices=[0], a_indices=[10**9]))",
    "jaxdp.from_dynamics(np.broadcast_to(1e-4, (10**4, 1, 10**4, 2)), [0])",
]
FITS = "gambler(goal=3000)"  # 0.4 GB

SCRIPT = """
import json, resource, sys, tracemalloc
from types import SimpleNamespace as Holder
import numpy as np, scipy.sparse as sp
import jaxdp
from jaxdp.problems import *

def even(n):
    return np.full(n, 1 / n)

gambler(goal=4)  # Starts JAX's threads, which reserve address space.
taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + 10**9, resource.getrlimit(resource.RLIMIT_AS)[1]))
tracemalloc.start()
results = {}
for call in sys.argv[1:]:
    tracemalloc.reset_peak()
    try:
        text = repr(eval(call))
    except Exception as error:
        text = repr(error)
    results[call] = text, tracemalloc.get_traced_memory()[1]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results():
    """The outcome and the host's peak for each call, in a process that has 1 GB to spare."""
    command = [sys.executable, "-c", "import jax; jax.config.update('jax_platforms', 'cpu')" + SCRIPT, *TOO_LARGE, FITS]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


@pytest.mark.parametrize("call", TOO_LARGE)
def test_a_size_that_cannot_fit_is_refused_before_it_is_allocated(results, call):
    text, peak = results[call]
    assert text.startswith("ValueError") and " GB" in text
    assert peak < 50e6


def test_a_size_that_fits_is_built(results):
    assert results[FITS][0].startswith("SparseMDP(3,001 states")
