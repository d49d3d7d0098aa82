"""Counting GPUs, and keeping CUDA out of the processes that fork ranks."""

import sys

import pytest
import torch

from emulator.hosts.process.preload.modules import Preloads
from hwmode.launch import worker_pool
from hwmode.protocol import AgentSpec
from hwmode.rank import agent, gpus


@pytest.fixture
def cuda_calls(monkeypatch):
    """A machine with two GPUs, on which every question initialises CUDA."""
    calls = []
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: bool(calls))
    for module in (torch.cuda, torch.accelerator):
        for name in ("device_count", "is_available"):
            monkeypatch.setattr(module, name, lambda: calls.append("asked") or 2)
    return calls


def test_counting_gpus_leaves_cuda_alone(cuda_calls):
    assert (gpus.count_gpus(), cuda_calls) == (2, [])


def test_the_agents_configuration_leaves_cuda_alone(cuda_calls):
    config = agent.launch_config(AgentSpec(2, 1, "run", Preloads(), ""), "127.0.0.1:1")
    assert (config.numa_options, cuda_calls) == (None, [])


def test_a_module_that_initialises_cuda_is_not_preloaded(cuda_calls, monkeypatch, tmp_path):
    (tmp_path / "asks_cuda.py").write_text("import torch; torch.cuda.is_available()")
    (tmp_path / "asks_nothing.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    gpus.preload(["asks_cuda", "asks_nothing"])
    assert sys.modules.pop("asks_nothing")
    assert ("asks_cuda" in sys.modules, cuda_calls) == (False, [])


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build, and no GPU")
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_real_rank_may_initialise_cuda(command, script, monkeypatch, restarts):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0")  # which NVML cannot count
    path = script("import torch.utils.cpp_extension; assert not torch.cuda._is_in_bad_fork()")
    status, _, err = command("run", "--hardware", f"--max-restarts={restarts}", path)
    assert status == 0, err


@pytest.mark.parametrize(
    ("words", "world"),
    [
        (["-n", "gpu", "--gpus=3"], 3),
        (["-n", "auto", "--gpus=3"], 3),
        (["-n", "gpu", "--cluster={nodes: 2, gpus_per_node: 2}"], 4),
    ],
)
def test_nproc_per_node_counts_virtual_gpus(command, script, words, world):
    status, _, err = command("run", *words, script("{world: 1, steps: [barrier]}", "job.yaml"))
    assert (status, f"ok: {world} ranks finished" in err) == (0, True), err


def test_nproc_per_node_gpu_needs_gpus(command, script, monkeypatch):
    status, _, err = command("run", "-n", "gpu", script("pass"))
    assert (status, "with --gpus" in err) == (2, True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, _, err = command("run", "--hardware", "-n", "gpu", "--gpus=2", script("pass"))
    assert (status, "this machine has none" in err) == (3, True)


@pytest.mark.parametrize("word", ["gpu", "auto"])
def test_on_hardware_nproc_per_node_counts_real_gpus(command, script, monkeypatch, word):
    monkeypatch.setattr(worker_pool, "count_gpus_here", lambda: 100)
    monkeypatch.setattr(worker_pool, "has_room_for", lambda world: False)
    _, _, err = command("run", "--hardware", "-n", word, script("pass"))
    assert "too little memory for 100 real ranks" in err
