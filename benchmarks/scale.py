"""Runs on shapes: against bare SimPy, at 131,072 ranks, and as the ranks and the steps grow.

Each measurement has a fresh interpreter. Name rows to run only those: cost, stall, growth, memory.
"""

import json
import resource
import statistics
import subprocess
import sys
import time

ROUNDS = 3
RANKS, SHORT, LONG = 16_384, 20, 100


def training(ranks, steps, computes=False, stalled=None):
    step = [{"compute": "300ms"}] * computes + [{"all_reduce": {"bytes": "256MiB"}}]
    stall = {"stall": {"rank": stalled, "before": "all_reduce", "nth": steps - 3}}
    return {
        "backend": "nccl",
        "cluster": {"gpu": "h100", "nodes": ranks // 8, "gpus_per_node": 8},
        "data": False,
        "steps": [{"repeat": steps, "steps": step}],
        "faults": [stall] * (stalled is not None),
    }


def emulate(*sizes):
    import dryrank

    dryrank.run(training(8, 1))  # for the imports
    began = time.perf_counter()
    result = dryrank.run(training(*sizes))
    return time.perf_counter() - began, result.outcome, result.culprits


def bare_simpy(processes, timeouts):
    import simpy

    def life():
        for _ in range(timeouts):
            yield env.timeout(1)

    began, env = time.perf_counter(), simpy.Environment()
    for _ in range(processes):
        env.process(life())
    env.run()
    return time.perf_counter() - began, "ok", []


def measure(work, *sizes, expected=("ok", [])):
    """Seconds, and the process's peak in MiB."""
    command = [sys.executable, __file__, "--measure", json.dumps([work.__name__, sizes])]
    seconds, *verdict, peak = json.loads(subprocess.check_output(command))
    if tuple(verdict) != expected:
        sys.exit(f"{work.__name__}{sizes} gave {verdict}, not {expected}")
    return seconds, peak


def medians(*jobs):
    """Of seconds, with the jobs taking turns."""
    rounds = [[measure(*job)[0] for job in jobs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def cost():
    jobs = (emulate, RANKS, SHORT), (emulate, RANKS, LONG), (bare_simpy, RANKS, SHORT)
    short, long, bare, steps = medians(*jobs, (emulate, RANKS, SHORT, True))
    timeout, one_more = bare / RANKS / SHORT, (long - short) / RANKS / (LONG - SHORT)
    print(f"A bare SimPy timeout among {RANKS:,} processes: {timeout * 1e6:.1f} us")
    yield "One more all-reduce of a rank, in timeouts", one_more / timeout, 4
    yield f"A whole run of {LONG}, for each", long / RANKS / LONG / timeout, 4
    yield f"A whole run of {SHORT}, for each", short / RANKS / SHORT / timeout, None
    yield "The same with a compute before each, for each step", steps / bare / 2, None
    yield "A rank's start and end", (short / RANKS - SHORT * one_more) / timeout, None


def stall():
    seconds, peak = measure(emulate, 131_072, SHORT, True, 90_001, expected=("hang", [90_001]))
    yield "131,072 ranks x 20 steps with a stall: MiB", peak, 2048
    yield "The same: seconds", seconds, None


def growth():
    few, more_ranks, more_steps = medians(
        (emulate, 1600, SHORT), (emulate, 16_000, SHORT), (emulate, 1600, 10 * SHORT)
    )
    yield "16,000 ranks against 1,600: times as long", more_ranks / few, 12
    yield "200 steps against 20: times as long", more_steps / few, 12


def memory():
    (_, one), (_, three) = measure(emulate, 1000, 1000), measure(emulate, 1000, 3000)
    yield "A million operations: MiB", one, None
    yield "Three million against one: times the memory", three / one, 1.1


def main(rows):
    missed = False
    for row in (cost, stall, growth, memory):
        for what, figure, most in row() if row.__name__ in rows or not rows else ():
            missed |= (is_missed := most is not None and figure > most)
            target = "" if most is None else f"at most {most:,}" + "  MISSED" * is_missed
            print(f"{what:56}{figure:9,.2f}  {target}", flush=True)
    return int(missed)


if __name__ == "__main__":
    if sys.argv[1:2] != ["--measure"]:
        sys.exit(main(sys.argv[1:]))
    name, sizes = json.loads(sys.argv[2])
    found = {"emulate": emulate, "bare_simpy": bare_simpy}[name](*sizes)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(json.dumps([*found, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit]))
