import json
from pathlib import Path

import jsonschema
import pytest

import dryrank
from dryrank.inputs import trials
from dryrank.report.json_output import as_dict
from dryrank.report.reading import from_dict
from dryrank.report.records import from_spans
from dryrank.running.comparison import compare
from tests.report import samples

PUBLISHED = (Path(__file__).parents[2] / "docs/result.schema.json").read_text()


@pytest.fixture(scope="module")
def validator():
    """Unlike the published schema, it refuses keys that the model does not name."""
    schema = json.loads(PUBLISHED)
    jsonschema.Draft202012Validator.check_schema(schema)
    for definition in schema["$defs"].values():
        definition["additionalProperties"] = False
    return jsonschema.Draft202012Validator(schema)


def check_round_trip(validator, data):
    validator.validate(data)
    text = json.dumps(data)
    assert as_dict(from_dict(json.loads(text))) == json.loads(text)


def test_the_published_schema_is_current(command):
    assert command("schema", "result") == (0, PUBLISHED, "")


def test_the_scenarios_schema_is_the_default(command):
    assert command("schema") == command("schema", "scenario") != command("schema", "result")


@pytest.mark.parametrize("name", samples.NAMES)
def test_a_result_meets_the_schema_and_reads_back_the_same(validator, name):
    check_round_trip(validator, samples.data(name))


def test_so_does_a_comparison(validator):
    trial = trials.trial_of_scenario({"world": 4, "steps": ["barrier"]}, trials.RunSettings())
    comparison = compare(trial, samples.result("stall"), samples.result("crowd"), frozenset())
    data = as_dict(comparison.to_file())
    assert data["differences"][0]["aspect"] == "outcome"
    check_round_trip(validator, data)


def test_so_do_a_sweep_and_a_suite(validator, command, script, tmp_path):
    file = script("world: 2\nsteps: [barrier]\n", "all/a.yaml")
    script("world: many\n", "all/b.yaml")
    sweep = dryrank.explore(file, faults=["crash"], sweep=True, workers=1).to_dict()
    assert sweep["exploration"]["points"]
    check_round_trip(validator, sweep)
    command("run", "all", "--json", "suite.json")
    check_round_trip(validator, json.loads((tmp_path / "suite.json").read_text()))


@pytest.mark.parametrize("file", sorted(samples.STORED.parent.glob("*.json")), ids=lambda f: f.stem)
def test_a_file_of_an_earlier_release_meets_the_schema(validator, file):
    validator.validate(json.loads(file.read_text()))


@pytest.mark.parametrize("change", [{"culprits": ["one"]}, {"virtual_seconds": None}, {"ranks": 4}])
def test_the_schema_refuses_a_malformed_result(validator, change):
    assert not validator.is_valid(samples.data("stall") | change)


def test_a_finding_has_its_rows_as_data():
    detail = samples.data("stall")["findings"][0]["detail"]
    rows = [(list(from_spans(row["ranks"])), row["text"]) for row in detail["rows"]]
    assert rows == [([2], "is stalled"), ([0, 1, 3], "wait in all_reduce(float32[4, 2])")]
    assert detail["rows"][0]["places"][0]["source"] == "dist.all_reduce(torch.ones(4, 2))"
    assert detail["advice"].startswith("Its connections stay open")
