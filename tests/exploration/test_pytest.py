import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.exploration.test_replay import STORED
from tests.sessions import run_pytest

TESTS = """
import os

import pytest
import torch
import torch.distributed as dist


@pytest.mark.ranks(3, backend="gloo", seeds=20)
def test_order(rank):
    if rank:
        dist.send(torch.tensor([rank]), 0)
    else:
        sources = (1, 2) if os.environ.get("FIXED") else (None, None)
        assert [dist.recv(torch.tensor([0]), source) for source in sources] == [1, 2]


@pytest.mark.ranks(2, backend="gloo", seeds=5)
def test_counted(rank):
    with open("runs", "a") as file:
        file.write(str(rank))


@pytest.mark.ranks(2, backend="gloo", seeds=20)
def test_printed(rank):
    print(dist.distributed_c10d._get_default_store().add("tickets", 1))
"""

ON_A_GLOBAL = """
import pytest
import torch.distributed as dist

ARRIVALS = []


@pytest.mark.parametrize("token", ["hunter2"])
@pytest.mark.ranks(2, backend="gloo", seeds=20, isolation="thread")
def test_arrivals(rank, token):
    ARRIVALS.append(rank)
    dist.barrier()
    assert ARRIVALS[-1] == 1 or len(ARRIVALS) == 1
"""


def session(*options):
    command = [sys.executable, "-m", "pytest", "-q", "-rA", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    outcomes = re.findall(r"^(PASSED|FAILED|ERROR) \S*::(\w+)", done.stdout, re.M)
    return {name: outcome for outcome, name in outcomes}, done.stdout + done.stderr


def test_seeds_are_explored_and_replay_files_are_tests(script):
    script(TESTS, "test_it.py")
    script('{"results": [{"dryrank": "replay"}]}', "foreign.json")
    shutil.copy(STORED / "order.py", ".")
    stored = (STORED / "_format_1.json").read_text()
    script(stored, "broken.replay.json")
    script(stored[:200], "cut.replay.json")
    script(stored, "mended/mended.replay.json")
    script(Path("order.py").read_text().replace("== [1, 2]", ""), "mended/order.py")
    outcomes, text = session()
    assert outcomes == {
        **dict.fromkeys(["test_counted", "mended"], "PASSED"),
        **dict.fromkeys(["test_order", "test_printed", "broken", "cut"], "FAILED"),
    }
    assert Path("runs").read_text().count("0") == 5
    for expected in (
        "assert [2, 1] == [1, 2]",
        "rank 1  is held back before send",
        "Reproduce: pytest test_it.py::test_order --dryrank-seed=0 --dryrank-seeds=20",
        "[depends-on-schedule]",
        "Reproduce: dryrank replay broken.replay.json",
        "the file is cut off",
    ):
        assert expected in text


def test_a_run_that_was_saved_on_threads_replays_on_threads(script, monkeypatch):
    monkeypatch.setattr("tests.sessions._LEFT_OUT", ("faulthandler", "unraisableexception"))
    script(ON_A_GLOBAL, "test_global.py")
    text = run_pytest().text("test_arrivals[hunter2]")
    assert "holds the test's id, which shows its arguments" in text
    kept = re.search(r"copy this among your tests: (\S+)", text)[1]
    script(ON_A_GLOBAL.replace(', isolation="thread"', ""), "test_global.py")
    replayed = run_pytest(f"--dryrank-replay={kept}")
    assert "This is the recorded run" in replayed.text("test_arrivals[hunter2]")


@pytest.mark.slow
def test_a_tests_saved_run_fails_until_the_test_is_mended(script, monkeypatch):
    script(TESTS, "test_it.py")
    kept = re.search(r"copy this among your tests: (\S+)", session("-k", "order")[1])[1]
    shutil.copy(kept, "kept.replay.json")
    outcomes, text = session("--dryrank-replay", "kept.replay.json")
    assert (outcomes, "This is the recorded run" in text) == ({"test_order": "FAILED"}, True)
    assert session("kept.replay.json")[0]["kept"] == "FAILED"
    assert (
        "was not collected" in session("--dryrank-replay=kept.replay.json", "kept.replay.json")[1]
    )
    monkeypatch.setenv("FIXED", "1")
    assert session("kept.replay.json")[0] == {"kept": "PASSED"}
