import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dryrank
from dryrank.exploration.replay_files.schema import SavedOptions
from dryrank.inputs.trials import RunSettings
from emulator.model.job import JobOptions
from tests.exploration.programs import explore, gathers_as_they_come, reduces, trusts_a_head_start

STORED = Path(__file__).parent / "stored"

PROGRAM = """
import torch
import torch.distributed as dist


def main(rank):
    if rank:
        dist.send(torch.tensor([rank]), 0)
    else:
        first = dist.recv(torch.tensor([0]))
        dist.recv(torch.tensor([0]))
        assert first == 1
    dist.barrier()


def is_quick(result):
    return result.virtual_seconds < 1
"""


@pytest.fixture
def saved(script, command):
    script(PROGRAM, "project/program.py")
    script("{world: 3, backend: gloo, entry: 'program:main'}", "project/order.yaml")
    status, _, said = command("explore", "project/order.yaml", "--save", "project/found.json")
    assert status == 1
    assert said.endswith("Reproduce: dryrank replay project/found.json\n")
    return Path("project/found.json")


def test_a_race_replays_with_both_schedules(tmp_path):
    found = explore(gathers_as_they_come, save=tmp_path / "race.json")
    runs = json.loads((tmp_path / "race.json").read_text())["runs"]
    assert [run["digest"] for run in runs] == [found.plain.digest, found.result.digest]
    again = dryrank.replay(tmp_path / "race.json")
    assert (again.digest, again.findings, again.notices) == (runs[1]["digest"], found.findings, [])


def test_a_function_replays_in_another_process_and_folder(tmp_path):
    with pytest.warns(UserWarning, match="found.json holds the program's arguments") as warned:
        found = explore(trusts_a_head_start, args=[5], seed=2, save=tmp_path / "found.json")
    assert f"note: {warned[0].message}" in str(found)
    command = [sys.executable, "-m", "dryrank", "replay", "found.json", "--json", "result.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["digest"] == found.result.digest
    assert "This is the recorded run" in done.stderr


def test_a_function_that_has_no_name_must_be_given_again(tmp_path):
    def local(rank):
        return reduces(rank)

    found = explore(local, 2, faults=["crash"], save=tmp_path / "found.json")
    with pytest.raises(dryrank.InputError, match=r"dryrank.replay\(file, target=...\)"):
        dryrank.replay(tmp_path / "found.json")
    assert dryrank.replay(tmp_path / "found.json", local).digest == found.result.digest


@pytest.mark.usefixtures("warm")
def test_a_file_from_before_queued_gpus_still_leads_to_its_bug(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    result = dryrank.replay(tmp_path / "_nccl_format_1.json")
    assert (result.outcome, result.culprits) == ("crash", [1])
    assert "searched for anew" in result.notices[0]


def test_a_file_of_format_1_still_replays(tmp_path):
    shutil.copytree(STORED, tmp_path / "moved")
    file = tmp_path / "moved/_format_1.json"
    result = dryrank.replay(file)
    assert (result.outcome, result.culprits, result.notices) == ("crash", [0], [])
    assert result.digest == json.loads(file.read_text())["runs"][0]["digest"]


@pytest.mark.parametrize(
    ("old", "new", "status", "told"),
    [
        ("dist.barrier()", "dist.all_reduce(torch.ones(2))", 1, "where rank 2 got to barrier()"),
        ("[rank]", "[rank + 100]", 1, "send(int64[1]) with other values"),
        ("first == 1", "first", 0, "where rank 0 got to exit with AssertionError"),
    ],
)
def test_a_changed_program_is_told_where_it_left_the_record(saved, command, old, new, status, told):
    Path("project/program.py").write_text(PROGRAM.replace(old, new))
    done = command("replay", saved, "--save", "anew.json")
    assert done[0] == status
    assert "The run left the record at event" in done[2]
    assert told in done[2]
    assert "This is the recorded run" in command("replay", "anew.json")[2]


def test_the_check_and_the_expectation_are_kept(saved, command):
    options = "--faults", "slow: {by: 2s}", "--save", saved, "--expect", "{culprits: []}"
    assert (
        command(
            "explore", "project/order.yaml", "--check", "project/program.py:is_quick", *options
        )[0]
        == 1
    )
    status, _, said = command("replay", saved)
    assert (status, "This is the recorded run" in said) == (1, True)
    options = json.loads(saved.read_text())["options"]
    assert options["check"] == {"name": "program:is_quick", "path": "."}
    assert options["expect"] == {"culprits": []}


def edit(**changes):
    return lambda text: json.dumps(json.loads(text) | changes, indent=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "the file is cut off"),
        (lambda text: text[:-2], "the file is cut off"),
        (lambda text: "", "the file is empty"),
        (lambda text: text.replace('"rank": 1', '"rank": 2'), "has been edited"),
        (lambda text: text.replace('"rank": 1', '"rank": one'), "not valid JSON"),
        (lambda text: text.replace('"turn"', '"tern"'), "runs[0].departures[0].topic"),
        (lambda text: text + " " * (1 << 20), "larger than the limit"),
        (lambda text: "world: 4", "not a replay file"),
        (lambda text: "[" * 100_000, "past all limits"),
        (edit(format=2, news=1), "format 2, which is newer"),
        (edit(runs=[]), "runs"),
        (edit(operations=[]), "not among the operations"),
        (edit(program={}), "expected one script"),
        (edit(program={"script": "gone.py"}, checksum=None), "gone.py: no such file"),
        (edit(faults=["crash: {rank: 9, at: 1s}"], checksum=None), "rank 9"),
    ],
)
def test_a_damaged_file_gets_a_clear_message(tmp_path, command, change, message):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "_format_1.json"
    file.write_text(change(file.read_text()))
    status, _, said = command("replay", file)
    assert status == 2
    assert said.startswith(f"dryrank: {file}")
    assert message in said


def test_a_file_may_be_laid_out_and_encoded_anew(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "_format_1.json"
    text = json.dumps(json.loads(file.read_text()), indent="\t", sort_keys=True)
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert dryrank.replay(file).outcome == "crash"


@pytest.mark.slow
def test_hardware_gets_the_same_faults_and_is_told_what_cannot_be_forced(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    result = dryrank.replay(tmp_path / "_format_1.json", hardware=True, time_scale=0.01)
    assert (result.mode, [len(fault.fired) for fault in result.faults]) == ("hardware", [1])
    assert "cannot force" in result.notices[-1]
    assert "is held back" in result.notices[-1]


@pytest.mark.filterwarnings("ignore:.*holds the program's arguments")
@pytest.mark.parametrize("args", [[], ["--token", "hunter2"]])
def test_the_commands_say_if_they_save_arguments(script, command, args):
    options = "--isolation=thread", "--save=found.json"
    assert command("explore", *options, script("assert False"), *args)[0] == 1
    said = command("replay", "--save=again.json", "found.json")[2]
    assert ("again.json holds the program's arguments" in said) == bool(args)
    assert "hunter2" not in said


def test_every_option_of_a_replay_file_reaches_the_run():
    """They are matched by name, so renaming a field would otherwise drop a stored option."""
    saved = SavedOptions.model_construct(**dict.fromkeys(SavedOptions.model_fields, 1))
    matched = saved.values_for(RunSettings) | saved.values_for(JobOptions)
    read_by_name = {"ignore", "varies", "expect", "check", "compare", "lag"}
    assert SavedOptions.model_fields.keys() - matched.keys() == read_by_name
