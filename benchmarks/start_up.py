"""A marked test of 4 ranks and 12 small collectives, beside the same on spawned Gloo."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch
import torch.distributed as dist
from common.mix import collectives
from common.rows import Row, against, medians, report

WORLD = 4
HERE = Path(__file__).parent


def spawned_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD)
    collectives(rank, 12)
    dist.destroy_process_group()


def spawned_gloo():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(spawned_rank, (f"{folder}/store",), nprocs=WORLD)


def marked_test(**variables):
    """The median of a session's tests, as pytest times them."""
    with tempfile.NamedTemporaryFile() as junit:
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider"]
        command += [f"--rootdir={HERE}", f"--junitxml={junit.name}", "programs/marked_tests.py"]
        subprocess.check_output(command, cwd=HERE, env=os.environ | variables)
        cases = ElementTree.parse(junit.name).iter("testcase")
        return statistics.median(float(case.get("time")) for case in cases)


def marked_tests():
    settings = {}, {"DRYRANK_FORK": "0"}, {"ISOLATION": "thread"}
    ways = (partial(marked_test, **variables) for variables in settings)
    gloo, forked, reused, threads = medians(3, spawned_gloo, *ways)
    yield Row(f"By default, {against(forked, gloo)}: times as fast", gloo / forked, least=80)
    yield Row(f"With no fork, {against(reused, gloo)}: times as fast", gloo / reused, least=30)
    yield Row(f"On threads, {against(threads, gloo)}: times as fast", gloo / threads, least=300)


def bare_forks():
    """The floor of the default: forks of a process that has imported torch, which only exit."""

    def fork():
        for pid in [os.fork() or os._exit(0) for _ in range(WORLD)]:
            os.waitpid(pid, 0)

    yield Row("Four bare forks: milliseconds", medians(21, fork)[0] * 1000)


if __name__ == "__main__":
    report(marked_tests, bare_forks)
