"""A run without data has the trace and the diagnosis of the same run with data."""

import json
import random
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dryrank
from emulator.client.groups import GroupClient
from tests.steps.comparing import both_ways
from tests.steps.programs import Writer

scenarios = st.randoms(use_true_random=True).map(lambda source: Writer(source).scenario())


@settings(max_examples=40)
@given(scenarios)
def test_shapes_give_the_result_that_data_gives(scenario):
    assume(results := both_ways(scenario))
    on_shapes, with_data = (json.dumps(it).split("}, ") for it in results)  # for a short diff
    assert on_shapes == with_data


TO_ITSELF = {"batch_isend_irecv": [{"irecv": {"src": "next", "tag": 7}}, {"isend": {"dst": 1}}]}


@pytest.mark.parametrize(
    ("steps", "is_withdrawn"),
    [
        ([{"try": [TO_ITSELF], "except": [{"raise": "no"}]}], True),
        ([TO_ITSELF], False),
        ([{"irecv": {"src": "next"}}, {"raise": "no", "ranks": 1}], False),
    ],
)
def test_only_a_caught_error_withdraws_the_messages_that_it_holds(steps, is_withdrawn):
    without_data, with_data = both_ways({"world": 2, "timeout": "10s", "steps": [*steps, "wait"]})
    assert without_data == with_data
    assert ('"error": "dropped"' in json.dumps(with_data)) == is_withdrawn


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 3000, 500))
def test_so_do_thousands_of_scenarios(start):
    scenarios = [Writer(random.Random(seed)).scenario() for seed in range(start, start + 500)]
    compared = [(it, results) for it in scenarios if (results := both_ways(it))]
    assert len(compared) > 400
    assert [it for it, (on_shapes, with_data) in compared if on_shapes != with_data] == []


def test_a_receive_from_any_source_that_a_fault_puts_off_does_not_name_its_own_rank():
    swap = {"swap": {"rank": 0, "before": "recv"}}
    without_data, with_data = both_ways({"world": 2, "steps": ["recv"], "faults": [swap]})
    assert without_data == with_data
    assert "ValueError" not in json.dumps(with_data)


def test_the_write_of_a_receive_that_a_fault_repeats_is_no_race_of_the_programs():
    steps = [{"isend": {"dst": "next"}}, {"irecv": {"src": "previous"}}, "wait"]
    repeat = {"repeat": {"rank": 1, "before": "recv"}}
    twice = {"repeat": {"rank": 0, "before": "send"}}
    result = dryrank.run({"world": 2, "steps": steps, "faults": [repeat, twice]})
    assert "output-touched" not in [finding.code for finding in result.findings]


@settings(max_examples=60)
@given(scenarios)
def test_a_call_in_one_request_gives_the_result_and_digest_of_issuing_it_and_waiting(scenario):
    def result():
        return dryrank.run(scenario | {"data": False}, start_time="2026-01-01").to_dict()

    with mock.patch.object(GroupClient, "can_run", return_value=False):
        issued = result()
    assert result() == issued
