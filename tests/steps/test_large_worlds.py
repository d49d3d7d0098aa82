import json
import subprocess
import sys

import pytest

import dryrank
from tests.steps.comparing import both_ways

TRAINING = [{"repeat": 5, "steps": [{"compute": "300ms"}, {"all_reduce": {"bytes": "8GiB"}}]}]
PROBE = """
import json, sys, dryrank
result = dryrank.run(json.loads(sys.argv[1]))
print(json.dumps([result.outcome, result.culprits, str(result), "torch" in sys.modules]))
"""


def on_shapes(steps, world=4, backend="nccl", **keys):
    return dryrank.run({"world": world, "backend": backend, "data": False, "steps": steps, **keys})


def test_a_stall_among_many_ranks_is_named_briefly_and_without_torch():
    stall = {"stall": {"rank": 700, "before": "all_reduce", "nth": 4}}
    scenario = {"world": 1024, "backend": "nccl", "data": False, "steps": TRAINING}
    command = [sys.executable, "-c", PROBE, json.dumps(scenario | {"faults": [stall]})]
    outcome, culprits, report, has_torch = json.loads(subprocess.check_output(command))
    assert (outcome, culprits, has_torch) == ("hang", [700], False)
    assert "ranks 0-699, 701-1023" in report
    assert len(report.splitlines()) < 24


def test_every_operation_of_every_rank_is_counted():
    result = on_shapes(TRAINING, world=200)
    assert (result.outcome, result.count("all_reduce")) == ("ok", 1000)
    assert result.bytes("all_reduce") == 1000 * 2**33


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("all_gather_object", "the step all_gather_object"),
        ({"control_barrier": "key"}, "the step control_barrier"),
        ({"all_reduce": {"input": "all_reduce"}}, "`input`"),
        ({"all_reduce": {"dtype": "complex64"}}, "the dtype complex64"),
        ("monitored_barrier", "monitored_barrier on nccl"),
    ],
)
def test_a_step_that_needs_tensors_gets_them_with_a_note(step, cause):
    result = on_shapes(["all_reduce", step])
    assert f"<scenario>:2: in spite of `data: false`, {cause} needs real" in result.notices[-1]
    with_data = dryrank.run({"world": 4, "backend": "nccl", "steps": ["all_reduce", step]})
    assert (result.outcome, result.values) == (with_data.outcome, with_data.values)


@pytest.mark.parametrize(
    "step",
    [
        {"store_set": "key"},
        {"store_get": {"key": "missing", "timeout": "1s"}},
        {"all_reduce": {"dtype": "int16"}},
        {"all_reduce": {"op": "band", "dtype": "int32"}},
        {"send": {"dst": 2}},
        "recv",
    ],
)
def test_store_steps_and_refused_calls_need_no_tensors(step):
    without, with_data = both_ways({"world": 4, "backend": "nccl", "steps": ["all_reduce", step]})
    assert without == with_data


def test_expected_values_are_still_checked():
    results = [on_shapes(["all_reduce"], expect={"values": {"all_reduce": it}}) for it in (10, 9)]
    assert [result.passed for result in results] == [True, False]


def test_a_world_too_large_for_tensors_is_told_which_step_needs_them():
    with pytest.raises(dryrank.MachineError, match=r":2: .* read needs .* at most 8,192"):
        on_shapes(["all_reduce", {"read": "all_reduce"}], world=16_384)


@pytest.mark.parametrize("data", [True, False])
def test_a_long_computation_is_no_endless_poll(data):
    steps = [{"repeat": 12_000, "steps": [{"compute": "10s"}]}]
    assert dryrank.run({"world": 1, "data": data, "steps": steps}).outcome == "ok"


def test_a_run_on_shapes_can_be_explored():
    steps = [{"all_reduce": {"bytes": "8GiB"}}, {"compute": "1ms"}, "barrier"]
    scenario = {"world": 3, "backend": "nccl", "data": False, "steps": steps}
    found = dryrank.explore(scenario, runs=20, workers=1, faults=["stall"])
    assert found.result.outcome == "hang"
