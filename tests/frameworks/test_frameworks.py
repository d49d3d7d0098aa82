"""Training frameworks, unchanged, against real torchrun. `make test-frameworks` installs them."""

import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

import dryrank

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm")]

WORLD = 2
PROGRAMS = Path(__file__).with_name("programs")
# On the CPU the Hugging Face Trainer has no FSDP, so DDP's losses stand for both.
JOBS = [
    ("lightning", "ddp", "cpu", "ddp"),
    ("lightning", "ddp", "cuda", "ddp"),
    ("lightning", "fsdp", "cpu", "fsdp"),
    ("lightning", "fsdp", "cuda", "fsdp"),
    ("transformers", "ddp", "cpu", "ddp"),
    ("transformers", "ddp", "cuda", "ddp"),
    ("transformers", "fsdp", "cuda", "ddp"),
]


def records(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(WORLD)]


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    @functools.cache
    def run(script, strategy):
        folder = tmp_path_factory.mktemp("real")
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        words = [f"--nproc-per-node={WORLD}", script, strategy, "cpu", folder]
        subprocess.run([sys.executable, "-m", *launcher, *words], check=True, timeout=900)
        return records(folder)

    return run


@pytest.mark.parametrize(("framework", "strategy", "device", "peer"), JOBS)
def test_losses_and_metrics_are_those_of_real_gloo_across_a_resume(
    under_torchrun, tmp_path, framework, strategy, device, peer
):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    script, is_cpu = PROGRAMS / f"{framework}_job.py", device == "cpu"
    result = dryrank.run(script, WORLD, args=[strategy, device, tmp_path])
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    assert (result.count("reduce_scatter") > 0) == (strategy == "fsdp")
    pairs = zip(records(tmp_path), under_torchrun(script, peer), strict=True)
    for rank, (emulated, real) in enumerate(pairs):
        place = ("cpu", "gloo") if is_cpu else (f"cuda:{rank}", "nccl")
        assert (emulated["device"], emulated["backend"], emulated["steps"]) == (
            *place,
            real["steps"],
        )
        assert real["losses"][-1] < real["losses"][0]
        for name in ("losses", "metrics"):
            assert emulated[name] == pytest.approx(real[name], rel=0 if is_cpu else 1e-4, abs=0)
