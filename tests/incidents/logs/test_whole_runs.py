"""The logs of runs whose culprits are known give the same ones, or none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import dryrank
from emulator.errors import Skipped
from tests.incidents.logs.writing import diagnose
from tests.loopback import can_isolate, on_loopback
from tests.test_cases import CASES, FOLDER, name

SCENARIOS = Path(__file__).parents[3] / "scenarios"
FILES = [it for it in sorted(SCENARIOS.glob("*/*.yaml")) if "data: false" not in it.read_text()]
SCRIPTS = [file for file in FILES if "steps:" not in file.read_text()]
STEPS = [file for file in FILES if file not in SCRIPTS]
ON_GLOO = [
    case
    for case in CASES
    if case["needs"] == "any" and "cuda" not in (FOLDER / f"{case['name']}.py").read_text()
]


def logs_of(result):
    texts = [it.stderr + (it.error.traceback if it.error else "") for it in result.ranks]
    yield {f"rank_{rank}.log": f"started\n{text}" for rank, text in enumerate(texts)}
    lines = [(rank, line) for rank, text in enumerate(texts) for line in text.splitlines()]
    yield "started\n" + "".join(f"[rank{rank}]: {line}\n" for rank, line in lines)


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize(
    ("files", "least"), [(STEPS, 15), pytest.param(SCRIPTS, 1, marks=pytest.mark.slow)]
)
def test_a_scenarios_logs_never_blame_other_ranks(files, least, backend, tmp_path):
    named = 0
    for file in files:
        try:
            result = dryrank.run(file, backend=backend)
        except Skipped:
            continue
        for form, logs in enumerate(logs_of(result)):
            found = diagnose(tmp_path / f"{file.stem}{form}", logs)
            assert found.outcome == "undecided" or found.culprits == result.culprits, file
            named += bool(found.culprits)
    assert named >= least


@pytest.mark.slow
@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")
@pytest.mark.parametrize("case", ON_GLOO, ids=name)
def test_a_real_torchrun_log_never_blames_other_ranks(case, tmp_path):
    launch = ["--nproc-per-node", case["world"], "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, FOLDER / f"{name(case)}.py"]
    log = subprocess.run(
        on_loopback(command),
        env=os.environ | {"CASE_TIMEOUT": "15"},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
    ).stdout
    found = diagnose(tmp_path / "logs", log)
    assert found.outcome == "undecided" or case["culprits"] in (None, found.culprits)
