import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from emulator.runtime.children.descendants import is_running

STEPS = "{world: 2, steps: [{all_reduce: {shape: [2]}}, barrier]}"


def test_json_holds_the_failing_run_and_the_sweeps_table(script, command):
    file = script(STEPS, "steps.yaml")
    status, _, said = command("explore", file, "--sweep", "--workers=1", "--json", "out.json")
    result = json.loads(Path("out.json").read_text())
    assert (status, result["outcome"], result["passed"]) == (1, "crash", False)
    assert [point["survived"] for point in result["exploration"]["points"]].count(True) == 2
    assert "Reproduce and keep: dryrank explore --save" in said


def test_a_search_that_finds_nothing_saves_nothing(script, command):
    status, _, said = command("explore", "--runs", 3, "--save", "f.json", script(STEPS, "s.yaml"))
    assert (status, os.listdir()) == (0, ["s.yaml"])
    assert said.startswith("ok: nothing went wrong in 3 runs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--faults", "crash,stal"], "did you mean 'stall'"),
        (["--faults", "crash: {rank: 1, at: 1s}"], "goes in --fault"),
        (["--budget", "soon"], "--budget"),
        (["--check", "nowhere:fine"], "--check: no module named 'nowhere'"),
        (["--expect", "{"], "--expect: not valid YAML"),
        (["--hardware"], "replay --hardware"),
        (["."], "one script or scenario at a time"),
    ],
)
def test_bad_options_are_named(script, command, options, message):
    status, _, said = command("explore", script(STEPS, "steps.yaml"), *options)
    assert (status, message in said) == (2, True), said


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("dist.all_reduce(torch.rand(1))", "A second run had the same events"),
        ("dist.all_reduce(torch.tensor(secrets.randbits(60)))", "program.py:6"),
        ("time.sleep(secrets.randbits(20) / 1e6)", "gets to sleep with other values"),
        ("print(secrets.token_hex())", "but not the same results"),
    ],
)
def test_running_twice_names_what_is_not_deterministic(script, command, line, told):
    source = "import secrets, time, torch\nimport torch.distributed as dist\n\n"
    script(f"{source}def main(rank):\n    dist.barrier()\n    {line}\n", "program.py")
    file = script("{world: 2, backend: gloo, entry: 'program:main'}", "twice.yaml")
    status, _, said = command("run", "--twice", "--seed", 3, file)
    assert (status, told in said) == (int("secrets" in line), True), said


def test_running_twice_keeps_the_seeds_schedule(script, command):
    for options in (["--json=once.json"], ["--json=twice.json", "--twice"]):
        command("run", "--seed", 4, script(STEPS, "steps.yaml"), *options)
    once, twice = (json.loads(Path(it).read_text()) for it in ("once.json", "twice.json"))
    assert once["digest"] == twice["digest"]


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_process(script):
    file = script("import torch.distributed as dist\ndist.init_process_group('gloo')\n")
    ours, theirs = pty.openpty()
    options = ["-n", "2", "--budget", "10min", "--workers", "2"]
    command = [sys.executable, "-m", "dryrank", "explore", *options, file]
    with subprocess.Popen(command, stderr=theirs, start_new_session=True) as process:
        shown = b""
        while shown.count(b"exploring") < 5:
            shown += os.read(ours, 4096)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert b"before the interruption" in os.read(ours, 1 << 16)
    assert len(family) >= 6
    # A server that is slow to exit is killed with its clones, which stay zombies until init reaps.
    _, unreaped = psutil.wait_procs(family, timeout=1)
    assert list(filter(is_running, unreaped)) == []


@pytest.mark.slow
def test_a_script_that_spawns_its_ranks_is_explored_with_its_parents_output(script, command, warm):
    file = script("""
        import torch, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, queue):
            dist.init_process_group("gloo", "tcp://127.0.0.1:29511", rank=rank, world_size=3)
            if rank:
                dist.send(torch.ones(1), 0)
            else:
                queue.put([dist.recv(torch.ones(1)) for _ in range(2)])

        if __name__ == "__main__":
            mp.spawn(work, (queue := mp.get_context("spawn").SimpleQueue(),), 3)
            print(queue.get())
    """)
    status, _, said = command("explore", "--save", "found.json", file)
    assert (status, "prints '[2, 1]' on this one" in said) == (1, True), said
    assert "This is the recorded run" in command("replay", "found.json")[2]
