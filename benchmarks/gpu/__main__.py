"""Checks jaxdp's answers on a GPU, and times it beside the hand-written loop. Exits with 1 if any step fails."""

import argparse
import contextlib
import sys
import time
from collections.abc import Generator

from benchmarks import markdown
from benchmarks.gpu import steps
from benchmarks.measure import Row, stream

# The seconds after which a step is stopped.
_PATIENCE = 90
_TIMINGS = ["Step", "Values", "jaxdp", "First call", "The loop", "Ratio"]
_HEADERS = {
    "answers": ["Step", "Error against the host", "Bound"],
    "batches": _TIMINGS,
    "backups": ["Step", "Model", "Time", "Copy bandwidth", "Share of it", "Target"],
    "models": _TIMINGS,
}


def _results(plan: list[steps.Step], small: bool) -> Generator[Row, None, None]:
    """The device, then a row for each step. One that hangs or crashes ends its process, not the run."""
    left, patience = list(plan), _PATIENCE * (10 if small else 1)
    while left:
        with contextlib.closing(stream(steps.run, left.copy(), small, patience=patience)) as rows:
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"parts ({', '.join(_HEADERS)}) or steps to run (default: all)")
    parser.add_argument("--list", action="store_true", help="name the steps in their order, and run none")
    parser.add_argument("--after", metavar="STEP", help="skip the steps up to and including this one")
    parser.add_argument(
        "--minutes", type=float, default=9.5, help="start no step that could end after this time (default: 9.5)"
    )
    parser.add_argument("--small", action="store_true", help="a few tiny models, for a CPU; times mean nothing")
    return parser


def _chosen(plan: list[steps.Step], names: list[str], after: str | None) -> list[steps.Step]:
    """Raises ValueError for a name that is no part or step."""
    labels = [step.label for step in plan]
    if unknown := ({*names} - {*_HEADERS, *labels}) | ({after} - {None, *labels}):
        raise ValueError(f"unknown: {min(unknown)}. The parts are {', '.join(_HEADERS)}, and --list names the steps.")
    later = plan if after is None else plan[labels.index(after) + 1 :]
    return [step for step in later if not names or step.part in names or step.label in names]


def main(arguments: list[str]) -> int:
    start, parser = time.perf_counter(), _parser()
    args = parser.parse_args(arguments)
    try:
        plan = _chosen(steps.plan(args.small), args.names, args.after)
    except ValueError as error:
        parser.error(str(error))
    if args.list or not plan:
        print("\n".join(step.label for step in plan) or "No step is left.")
        return 0

    part, done, failures = None, 0, 0
    with contextlib.closing(_results(plan, args.small)) as results:
        device = next(results)
        if device["platform"] == "cpu" and not args.small:
            parser.error("JAX finds no GPU. Install its CUDA build, or pass --small.")
        print(device["description"], flush=True)
        for step, row in zip(plan, results, strict=True):
            if step.part != part:
                part = step.part
                print("\n" + markdown.table(_HEADERS[part], []))
            done += 1
            failures += "failure" in row
            print(markdown.line([step.label, *(row.get("cells") or [row["failure"]])]), flush=True)
            if time.perf_counter() - start + _PATIENCE > 60 * args.minutes:
                break
    print(f"\n{done - failures} of {done} steps passed in {time.perf_counter() - start:.0f} s.")
    if done < len(plan):
        resume = [parser.prog, *args.names, *["--small"] * args.small, "--after", plan[done - 1].label]
        print(f"{len(plan) - done} are left for lack of time. To go on: {' '.join(resume)}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
