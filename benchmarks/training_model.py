"""Predicted tokens a second and peak memory, against published measurements of training jobs.

Give the table of measurements as the argument. Its columns are those that language_model.py reads,
and `model`, `gpu`, `gpus`, `tokens_per_second_per_gpu`, `reserved_gib` and `note`.
"""

import argparse
import csv
import json
import re
import sys
from pathlib import Path

import dryrank

PROGRAM = Path(__file__).parent / "programs" / "language_model.py"
MOST_ERRORS = {"tokens/s": 0.2, "GiB": 0.15}


def cluster_of(row, notes):
    """A note may describe a variant of the GPU, or say that it is the same as the one before."""
    notes.append(notes[-1] if row["note"].startswith("the same") else row["note"])
    cluster = {"machine": f"dgx-{row['gpu']}"}
    if variant := re.search(r"(\d+) GB \w+ at ([\d.]+) TB/s", notes[-1]):
        cluster["gpu"] = f"{row['gpu']}-{variant[1]}gb"
        cluster["gpu_memory_bandwidth"] = f"{float(variant[2]) * 1000:.0f}GB/s"
    return cluster


def figures_of(row, cluster):
    arguments = {"args": [json.dumps(row)], "cluster": cluster, "data": False, "max_steps": 2}
    result = dryrank.run(PROGRAM, int(row["gpus"]), **arguments)
    assert result.outcome == "ok", result
    tokens = int(row["sequence"]) * int(row["microbatch"]) * int(row["accumulation"])
    yield "tokens/s", tokens / result.profile.steps[0].seconds, row["tokens_per_second_per_gpu"]
    yield "GiB", result.profile.memory[0].reserved / 2**30, row["reserved_gib"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?")
    parser.add_argument("--row", type=int, action="append", help="from 1; may repeat")
    options, has_missed, notes = parser.parse_args(), False, []
    if options.table is None:
        print("skipped: no table of measurements was given")
        return False
    for number, row in enumerate(csv.DictReader(options.table.read_text().splitlines()), start=1):
        cluster = cluster_of(row, notes)
        for unit, own, measured in (
            figures_of(row, cluster) if number in (options.row or [number]) else ()
        ):
            line = f"{row['model']:12}{row['gpus']:>4} {row['gpu']:6}{own:10,.1f} {unit:9}"
            if measured:
                error = own / float(measured) - 1
                is_met = abs(error) <= MOST_ERRORS[unit]
                line += (
                    f"against {float(measured):9,.1f} {error:+7.1%}{'' if is_met else '  MISSED'}"
                )
                has_missed |= not is_met
            print(line, flush=True)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
