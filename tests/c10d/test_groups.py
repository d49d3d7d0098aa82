import os
import socket
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import dryrank
from emulator.backends.call_policy import StreamCallPolicy
from emulator.backends.registry import backend_named
from emulator.c10d import groups
from emulator.c10d.process_groups.generic import register_with_torch
from emulator.runtime.patches import Patches
from hwmode.settings import LOOPBACK_INTERFACE as LOOPBACK
from tests.running import error_of, run, survivors, values


def total(rank, group=None):
    tensor = torch.tensor(rank + 1)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def test_a_mesh_reduces_along_each_dimension(isolation):
    def program(rank):
        mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("row", "column"))
        return [total(rank, mesh.get_group(name)) for name in ("row", "column")]

    expected = [[5, 6], [7, 6], [9, 6], [5, 15], [7, 15], [9, 15]]
    assert values(program, 6, isolation=isolation) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["env://", "tcp://localhost:2345", "file://{}/store"])
def test_a_group_can_be_destroyed_and_made_again(method, seed, tmp_path, isolation):
    def program(rank):
        totals = []
        for _ in range(3):
            dist.init_process_group("gloo", method.format(tmp_path), rank=rank, world_size=3)
            totals.append(total(rank, dist.new_group()))
            dist.destroy_process_group()
        return totals

    assert values(program, 3, backend=None, seed=seed, isolation=isolation) == [[6] * 3] * 3
    assert not list(tmp_path.iterdir())


def test_the_programs_ranks_need_not_be_the_launchers():
    def program(rank):
        dist.init_process_group("gloo", rank=2 - rank, world_size=3)
        tensor = torch.tensor(rank)
        dist.broadcast(tensor, 0)
        return tensor.item()

    assert values(program, 3, backend=None) == [2, 2, 2]


def test_a_store_from_outside_the_run_serves_for_the_rendezvous():
    store = dist.HashStore()

    def program(rank):
        dist.init_process_group(store=store, rank=rank, world_size=2)
        return total(rank)

    assert values(program, backend=None) == [3, 3]


def test_destroying_a_group_closes_its_connections():
    def program(rank):
        if rank:
            return error_of(dist.barrier), round(time.monotonic() - 1000)
        dist.destroy_process_group()
        return time.sleep(100)

    error, seconds = survivors(program)[1]
    assert "Connection closed by peer" in error
    assert seconds == 0


def test_a_backend_built_directly_is_emulated_too():
    def program(rank):
        store = dist.TCPStore("localhost", 1234, 2, rank == 0)
        backend, tensor = dist.ProcessGroupGloo(store, rank, 2), torch.ones(1)
        backend.allreduce([tensor]).wait()
        return tensor.item(), isinstance(backend, dist.ProcessGroupGloo)

    assert values(program, backend=None) == [(2, True)] * 2


def test_a_backend_with_no_class_in_torch_is_served_from_its_policy(monkeypatch):
    def program(rank):
        store, tensor = dist.TCPStore("localhost", 1234, 2, rank == 0), torch.ones(1)
        dist.init_process_group("mine", store=store, rank=rank, world_size=2)
        dist.all_reduce(tensor)
        return tensor.item()

    monkeypatch.setattr(groups, "_EMULATED", {"mine"})
    with Patches() as patches:
        register_with_torch(patches, StreamCallPolicy(backend_named("ucc").traits, "mine"))
        assert values(program, backend=None, isolation="thread") == [2, 2]
    assert "mine" not in dist.Backend.backend_list


def test_a_missing_member_times_out_with_gloos_key():
    def program(rank):
        dist.init_process_group("gloo")
        if rank != 1:
            return error_of(dist.new_group, timeout=timedelta(seconds=1))
        return time.sleep(5)

    expected = "DistStoreError: wait timeout after 1000ms, keys: /default_pg/0//1//cpu//0/1"
    assert survivors(program, 3, backend=None) == [expected, None, expected]


def test_no_socket_is_opened(isolation):
    def program(rank):
        before = psutil.Process().net_connections("all")
        dist.init_process_group("gloo")
        store = dist.TCPStore("localhost", 1234, 2, rank == 0)
        store.set("key", "value")
        return total(rank), psutil.Process().net_connections("all") == before

    assert values(program, backend=None, isolation=isolation) == [(3, True)] * 2


def test_real_gloo_works_before_and_after_a_run(monkeypatch, isolation):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    originals = time.sleep, os._exit, dist.TCPStore, socket.socket, dict(os.environ)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert run(total, 3, isolation=isolation).values == [6, 6, 6]
        assert (time.sleep, os._exit, dist.TCPStore, socket.socket, dict(os.environ)) == originals
        assert (dist.get_world_size(), total(4), total(4, dist.new_group())) == (1, 5, 5)
        assert type(dist.group.WORLD._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo
    finally:
        dist.destroy_process_group()


def test_a_run_inside_a_run_is_refused(isolation):
    errors = values(lambda rank: error_of(dryrank.run, total), isolation=isolation)
    assert errors == ["InputError: a run is already under way in this process"] * 2
