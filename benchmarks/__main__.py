"""Times jaxdp beside other solvers, and prints Markdown tables."""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks import compare, extras, households, life_cycle, machine, tandem
from benchmarks.measure import isolated, row_or_failure
from benchmarks.workloads import WORKLOADS

ALONE = {"tandem": tandem, "life_cycle": life_cycle}
"""The workloads with a table of their own."""


def main() -> int:
    workloads = [*WORKLOADS, *households.HOUSEHOLDS, *ALONE]
    choices = f"Workloads: {', '.join(workloads)}. Extras: {', '.join(extras.EXTRAS)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=choices)
    parser.add_argument("names", nargs="*", help="the workloads, or the extras, to run (default: all)")
    parser.add_argument(
        "--extras", action="store_true", help="compilation, gradients, latency and large models, on the CPU"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true", help="time jaxdp beside the loop alone")
    parser.add_argument("--limit", type=float, default=6.0, help="the most seconds for one call of a rival")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    known = extras.EXTRAS if args.extras else workloads
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    if not (args.scale > 0 and args.limit > 0):
        parser.error("--scale and --limit must be positive.")
    names = args.names or list(known)

    if args.extras:
        os.environ["JAX_PLATFORMS"] = "cpu"
    host = isolated(machine.rates, args.scale)
    if args.extras:
        results = extras.run(names, args.seed, args.scale)
        tables, failed = extras.report(results), any("failure" in row for row in results.values())
    else:
        stored = [name for name in names if name in WORKLOADS]
        results = compare.run(stored, args.seed, args.scale, not args.no_peers, args.limit)
        by_hand = {
            name: row_or_failure(households.run, name, args.scale) for name in names if name in households.HOUSEHOLDS
        }
        reports = [compare.report(results, host) if results else "", households.report(by_hand) if by_hand else ""]
        for name in filter(names.__contains__, ALONE):
            by_hand[name] = row_or_failure(ALONE[name].run, args.scale)
            reports.append(ALONE[name].report(by_hand[name]))
        tables = "\n\n".join(filter(None, reports))
        failed = compare.failed(results) or any("failure" in row for row in by_hand.values())
        results |= by_hand
    rates = f"Reads {host['bandwidth'] / 1e9:.1f} GB/s; {host['matrix_rate'] / 1e9:.1f} float64 GFLOP/s."
    print(f"{host['description']}\n{rates} Scale {args.scale:g}, seed {args.seed}.\n\n{tables}")
    if args.json:
        record = {"machine": host, "scale": args.scale, "seed": args.seed, "results": results}
        args.json.write_text(json.dumps(record, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
