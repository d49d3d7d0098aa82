"""What the installed torch has, read from torch itself and not from dryrank's table."""

import importlib.metadata

import torch

NAMES = {"nccl"} | {
    entry.name
    for entry in importlib.metadata.entry_points(group="torch.distributed.backends")
    if entry.name in ("nccl2", "nccl-lazy", "nccl-legacy")
}
NCCL_IS_NCCL2 = torch.__version__ >= (2, 15)


def by_nccl(legacy, nccl2):
    """The right answer for the backend that "nccl" stands for."""
    return nccl2 if NCCL_IS_NCCL2 else legacy
