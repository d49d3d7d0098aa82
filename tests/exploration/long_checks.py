"""Explores the cases from public reports, at a length that `make test` has no time for."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import dryrank

FOLDER = Path(__file__).parents[1] / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())
NEED_A_SCHEDULE = [case for case in CASES if case["needs"] == "schedule"]


def explore(case, **options):
    return dryrank.explore(FOLDER / f"{case['name']}.py", case["world"], **options)


def is_found_and_replays(case, seed, replays, file):
    found = explore(case, seed=seed, runs=100, save=file)
    lines = {place.line for finding in found.findings[:1] for place in finding.locations}
    is_right = (
        found.outcome == case["outcome"]
        and case["culprits"] in (None, found.culprits)
        and not lines.isdisjoint(case["lines"])
        and len(found.departures) <= 2
    )
    again = (dryrank.replay(file) for _ in range(replays if is_right else 0))
    same = sum((it.outcome, it.digest) == (found.outcome, found.result.digest) for it in again)
    print(
        f"{case['name']}, seed {seed}: {found.outcome} in run {found.runs}, with "
        f"{len(found.departures)} departures; replayed {same} of {replays} times",
        flush=True,
    )
    return is_right and same == replays


def is_quiet(case, runs, workers):
    exploration = explore(case, runs=runs, workers=workers)
    is_so = exploration.passed and not exploration.findings and exploration.runs == runs
    print(f"{case['name']}, fixed: {f'quiet in {runs} runs' if is_so else exploration}", flush=True)
    return is_so


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--replays", type=int, default=100, help="of seed 0's file; others get 1")
    parser.add_argument("--runs", type=int, default=500, help="of each corrected program")
    parser.add_argument("--workers", type=int)
    asked, held = parser.parse_args(), []
    with dryrank.keep_warm(), tempfile.TemporaryDirectory() as folder:
        for seed in range(asked.seeds):
            replays, file = 1 if seed else asked.replays, Path(folder, "found.replay.json")
            held += [is_found_and_replays(case, seed, replays, file) for case in NEED_A_SCHEDULE]
        os.environ["FIXED"] = "1"
        for case in sorted(CASES, key=lambda it: it not in NEED_A_SCHEDULE) if asked.runs else ():
            held.append(is_quiet(case, asked.runs, asked.workers))
    print(f"{sum(held)} of {len(held)} checks held")
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
