"""Shorthands for the bodies that ranks run."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist

# Unless the test expects them.
no_findings = pytest.mark.filterwarnings("error::dryrank.FindingWarning")


def own_gpu(rank):
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def device_for(kind, rank):
    return own_gpu(rank) if kind == "cuda" else torch.device("cpu")


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def store_for(name):
    """A part of the default group's store, for a backend that is built directly."""
    return dist.PrefixStore(name, dist.distributed_c10d._get_default_store())


def seeded(seed, build, *args):
    torch.manual_seed(seed)
    return build(*args)


@contextlib.contextmanager
def debug_detail():
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
    try:
        yield
    finally:
        del os.environ["TORCH_DISTRIBUTED_DEBUG"]
        dist.set_debug_level_from_env()
