"""The runner: its lanes, its budget and its record."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import psutil
import pytest
import torch

from tests.gpu import runner
from tests.gpu.lanes import Limits, Lost, run_in_lanes
from tests.gpu.observing import Run
from tests.gpu.record import Record
from tests.gpu.scripted_lane import fail_to_start, serve

ROOT = Path(__file__).parents[2]


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_crash_or_a_hang_costs_only_its_own_task():
    tasks = deque(["first", "second", "crash", "hang", "last"])
    answers = list(run_in_lanes(serve, tasks, Limits(1, 60, 2, time.monotonic() + 120)))
    names, (first, second, crash, child, hang, last) = zip(*answers, strict=True)
    assert names == ("first", "second", "crash", "hang", "hang", "last")
    assert (crash, hang) == (Lost("its process died"), Lost("it did not end in time"))
    assert first == second != last
    assert all(map(is_gone, (first, child, last)))


def test_the_budget_ends_what_runs_side_by_side_and_leaves_the_rest(monkeypatch):
    tasks, now = deque(["hang", "hang", "last"]), time.monotonic()
    answers = run_in_lanes(serve, tasks, Limits(2, 60, 600, now + 120))
    children = [next(answers)[1] for _ in range(2)]
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 120)
    assert list(answers) == [("hang", Lost("the budget ran out"))] * 2
    assert (list(tasks), all(map(is_gone, children))) == (["last"], True)


def test_it_gives_up_if_no_lane_starts():
    tasks = deque("abcde")
    answers = list(run_in_lanes(fail_to_start, tasks, Limits(1, 60, 60, time.monotonic() + 120)))
    assert (answers, len(tasks)) == ([(task, Lost("its process died")) for task in "ab"], 3)


def test_each_answer_is_saved_as_it_comes_and_a_broken_check_gets_one_more_run(
    tmp_path, monkeypatch
):
    def run(value):
        return Run([{"ops": value, "ops values": value}], "said the backend")

    answers = {
        "abort": [Lost("its process died")],
        "tags": [(True, run(1)), (False, run(1))],
        "garbage": [(True, run(1)), (False, run(2))],
        "float8": [(True, run(1)), Lost("it did not end in time")],
        "refusals": [(True, Run(None, "")), (False, run(1))],
    }
    saved = []

    def scripted(server, tasks, limits):
        while tasks:
            for answer in answers[name := tasks.popleft()]:
                yield name, answer
            saved.append((name, name in Record.load(tmp_path / "gloo.json").observed))

    monkeypatch.setattr(runner, "run_in_lanes", scripted)
    report = runner.Report(Record("gloo", {}), list(answers), tmp_path)
    runner.run_checks(None, report, None)
    verdicts = ["BROKEN", "agrees", "DIFFERS", "NOT COMPARED", "BROKEN"]
    assert list(report.verdicts.values()) == verdicts
    assert [name for name, _ in saved] == [*answers, "abort", "refusals"]
    assert [name for name, is_saved in saved if is_saved] == ["tags", "garbage", "float8"]
    assert Record.load(tmp_path / "gloo.json").not_observed.keys() == {"abort", "refusals"}
    assert "said the backend" in (tmp_path / "gloo.log").read_text()
    assert "said the backend" not in (tmp_path / "gloo.json").read_text()


@pytest.mark.parametrize(("gpu", "kept", "files"), [("H100", {"tags"}, 1), ("A100", set(), 2)])
def test_a_later_run_loses_no_earlier_result(tmp_path, gpu, kept, files):
    earlier = Record("nccl", {"gpu": "H100", "date": "2026-01-01"})
    earlier.observed |= {"tags": [{}], "abort": [{}]}
    earlier.save(tmp_path / "nccl.json")
    runner.Report(Record("nccl", {"gpu": gpu, "date": "2026-01-02"}), ["abort"], tmp_path)
    assert set(Record.load(tmp_path / "nccl.json").observed) == kept
    assert len(list(tmp_path.glob("*.json"))) == files


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU")
def test_without_a_gpu_nothing_is_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert runner.main(["--results", str(tmp_path)]) == 3
    assert ("BACKEND=gloo" in capsys.readouterr().err, os.listdir(tmp_path)) == (True, [])


@pytest.mark.parametrize("argv", [["no_such"], ["--backend=gloo", "allocations"], ["--lanes=0"]])
def test_bad_arguments_are_refused(argv):
    with pytest.raises(SystemExit, match="2"):
        runner.main(argv)


@pytest.mark.slow
def test_a_rehearsal_on_gloo_makes_a_record_that_holds_the_emulator(tmp_path):
    names = ["every_collective", "opposite_orders", "a_peer_dies", "arithmetic"]
    variables = {"PYTHON": sys.executable, "BACKEND": "gloo", "CHECKS": " ".join(names)}
    variables |= {"RESULTS": tmp_path, "WHEELS": tmp_path / "none", "SITE": tmp_path / "site"}
    command = ["make", "test-gpu", *(f"{name}={value}" for name, value in variables.items())]
    subprocess.run(command, cwd=ROOT, check=True)
    record = Record.load(tmp_path / "gloo.json")
    assert (set(record.observed), record.machine["torch"]) == (set(names), torch.__version__)
    assert not re.search(f"/|{re.escape(socket.gethostname())}", json.dumps(vars(record)))
    assert [record.departures(name) for name in names] == [[]] * 4
    record.observed["opposite_orders"][0]["blocking"] = "returned"
    assert len(record.departures("opposite_orders")) == 1
