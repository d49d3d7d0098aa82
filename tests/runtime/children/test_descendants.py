"""Children that a program leaves running."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.running import run

UPLOAD = """
    import os, subprocess, sys, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        subprocess.run(["echo", "captured"])
        child = subprocess.Popen(["sh", "-c", "read line < gate; echo uploaded"])
        open("pid", "a").write(f"{child.pid} ")
    dist.barrier()
    sys.exit(dist.get_rank() * len(sys.argv[1:]))
"""


def living(file):
    pids = map(int, file.read_text().split())
    return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


@pytest.fixture
def upload(script, tmp_path):
    os.mkfifo(tmp_path / "gate")
    yield script(UPLOAD)
    for pid in living(tmp_path / "pid"):
        os.kill(pid, signal.SIGKILL)


def test_a_child_outlives_a_successful_run_and_can_still_print(upload, tmp_path):
    command = [sys.executable, "-m", "dryrank", "run", "-n", "2", "--json", "r.json", upload]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert (process.wait(), len(living(tmp_path / "pid"))) == (0, 1)
        (tmp_path / "gate").write_text("go\n")
        assert process.stdout.read() == "captured\nuploaded\n"
    assert "captured" in (tmp_path / "r.json").read_text()


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize(
    "words", ["run --twice {}", "explore --runs 2 {}", "run {} fail"], ids=lambda it: it[:7]
)
def test_otherwise_it_ends_with_the_run_which_says_so(words, upload, command, tmp_path):
    first, *rest = words.format(upload).split()
    said = " ".join(command(first, "-n", 2, *rest)[2].split())
    assert "left a child running, which dryrank ended with the run: 'sh'" in said
    assert living(tmp_path / "pid") == []


def test_a_child_of_a_finished_rank_serves_the_others(tmp_path, isolation):
    def program(rank):
        if rank == 0:
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        return len(living(tmp_path / "pid"))

    assert run(program, isolation=isolation).values == [1, 1]
    assert living(tmp_path / "pid") == []


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.Popen("echo $$ > pid; sleep 60", shell=True, start_new_session=True),
        lambda: os.system("sleep 60 & echo $! > pid"),
        lambda: os.system("setsid sleep 60 & echo $! > pid"),
    ],
    ids=["in a session of its own", "through a shell that has ended", "both"],
)
@pytest.mark.parametrize("end", [bool, lambda: os.abort()], ids=["finishes", "dies"])
def test_one_that_has_left_its_rank_ends_too(start, end, tmp_path, monkeypatch, isolation):
    monkeypatch.chdir(tmp_path)

    def program(rank):
        start()
        subprocess.run("until [ -s pid ]; do sleep 0.01; done", shell=True, check=True)
        end()

    result = run(program, 1, isolation=isolation)
    assert (living(tmp_path / "pid"), len(result.notices)) == ([], end is bool)


def test_a_process_that_is_no_daemon_is_joined_at_the_exit(tmp_path, isolation):
    def save():
        time.sleep(0.2)
        (tmp_path / "saved").touch()

    run(
        lambda rank: multiprocessing.get_context("fork").Process(target=save).start(),
        1,
        isolation=isolation,
    )
    assert (tmp_path / "saved").exists()


def test_what_a_multiprocessing_child_leaves_running_is_ended_with_a_notice(tmp_path):
    def upload():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))

    def program(rank):
        multiprocessing.get_context("fork").Process(target=upload).start()

    (notice,) = run(program, 1, isolation="process").notices
    assert (living(tmp_path / "pid"), "'sleep'" in notice) == ([], True)


def test_a_child_that_prints_elsewhere_does_not_hold_the_commands_pipe(script, tmp_path):
    name = script("import os; os.system('sleep 60 > /dev/null 2>&1 & echo $! > pid')")
    subprocess.run([sys.executable, "-m", "dryrank", "run", name], capture_output=True, check=True)
    (child,) = living(tmp_path / "pid")
    os.kill(child, signal.SIGKILL)


def test_children_that_have_ended_leave_no_descriptor_open(isolation):
    def program(rank):
        counts = []
        for _ in range(5):
            (child := multiprocessing.get_context("fork").Process()).start()
            child.join()
            subprocess.Popen(["true"], stdout=subprocess.PIPE).wait()
            counts.append(len(os.listdir("/dev/fd")))
        return counts[-1] - counts[0]

    assert run(program, 1, isolation=isolation).values == [0]


def test_the_program_reaps_its_own_child(isolation):
    def program(rank):
        child = subprocess.Popen(["sh", "-c", "exit 3"])
        for _ in range(3):
            time.sleep(0.1)
        return os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])

    assert run(program, 1, isolation=isolation).values == [3]


def test_the_caller_is_left_no_child_that_the_run_has_killed():
    def program(rank):
        context = multiprocessing.get_context("fork")
        context.Process(target=signal.pause, name="left", daemon=True).start()

    run(program, 1)
    assert "left" not in [child.name for child in multiprocessing.active_children()]
