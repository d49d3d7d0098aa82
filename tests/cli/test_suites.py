import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dryrank.inputs import trials
from emulator.diagnosis.findings import Verdict
from emulator.model.faults.fault import FaultKind

READY = Path(__file__).parents[2] / "scenarios"
PASSES = "{name: 'a <b> & \"c\"', world: 2, steps: [barrier]}"
FAILS = 'world: 2\nsteps: [raise: "\\e[31m]]>"]\n'


@pytest.mark.usefixtures("warm")
def test_every_ready_scenario_passes_and_together_they_cover_everything(command, tmp_path):
    status, out, _ = command("run", READY, "--json", tmp_path / "all.json")
    assert status == 0, out
    results = [
        entry["result"] for entry in json.loads((tmp_path / "all.json").read_text())["scenarios"]
    ]
    assert len(results) >= 30
    assert {fault["kind"] for it in results for fault in it["faults"]} == set(FaultKind)
    assert {it["outcome"] for it in results} == {"ok", *Verdict} - {"undecided", "warning"}


def test_every_ready_scenario_says_what_it_shows():
    for file in READY.glob("*/*.yaml"):
        assert trials.trial_of_scenario(
            str(file), trials.RunSettings()
        ).loaded.scenario.description.endswith(".")


def test_a_suite_shows_progress_failures_and_a_summary(command, script, tmp_path):
    script(PASSES, "suite/a.yml")
    script(FAILS, "suite/deep/b.yaml")
    for ignored in ("_shared.yaml", ".hidden/c.yaml", "result.json", "notes.txt"):
        script('{"outcome": "ok"}', f"suite/{ignored}")
    status, out, _ = command("run", "suite", "--junit", "out.xml")
    assert status == 1
    assert out.startswith("[1/2] passed      suite/a.yml")
    assert "crash: ranks 0-1 raised RuntimeError: \\x1b[31m]]>" in out
    assert out.splitlines()[-1].startswith("1 passed, 1 failed in ")
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert [case.get("name") for case in suite] == ['a <b> & "c"', "suite/deep/b.yaml"]
    assert "b.yaml:2" in suite[1].find("failure").text


@pytest.mark.parametrize(
    ("other", "standing", "expected"),
    [
        ("wrold: 2", "invalid", 2),
        ("{world: 9999, steps: []}", "unavailable", 3),
        (PASSES, "passed", 0),
    ],
)
def test_one_bad_file_does_not_stop_the_others(
    command, script, tmp_path, other, standing, expected
):
    status, _, _ = command(
        "run", script(other, "a.yaml"), "--json", "o.json", script(PASSES, "b.yaml")
    )
    entries = json.loads((tmp_path / "o.json").read_text())["scenarios"]
    assert (status, [entry["status"] for entry in entries]) == (expected, [standing, "passed"])


def test_options_count_after_a_scenario_and_expectations_decide_the_status(command, script):
    path = script("world: 3\nsteps: [barrier]\nexpect: {outcome: crash, culprits: [1]}\n", "a.yaml")
    status, _, err = command("run", path)
    assert status == 1
    assert "failed: a.yaml:3: expect.outcome: the outcome is ok, not crash" in err
    assert command("run", path, "--fault", "crash: {rank: 1, nth: 1}")[0] == 0


def test_ready_scenarios_are_listed_and_copied_with_their_code(command, script, tmp_path):
    assert command("scenarios", "stalls")[1].count("stalls/") == 4
    assert "did you mean 'stalls'" in command("scenarios", "stals")[2]
    assert command("scenarios", "skip_the_bad_step", "--copy", "mine")[0] == 0
    assert len(list(tmp_path.glob("mine/*/*"))) == 2
    assert command("run", "mine")[0] == 0
    edited = tmp_path / script("my own", "mine/recovery/skip_the_bad_step.yaml")
    status, _, err = command("scenarios", "--copy", "mine")
    assert (status, edited.read_text()) == (2, "my own")
    assert "exists and differs, so nothing was copied" in err
    assert not (tmp_path / "mine/stalls").exists()
