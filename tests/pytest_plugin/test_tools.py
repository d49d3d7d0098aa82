"""Debuggers, coverage, logging and xdist, on both hosts."""

import io
import json
import subprocess
import sys
import time

import pytest

from tests.sessions import HOSTS


class Typist(io.StringIO):
    """Takes longer over the first line than a rank may run."""

    def readline(self):
        time.sleep(0.7 * (self.tell() == 0))
        return super().readline()


@pytest.fixture
def typed(monkeypatch):
    def type_in(*lines, kind=io.StringIO):
        monkeypatch.setattr(sys, "stdin", kind("".join(f"{line}\n" for line in lines)))
        monkeypatch.setattr(sys, "__stdin__", sys.stdin)

    return type_in


def test_the_world_stands_still_at_a_breakpoint(session, typed, isolation):
    typed("p total", "next", "print(total * 10, time.monotonic() - began < 1)", "c", kind=Typist)
    source = """
        @pytest.mark.ranks(timeout=0.5, wall_limit=0.6, expect={"findings": []})
        def test_it(rank):
            total, began = torch.tensor(rank), time.monotonic()
            if rank == 1:
                breakpoint()
            dist.all_reduce(total)
            print("captured again")
    """
    ran = session(source, isolation=isolation)
    assert ran.outcomes == {"test_it": "passed"}
    assert "[rank 1]\n" in ran.out
    assert "-> dist.all_reduce(total)\n(Pdb) tensor(1)\n" in ran.out
    assert "(Pdb) tensor(30) True\n" in ran.out
    sections = ran.reports["test_it"].sections
    assert sections == [("Captured stdout call (ranks 0-2)", "captured again\n")]


def test_quitting_the_debugger_ends_the_session(session, typed, isolation):
    typed("p rank", "quit")
    ran = session("def test_it(rank):\n    dist.barrier()", "--trace", isolation=isolation)
    assert "-> dist.barrier()\n(Pdb) 0\n" in ran.out
    assert (ran.status, "Quitting debugger" in ran.out) == (pytest.ExitCode.INTERRUPTED, True)


def test_pdb_stops_in_the_rank_that_failed_first(session, typed, isolation):
    typed("p (tensor + 1).item()", "c")
    source = """
        def test_it(rank):
            tensor = torch.tensor(10 * rank)
            assert rank != 1
            dist.barrier()
    """
    ran = session(source, "--pdb", isolation=isolation)
    assert "-> assert rank != 1\n(Pdb) 11\n" in ran.out
    assert (ran.out.count("(Pdb)"), ran.outcomes) == (2, {"test_it": "failed"}), ran.out


def test_a_script_can_be_debugged_and_quit(script, command, typed, warm, isolation, monkeypatch):
    monkeypatch.delitem(sys.modules, "_pytest.debugging")
    monkeypatch.setattr(sys, "__stdout__", sys.stdout)
    typed("p rank", "c", "p rank", "q")
    path = script("import os\nrank = os.environ['RANK']\nprint('before')\nbreakpoint()\npass")
    status, out, err = command("run", "-n2", "--hash-seeds=1", f"--isolation={isolation}", path)
    assert [line for line in out.splitlines() if not line.startswith((">", "->"))] == [
        *("before", "", "[rank 0]", "(Pdb) '0'"),
        *("(Pdb) before", "", "[rank 1]", "(Pdb) '1'", "(Pdb) "),
    ], err
    assert (status, "Traceback" in err) == (130, False)


@pytest.mark.parametrize("branch", [["--cov-branch"], pytest.param([], marks=pytest.mark.slow)])
def test_coverage_counts_what_ranks_run_however_they_end(session, tmp_path, branch):
    source = """
        def work(rank):
            if rank == 0:
                os._exit(0)
            elif rank == 1:
                dist.all_reduce(torch.ones(1))
            elif rank == 9:
                print("never")

        @pytest.mark.ranks(faults="crash: {rank: 1, before: all_reduce}")
        def test_on_processes(rank):
            work(rank)

        @pytest.mark.ranks(isolation="thread")
        def test_on_threads(rank):
            assert rank < 3
    """
    options = "-ppytest_cov.plugin", "--cov=.", "--cov-report=json", *branch
    assert session(source, *options, isolation="process").status == 0
    files = json.loads((tmp_path / "coverage.json").read_text())["files"]
    assert files["test_inner.py"]["missing_lines"] == [10]


def test_a_ranks_logging_is_its_own(session, isolation, tmp_path):
    source = """
        log = logging.getLogger("training")

        @pytest.fixture(autouse=True)
        def nothing_leaks():
            yield
            assert (log.level, log.handlers, log.propagate) == (0, [], True)
            assert logging.root.level == logging.WARNING

        def test_caplog(rank, caplog):
            if rank:
                caplog.set_level(logging.INFO, "training")
            dist.barrier()
            log.info("of %d", rank)
            dist.barrier()
            assert caplog.messages == [f"of {rank}"] * bool(rank)

        def test_handlers(rank, capsys):
            logging.basicConfig(format=f"{rank}: %(message)s", level=10 * rank + 10, force=True)
            log.propagate = rank != 2
            dist.barrier()
            for level in (10, 20):
                log.log(level, "at %d", level)
            assert capsys.readouterr().err == ["0: at 10\\n0: at 20\\n", "1: at 20\\n", ""][rank]
    """
    ran = session(source, "--log-file=log", "--log-file-format=%(message)s", isolation=isolation)
    assert ran.outcomes == {"test_caplog": "passed", "test_handlers": "passed"}, ran.out
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["of 1", "of 2"]


def test_xdist_runs_marked_tests_and_reports_on_them(script):
    script(
        f"""
        import pytest, torch, torch.distributed as dist

        hosts = [pytest.param(it, marks=pytest.mark.ranks(isolation=it)) for it in {HOSTS}]

        @pytest.mark.parametrize("host", hosts)
        @pytest.mark.ranks(2, backend="gloo")
        def test_it(rank, host):
            dist.all_reduce(total := torch.ones(1))
            assert [total.item()] == [2 + rank]
        """,
        "test_inner.py",
    )
    command = [sys.executable, "-m", "pytest", "-n1", "-pno:hypothesispytest"]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert out.count("At index 0 diff: 2.0 != 3") == out.count("rank 1 failed first") == 2, out
