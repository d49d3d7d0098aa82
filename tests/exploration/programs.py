"""Small programs, at the top of a module so that a replay file can name them."""

import torch
import torch.distributed as dist

import dryrank


def explore(program, world=3, **options):
    usual = {"backend": "gloo", "workers": 1, "isolation": "thread"}
    return dryrank.explore(program, world, **usual | options)


def store():
    return dist.distributed_c10d._get_default_store()


def takes_tickets(rank):
    return store().add("tickets", 1)


def gathers_as_they_come(rank):
    if rank:
        return dist.send(torch.tensor([rank]), 0)
    return [dist.recv(torch.tensor([0])) for _ in range(dist.get_world_size() - 1)]


def trusts_a_head_start(rank, lead=20):
    """Rank 1 has far more to do first, so rank 0 is nearly always in time."""
    if rank == 0:
        store().set("ready", "1")
    if rank == 1:
        for step in range(lead):
            store().set(f"own {step}", "1")
        assert store().check(["ready"])


def reduces(rank, steps=2):
    total = torch.ones(2)
    for _ in range(steps):
        dist.all_reduce(total)
    return total
