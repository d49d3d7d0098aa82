import json
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from dryrank.report import failure_snapshot, folding, json_output, trace_export
from dryrank.report.records import from_spans, to_spans
from dryrank.result import result_file
from tests.report import samples
from tests.running import run, scenario


def graph(trace):
    return [
        (list(from_spans(node["ranks"])), node["text"], node["waits_for"])
        for node in trace["waits"]["nodes"]
    ]


@given(st.sets(st.integers(0, 60)))
def test_spans_give_back_their_ranks(ranks):
    assert list(from_spans(to_spans(ranks))) == sorted(ranks)


def test_a_stride_is_one_span():
    assert to_spans([0, 1, 2, *range(8, 131072, 8)]) == [[0, 2, 1], [8, 131064, 8]]


def test_the_graph_leads_from_the_waiters_to_the_stalled_rank():
    assert graph(samples.data("stall")["trace"]) == [
        ([0, 1, 3], "wait in all_reduce(float32[4, 2])", [1]),
        ([2], "is stalled", []),
    ]


def test_the_graph_of_a_deadlock_is_its_cycle():
    assert [waits_for for *_, waits_for in graph(samples.data("cycle")["trace"])] == [[1], [2], [0]]
    assert all(node["on_cycle"] for node in samples.data("cycle")["trace"]["waits"]["nodes"])


def test_a_long_chain_folds_without_being_called_a_cycle():
    world = failure_snapshot.MAX_NODES + 1
    result = run(
        lambda rank: dist.recv(torch.ones(1), rank - 1) if rank else time.sleep(1e4), world
    )
    *_, farthest = nodes = result.trace["waits"]["nodes"]
    assert (farthest["ranks"], farthest["waits_for"]) == ([[4, world - 1, 1]], [3, 4])
    assert not any(node["on_cycle"] for node in nodes)


def test_a_long_cycle_folds_into_a_node_that_waits_for_itself():
    world = failure_snapshot.MAX_NODES + 1
    trace = run(lambda rank: dist.recv(torch.ones(1), (rank + 1) % world), world).trace
    assert graph(trace) == [(list(range(world)), "wait in recv, each for its own peer", [0])]


def test_a_hang_diverges_where_the_wait_began_and_not_where_it_timed_out():
    trace = samples.data("stall")["trace"]
    began = min(call["posted"] for call in trace["calls"] if call["seq"] == 3)
    assert trace["divergence"] == {"time": began, "group": 0, "seq": 3}
    assert trace["waits"]["time"] > began + 1000


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_mismatch_diverges_at_the_call_that_differs(backend):
    def program(rank):
        device = "cuda" if backend == "nccl" else "cpu"
        kinds = [torch.float32, torch.float32, torch.int32 if rank == 2 else torch.float32]
        tensors = [torch.ones(1, dtype=kind, device=device) for kind in kinds]
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    assert run(program, 3, backend=backend).trace["divergence"]["seq"] == 3


def test_a_healthy_run_has_neither():
    trace = samples.data("exchange")["trace"]
    assert (trace["divergence"], trace["waits"], trace["folds"]) == (None, None, None)


def test_a_message_names_its_other_end_and_its_line():
    trace = samples.data("exchange")["trace"]
    sends = [call for call in trace["calls"] if call["kind"] == "send"]
    assert [(call["peer"], call["partner"]) for call in sends] == [(1, 1), (1, 2)]
    assert "dist.send" in trace["sites"][sends[0]["site"]]["frames"][0]["source"]


def test_calls_behind_a_stuck_one_never_start():
    calls = [call for call in samples.data("queued")["trace"]["calls"] if call["rank"] == 0]
    assert [call.get("started", 0) is None for call in calls[:4]] == [False, False, True, True]


def test_past_the_limit_one_rank_stands_for_those_like_it(monkeypatch):
    monkeypatch.setattr(trace_export, "MAX_CALLS", 20)
    trace = samples.result("crowd").trace
    folds = {fold["shown"]: fold["ranks"] for fold in trace["folds"]}
    assert folds == {0: [[0, 12, 1], [14, 23, 1]], 13: [[13, 13, 1]]}
    assert sorted(call["rank"] for call in trace["calls"]) == [0, 0, 0, 13, 13]
    assert trace["calls_left_out"] == 24 * 3 - 1 - 5


def test_ranks_that_all_differ_fold_by_a_coarser_likeness():
    def calls_of(rank):
        return [folding.CallSummary(key=rank % 2, times=rank, peer=51, group=0)]

    folds = folding.fold_ranks(["finished"] * 100, {}, calls_of, [range(100)])
    assert [(it.shown, it.ranks, it.same) for it in folds] == [
        (0, [[0, 98, 2]], "calls"),
        (51, [[1, 99, 2]], "calls"),  # a partner of rank 0, so that their calls can be linked
    ]


def test_ranks_whose_calls_all_differ_fold_by_role_and_status():
    def calls_of(rank):
        return [folding.CallSummary(key=rank, times=0, peer=None, group=0)]

    statuses, roles = ["stuck"] * 99 + ["finished"], folding.roles([7], [], [])
    folds = folding.fold_ranks(statuses, roles, calls_of, [range(100)])
    sizes = [(fold.shown, len(list(from_spans(fold.ranks)))) for fold in folds]
    assert sizes == [(0, 98), (7, 1), (99, 1)]
    assert {fold.same for fold in folds} == {"fate"}


@pytest.mark.parametrize("name", ["crowd", "restart"])
def test_the_file_is_written_in_pieces_that_make_its_json(monkeypatch, name):
    monkeypatch.setattr(json_output, "_ITEMS_AT_ONCE", 5)
    pieces = json_output.render_json(result_file(samples.result(name)))
    assert b"".join(pieces).decode() == json.dumps(samples.data(name)) + "\n"


def test_a_large_worlds_ranks_are_told_once(monkeypatch, command, tmp_path):
    monkeypatch.setattr(trace_export, "MAX_RANKS", 20)
    samples.result("crowd").save(file := tmp_path / "result.json")
    data = json.loads(file.read_text())
    assert (len(data["ranks"]), data["attempts"][0]["ranks"]) == (24, None)
    assert command("report", file, "--html", tmp_path / "page.html")[0] == 0


def test_ranks_that_disagree_on_a_collective_wait_for_each_other():
    result = run(lambda rank: dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(9)), 3)
    assert graph(result.trace) == [
        ([0, 1], "wait in all_reduce(float32[9])", [1]),
        ([2], "waits in barrier()", [0]),
    ]


def test_a_skipped_call_diverges_where_ranks_fell_out_of_step():
    def program(rank):
        if rank != 2:
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))
        dist.barrier()

    result = run(program, 3)
    assert "collective #2" in result.findings[0].message
    assert result.trace["divergence"]["seq"] == 1


def test_the_stuck_call_is_kept_however_far_the_host_ran_ahead(monkeypatch):
    monkeypatch.setattr(trace_export, "MOST_KEPT", 1)
    calls = samples.result("queued").trace["calls"]
    assert [call["seq"] for call in calls if call["rank"] == 0] == [2, 4]


def test_a_cut_link_diverges_in_the_call_that_it_holds_up():
    trace = scenario("""
        world: 3
        groups: {pair: [0, 1]}
        steps: [all_reduce: {group: pair}, compute: 1s, barrier]
        faults: [partition: {rank: 1, peers: [0], before: all_reduce}]
    """).trace
    assert trace["groups"][trace["divergence"]["group"]]["ranks"] == [0, 1]
