"""What users wait for is compilation, which goes with the size of the program. Nothing here is timed."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdp
from benchmarks import waiting

# About a tenth above the counts for a CPU, on the oldest and the newest JAX. The hand-written loop has 110 to 160.
MOST_OPERATIONS = {
    ("dense", "jit, short"): 2200,
    ("dense", "jit, long"): 2950,
    ("dense", "grad, short"): 2500,
    ("dense", "grad, long"): 4050,
    ("dense", "vmap"): 6750,
    ("sparse", "jit, short"): 2700,
    ("sparse", "jit, long"): 3600,
    ("sparse", "grad, short"): 3100,
    ("sparse", "grad, long"): 5250,
    ("sparse", "vmap"): 8950,
}


@pytest.mark.cpu_branches
@pytest.mark.parametrize(("kind", "name"), MOST_OPERATIONS)
def test_a_lowered_program_stays_small(kind, name):
    lowered = jax.jit(waiting.PROGRAMS[name].function).trace(waiting.model(kind)).lower(lowering_platforms=("cpu",))
    assert lowered.as_text().count("stablehlo.") <= MOST_OPERATIONS[kind, name]


def test_a_plain_call_compiles_only_the_stages_that_it_runs(caplog):
    ring = jaxdp.MDP(np.roll(np.eye(23), 1, 1)[:, None], 1 + np.eye(23, 1))  # No other test has this shape.

    def compiled_for(gamma):
        caplog.clear()
        with jax.log_compiles():
            assert jaxdp.solve(ring, gamma).value[0] == pytest.approx(1 / (1 - gamma) + 1 / (1 - gamma**23), rel=1e-5)
        return [stage for stage in ("first", "second", "both") if f"Compiling jit({stage})" in caplog.text]

    assert [compiled_for(gamma) for gamma in (0.5, 0.6, 0.999, 0.9999)] == [["first"], [], ["second"], []]


MANY_SIZES = """
import mmap, sys, pathlib, jax, numpy as np, jaxdp

def maps():
    return len(pathlib.Path("/proc/self/maps").read_bytes().splitlines())

def check(solve, n):
    ring = jaxdp.MDP(np.roll(np.eye(n), 1, 1)[:, None], np.eye(n, 1))
    assert abs(solve(ring).value[0] - 1 / (1 - 0.5**n)) < 1e-5

def plain(mdp):
    return jaxdp.solve(mdp, 0.5)

count, crowded, jitted = map(int, sys.argv[1:])
traces, own = [], jax.jit(lambda x: traces.append(x) or x + 1)
solve, seen = jax.jit(plain) if jitted else plain, []
own(0)
limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
for n in range(2, 2 + count):
    check(solve, n)
    seen.append(maps())
    if crowded and len(seen) == 3:  # Maps of the caller's own leave room for one more size and a half.
        held = [mmap.mmap(-1, 1) for _ in range(3 * limit // 4 - seen[2] - 3 * (seen[2] - seen[1]) // 2)]
assert max(seen) < 3 * limit // 4 + 2000 and (not crowded or min(np.diff(seen)) < 0), seen
own(0)
assert jitted or len(traces) == 1, "The caller's function was compiled again."
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
@pytest.mark.parametrize("jitted", [0, 1], ids=["plain calls", "under the caller's jit"])
@pytest.mark.parametrize(("count", "crowded"), [(7, 1), pytest.param(300, 0, marks=pytest.mark.full)])
def test_one_process_solves_models_of_many_sizes(count, crowded, jitted):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 2**17:
        pytest.skip("this system allows more maps than any test could use")
    command = [sys.executable, "-c", MANY_SIZES, *map(str, (count, crowded, jitted))]
    done = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
