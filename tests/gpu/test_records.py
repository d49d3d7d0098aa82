"""Holding the emulator to what real machines showed, with no GPU."""

import copy
import dataclasses

import pytest

from tests.gpu.check import Worth
from tests.gpu.checks import CHECKS
from tests.gpu.observing import WRONG_VALUE, differences, observe
from tests.gpu.record import COMMITTED, Record
from tests.torch_versions import NCCL_IS_NCCL2

RECORDS = {path.stem: Record.load(path) for path in sorted(COMMITTED.glob("*.json"))}
only_legacy = pytest.mark.skipif(NCCL_IS_NCCL2, reason="the checks are for the original backend")
pytestmark = pytest.mark.usefixtures("warm")


@only_legacy
@pytest.mark.parametrize(
    ("file", "name"),
    [(file, name) for file, it in RECORDS.items() if it.backend == "nccl" for name in it.observed]
    or [pytest.param("", "", marks=pytest.mark.skip("no record of real NCCL is committed"))],
)
def test_the_emulator_does_what_real_nccl_did(file, name):
    assert RECORDS[file].departures(name) == []


@only_legacy
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (check.worth > Worth.HIGH))
        for name, check in CHECKS.items()
        if not any(name in record.observed for record in RECORDS.values())
    ],
)
def test_a_check_with_no_record_at_least_runs_on_the_emulator(name):
    """This says nothing about real NCCL."""
    check = CHECKS[name]
    run = observe(check, "nccl", is_real=False)
    assert run.observed is not None, run.log
    assert {name for own in run.observed for name in own} > {"end"}
    for mistake in ("AttributeError", "NameError", "UnboundLocalError", "UnsupportedError"):
        assert f"raises {mistake}" not in str(run.observed), run.log
    if WRONG_VALUE in run.observed[0]:
        assert run.observed[0][WRONG_VALUE] is name.endswith("_races")


@pytest.fixture(scope="module")
def made_up(warm):
    """The emulator's own answers, to test the holding itself."""
    return Record("gloo", {}, {"garbage": observe(CHECKS["garbage"], "gloo", False).observed})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"ops": "blocked"}, ["rank 1, ops: real 'blocked', emulated True"]),
        ({"end": "SIGABRT"}, ["rank 1, end: real 'SIGABRT', emulated 'exits'"]),
        ({"more": 1}, ["rank 1, more: real 1, emulated 'not reached'"]),
        ({"ops values": [0.0, 0.0]}, []),  # an open point
    ],
)
def test_a_changed_observation_fails_unless_its_point_is_open(made_up, tmp_path, change, expected):
    record = copy.deepcopy(made_up)
    record.observed["garbage"][1] |= change
    record.save(tmp_path / "gloo.json")
    assert Record.load(tmp_path / "gloo.json").departures("garbage") == expected


def test_a_record_of_a_check_that_is_gone_fails(made_up):
    assert made_up.departures("renamed") == ["there is no check renamed any more"]


def test_only_a_check_with_a_tolerance_lets_numbers_differ():
    def count(name, real):
        return len(differences(CHECKS[name], [{"bytes": real}], [{"bytes": 1000}]))

    assert [count("peak_of_training", real) for real in (950, 1200, "blocked")] == [0, 1, 1]
    assert count("allocations", 1001) == 1


def test_a_program_that_breaks_shows_nothing_and_leaves_what_it_saw_in_the_log():
    def program(me):
        me.note("so far", "good")
        assert me.rank == 0, "a mistake"
        me.meet()

    run = observe(dataclasses.replace(CHECKS["tags"], program=program), "gloo", is_real=False)
    assert (run.observed, "a mistake" in run.log, "so far" in run.log) == (None, True, True)
