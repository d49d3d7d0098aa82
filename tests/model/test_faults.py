import pytest

from emulator.model.faults.fault import FAULTS, FROM_OUTSIDE, START, FaultKind
from emulator.model.faults.triggers import TriggerPoint, Triggers
from emulator.scenario.base import Scope
from emulator.scenario.fault_options import OPTIONS
from emulator.scenario.loading import read_fault

ON_A_PART = {FaultKind.CUT: {"node": 0}, FaultKind.THROTTLE: {"node": 0, "to": "10%"}}


def fault_of(kind, **options):
    durations = dict.fromkeys(OPTIONS[kind].required_durations(), "2s")
    written = {kind.value: ON_A_PART.get(kind, {"rank": 1}) | durations | options}
    return read_fault(written, Scope(world=4, nodes=2), "the fault")[0]


def test_every_kind_has_a_row_and_options():
    assert list(FAULTS) == list(OPTIONS) == list(FaultKind)


@pytest.mark.parametrize("kind", FaultKind)
def test_written_options_reach_the_fault(kind):
    when = {} if OPTIONS[kind].operations == (START,) else {"nth": 3}
    fault = fault_of(kind, attempt=1, **when)
    assert (fault.kind, fault.attempt, fault.trigger.nth) == (kind, 1, when.get("nth", 1))
    assert fault.trigger.operation == OPTIONS[kind].operations[0]
    for name in OPTIONS[kind].required_durations():
        assert getattr(fault, name) == 2_000_000_000


@pytest.mark.parametrize("kind", [kind for kind in FaultKind if kind is not FaultKind.LATE_START])
def test_only_a_fault_from_outside_the_code_fires_on_a_timer(kind):
    assert fault_of(kind, at="1s").has_timer == (kind in FROM_OUTSIDE)


def test_a_trigger_counts_only_matching_calls_and_fires_once():
    fault = fault_of(FaultKind.CRASH, before="all_reduce", nth=2)
    triggers = Triggers([fault], rank=1, seed=0, on_count=lambda fault: None)
    calls = ["all_reduce", "barrier", "all_reduce", "all_reduce"]
    fired = [bool(list(triggers.due(TriggerPoint((name,)), now=0))) for name in calls]
    assert fired == [False, False, True, False]
