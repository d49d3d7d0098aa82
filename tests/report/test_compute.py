"""Compute in the trace, the result file, the page's data and Perfetto."""

import copy
import time

import pytest
import torch
import torch.distributed as dist

from dryrank.report import trace_export
from dryrank.report.reading import from_dict
from dryrank.report.saved_runs import attempts_of
from dryrank.report.timeline import timeline_of
from emulator.model.source import CallSite
from emulator.model.trace import trimming
from emulator.model.trace.rank_events import GpuWork
from emulator.runtime.current_rank import current
from tests.report import samples
from tests.report.test_perfetto import events
from tests.running import run


def report(start, end):
    current().record(GpuWork(0, "default stream", start, end, 1, CallSite()))


def test_the_file_has_each_stretch_with_its_line(isolation):
    trace = run(samples.computing, isolation=isolation).to_dict()["trace"]
    assert (len(trace["compute"]), trace["compute_left_out"]) == (12, 0)
    first, second = [work for work in trace["compute"] if work["rank"] == 1][:2]
    assert (first["gpu"], first["stream"], first["operators"]) == (1, "default stream", 40)
    assert first["ended"] - first["started"] == pytest.approx(0.001)
    assert '"stream 1"' in trace["sites"][second["site"]]["frames"][0]["source"]


def test_compute_changes_neither_the_digest_nor_the_time():
    def program(rank, reports):
        for _ in range(reports):
            report(0, 10**9)
        dist.all_reduce(torch.ones(1))

    with_it, without = (run(program, args=[reports]) for reports in (5, 0))
    assert (with_it.digest, with_it.virtual_seconds) == (without.digest, without.virtual_seconds)


def test_what_is_queued_past_a_ranks_death_never_ran():
    def program(rank):
        report(10**9, 3 * 10**9)
        report(3 * 10**9, 4 * 10**9)
        time.sleep(5)

    compute = run(program, faults=["crash: {rank: 1, at: 2s}"]).to_dict()["trace"]["compute"]
    spans = [(work["rank"], work["started"], work["ended"]) for work in compute]
    assert spans == [(0, 1, 3), (0, 3, 4), (1, 1, 2)]


def test_a_long_run_keeps_the_latest_and_counts_the_rest():
    kept = 2 * trimming.calls_kept(1)

    def program(rank):
        for step in range(kept + 7):
            report(step, step + 1)
        time.sleep(1)

    trace = run(program, 1).to_dict()["trace"]
    assert (len(trace["compute"]), trace["compute_left_out"]) == (kept, 7)
    assert trace["compute"][0]["started"] == pytest.approx(7e-9)


def test_a_folded_trace_has_the_compute_of_the_ranks_that_it_shows(monkeypatch):
    monkeypatch.setattr(trace_export, "MAX_RANKS", 2)
    trace = run(samples.computing, 4).to_dict()["trace"]
    shown = {fold["shown"] for fold in trace["folds"]}
    assert {work["rank"] for work in trace["compute"]} == shown != {0, 1, 2, 3}
    assert len(trace["compute"]) + trace["compute_left_out"] == 24


def test_a_page_that_is_full_keeps_each_ranks_latest():
    (attempt,) = attempts_of(samples.file("compute"))
    data = timeline_of(attempt, max_calls=4)
    streams = [data["table"][work[0]] for work in data["ranks"][1]["compute"]]
    assert streams == ["GPU 1, default stream", "GPU 1, stream 1"]
    assert data["computeLeftOut"] == 8


def test_perfetto_has_a_thread_for_each_stream_beside_the_calls():
    names = {it["tid"]: it["args"].get("name") for it in events("compute", "M")}
    slices = [it for it in events("compute", "X") if it["cat"] != "run"]
    of_a_rank = [it for it in slices if it["pid"] == slices[0]["pid"]]
    assert {(names[it["tid"]], it["name"]) for it in of_a_rank} == {
        ("calls", "all_reduce"),
        ("GPU 0, default stream", "compute"),
        ("GPU 0, stream 1", "compute"),
    }
    longest = max(it["dur"] for it in of_a_rank if it["name"] == "compute")
    assert longest == pytest.approx(1000, 0.01)


@pytest.mark.parametrize("key", ["rank", "site"])
def test_a_file_whose_compute_points_nowhere_is_refused(key):
    data = copy.deepcopy(samples.data("compute"))
    data["trace"]["compute"][0][key] = 99
    with pytest.raises(Exception, match=rf"trace\.compute\[0\]\.{key}: 99 is out of range"):
        from_dict(data)
