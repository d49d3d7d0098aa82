"""A rank that computes for long is not taken for one that spins, nor has its backlog run for it."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from emulator.comm.rank_tasks import RankTask
from emulator.cuda.kernels import mode
from emulator.engine.gpu_turns import parked_task
from emulator.hosts.activity import is_at_work
from emulator.kernel.tasks import Process
from emulator.model.source import Frame
from emulator.model.trace.waits import NoProgress

FILES = {
    "user": "/project/train.py",
    "torch": torch.optim.__file__,
    "dryrank": mode.__file__,
    "stdlib": contextlib.__file__,
}


@pytest.mark.parametrize(
    ("from_the_inside", "expected"),
    [
        ("torch user", True),
        ("dryrank torch user", True),
        ("stdlib dryrank dryrank torch user", True),
        ("dryrank user torch", False),
        ("stdlib torch user", False),
        ("dryrank", False),
    ],
)
def test_an_emulated_call_is_the_work_of_its_caller(from_the_inside, expected):
    stack = [Frame(FILES[name], 1, "f") for name in from_the_inside.split()]
    assert is_at_work(stack) is expected


@pytest.mark.parametrize("subject", [NoProgress.SPINNING, NoProgress.OUTSIDE])
def test_no_other_thread_runs_the_backlog_while_the_main_one_may_add_to_it(subject):
    main, listener = (RankTask(0, host=None, is_parked=True) for _ in range(2))
    main.process = listener.process = Process({0: main, 1: listener})
    main.wait = SimpleNamespace(subject=subject)
    assert parked_task(main, aside={main}) is (listener if subject is NoProgress.OUTSIDE else None)
