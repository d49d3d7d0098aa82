"""Runs without data: against bare SimPy, at 131,072 ranks, and as the ranks and the steps grow.

Each measurement has a fresh interpreter.
"""

import resource
import sys
import time
from functools import partial

import simpy
from common.rows import Row, against, fresh, medians, report

import dryrank

STEPS = 20
COMPUTE, LARGE = {"compute": "300ms"}, {"bytes": "256MiB"}
RING = [{"isend": {"dst": "next", **LARGE}}, {"irecv": {"src": "previous", **LARGE}}]
# The steps of one round, and how many operations they are. A wait is not counted.
ROUNDS = {
    "all-reduce": ([COMPUTE, {"all_reduce": LARGE}], 2),
    "mix": ([COMPUTE, {"all_reduce": LARGE}, {"broadcast": LARGE}, {"barrier": {}}], 4),
    "async_op": ([{"all_reduce": {**LARGE, "async_op": True}}, COMPUTE, "wait"], 2),
    "messages": ([COMPUTE, {"batch_isend_irecv": RING}, "wait", {"all_reduce": LARGE}], 4),
}


def emulate(kind, ranks, steps, stalls=False, backend="nccl"):
    """One rank may stall three rounds before the end."""
    stalled = [ranks // 2] * stalls
    scenario = {
        "backend": backend,
        "cluster": {"gpu": "h100", "nodes": ranks // 8, "gpus_per_node": 8},
        "data": False,
        "steps": [{"repeat": steps, "steps": ROUNDS[kind][0]}],
        "faults": [
            {"stall": {"rank": it, "before": "all_reduce", "nth": steps - 3}} for it in stalled
        ],
    }
    result = dryrank.run(scenario)
    assert (result.outcome, result.culprits) == ("hang" if stalls else "ok", stalled), result


def bare_simpy(processes, timeouts):
    def life():
        for _ in range(timeouts):
            yield env.timeout(1)

    env = simpy.Environment()
    for _ in range(processes):
        env.process(life())
    env.run()


def measure(work, *arguments):
    """Seconds, and the process's peak in MiB."""
    emulate("mix", 8, 4, stalls=True)  # for the imports
    began, unit = time.perf_counter(), 2**20 if sys.platform == "darwin" else 2**10
    work(*arguments)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def seconds_of(rounds, *jobs):
    return medians(rounds, *(partial(lambda job: fresh(measure, *job)[0], job) for job in jobs))


def cost():
    for kind, ranks, most in (
        ("all-reduce", 16_384, 4),
        ("mix", 2048, 4),
        ("async_op", 2048, 8),
        ("messages", 2048, 8),
    ):
        operations = ROUNDS[kind][1] * (STEPS - 3)
        jobs = (emulate, kind, ranks, STEPS, True), (bare_simpy, ranks, operations)
        own, bare = seconds_of(3, *jobs)
        what = f"A stall among {ranks:,}, {kind}, {against(own, bare)}: timeouts for an operation"
        yield Row(what, own / bare, most=most)


def stall():
    seconds, peak = fresh(measure, emulate, "all-reduce", 131_072, STEPS, True)
    yield Row(f"A stall among 131,072, in {seconds:.0f} s: MiB", peak, most=2048)


def growth():
    for backend, kind in ("nccl", "mix"), ("gloo", "mix"), ("gloo", "messages"):
        sizes = (1600, 8), (16_000, 8), (1600, 53)  # the last three are not run
        few, *more = seconds_of(3, *((emulate, kind, *size, True, backend) for size in sizes))
        for what, time_taken in zip(("ranks", "steps"), more, strict=True):
            what = f"Ten times the {what}, a stall on {backend}, {kind}: times as long"
            yield Row(what, time_taken / few, most=12)


def memory():
    one, three = (fresh(measure, emulate, "all-reduce", 1000, steps)[1] for steps in (500, 1500))
    yield Row(
        f"Three million operations against one, which takes {one:.0f} MiB", three / one, most=1.1
    )


if __name__ == "__main__":
    report(cost, stall, growth, memory)
