"""`dryrank fit` on real Gloo: fit to some sizes, and predict the sizes in between."""

import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import dryrank
from dryrank.cli.main import main as command

RANKS = 2  # so that each has a core
ROUNDS = 15
FITTED = [4**power for power in range(5, 13)]  # 1 KiB to 16 MiB
HELD_OUT = [2 * size for size in FITTED]
TARGET = 0.25


def sweep(sizes, rounds):
    steps = [{"all_reduce": {"bytes": size}} for size in sizes]
    return {"world": RANKS, "backend": "gloo", "steps": [{"repeat": rounds, "steps": steps}]}


def times(trace):
    """By size, the median from when the last rank came to when the last was done."""
    operations, found = defaultdict(list), defaultdict(list)
    for call in trace["calls"]:
        operations[call["seq"]].append(call)
    for calls in operations.values():
        took = max(call["ended"] for call in calls) - max(call["posted"] for call in calls)
        found[calls[0]["bytes"]].append(took)
    return {size: statistics.median(each) for size, each in found.items()}


def main():
    # One run measures both sets, so that the machine's load is the same for them.
    real = dryrank.run(sweep(sorted(FITTED + HELD_OUT), ROUNDS), hardware=True)
    measured, seen = times(real.trace), real.to_dict()
    seen["trace"]["calls"] = [call for call in seen["trace"]["calls"] if call["bytes"] in FITTED]
    with tempfile.TemporaryDirectory() as folder:
        result, machine = Path(folder, "real.json"), Path(folder, "mine.yaml")
        result.write_text(json.dumps(seen))
        if status := command(["fit", str(result), "-o", str(machine)]):
            return status
        print(machine.read_text())
        fitted = times(dryrank.run(sweep(HELD_OUT, 1), cluster=machine).trace)
    nominal = times(dryrank.run(sweep(HELD_OUT, 1)).trace)
    print(f"{'Held-out bytes':>14}{'real Gloo':>12}{'fitted':>12}{'nominal':>12}")
    for size in HELD_OUT:
        cells = (f"{it[size] * 1e6:>9,.0f} us" for it in (measured, fitted, nominal))
        print(f"{size:>14,}{''.join(cells)}")
    error, before = (
        statistics.median(abs(it[size] / measured[size] - 1) for size in HELD_OUT)
        for it in (fitted, nominal)
    )
    print(f"{'Median error':>14}{'':>12}{error:>12.1%}{before:>12.1%}  target: {TARGET:.0%}")
    return int(error > TARGET)


if __name__ == "__main__":
    sys.exit(main())
