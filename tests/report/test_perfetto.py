import itertools
import json

import pytest

from dryrank.report import perfetto
from tests.report import samples


def events(name, *phases):
    everything = json.loads(perfetto.render_perfetto(samples.file(name)))["traceEvents"]
    return [event for event in everything if event["ph"] in phases]


def processes(name):
    named = (it for it in events(name, "M") if it["name"] == "process_name")
    return {it["pid"]: it["args"]["name"] for it in named}


def flows(name):
    """Each as the lanes and names of the slices that its events lie in."""
    slices, lanes, found = events(name, "X"), processes(name), {}
    for event in sorted(events(name, "s", "t", "f"), key=lambda it: it["ts"]):
        own = [it for it in slices if it["tid"] == event["tid"]]
        (around,) = (it for it in own if it["ts"] <= event["ts"] <= it["ts"] + it["dur"])
        found.setdefault(event["id"], []).append((event["ph"], lanes[event["pid"]], around["name"]))
    return list(found.values())


@pytest.mark.parametrize("name", [*samples.NAMES, "stored"])
def test_the_slices_of_a_thread_never_overlap(name):
    slices = sorted(events(name, "X"), key=lambda it: (it["tid"], it["ts"]))
    for one, other in itertools.pairwise(slices):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]


def test_calls_in_flight_together_get_threads_of_their_own():
    calls = [it for it in events("exchange", "X") if it["cat"] != "run"]
    assert len(calls) == len(samples.data("exchange")["trace"]["calls"])
    assert len({it["tid"] for it in calls if it["pid"] == calls[0]["pid"]}) == 4


def test_a_flow_leads_from_each_send_to_its_receive():
    assert flows("exchange").count([("s", "rank 0", "send"), ("f", "rank 1", "recv")]) == 2


def test_a_flow_passes_through_the_members_of_a_collective():
    phases = ["".join(phase for phase, *_ in flow) for flow in flows("stall")]
    assert phases == ["sttf", "sttf", "stf"]


def test_faults_and_the_divergence_are_marked():
    lanes = processes("stall")
    marks = {(lanes[it["pid"]], it["name"]) for it in events("stall", "i")}
    assert {("rank 2 (culprit)", "fault: stall"), ("diagnosis", "point of divergence")} <= marks


def test_a_call_has_its_shapes_group_and_line():
    args = next(it["args"] for it in events("stall", "X") if it["cat"] == "collective")
    assert (args["shapes"], args["group"]) == ("[[4, 2]]", "0, of 4 ranks")
    assert "dist.all_reduce(torch.ones(4, 2))" in args["source"]


def test_a_large_world_folds(monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_UNFOLDED", 8)
    assert list(processes("crowd").values()) == [
        "diagnosis",
        "ranks 0-12, 14-23, shown as rank 0",
        "rank 13 (culprit)",
    ]


def test_attempts_have_lanes_of_their_own():
    assert {"attempt 0: rank 1 (culprit)", "attempt 1: rank 1"} <= set(
        processes("restart").values()
    )
