import os
import re
import subprocess
import sys
from pathlib import Path

from tests.torch_suite.plugin import EXPECTED

ROOT = Path(__file__).parents[2]
PASSING = [
    "test_DistributedDataParallel_SyncBatchNorm_half",
    "test_batch_isend_irecv_nccl",
    "test_ddp_profiling_torch_profiler",
    "test_gather_object",
    "test_monitored_barrier_allreduce_hang",
]
SKIPPED = "test_barrier_group_cuda"  # by its ranks, through their exit status


def test_a_sample_of_torchs_suite_passes_on_nccl():
    tests = [f"tests/torch_suite/suite.py::TestTorch::{name}" for name in (*PASSING, SKIPPED)]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--dryrank", *tests],
        cwd=ROOT,
        env=os.environ | {"BACKEND": "nccl", "WORLD_SIZE": "4"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f" {len(PASSING)}  passed\n   1  need another world size\n" in done.stdout


def test_the_table_in_the_docs_is_what_the_suite_is_held_to():
    page, runs = (ROOT / "docs/torch-suite.md").read_text(), EXPECTED["runs"].values()
    rows = re.findall(r"^\| (?:Skipped: )?([^|]+) ((?:\| \d+ )+)\|$", page, re.M)
    shown = {name.lower(): list(map(int, re.findall(r"\d+", row))) for name, row in rows}
    outcomes = {outcome for run in runs for outcome in run["counts"]}
    assert shown == {it.lower(): [run["counts"].get(it, 0) for run in runs] for it in outcomes}
    assert {sum(run["counts"].values()) for run in runs} == {EXPECTED["tests"]}
    assert all(f"`{name}`" in page for name in (*EXPECTED["failing"], *EXPECTED["findings"]))
