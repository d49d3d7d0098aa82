from pathlib import Path

import psutil
import pytest

from dryrank.pytest_plugin.file_detection import KEYS, is_scenario
from emulator.scenario.model import Scenario
from tests.sessions import run_pytest

ROOT = Path(__file__).parents[2]
HEALTHY = "world: 2\nsteps: [barrier]\n"
OTHERS = {
    "compose.yaml": "version: '3'\nservices:\n  world: 2\n  steps: [a]\n",
    "ci.yml": "name: hello world\nsteps:\n  - script: make\nenv: {A: 1}\n",
    "test_api.yaml": "name: login\nsteps: [{get: /world}]\nexpect: {status: 200}\n",
    "agent.yaml": "world: 4\nsteps: 1000\nseed: 1\n",
    "train.yaml": "world: 8\nscript: train.py\nlr: 0.1\nbatch: 32\n",
    "data.json": '{"cases": [{"world": 2, "steps": ["a"]}], "text": "{world: 2, steps: [}"}',
    "_draft.yaml": HEALTHY,
}


def test_the_ready_scenarios_are_recognised():
    assert set(Scenario.keys()) == KEYS
    assert [path for path in ROOT.glob("scenarios/*/*.yaml") if not is_scenario(path)] == []


def test_scenarios_are_collected_and_other_files_are_not(script, capfd):
    for name, text in OTHERS.items():
        script(text, name)
    script(HEALTHY, "deep/healthy.yml")
    script('{"cluster": {"gpus_per_node": 2}, "steps": ["barrier"]}', "flow.json")
    script("world: 3\nsteps:\n  - barrier: {ranks: [0, 1]}\n", "hangs.yaml")
    script("world: 2\n\nstepps: [barrier]\nexpect: ok\n", "typo.yaml")
    script(HEALTHY + "expect:\n  outcome: hang\n", "unmet.yaml")
    ran = run_pytest("--dryrank-seed=3", capture=capfd)
    failed = dict.fromkeys(["hangs", "typo", "unmet"], "failed")
    assert ran.outcomes == {"healthy": "passed", "flow": "passed", **failed}
    assert ran.text("typo") == "typo.yaml:3: stepps: unknown key 'stepps'; did you mean 'steps'?"
    assert "unmet.yaml:4: expect.outcome: the outcome is ok, not hang" in ran.text("unmet")
    assert ran.text("hangs").startswith("hang: rank 2 finished")
    assert ran.text("hangs").endswith("Reproduce: pytest hangs.yaml::hangs --dryrank-seed=3")


def test_a_file_that_is_named_is_taken_for_a_scenario(script):
    ran = run_pytest(script("steps: [barrier]\n", "bare.yaml"))
    assert ran.text("bare").startswith("bare.yaml:1: say how many ranks")


def test_hardware_that_is_not_there_is_a_skip_with_a_reason(script):
    script(HEALTHY + "faults: [gpu_error: {rank: 0, before: any}]\n", "tests/cut.yaml")
    script(HEALTHY, "elsewhere/other.yaml")
    ran = run_pytest("--dryrank-hardware", "tests")
    assert ran.outcomes == {"cut": "skipped"}
    assert "only for virtual GPUs" in ran.text("cut")


@pytest.mark.slow
def test_scripts_share_interpreters_that_end_with_the_session(script, tmp_path):
    script("import os\nprint(os.getppid(), file=open('parents', 'a'))")
    for name in ("first.yaml", "second.yaml"):
        script("world: 1\nscript: train.py\n", name)
    assert run_pytest().outcomes == {"first": "passed", "second": "passed"}
    (parent,) = set((tmp_path / "parents").read_text().split())
    assert not psutil.pid_exists(int(parent))
