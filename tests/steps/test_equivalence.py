"""A run on shapes has the trace and the diagnosis of the same run with data."""

import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dryrank.inputs.trials import RunSettings, trial_of_scenario
from dryrank.running.execution import run_trial
from emulator.kernel.choices import Choices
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


class LongWay(Choices):
    is_steered = True


@settings(max_examples=60)
@given(scenarios)
def test_the_short_way_through_the_engine_changes_nothing_not_even_the_digest(scenario):
    trial = trial_of_scenario(scenario | {"data": False}, RunSettings())
    long_way = run_trial(trial, choices=LongWay(trial.job.seed))
    undated = {"start_time": None}
    assert run_trial(trial).to_dict() | undated == long_way.to_dict() | undated
