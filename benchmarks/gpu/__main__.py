"""Checks jaxdp's answers on a GPU, and times it beside the hand-written loop. Exits with 1 if any step fails."""

import argparse
import sys
import time
from collections.abc import Iterator

from benchmarks import markdown
from benchmarks.gpu import steps
from benchmarks.measure import Row, stream

_PATIENCE = 90
_HEADERS = {
    "answers": ["Answer", "Type", "Error against the host", "Bound"],
    "backups": ["Backup", "Type", "Model", "Time", "Copy bandwidth", "Share of it", "Target"],
    "workloads": ["Workload", "Type", "Values", "jaxdp", "First call", "The loop", "Ratio"],
}


def _results(plan: list[steps.Step], small: bool) -> Iterator[Row]:
    """The device, then a row for each step. One that hangs or crashes ends its process, not the run."""
    left = list(plan)
    while left:
        rows = stream(steps.run, left.copy(), small, patience=_PATIENCE * (10 if small else 1))
        device = next(rows)
        if len(left) == len(plan):
            yield device
        try:
            for row in rows:
                left.pop(0)
                yield row
        except (TimeoutError, ChildProcessError) as error:
            left.pop(0)
            yield {"failure": f"**failed**: {error}"}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a few tiny models, for a CPU; times mean nothing")
    small, start = parser.parse_args().small, time.perf_counter()
    plan = steps.plan(small)
    results = _results(plan, small)
    device = next(results)
    if device["platform"] == "cpu" and not small:
        results.close()
        parser.error("JAX finds no GPU. Install its CUDA build, or pass --small.")
    print(device["description"])
    section, failures = None, 0
    for step, row in zip(plan, results, strict=True):
        if step.section != section:
            section = step.section
            print("\n" + markdown.table(_HEADERS[section], []))
        failures += "failure" in row
        print(markdown.line([step.name, step.dtype, *(row.get("cells") or [row["failure"]])]), flush=True)
    print(f"\n{len(plan) - failures} of {len(plan)} steps passed in {time.perf_counter() - start:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
