import json
import shlex
import subprocess
import sys

import pytest

from dryrank.cli.reproduction import shareable_command
from dryrank.report.text import printable
from tests.report import samples

HANG = "world: 3\nsteps: [barrier: {ranks: [0]}]\n"
FILES = "--json", "r.json", "--html", "r.html", "--perfetto", "r.trace"


def check_that_report_agrees(command, folder):
    assert command("report", "r.json", "--html", "again.html", "--perfetto", "again.trace")[0] == 0
    for suffix in ("html", "trace"):
        assert (folder / f"again.{suffix}").read_text() == (folder / f"r.{suffix}").read_text()
    for file in folder.glob("r.*"):
        file.unlink()


def test_each_command_writes_the_page_that_report_makes_of_its_json(command, script, tmp_path):
    file = script(HANG, "hang.yaml")
    for words in (
        ("run", file),
        ("explore", "--workers", 1, "--save", "found.json", file),
        ("replay", "found.json", "--dumps", "dumps"),
        ("import", "dumps"),
    ):
        assert command(*words, *FILES)[0] == 1
        assert "while rank 0 waits" in (tmp_path / "r.html").read_text()
        check_that_report_agrees(command, tmp_path)


def test_an_exploration_keeps_the_command_that_replays_it(command, script, tmp_path):
    command("explore", "--workers", 1, "--save", "f.json", script(HANG, "a.yaml"), *FILES)
    assert json.loads((tmp_path / "r.json").read_text())["reproduce"] == "dryrank replay f.json"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("env HF_TOKEN=abc NCCL_DEBUG=INFO", "env HF_TOKEN=*** NCCL_DEBUG=INFO"),
        ("--api-key abc --password=abc", "--api-key *** --password=***"),
        ("sh -c 'A_SECRET=abc run --token abc -v'", "sh -c 'A_SECRET=*** run --token *** -v'"),
        ("--data https://me:abc@localhost/x", "--data https://***@localhost/x"),
        ("--max-tokens 9 --tokenizer t", "--max-tokens 9 --tokenizer t"),
    ],
)
def test_a_kept_command_has_no_secrets(given, kept):
    assert shlex.split(shareable_command(shlex.split(given))) == shlex.split(kept)


def test_a_suite_is_one_page_with_its_failures_first(command, script, tmp_path):
    script("world: 2\nsteps: [barrier]\n", "all/a.yaml")
    script(HANG, "all/b.yaml")
    script("world: many\n", "all/c.yaml")
    assert command("run", "all", *FILES)[0] == 2
    page = (tmp_path / "r.html").read_text()
    assert page.index("all/b.yaml") < page.index("all/a.yaml") < page.index("all/c.yaml")
    printed = command("report", "r.json")[1]
    assert [line.split()[0] for line in printed.splitlines()[:3]] == ["passed", "failed", "invalid"]
    assert "failed: all/b.yaml\n\nhang: " in printed
    check_that_report_agrees(command, tmp_path)


@pytest.mark.parametrize("name", samples.NAMES)
def test_a_results_methods_write_what_report_does(command, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    result = samples.result(name)
    result.save("r.json")
    result.save_html("r.html")
    result.save_perfetto("r.trace")
    assert command("report", "r.json") == (0, printable(f"{result}\n"), "")
    check_that_report_agrees(command, tmp_path)


def test_an_older_file_prints_what_its_run_printed(command):
    assert command("report", samples.STORED)[1] == samples.STORED.with_suffix(".txt").read_text()


def test_a_results_text_cannot_steer_the_terminal(command, tmp_path):
    data = samples.data("stall") | {"text": samples.HOSTILE}
    (tmp_path / "r.json").write_text(json.dumps(data))
    assert "\\x1b[2J \\u202e" in command("report", tmp_path / "r.json")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("report", "r.json", "--html", "./r.json"), "--html would overwrite the input"),
        (("run", "a.yaml", "--json", "x", "--html", "x"), "would overwrite the file of --json"),
        (("run", "a.yaml", "--perfetto", "no/x"), "there is no folder no"),
    ],
)
def test_a_file_that_cannot_be_kept_is_refused_beforehand(command, script, words, cause):
    script(samples.STORED.read_text(), "r.json")
    script(HANG, "a.yaml")
    status, _, said = command(*words)
    assert (status, cause in said, "hang" in said) == (2, True, False)


WATCHED = """
import sys
from dryrank.cli.main import main
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
assert main(["report", "r.json", "--html", "r.html", "--perfetto", "r.trace"]) == 0
assert "r.json" in opened and not any("stall.yaml" in file for file in opened)
assert "torch" not in sys.modules
"""


def test_report_needs_no_torch_and_opens_no_file_that_the_result_names(script):
    script(samples.STORED.read_text(), "r.json")
    script(HANG * 9, "stall.yaml")
    subprocess.run([sys.executable, "-c", WATCHED], check=True)
