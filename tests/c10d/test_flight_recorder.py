"""The dumps that a running program asks for, and those that NCCL's monitor writes."""

import json
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import run, values, verdict
from tests.torch_versions import NCCL_IS_NCCL2

c10d = torch._C._distributed_c10d


def entries(**options):
    return pickle.loads(c10d._dump_nccl_trace(**options))["entries"]


def columns(found, *keys):
    return [tuple(entry.get(key) for key in keys) for entry in found]


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def test_each_call_has_the_entries_that_torch_would_record():
    def program(rank):
        torch.cuda.set_device(rank)
        other = dist.new_group([0, 1], group_desc="experts")
        dist.all_gather([ones(3), ones(3)], ones(3))
        dist.reduce_scatter_tensor(ones(2), ones(2, 2), group=other)
        dist.all_gather([ones(1), ones(2)], ones(rank + 1))
        (dist.recv if rank else dist.send)(ones(5, dtype=torch.int64), 1 - rank)
        batch = [dist.P2POp(call, ones(4), 1 - rank) for call in (dist.isend, dist.irecv)]
        dist.batch_isend_irecv(batch)[0].wait()
        dist.barrier()
        return pickle.loads(c10d._dump_nccl_trace()), time.time_ns()

    dump, now = values(program, backend="nccl")[0]
    found = dump["entries"]
    keys = "profiling_name", "input_sizes", "output_sizes", "collective_seq_id", "p2p_seq_id"
    assert columns(found, *keys, "op_id", "state") == [
        ("nccl:all_gather", [[3]], [[2, 3]], 1, 0, 1, "completed"),
        ("nccl:_reduce_scatter_base", [[2, 2]], [[2]], 1, 0, 1, "completed"),
        ("nccl:_broadcast_oop", [[1]], [[1]], 2, 0, 2, "scheduled"),
        ("nccl:_broadcast_oop", [[2]], [[2]], 2, 0, 3, "scheduled"),
        ("nccl:ALLGATHER_coalesced", [], [], 2, 0, 3, "completed"),
        ("nccl:send 0->1", [[5]], [[5]], 2, 1, 4, "completed"),
        ("nccl:send 0->1", [[4]], [[4]], 2, 2, 5, "scheduled"),
        ("nccl:recv 0<-1", [[4]], [[4]], 2, 2, 6, "scheduled"),
        ("nccl:coalesced", [], [], 2, 2, 6, "completed"),
        ("nccl:all_reduce_barrier", [[1]], [[1]], 3, 2, 7, "completed"),
    ]
    assert [entry["record_id"] for entry in found] == list(range(10))
    assert columns(found[:2], "pg_id", "process_group") == [
        (0, ("0", "default_pg")),
        (1, ("1", "experts")),
    ]
    assert dump["pg_config"]["1"] == {"name": "1", "desc": "experts", "ranks": "[0, 1]"}
    assert list(dump["pg_status"]["0"].values()) == [3, -1, 3]
    assert found[5]["input_dtypes"] == ["Long"]
    assert [frame["name"] for frame in found[0]["frames"]] == ["all_gather", "program"]
    assert now - 10**9 < found[0]["time_created_ns"] < now


def test_a_dump_shows_how_far_each_call_has_got():
    def program(rank):
        torch.cuda.set_device(rank)
        dist.barrier()
        dist.group.WORLD._enable_collectives_timing()
        time.sleep(5 * rank)
        works = [dist.all_reduce(ones(1), async_op=True) for _ in range(2)]
        early = entries(onlyActive=True, includeStackTraces=False)
        as_json = json.loads(c10d._dump_nccl_trace_json())
        works[1].wait()
        torch.cuda.synchronize()
        bare = pickle.loads(c10d._dump_nccl_trace(includeCollectives=False))
        return early, as_json, entries(), bare

    early, as_json, late, bare = values(program, backend="nccl")[0]
    assert columns(early, "state", "frames") == [("started", None), ("scheduled", None)]
    assert as_json["pg_status"]["0"]["last_started_collective"] == "2"
    assert as_json["entries"][2]["time_discovered_started_ns"] == 0
    assert "duration_ms" not in late[0]
    assert [round(entry["duration_ms"]) for entry in late[1:]] == [5000, 0]
    assert "entries" not in bare


@pytest.mark.parametrize(("size", "before", "after"), [("2", [1, 2], [0]), ("0", [], [])])
def test_the_recorder_has_a_size_and_can_be_reset(monkeypatch, size, before, after):
    def program(rank):
        for _ in range(3):
            dist.barrier()
        first = entries()
        c10d._reset_fr_recording_nccl()
        dist.barrier()
        return [[entry["record_id"] for entry in each] for each in (first, entries())]

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", size)
    assert values(program, backend="nccl") == [[before, after]] * 2


def dump_of_gloo(rank):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(2, 3))
    dist.broadcast(torch.ones(4, dtype=torch.int32), 0)
    time.sleep(0.05)  # Gloo retires an entry on its own thread
    found = pickle.loads(c10d._dump_fr_trace(True, False))["entries"][-2:]
    dist.destroy_process_group()
    keys = "profiling_name", "input_sizes", "output_dtypes", "collective_seq_id", "state", "retired"
    return columns(found, *keys)


def test_gloos_recorder_is_as_the_real_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert values(dump_of_gloo, 1, backend=None) == [dump_of_gloo(0)]


@pytest.mark.skipif(NCCL_IS_NCCL2, reason="nccl2 has no monitor")
def test_a_timeout_makes_every_rank_dump_to_the_file_that_the_program_names(tmp_path, monkeypatch):
    def program(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=5))
        if rank == 2:
            time.sleep(100)
        else:
            dist.all_reduce(torch.ones(1, device=rank))
            torch.cuda.synchronize(rank)

    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "rank_"))
    assert run(program, 3, backend="nccl").outcome == "hang"
    assert sorted(os.listdir(tmp_path)) == ["rank_0", "rank_1", "rank_2"]
    outcome, _, culprits = verdict(dryrank.import_dumps(tmp_path))
    assert (outcome, culprits) == ("hang", [2])

    (tmp_path / "rank_0").write_bytes(b"of a real job")
    logs = [rank.stderr for rank in run(program, 3, backend="nccl").ranks]
    assert ["will not replace" in log for log in logs] == [True, False, False]
    assert (tmp_path / "rank_0").read_bytes() == b"of a real job"
