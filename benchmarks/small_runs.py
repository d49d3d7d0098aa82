"""Whole runs of small collectives: beside torch's threaded group, by backend, and as they grow."""

import sys
import threading
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from common.mix import collectives
from common.rows import Row, against, medians, report
from torch.testing._internal.distributed import multi_threaded_pg

import dryrank


def on_a_gpu(rank, count):
    collectives(rank, count, "cuda")


def all_in_flight(rank, count):
    tensors = [torch.ones(16) for _ in range(count)]
    for work in [dist.all_reduce(values, async_op=True) for values in tensors]:
        work.wait()
    assert tensors[-1][0] > 1


def one_stays_away(rank, count):
    group = dist.new_group(timeout=timedelta(seconds=1))
    collectives(rank, count)
    dist.barrier(group if rank else None)


def emulated(world, count, isolation="thread", program=collectives):
    backend = "nccl" if program is on_a_gpu else "gloo"
    result = dryrank.run(program, world, backend, isolation=isolation, args=(count,))
    assert result.culprits == [0] if program is one_stays_away else result.outcome == "ok", result


def threaded_group(world, count):
    """As torch's `spawn_threads_and_init_comms` does it, less the test case around it."""
    store, finished = dist.HashStore(), []

    def live(rank):
        dist.init_process_group("threaded", rank=rank, world_size=world, store=store)
        collectives(rank, count)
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


def threads():
    for world, count, rounds in (4, 12, 51), (4, 999, 5), (64, 12, 5), (1024, 3, 1):
        own, other = medians(
            rounds, *(partial(way, world, count) for way in (emulated, threaded_group))
        )
        what = f"Threads, {world} x {count}, {against(own, other)}: times as fast as torch's"
        yield Row(what, other / own, least=1)


def nccl():
    for isolation in ("process", "thread"):
        runs = (partial(emulated, 4, 300, isolation, each) for each in (on_a_gpu, collectives))
        own, gloo = medians(5, *runs)
        what = f"NCCL, 4 x 300, {isolation} isolation, {against(own, gloo)}: times Gloo's cost"
        yield Row(what, own / gloo, most=2)


def growth():
    for what, small, large, *how in (
        ("ranks on threads", (64, 6), (640, 6)),
        ("ranks on threads, which time out", (64, 6), (640, 6), "thread", one_stays_away),
        ("calls on threads", (4, 201), (4, 2010)),
        ("calls in flight", (4, 100), (4, 1000), "thread", all_in_flight),
        ("calls on NCCL", (4, 99), (4, 990), "thread", on_a_gpu),
        ("ranks on processes", (4, 12), (40, 12), "process"),
        ("calls on processes", (4, 99), (4, 990), "process"),
    ):
        more, fewer = medians(3, *(partial(emulated, *size, *how) for size in (large, small)))
        yield Row(
            f"Ten times the {what}, {against(more, fewer)}: times as long", more / fewer, most=12
        )


if __name__ == "__main__":
    emulated(2, 3), threaded_group(2, 3)  # for their imports
    report(threads, nccl, growth)
