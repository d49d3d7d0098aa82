"""Ranks that run as real processes, and helpers that are none."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

import dryrank
from emulator.startup import sitecustomize as hook
from tests.running import error_of, lines, run, verdict

ESCAPED = "undecided", "unseen-ranks", []
LAUNCHER = """
    import os, subprocess, sys

    if "WORKER" in os.environ:
        import torch, torch.distributed as dist
        me = int(os.environ["WORKER"])
        {first}
        dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=me, world_size=2)
    else:
        command = [sys.executable, __file__, os.path.abspath("store")]
        envs = [dict(WORKER=str(n), GLOO_SOCKET_IFNAME="lo") for n in range({workers})]
        workers = [subprocess.Popen(command, env=env) for env in envs]
        sys.exit(max(worker.wait() for worker in workers))
"""


@pytest.fixture
def joining(script):
    """A command that joins a group of a given size, in a stand-in that spares importing torch."""
    script("from .distributed import distributed_c10d", "child/torch/__init__.py")
    script("def _new_process_group_helper(*_): pass", "child/torch/distributed/distributed_c10d.py")
    source = """
        import sys, torch
        torch.distributed_c10d._new_process_group_helper(int(sys.argv[1]), 0, [], "gloo")
    """
    path = os.path.abspath(script(source, "child/join.py"))
    return lambda size: [sys.executable, path, str(size)]


@pytest.mark.usefixtures("warm")
def test_a_launcher_of_real_workers_is_undecided(script):
    result = dryrank.run(script(LAUNCHER.format(first="", workers=2)), 1)
    assert verdict(result) == ESCAPED
    shown = " ".join(lines(result.findings[0], 0))
    assert "subprocess.Popen(command" in shown
    assert "dist.init_process_group(" in shown


@pytest.mark.usefixtures("warm")
def test_a_real_worker_that_finds_no_gpu_is_not_the_programs_crash(script):
    result = dryrank.run(script(LAUNCHER.format(first="torch.cuda.set_device(99)", workers=1)), 1)
    assert verdict(result) == ("undecided", "unsupported", [])


@pytest.mark.usefixtures("warm")
def test_ranks_that_a_script_under_torchrun_spawns_are_not_taken_for_fine(script):
    source = """
        import torch.distributed as dist, torch.multiprocessing as mp

        def work(rank):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        if __name__ == "__main__":
            mp.spawn(work)
    """
    assert verdict(dryrank.run(script(source), 1, spawns=False)) == ESCAPED


@pytest.mark.usefixtures("warm")
def test_a_launcher_that_does_not_wait_for_its_workers_is_undecided(script):
    source = "import subprocess; subprocess.Popen(['true'], env={'RANK': '1'})"
    assert verdict(dryrank.run(script(source), 1)) == ESCAPED


@pytest.mark.usefixtures("warm")
def test_a_helpers_variables_are_no_escape(script):
    source = """
        import subprocess
        subprocess.run(["true"], env={"RANK": "1"})
        subprocess.Popen(["true"], env={"LOCAL_RANK": "-1"})
        polled = subprocess.Popen(["true"], env={"LOCAL_RANK": "3"})
        while polled.poll() is None:
            pass
    """
    result = dryrank.run(script(source), 2)
    assert (result.outcome, result.findings) == ("ok", [])


def through_a_launcher(argv):
    launcher = "import subprocess, sys; subprocess.run(sys.argv[1:], env={})"
    subprocess.run([sys.executable, "-c", launcher, *argv], env={})


def through_a_fork(argv):
    os.spawnv(os.P_WAIT, argv[0], argv)


STARTS = {
    "shell": lambda argv: subprocess.run(f"sh -c '{' '.join(argv)}'", shell=True),
    "system": lambda argv: os.system(" ".join(argv)),
    "posix_spawn": lambda argv: os.waitpid(os.posix_spawn(argv[0], argv, {}), 0),
    "launcher": through_a_launcher,
    "fork": through_a_fork,
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_however_it_was_started(joining, start, isolation):
    result = run(lambda rank: start(joining(2)) and None, 1, isolation=isolation)
    assert verdict(result) == ESCAPED


def test_the_pth_file_restores_the_hook_where_pythonpath_was_replaced(joining):
    env = {"PYTHONPATH": "src", hook.HOOK: hook.FOLDER}
    code = f"import site, sys; site.addsitedir({hook.FOLDER!r}, set()); print(sys.path[0])"
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == [
        hook.FOLDER
    ]


def test_a_helper_is_no_escape(joining):
    def program(rank, size):
        subprocess.run(joining(size), check=True)
        dist.barrier()

    alone, together = (run(program, args=[size]) for size in (1, 2))
    assert (alone.outcome, alone.findings, alone.notices) == ("ok", [], [])
    assert (together.outcome, together.findings) == ("ok", [])
    assert "helper process joined a real process group" in together.notices[0]


@pytest.mark.parametrize("own", ["", "NAME = 'mine'", "raise KeyError('broken')"])
def test_a_child_sees_what_it_would_without_the_hook(script, own):
    if own:
        script(own, "site/sitecustomize.py")
    code = """if True:
        import sys
        print(sys.path, sorted(sys.modules.keys() - {"__future__"}))
        print(getattr(sys.modules.get("sitecustomize"), "NAME", None))
    """

    def look(rank=None):
        env = {"PYTHONPATH": "site"}
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
        return done.stdout, done.stderr

    assert run(look, 1).values == [look()]


def test_a_report_after_the_run_leaves_no_file(tmp_path):
    hook.report(json.dumps({"inbox": str(tmp_path / "gone/inbox")}), size=2)
    assert not list(tmp_path.iterdir())


def test_a_group_that_waits_for_a_real_child_is_no_hang(tmp_path):
    def program(rank):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=2)

    assert verdict(run(program, 1, backend=None)) == ESCAPED


def join_in_a_worker(path):
    return error_of(dist.init_process_group, "gloo", f"file://{path}", rank=0, world_size=2)


def test_a_refusal_that_a_forked_worker_swallows_still_counts(tmp_path, isolation):
    def program(rank):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(join_in_a_worker, tmp_path / "store").result()

    result = run(program, 1, backend=None, isolation=isolation)
    assert result.values[0].startswith("UnsupportedError")
    assert verdict(result) == ("undecided", "unsupported", [])


def test_a_rank_may_not_become_another_program(tmp_path, isolation):
    result = run(lambda rank: os.execvp("touch", ["touch", tmp_path / "ran"]), isolation=isolation)
    assert verdict(result) == ("undecided", "unsupported", [])
    assert not Path(tmp_path, "ran").exists()


def test_a_fault_from_before_the_escape_keeps_its_outcome(joining):
    def program(rank):
        if rank == 0:
            raise KeyError("early")
        time.sleep(1)
        subprocess.run(joining(2))

    result = run(program, backend=None)
    assert verdict(result) == ("crash", "exception", [0])
    assert result.findings[1].code == "unseen-ranks"
