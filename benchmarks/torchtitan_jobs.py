"""torchtitan's Llama 3 at full size without data, in the environment of `make test-frameworks`."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common.rows import Row, report

ROOT = Path(__file__).parent.parent
OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
# The settings of torchtitan's llama3_8b.toml and llama3_70b.toml, which its wheel leaves out.
SHARED = (
    "--training.seq_len 8192 --training.steps 2 --metrics.enable_tensorboard "
    "--profiling.enable_profiling --profiling.profile_freq 100"
)
LLAMA_8B = (
    f"{SHARED} --model.flavor 8B --optimizer.lr 3e-4 --training.local_batch_size 1 "
    "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"
)
LLAMA_70B = (
    f"{SHARED} --model.flavor 70B --optimizer.lr 1.5e-4 --activation_checkpoint.mode full "
    "--parallelism.tensor_parallel_degree 4 --parallelism.pipeline_parallel_degree 2"
)
H200S = "{machine: dgx-h100, gpu: h200}"


def private_memory(process):
    try:
        return process.memory_full_info().uss
    except psutil.Error:
        return 0


def run(world, cluster, line):
    """Returns the result, the seconds, and the most private memory of a typical rank."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, ROOT / "tests/frameworks/assets.py", folder], check=True)
        options = ["--no-data", "-n", str(world), "--cluster", cluster, "--json", "result.json"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-m", "dryrank", "run", *options, *line.split()]
        start, most = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=folder, env=os.environ | OFFLINE, **quiet)
        while process.poll() is None:
            if len(ranks := [it for it in process.children(True) if it.ppid() != process.pid]) > 1:
                most = max(most, private_memory(ranks[len(ranks) // 2]))
            time.sleep(1)
        seconds = time.perf_counter() - start
        return json.loads(Path(folder, "result.json").read_text()), seconds, most / 2**20


def clean_run(world, most_seconds):
    result, seconds, memory = run(world, "dgx-h100", f"-m torchtitan.train {LLAMA_8B}")
    assert result["outcome"] == "ok", result["text"]
    yield Row(f"8B on {world} ranks: seconds for two steps", seconds, most=most_seconds)
    yield Row(f"8B on {world} ranks: a rank's own memory, in MiB", memory, most=100)


def eight_ranks():
    yield from clean_run(8, 120)


def sixty_four_ranks():
    yield from clean_run(64, 720)


def planted_branch():
    program = ROOT / "benchmarks/programs/torchtitan_branch.py"
    result, seconds, _ = run(16, H200S, f"{program} {LLAMA_70B} --training.local_batch_size 2")
    print(result["findings"][0]["text"])
    assert result["culprits"] == [5]
    assert any(place["file"].endswith(program.name) for place in result["findings"][0]["locations"])
    yield Row("70B on 16 ranks: seconds to name a rank's branch", seconds)


def large_batch():
    batch = "--training.local_batch_size 128 --parallelism.pipeline_parallel_microbatch_size 64"
    result, seconds, _ = run(16, H200S, f"-m torchtitan.train {LLAMA_70B} {batch}")
    print(result["findings"][0]["text"])
    assert result["findings"][0]["code"] == "out-of-memory"
    yield Row("70B on 16 ranks: seconds to run out of memory", seconds)


if __name__ == "__main__":
    if importlib.util.find_spec("torchtitan") is None:
        print("skipped: torchtitan is not installed")
    else:
        report(eight_ranks, sixty_four_ranks, planted_branch, large_batch)
