"""The NCCL backend that the installed torch builds, and the names that it has for them."""

import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from emulator.backends import versions
from tests.running import error_of, run, scenario, statuses, values, verdict
from tests.torch_versions import NAMES, NCCL_IS_NCCL2, by_nccl

on_nccl = functools.partial(run, backend="nccl")
OTHER_NAMES = ["nccl2", "nccl-lazy", "nccl-legacy"]
with_nccl2 = pytest.mark.skipif("nccl2" not in NAMES, reason="this torch has no nccl2")

SUM_OF_TWO = """
    import os, sys, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(sys.argv[1])
    group, value = dist.new_group([0, 1]), torch.ones(1, device="cuda")
    if dist.get_rank() < 2:
        dist.all_reduce(value, group=group)
    print(value.item(), dist.group.WORLD._get_backend(value.device).name())
"""


def total(rank, group=None):
    tensor = torch.tensor([rank], device=rank)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@pytest.mark.parametrize("name", ["nccl", *OTHER_NAMES])
def test_a_script_gets_a_subgroup_under_each_name_that_torch_has(script, warm, name):
    result = dryrank.run({"script": script(SUM_OF_TWO), "args": [name], "world": 3})
    if name in NAMES:
        built = {"nccl": by_nccl("nccl", "nccl2"), "nccl-legacy": "nccl"}.get(name, name)
        outputs = [(rank.stdout, rank.stderr) for rank in result.ranks]
        assert outputs == [(f"{value} {built}\n", "") for value in (2.0, 2.0, 1.0)]
    else:
        assert result.ranks[0].error.message == f"Unknown backend type {name}"
        assert f"has no backend '{name}'" in result.notices[0]


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_variable_chooses_among_the_backends_that_torch_has(monkeypatch, isolation, setting):
    def program(rank):
        return dist.group.WORLD._get_backend(torch.device("cuda")).name(), total(rank)

    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", setting)
    is_nccl2 = "nccl2" in NAMES and (setting == "1" or "nccl-legacy" not in NAMES)
    expected = "nccl2" if is_nccl2 else "nccl", 1
    assert values(program, backend="nccl", isolation=isolation) == [expected] * 2


@pytest.mark.parametrize(
    ("version", "names", "by_setting"),
    [
        ("2.13.0+cpu", [], ["nccl-legacy"] * 3),
        ("2.14.1", OTHER_NAMES, ["nccl-legacy", "nccl-legacy", "nccl2"]),
        ("2.15.0a0+git1", OTHER_NAMES, ["nccl2", "nccl-legacy", "nccl2"]),
        ("2.16.0", OTHER_NAMES[:2], ["nccl2"] * 3),
    ],
)
def test_the_names_of_each_version(monkeypatch, version, names, by_setting):
    monkeypatch.setattr(torch, "__version__", version)
    settings = [{"TORCH_DIST_USE_NCCL2": setting} for setting in ("", "0", "1")]
    assert [name for name in OTHER_NAMES if not versions.lack_of(name)] == names
    assert [versions.implementation_of("nccl", it) for it in settings] == by_setting


@pytest.mark.parametrize(("version", "count"), [("2.16.3", 0), ("2.17.0.dev1", 1), ("3.0.0", 1)])
def test_a_torch_newer_than_any_tested_gets_one_notice(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    fault = {"crash": {"rank": 1, "before": "barrier"}}
    given = {"world": 3, "data": False, "steps": ["barrier"], "max_restarts": 1, "faults": [fault]}
    notices = dryrank.run(given).notices
    assert sum(f"torch {version} is newer than any" in it for it in notices) == count


@pytest.mark.parametrize("data", ["true", "false"])
@pytest.mark.parametrize("backend", ["nccl", "ucc"])
def test_a_scenarios_timeout_reaches_the_first_call(backend, data):
    text = f"""
        world: 2
        backend: {backend}
        data: {data}
        steps: [{{compute: {{for: 20min, ranks: 0}}}}, all_reduce]
    """
    assert scenario(text, timeout=1800).outcome == "ok"
    # nccl2 has left the store by then, and nothing limits the wait for its rings.
    is_unlimited = backend == "nccl" and NCCL_IS_NCCL2
    result = scenario(text, timeout=1000)
    assert (result.outcome, result.culprits) == (("ok", []) if is_unlimited else ("timeout", [0]))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_store_under_a_functions_group_has_the_groups_timeout(backend):
    def program(rank):
        return dist.distributed_c10d._get_default_store().timeout.total_seconds()

    assert values(program, backend=backend, timeout=4000) == [4000] * 2
    assert values(program, backend=backend) == [600 if backend == "nccl" else 1800] * 2


def test_nccl2_binds_to_the_local_rank_and_connects_when_the_group_is_made():
    def program(rank):
        store = dist.TCPStore("localhost", 29500, 4, is_master=rank == 0)
        began = time.monotonic()
        time.sleep(7 * (rank == 3))
        dist.init_process_group("nccl", store=store, rank=rank, world_size=4)
        return str(dist.group.WORLD.bound_device_id), round(time.monotonic() - began)

    assert values(program, 4, backend=None, nodes=2) == by_nccl(
        [("None", 0)] * 3 + [("None", 7)], [("cuda:0", 7), ("cuda:1", 7)] * 2
    )


@pytest.mark.parametrize("is_local", [False, True])
def test_on_nccl2_the_ranks_outside_a_new_group_must_take_part(is_local):
    def program(rank):
        if rank < 2 or is_local:
            group = dist.new_group([0, 1], use_local_synchronization=is_local)
        return total(rank, group) if rank < 2 else None

    result = on_nccl(program, 3)
    assert (result.outcome, result.culprits) == by_nccl(("ok", []), ("hang", [2]))
    for words in ("to split the default group", "by splitting its parent"):
        assert (words in str(result)) == NCCL_IS_NCCL2


def test_splits_of_one_name_do_not_collide():
    def program(rank):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        return total(rank, dist.new_group([rank % 2, rank % 2 + 2]))

    result = dryrank.run(program, 4)
    assert (verdict(result), result.values) == (("ok", "new-group-differs", []), [2, 4, 2, 4])


def test_members_of_a_split_meet_though_torch_names_it_differently_on_each():
    def program(rank):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        pair = dist.new_group([0, 1])
        if rank < 2:
            dist.split_group(pair, [[0], [1]])
        return total(rank, dist.split_group(split_ranks=[[0, 2], [1, 3]]))

    assert values(program, 4, backend=None) == [2, 4, 2, 4]


def test_gloo_splits_where_torch_lets_it():
    def program(rank):
        group, value = dist.group.WORLD.split_group([0, 2]), torch.tensor([rank])
        if group is not None:
            group.allreduce([value]).wait()
        return value.item()

    assert values(program, 3) == [2, 1, 2]


def test_only_nccl2_heeds_a_calls_own_timeout():
    def program(rank):
        total(rank)
        time.sleep(30 * rank)
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=100)
        dist.group.WORLD.allreduce([torch.ones(1, device=rank)], options).wait()
        torch.cuda.synchronize()
        time.sleep(100)

    assert on_nccl(program, timeout=10).outcome == by_nccl("timeout", "ok")


def test_only_nccl2_refuses_a_message_that_is_dense_but_not_contiguous():
    def program(rank):
        tensor = torch.ones(2, 3, device=rank).t()
        return error_of(dist.recv if rank else dist.send, tensor, 1 - rank)

    assert on_nccl(program).values == [by_nccl(None, "ValueError: Tensors must be contiguous")] * 2


def join_nccl2(rank, name="nccl2", **options):
    dist.init_process_group(name, timeout=timedelta(seconds=10), **options)
    return total(rank)


@with_nccl2
@pytest.mark.parametrize(
    ("goes_on_after", "then", "status"),
    [(0, "destroy", "finished"), (2, "destroy", "failed"), (0, "call", "failed")],
)
def test_after_a_wait_has_timed_out_only_closing_the_group_at_once_saves_the_rank(
    goes_on_after, then, status
):
    def program(rank):
        join_nccl2(rank)
        if rank == 1:
            return time.sleep(60)
        work = dist.all_reduce(torch.ones(1, device=rank), async_op=True)
        error_of(work.wait, timedelta(seconds=2))
        time.sleep(goes_on_after)
        return dist.destroy_process_group() if then == "destroy" else error_of(total, rank)

    assert statuses(dryrank.run(program, 2)) == [status, "finished"]


@with_nccl2
def test_a_peer_that_comes_while_the_watchdog_waits_to_abort_is_too_late():
    def program(rank):
        join_nccl2(rank)
        time.sleep(15 * rank)
        print(total(rank))

    result = dryrank.run(program, 2)
    assert (verdict(result), result.ranks[0].stdout) == (("timeout", "slow-rank", [1]), "")


@with_nccl2
@pytest.mark.parametrize(("name", "outcome"), [("nccl2", "hang"), ("nccl-lazy", "ok")])
def test_the_lazy_variant_keeps_each_pairs_messages_apart(name, outcome):
    def program(rank):
        join_nccl2(rank, name)
        tensor = torch.ones(1, device=rank)
        if rank == 0:  # connects both pairs, and then lets rank 1's message wait for rank 2's
            dist.recv(tensor, 1)
            dist.send(tensor, 2)
            works = [dist.irecv(tensor.clone(), 1), dist.isend(tensor, 2)]
            return [work.wait() for work in works]
        (dist.recv if rank == 2 else dist.send)(tensor, 0)
        if rank == 2:
            dist.recv(tensor, 0)
            return dist.send(tensor, 1)
        dist.recv(tensor, 2)
        return dist.send(tensor, 0)

    assert dryrank.run(program, 3).outcome == outcome


@with_nccl2
def test_a_group_with_lazy_init_connects_in_its_first_call_and_needs_only_its_members():
    def program(rank):
        join_nccl2(rank)
        options = dist.ProcessGroupNCCL.Options()
        options.lazy_init = True
        group = dist.new_group([1, 2], pg_options=options, use_local_synchronization=True)
        return total(rank, group) if rank else None

    assert values(program, 3, backend=None) == [None, 3, 3]
