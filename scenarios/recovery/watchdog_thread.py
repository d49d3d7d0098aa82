"""A job that aborts a stuck group from a thread, and goes on with the ranks that are left."""

import itertools
import os
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group

STEPS, BATCH = 3, 12
PATIENCE, ROLL_CALL = 10, 3  # seconds


def reduce(number, op=dist.ReduceOp.SUM):
    device = f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu"
    watchdog = threading.Timer(PATIENCE, _abort_process_group)
    watchdog.name = "watchdog"
    watchdog.start()
    try:
        dist.all_reduce(value := torch.tensor(number, device=device), op)
        result = value.item()
    finally:
        watchdog.cancel()
        watchdog.join()
    if not dist.is_initialized():  # an aborted call raises nothing, and leaves garbage
        raise RuntimeError("the watchdog has aborted the group")
    return result


def samples(step):
    return range(step * BATCH, (step + 1) * BATCH)


def train(totals):
    del totals[reduce(len(totals), dist.ReduceOp.MIN) :]  # some may have finished the last call
    for step in range(len(totals), STEPS):
        totals.append(reduce(sum(samples(step)[dist.get_rank() :: dist.get_world_size()])))


def survivors(store):
    """The first rank to close the roll call decides for all."""
    store.append("present", f"{rank} ")
    time.sleep(ROLL_CALL)
    return sorted(map(int, store.compare_set("members", "", store.get("present")).split()))


launchers_store, rank, world = next(dist.rendezvous("env://"))
totals = []
for generation in itertools.count():
    store = dist.PrefixStore(f"generation {generation}", launchers_store)
    members = survivors(store) if generation else range(world)
    try:
        position = members.index(rank)
        dist.init_process_group("nccl", store=store, rank=position, world_size=len(members))
        train(totals)
        break
    except RuntimeError:
        if generation == world:
            raise
        if dist.is_initialized():
            _abort_process_group()

assert totals == [sum(samples(step)) for step in range(STEPS)], totals
print(f"rank {rank} of {list(members)}: {totals}")
dist.destroy_process_group()
