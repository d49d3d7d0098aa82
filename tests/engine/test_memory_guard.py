"""A run that does not fit the machine is told so, before the system kills anything."""

import pytest
import torch

import dryrank
from emulator.engine import memory_guard
from emulator.errors import MachineError
from emulator.host_memory import HostMemory, host_memory
from tests.running import run, verdict

GIB = 1 << 30


def compute_for_ever(rank):
    while True:
        torch.ones(1 << 20).sum()


def test_a_run_that_is_about_to_exhaust_memory_is_stopped(monkeypatch):
    monkeypatch.setattr(memory_guard, "host_memory", lambda: HostMemory(GIB // 8, 1))
    with pytest.raises(MachineError, match=r"about to use up .* `--no-data`"):
        run(compute_for_ever, isolation="process")


def test_a_run_goes_on_while_another_program_uses_the_memory(monkeypatch):
    monkeypatch.setattr(memory_guard, "host_memory", lambda: HostMemory(1000 * GIB, 1))
    result = run(compute_for_ever, 1, isolation="process", wall_limit=0.6)
    assert result.findings[0].code == "wall-limit"


def test_a_tensor_that_the_host_refuses_is_not_the_programs_fault():
    result = run(lambda rank: torch.ones(1 << 50))
    assert verdict(result) == ("undecided", "unsupported", [])
    assert "--no-data" in result.findings[0].message


def test_too_many_ranks_are_refused_with_the_number_that_fit(monkeypatch):
    monkeypatch.setattr("dryrank.inputs.tensors.host_memory", lambda: HostMemory(20 * GIB, 9 * GIB))
    with pytest.raises(MachineError, match=r"4,096 ranks do not fit .* at most 128 fit"):
        dryrank.run(compute_for_ever, 4096, data=False)


def test_the_machines_memory_is_read():
    memory = host_memory()
    assert memory.available > 0
    assert memory.usable < memory.available
    assert memory.total >= GIB
