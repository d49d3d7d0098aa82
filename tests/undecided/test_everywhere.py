"""The outcome `undecided` in every command, report and kind of test."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import run, verdict
from tests.sessions import run_pytest

JOB = """
    import contextlib, os, torch, torch.distributed as dist

    def swallows(rank):
        with contextlib.suppress(Exception):
            os.execv("absent", ["absent"])

    def recovers(rank):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist.all_reduce(torch.empty(1, device="meta"))
            raise KeyError("first attempt")
"""
SCENARIO = "world: 2\nbackend: gloo\nentry: job:{}\n{}"


@pytest.fixture
def scenario(script):
    script(JOB, "job.py")
    return lambda entry="swallows", more="": script(SCENARIO.format(entry, more), "s.yaml")


def test_every_command_exits_with_3_and_every_report_says_why(scenario, command):
    files = "--json r.json --junit r.xml --html r.html".split()  # noqa: SIM905
    for line in (
        "explore --workers=1 s.yaml --save f.replay.json",
        "explore --workers=1 s.yaml --faults crash --expect {outcome:\tcrash}",
        "replay f.replay.json",
        "compare s.yaml",
        "run --twice s.yaml",
        "run s.yaml",
    ):
        scenario()
        status, *said = command(*line.split(" "), *files)
        assert (status, "[unsupported]" in "".join(said)) == (3, True), line
        result = json.loads(Path("r.json").read_text())
        assert (result["outcome"], result["culprits"], result["passed"]) == ("undecided", [], False)
        assert "(os.exec)" in ElementTree.parse("r.xml").find(".//error").text
        assert '<span class="badge mild">undecided</span>' in Path("r.html").read_text()
        assert "undecided: ranks 0-1 need" in command("report", "r.json")[1]
    status, out, _ = command("run", "s.yaml", "./s.yaml")
    assert (status, out.splitlines()[-1].startswith("2 undecided")) == (3, True)


def test_a_restart_does_not_make_up_for_it(scenario):
    result = dryrank.run(scenario("recovers"), max_restarts=1)
    assert (verdict(result), result.restarts) == (("undecided", "no-data", []), 1)


def test_a_fault_that_was_certain_before_keeps_its_outcome():
    def program(rank):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 2 else torch.float32))
        os.execv("absent", ["absent"])

    result = run(program, 3)
    assert verdict(result) == ("mismatch", "dtype-mismatch", [2])
    assert "undecided" in [finding.kind for finding in result.findings]


def test_it_passes_no_marked_test_scenario_or_replay(scenario, script, command):
    command("explore", "--workers=1", scenario(), "--save", "f.replay.json")
    scenario(more="expect: {findings: [unsupported]}")
    source = """
        import pytest, runpy
        swallows = runpy.run_path("job.py")["swallows"]

        @pytest.mark.parametrize("expect", [
            pytest.param(0, marks=pytest.mark.ranks(2, backend="gloo", expect=it), id=name)
            for name, it in zip("abc", ["ok", "crash", {"findings": ["unsupported"]}])
        ])
        def test_marked(rank, expect):
            swallows(rank)
    """
    session = run_pytest(script(source, "test_it.py"), "s.yaml", "f.replay.json")
    assert list(session.outcomes.values()) == ["failed"] * 5
    assert all("undecided: ranks 0-1 need" in session.text(name) for name in session.outcomes)


SPAWNING = """
    import contextlib, multiprocessing, subprocess, sys
    import pytest, torch, torch.distributed as dist

    def join(rank, path):
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)

    def test_pool(tmp_path):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.starmap(join, [(rank, tmp_path / "store") for rank in range(2)], 1)

    def test_subprocess():
        code = "import torch; torch.distributed.init_process_group('gloo', 'no://', world_size=2)"
        subprocess.run([sys.executable, "-c", code])

    def test_swallowed():
        with contextlib.suppress(Exception):
            torch.cuda.MemPool()

    def test_helper():
        subprocess.run([sys.executable, "-c", "pass"], check=True)

    @pytest.fixture(scope="class")
    def store():
        return dist.TCPStore("127.0.0.1", 0, 1, True)

    def swallow(rank):
        with contextlib.suppress(Exception):
            torch.cuda.MemPool()

    class TestInOneRun:
        @pytest.mark.parametrize("time", [1, 2])
        def test_again(self, store, time):
            torch.multiprocessing.spawn(swallow)

    def test_afterwards():
        pass
"""


def test_it_passes_no_test_that_spawns(script):
    argv = ["-m", "pytest", "--dryrank", "--junit-xml=r.xml", script(SPAWNING, "test_it.py")]
    subprocess.run([sys.executable, *argv], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    cases = ElementTree.parse("r.xml").iter("testcase")
    said = {it.get("name"): "".join(part.text for part in it) for it in cases}
    assert (said.pop("test_helper"), said.pop("test_afterwards")) == ("", "")
    assert all(said.pop(f"test_again[{n}]").startswith("undecided: rank 0") for n in (1, 2))
    assert all(text.startswith("undecided: the parent") for text in said.values()), said
    assert {name: "[unseen-ranks]" in text for name, text in said.items()} == {
        "test_pool": True,
        "test_subprocess": True,
        "test_swallowed": False,
    }


@pytest.mark.parametrize(("cut", "status"), [((0, 1, 3), 3), ((0, 1), 3), ((3,), 0)])
def test_dumps_show_a_job_healthy_only_if_most_can_be_read(command, tmp_path, cut, status):
    job = {"world": 4, "backend": "nccl", "data": False, "steps": ["all_reduce"]}
    dryrank.run(job).save_dumps(tmp_path)
    for rank in cut:
        os.truncate(tmp_path / f"rank_{rank}", 100)
    found, out, _ = command("import", tmp_path)
    assert (found, "[inconclusive-dumps]" in out) == (status, status == 3)
    assert dryrank.import_dumps(tmp_path).culprits == []
