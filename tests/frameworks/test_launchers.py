"""The launchers of frameworks under `dryrank exec`. `make test-frameworks` installs them."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("programs") / "launched_job.py"
LAUNCHERS = {
    "accelerate": "accelerate launch --multi_gpu --num_processes 3 --main_process_ip 127.0.0.1",
    "deepspeed": "deepspeed --master_addr 127.0.0.1 --hostfile absent",
}


@pytest.fixture(params=LAUNCHERS)
def launch(request, script, command, monkeypatch):
    if importlib.util.find_spec(name := request.param) is None:
        pytest.skip(f"{name} is not installed")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)

    def call(*args):
        words = [*LAUNCHERS[name].split(), JOB, name, *args]
        status, _, said = command("exec", "--gpus", 3, "--json", "result.json", "--", *words)
        return status, json.loads(Path("result.json").read_text()), said

    return call


def test_a_correct_job_passes_on_the_virtual_gpus(launch):
    status, result, said = launch()
    assert (status, result["findings"], result["deterministic"]) == (0, [], True), said
    for rank in result["ranks"]:
        assert f"on cuda:{rank['rank']}" in rank["stdout"]


def test_a_planted_bug_is_named(launch):
    status, result, said = launch("bug")
    assert (status, result["outcome"], result["culprits"]) == (1, "hang", [0]), said
    assert "dist.all_reduce(total)" in said
