"""A sample of torch's own distributed tests under `pytest --dryrank`, and on spawned Gloo."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from hwmode.settings import LOOPBACK_INTERFACE

ROOT = Path(__file__).parent.parent
SUITE = "tests/torch_suite/suite.py"
VARIABLES = {"BACKEND": "gloo", "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
CANDIDATES_FOR_EACH = 6  # about a third of the tests run without GPUs
TARGET = 15


def run_pytest(*arguments, **variables):
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    environment = os.environ | VARIABLES | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def seconds_of_those_that_pass(names, *options, **variables):
    """From set-up to tear-down, so with the start of the ranks and without pytest's own."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        tests = (f"{SUITE}::TestTorch::{name}" for name in names)
        run_pytest(f"--junitxml={report.name}", *options, *tests, **variables)
        cases = ElementTree.parse(report.name).iter("testcase")
    return {it.get("name"): float(it.get("time")) for it in cases if it.find("skipped") is None}


def sample(count, seed):
    """Of the tests that need no GPU."""
    listing = run_pytest("--collect-only", SUITE).splitlines()
    names = [line.rpartition("::")[2] for line in listing if line.startswith(f"{SUITE}::")]
    candidates = random.Random(seed).sample(names, min(CANDIDATES_FOR_EACH * count, len(names)))
    passed = seconds_of_those_that_pass(candidates, "--dryrank", "--dryrank-gpus=0")
    return [name for name in candidates if name in passed][:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    names = sample(options.tests, options.seed)

    # Emulated on both sides of the real run, so that a busy spell of the machine hits both alike.
    before = seconds_of_those_that_pass(names, "--dryrank")
    real = seconds_of_those_that_pass(names, **NO_GPUS)
    after = seconds_of_those_that_pass(names, "--dryrank")

    ratios = []
    print(f"{'':64}{'real Gloo':>10}{'emulated':>10}")
    for name in names:
        emulated = (before[name] + after[name]) / 2
        ratios.append(real[name] / emulated)
        print(f"{name:64.63}{real[name]:8.2f} s{emulated:8.2f} s{ratios[-1]:7.1f}")
    median = statistics.median(ratios)
    print(f"the median of {len(names)} tests is {median:.1f} times as fast (target {TARGET})")
    return int(median < TARGET)


if __name__ == "__main__":
    sys.exit(main())
