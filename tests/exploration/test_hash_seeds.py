"""Ranks that go through a set of strings in step, and programs that may."""

import contextlib
import importlib
import json
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import dryrank
from dryrank.exploration.runs.failing_run import smaller_cases
from dryrank.exploration.runs.harness import Case
from tests.exploration import set_programs
from tests.exploration.set_programs import (
    NAMES,
    broadcasts,
    does_all_that_is_harmless,
    draws_in_the_order_of_a_set,
    gathers,
    reduces_large_tensors,
    reduces_one_buffer,
    reduces_unlike_sizes,
    shares_out_work,
)
from tests.running import lines, verdict
from tests.sessions import run_pytest

pytestmark = pytest.mark.usefixtures("warm")

SCRIPT = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    metrics = {"loss": torch.tensor(1.0), "acc": torch.tensor(100.0)}
    for name in set(metrics): dist.all_reduce(metrics[name])
    print({name: value.item() for name, value in metrics.items()})
"""
TEST = """
    import pytest, torch, torch.distributed as dist

    @pytest.mark.ranks(2, backend="gloo", seeds=21, ignore=["depends-on-schedule"])
    def test_sums():
        metrics = {name: torch.tensor(10.0**at) for at, name in enumerate(["loss", "acc", "f1"])}
        for name in set(metrics):
            dist.all_reduce(metrics[name])
        assert [it.item() for it in metrics.values()] == [2, 20, 200]
"""


@pytest.fixture(autouse=True)
def _random_hashes(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def explore(program, world=2, **options):
    """A complete search of these programs has one schedule."""
    return dryrank.explore(program, world, "gloo", **{"strategy": "complete"} | options)


def test_swapped_sums_are_found_shrunk_saved_and_replayed(script):
    found = dryrank.explore(script(SCRIPT), 4, strategy="complete", save="found.json")
    assert verdict(found) == ("race", "depends-on-schedule", [3])
    assert re.search(r"for '(acc', 400|loss', 4).0 where all ranks have one seed", str(found))
    assert lines(found.findings[0], 0) == [SCRIPT.splitlines()[4].strip()]
    with open("found.json") as file:
        alike, mixed = (run["hash_seeds"] for run in json.load(file)["runs"])
    assert (len(set(alike)), len(set(mixed)), len(set(mixed[:3]))) == (1, 2, 1)
    again = dryrank.replay("found.json")
    assert (verdict(again), again.digest) == (verdict(found), found.result.digest)
    script(SCRIPT.replace("in set(", "in sorted("))
    assert dryrank.replay("found.json").passed


@pytest.mark.parametrize(
    "program", [reduces_one_buffer, reduces_large_tensors, broadcasts, gathers, shares_out_work]
)
def test_a_function_whose_tensors_depend_on_the_order_of_a_set_has_a_race(program):
    assert verdict(explore(program)) == ("race", "depends-on-schedule", [1])


def test_a_failure_is_found_and_replayed(tmp_path):
    found = explore(reduces_unlike_sizes, save=tmp_path / "found.json")
    assert (found.outcome, len(found.departures)) == ("mismatch", 2)
    assert "sorted()" in str(found)
    assert dryrank.replay(tmp_path / "found.json").digest == found.result.digest


@pytest.mark.parametrize("program", [does_all_that_is_harmless, draws_in_the_order_of_a_set])
def test_a_correct_program_raises_no_alarm(program):
    exploration = explore(program)
    assert (exploration.passed, exploration.notices) == (True, []), str(exploration)
    assert "varied among 7" in str(exploration)


def test_a_check_of_the_order_of_text_raises_no_alarm():
    def program(rank):
        print(set(NAMES))

    usual = f"{set(NAMES)}\n"
    assert explore(program, check=lambda result: result.ranks[1].stdout == usual).passed


def test_hash_seeds_take_a_third_of_few_runs():
    exploration = explore(lambda rank: None, strategy="random", runs=9, workers=1)
    assert "in 9 runs (1 plain, 5 random, 3 with chosen hash seeds)" in str(exploration)


def test_a_marked_test_that_explores_fails_and_its_saved_run_does_too(script, monkeypatch):
    script(TEST, "test_sums.py")
    monkeypatch.setattr("tests.sessions._LEFT_OUT", ("faulthandler", "unraisableexception"))
    monkeypatch.setattr(
        "emulator.hosts.process.servers.pool.using_pool", contextlib.nullcontext
    )  # to stay warm
    text = run_pytest().text("test_sums")
    assert "has the string-hash seed" in text
    file = text.partition("copy this among your tests: ")[2].split()[0]
    assert "This is the recorded run" in run_pytest(f"--dryrank-replay={file}").text("test_sums")


def test_a_function_that_needs_its_caller_is_not_judged(monkeypatch):
    monkeypatch.setattr(set_programs, "ROWS", (it for it in range(9)), raising=False)
    (notice,) = (exploration := explore(lambda rank: next(set_programs.ROWS))).notices
    assert exploration.passed
    assert "not varied, as the program fails in a new interpreter" in notice
    assert "ROWS`, which cannot be sent" in notice


def test_what_cannot_be_pickled_stays_here():
    lock = threading.Lock()
    assert "cannot pickle" in explore(lambda rank: lock.locked()).notices[0]
    with mock.patch("shutil.which", (it for it in ())):
        assert "the mock of `which` cannot be sent" in explore(broadcasts).notices[0]


def test_a_path_that_the_caller_has_redirected_stays_so(script, monkeypatch, tmp_path):
    script("OUT = 'real'", "output_settings.py")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("output_settings").OUT = "redirected"
    exploration = explore(lambda rank: Path(importlib.import_module("output_settings").OUT).touch())
    del sys.modules["output_settings"]
    assert "varied among 7" in str(exploration)
    assert (Path("real").exists(), Path("redirected").exists()) == (False, True)


@pytest.mark.parametrize("options", [{"hash_seeds": 1}, {"isolation": "thread"}, {}])
def test_seeds_that_the_user_has_made_alike_stay_so(options, monkeypatch):
    if not options:
        monkeypatch.setenv("PYTHONHASHSEED", "5")
    assert explore(broadcasts, **options).passed


def test_shrinking_leaves_one_rank_that_differs():
    def fails(case):
        return case.hash_seeds[2] != case.hash_seeds[3]

    last, tried = Case(hash_seeds=(1, 2, 3, 4, 5)), set()
    while smaller := [case for case in smaller_cases(last) if fails(case) and case not in tried]:
        tried.add(last := smaller[0])
    assert last.hash_seeds == (1, 1, 3, 1, 1)
