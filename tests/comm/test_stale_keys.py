import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.torch_versions import NCCL_IS_NCCL2

SEEDS = range(12)
on_threads = functools.partial(dryrank.run, isolation="thread")

pytestmark = pytest.mark.filterwarnings("ignore:barrier")


def connect_and_leave(rank, store, backend):
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=2, timeout=timedelta(seconds=10)
    )
    dist.all_reduce(torch.ones(1, device=f"cuda:{rank}" if backend == "nccl" else "cpu"))
    dist.destroy_process_group()


def open_store(rank):
    return dist.TCPStore("localhost", 1234, 2, rank == 0)


def twice_on_one_store(rank, backend, late=None):
    store = open_store(rank)
    connect_and_leave(rank, store, backend)
    time.sleep(rank == late)
    connect_and_leave(rank, store, backend)


def under_new_prefixes(rank, backend):
    store = open_store(rank)
    for phase in "ab":
        connect_and_leave(rank, dist.PrefixStore(phase, store), backend)


def after_deleting_the_keys(rank, backend):
    store = open_store(rank)
    connect_and_leave(rank, dist.PrefixStore("group", store), backend)
    for key in store.list_keys() if rank == 0 else ():
        if key.startswith("group/"):
            store.delete_key(key)
    store.barrier("clean", 2)
    connect_and_leave(rank, dist.PrefixStore("group", store), backend)


def on_a_new_server(rank, backend):
    for _ in range(2):
        dist.init_process_group(backend)
        dist.barrier()
        dist.destroy_process_group()


def with_subgroups_made_again(rank, backend):
    dist.init_process_group(backend)
    for _ in range(2):
        dist.barrier(group := dist.new_group([0, 1]))
        dist.destroy_process_group(group)


def test_a_gloo_group_leaves_the_keys_that_a_real_one_does():
    def keys(rank):
        connect_and_leave(rank, store := open_store(rank), "gloo")
        return sorted(store.list_keys())

    assert on_threads(keys, 2).values[0] == ["0//cpu//0/0", "0//cpu//0/1"]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_plain_schedule_gets_away_with_reused_keys_and_says_so(backend):
    result = on_threads(twice_on_one_store, 2, args=[backend])
    assert (result.outcome, result.findings) == ("ok", [])
    assert "stale-key" in result.notices[0]


def test_other_schedules_fail_in_each_of_gloos_ways():
    results = [on_threads(twice_on_one_store, 2, seed=seed, args=["gloo"]) for seed in SEEDS]
    assert {result.outcome for result in results} == {"ok", "race"}
    errors = set()
    for result in (it for it in results if it.outcome == "race"):
        (finding,) = result.findings
        assert finding.code == "stale-key"
        assert "'0//cpu//0/" in finding.message
        assert "PrefixStore" in finding.text
        assert result.virtual_seconds == pytest.approx(50, abs=0.1)
        errors |= {"refused" in rank.error.message for rank in result.ranks}
    assert errors == {True, False}


def test_a_stale_read_that_does_no_harm_is_a_warning():
    result = on_threads(twice_on_one_store, 2, args=["gloo", 1])
    assert (result.outcome, [it.code for it in result.findings]) == ("ok", ["keys-reused"])


def test_on_nccl_only_a_late_first_member_leaves_a_stale_id():
    assert on_threads(twice_on_one_store, 2, args=["nccl", 1]).outcome == "ok"
    result = on_threads(twice_on_one_store, 2, args=["nccl", 0])
    assert [(it.kind, it.code) for it in result.findings] == [("race", "stale-key")]
    assert [rank.status for rank in result.ranks] == ["stuck", "failed"]
    assert "Connection refused" in result.ranks[1].error.message


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    "program",
    [under_new_prefixes, after_deleting_the_keys, on_a_new_server, with_subgroups_made_again],
)
def test_a_safe_way_to_connect_again_never_alarms(program, backend):
    def on_its_gpu(rank):
        torch.cuda.set_device(rank)
        program(rank, backend)

    for seed in SEEDS:
        result = on_threads(on_its_gpu, 2, seed=seed)
        assert (result.outcome, result.findings, result.notices) == ("ok", [], [])


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_groups_that_share_a_name_at_one_time_get_only_their_own_diagnosis(backend):
    def own_pair_only(rank):
        dist.barrier(dist.new_group([rank % 2, rank % 2 + 2]))

    is_a_split = backend == "nccl" and NCCL_IS_NCCL2  # which reads no keys
    for seed in SEEDS:
        result = on_threads(own_pair_only, 4, backend, seed)
        codes = [finding.code for finding in result.findings]
        assert codes == ["new-group-differs" if is_a_split else "group-mismatch"]
