"""Rank 1 gets stuck in native code, in each of the ways in which ranks can be started."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp

import dryrank

WALL_LIMIT = float(os.environ.get("WALL_LIMIT", 600))


def start_children():
    subprocess.Popen(["sleep", "600"])
    os.system("setsid sleep 600 &")
    if os.fork() == 0:
        time.sleep(600)


def get_stuck(rank):
    if rank == 1:
        if WALL_LIMIT > 60:  # on a busy machine, this could use up a short limit
            start_children()
        library = (ctypes.PyDLL if os.environ["HOLDS_GIL"] == "1" else ctypes.CDLL)(None)
        mutex = ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(mutex)
        os.mkdir("stuck")
        library.pthread_mutex_lock(mutex)  # for ever
    dist.barrier()


def spawned(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    get_stuck(rank)


def spawn():
    mp.spawn(spawned, args=(os.path.abspath("store"),), nprocs=2)


@pytest.mark.ranks(2, backend="gloo", wall_limit=WALL_LIMIT)
def test_marked(rank):
    get_stuck(rank)


def test_spawning():
    spawn()


def test_spawning_from_a_thread():
    (thread := threading.Thread(target=spawn, daemon=True)).start()
    thread.join()


def test_not_joining():
    mp.spawn(spawned, args=(os.path.abspath("store"),), nprocs=2, join=False)


def call_run():
    result = dryrank.run(get_stuck, 2, backend="gloo", wall_limit=WALL_LIMIT)
    sys.exit(str(result))


if __name__ == "__main__":
    spawn()
