"""Whole runs of small all-reduces: threads beside torch's threaded group, and how time grows."""

import argparse
import functools
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg

import dryrank

MOST_GROWTH = 12


def one_by_one(rank, steps):
    values = torch.ones(16)
    for _ in range(steps):
        dist.all_reduce(values)
    assert values[0] > 1


def all_in_flight(rank, steps):
    tensors = [torch.ones(16) for _ in range(steps)]
    for work in [dist.all_reduce(values, async_op=True) for values in tensors]:
        work.wait()
    assert tensors[-1][0] > 1


def emulated(world, steps, isolation="thread", program=one_by_one):
    result = dryrank.run(program, world, "gloo", isolation=isolation, args=(steps,))
    assert result.outcome == "ok", result


def threaded_group(world, steps):
    """As torch's `spawn_threads_and_init_comms` does it, less the test case around it."""
    store, finished = dist.HashStore(), []

    def live(rank):
        dist.init_process_group("threaded", rank=rank, world_size=world, store=store)
        one_by_one(rank, steps)
        dist.destroy_process_group()
        finished.append(rank)

    excepthook = sys.excepthook  # which each init_process_group wraps
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    threads = [threading.Thread(target=live, args=(rank,)) for rank in range(world)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    multi_threaded_pg.ProcessLocalGroup.reset()
    multi_threaded_pg._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)
    sys.excepthook = excepthook
    assert len(finished) == world


class Row(NamedTuple):
    against: str
    run: Callable[[], None]
    other: Callable[[], None]
    rounds: int
    most: float  # times as long as the other


def beside_torch(world, steps, rounds):
    ours, theirs = (functools.partial(way, world, steps) for way in (emulated, threaded_group))
    return Row("torch's threaded group", ours, theirs, rounds, 1)


def growth(small, large, *how):
    runs = (functools.partial(emulated, *size, *how) for size in (large, small))
    return Row(f"{small[0]} ranks x {small[1]} steps", *runs, 3, MOST_GROWTH)


ROWS = {
    "4x10": beside_torch(4, 10, 101),
    "4x1000": beside_torch(4, 1000, 7),
    "64x10": beside_torch(64, 10, 11),
    "1024x1": beside_torch(1024, 1, 3),
    "more-threads": growth((64, 5), (640, 5)),
    "more-steps": growth((4, 200), (4, 2000)),
    "more-in-flight": growth((4, 100), (4, 1000), "thread", all_in_flight),
    "more-processes": growth((4, 10), (40, 10), "process"),
    "more-steps-on-processes": growth((4, 100), (4, 1000), "process"),
}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ROWS, action="append", help="a row; may repeat")
    names = parser.parse_args().only or ROWS

    emulated(2, 1), threaded_group(2, 1)  # for their imports
    print(f"torch {torch.__version__}; medians of whole runs")
    missed = False
    for name in names:
        row = ROWS[name]
        # The two take turns, so that a busy spell of the machine hits both alike.
        times = [(seconds(row.run), seconds(row.other)) for _ in range(row.rounds)]
        own, other = map(statistics.median, zip(*times, strict=True))
        print(
            f"{name:24}{own * 1000:8.1f} ms   {row.against:23}{other * 1000:8.1f} ms"
            f"{own / other:7.2f} times as long (at most {row.most})"
        )
        missed |= own / other > row.most
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
