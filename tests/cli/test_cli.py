import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from dryrank.cli.arguments import parse
from emulator.backends.registry import BACKEND_NAMES

HANGS = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print("hello from", dist.get_rank())
    if dist.get_rank() < 2:
        dist.barrier()
"""


@pytest.fixture
def dryrank(command, warm):
    return command


def test_a_hang_gives_status_one_the_diagnosis_and_the_json(dryrank, script, tmp_path):
    status, out, err = dryrank("run", "-n", "3", "--json", "out.json", script(HANGS), "-x")
    assert (status, out) == (1, "hello from 0\nhello from 1\nhello from 2\n")
    assert "hang: rank 2 finished while ranks 0-1 wait for it in barrier #1" in err
    assert "train.py:5   dist.barrier()" in err
    assert err.endswith("Reproduce: dryrank run --seed 0 -n 3 --json out.json train.py -x\n")
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["format"], result["outcome"], result["culprits"]) == (1, "hang", [2])
    assert result["findings"][0]["locations"][0] == {"rank": 0, "file": "train.py", "line": 5}
    assert [rank["status"] for rank in result["ranks"]] == ["failed", "failed", "finished"]
    assert result["ranks"][0]["error"]["type"] == "RuntimeError"
    assert [call["kind"] for call in result["trace"]["calls"]] == ["barrier"] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "train.py"]


def test_the_terminal_gets_one_line_of_the_watchdogs_log_and_the_result_all(
    dryrank, script, tmp_path
):
    path = script("""
        import sys, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        for _ in range(1 + (dist.get_rank() > 0)):
            dist.all_reduce(torch.ones(1, device=dist.get_rank()))
        print("own words", file=sys.stderr)
    """)
    _, _, err = dryrank("run", "-n", "4", "--json", "out.json", path)
    above = [line for line in err.partition("hang: ")[0].splitlines() if line]
    assert (above.count("own words"), len(above)) == (4, 6)
    assert above[-1] == "note: the rest of the backend's log is left out; --json FILE has it"
    logged = json.loads((tmp_path / "out.json").read_text())["ranks"][1]["stderr"]
    assert "Watchdog caught collective operation timeout" in logged


def test_torchruns_flags_are_taken_and_the_rest_is_the_scripts(dryrank, script):
    path = script("""
        import os, sys
        names = "RANK LOCAL_RANK GROUP_RANK LOCAL_WORLD_SIZE WORLD_SIZE MASTER_PORT".split()
        print(*map(os.environ.get, names), *sys.argv[1:])
    """)
    flags = (
        "--standalone --nnodes=1:2 --nproc_per_node 2 --rdzv-backend c10d --master_port 1234 -t 3"
    )
    status, out, _ = dryrank("run", *flags.split(), path, "--seed", "--", "-h")
    assert (status, out.splitlines()[3]) == (0, "3 1 1 2 4 1234 --seed -- -h")


def test_every_flag_of_the_installed_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions[1:]:
        for flag in action.option_strings:
            value = [] if action.nargs == 0 else ["1"]
            assert parse(["run", flag, *value, "train.py"]).target == ["train.py"]


@pytest.mark.parametrize("name", ["job.train", "job"])
def test_a_module_runs_with_its_package(dryrank, script, name):
    script("import os; RANK = os.environ['RANK']", "job/__init__.py")
    for file in ("job/train.py", "job/__main__.py"):
        script("import sys; from . import RANK; print(__name__, RANK, sys.argv[1:])", file)
    status, out, _ = dryrank("run", "-n", "2", "-m", name, "a")
    assert (status, out) == (0, "__main__ 0 ['a']\n__main__ 1 ['a']\n")


def test_a_finding_can_be_silenced(dryrank, script):
    path = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(4)[::2])
    """)
    assert dryrank("run", path)[0] == 1
    assert dryrank("run", "--ignore", "strided-tensor", path)[0] == 0


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("run missing.py", "missing.py: no such file"),
        ("run broken.py", "broken.py:2: SyntaxError: "),
        ("run clash.py", "emulator.py: dryrank has a package of this name"),
        ("run .", ".: no scenario (.yaml, .yml or .json) is in this folder"),
        ("run -m no.such", "no module named 'no.such'"),
        ("run -m broken", "broken.py:2: SyntaxError: "),
        ("run", "name a script"),
        ("walk", "invalid choice"),
        ("run --frobnicate train.py", "--frobnicate"),
        ("run -n 0 train.py", "--nproc-per-node takes a number from 1"),
        ("run --nnodes 3:2 train.py", "--nnodes takes"),
        ("run --seed x train.py", "--seed"),
        ("run --backend glo train.py", "did you mean 'gloo'?"),
        ("run --isolation vm train.py", "choose from process, thread"),
        ("run --ignore deadlok train.py", "did you mean 'deadlock'?"),
        ("run --wall-limit nan train.py", "positive number of seconds"),
        ("run --json nowhere/out.json train.py", "there is no folder nowhere"),
        ("run --no-python train.py", "must be a Python program"),
    ],
)
def test_bad_input_gets_one_line_and_status_two(dryrank, script, argv, message):
    script("print('ran')")
    script("", "emulator.py")
    script("import emulator", "clash.py")
    script("x = 1\ndef (:", "broken.py")
    status, out, err = dryrank(*argv.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_script_gets_a_gpu_for_each_rank_unless_told_otherwise(dryrank, script):
    path = script("import torch; print(torch.cuda.device_count())")
    choices = [], ["--gpus", "3"], ["--backend", "gloo"]
    assert [dryrank("run", *choice, path)[1] for choice in choices] == ["1\n", "3\n", "0\n"]


def test_help_needs_no_torch_and_no_part_of_a_run():
    command = [sys.executable, "-X", "importtime", "-m", "dryrank", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert imported.isdisjoint({"torch", "pydantic", "networkx"})
    assert imported.isdisjoint({"emulator.backends", "emulator.diagnosis", "emulator.engine"})


def test_help_names_every_backend(capsys):
    """The names are written out, since the help may not import the backends."""
    with pytest.raises(SystemExit):
        parse(["run", "--help"])
    text = re.sub(r"-\n\s*", "-", capsys.readouterr().out)
    assert set(BACKEND_NAMES) <= set(re.findall(r"[\w-]+", text))


@pytest.mark.parametrize(
    ("isolation", "number"),
    [
        ("process", signal.SIGINT),
        pytest.param("thread", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("process", signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_an_interrupt_shows_each_rank_and_leaves_nothing(script, tmp_path, isolation, number):
    path = script("""
        import os, subprocess, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            subprocess.Popen(["sleep", "60"])
            print("spinning")
            while True: pass
        dist.barrier()
    """)
    options = "-n2", "--hash-seeds=1", f"--isolation={isolation}"
    command = [sys.executable, "-m", "dryrank", "run", *options, path]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        assert process.stdout.readline() == "spinning\n"
        time.sleep(0.2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        _, err = process.communicate(timeout=30)
    _, alive = psutil.wait_procs(family, timeout=3)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert "train.py:7   dist.barrier()" in err
        assert "train.py:6   while True: pass" in err
        assert "Traceback" not in err
        assert not list(tmp_path.glob("dryrank-*"))
