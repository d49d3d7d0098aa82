"""Counting this machine's GPUs in a process whose forks must still be able to use them."""

from __future__ import annotations

import os

import torch


def count_gpus() -> int:
    """A fork counts, since torch initialises CUDA wherever NVML can't, as on MIG."""
    if not torch.backends.cuda.is_built():
        return 0
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writing, b"%d" % torch.cuda.device_count())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer:
        count = int(answer.read() or 0)
    os.waitpid(pid, 0)
    return count
