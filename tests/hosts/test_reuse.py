"""Where ranks cannot be forked, interpreters are put back as they were and used again."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import dryrank

SEEN = []


@pytest.fixture(scope="module", autouse=True)
def _without_fork():
    before = psutil.Process().children(recursive=True)
    with pytest.MonkeyPatch.context() as patch, dryrank.keep_warm():
        patch.setenv("DRYRANK_FORK", "0")
        yield
    assert psutil.Process().children(recursive=True) == before


def values(program, world=2, backend="gloo", **options):
    result = dryrank.run(program, world, backend, **options)
    assert result.outcome == "ok", str(result)
    return result.values


def state():
    return (
        list(SEEN),
        os.environ.get("CHOSEN"),
        os.getcwd(),
        json.dumps.__name__,
        hasattr(torch.nn.Module, "marked"),
        len(torch.nn.modules.module._global_forward_hooks),
        (torch.get_default_dtype(), torch.is_grad_enabled()),
        (torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()),
        repr(torch.tensor(0.123456)),
        (signal.getsignal(signal.SIGUSR1), sys.getrecursionlimit(), len(sys.path)),
        (logging.getLogger().level, len(warnings.filters)),
        dist.new_group().group_name,
        torch.rand(1).item(),
    )


def changes_everything(rank):
    found = state()
    SEEN.append(rank)
    os.environ["CHOSEN"] = "yes"
    os.chdir("/")
    json.dumps = lambda it: ""
    torch.nn.Module.marked = True
    torch.nn.modules.module.register_module_forward_hook(print)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.set_deterministic_debug_mode("error")
    torch.set_float32_matmul_precision("high")
    torch.set_printoptions(precision=1)
    signal.signal(signal.SIGUSR1, print)
    sys.setrecursionlimit(4321)
    sys.path.append("more")
    logging.getLogger().setLevel(1)
    warnings.simplefilter("ignore", BytesWarning)
    return os.getpid(), found


def pid_of(rank):
    return os.getpid()


def test_the_next_run_has_the_same_interpreters_and_none_of_the_changes():
    values(changes_everything)  # which may need a native library that was not there
    first, second = values(changes_everything), values(changes_everything)
    assert first == second
    assert [found[:2] for _, found in first] == [([], None)] * 2


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_run_in_used_interpreters_is_that_of_forks(backend, monkeypatch):
    def program(rank):
        total = torch.rand(2, device="cpu" if backend == "gloo" else rank)
        dist.all_reduce(total)
        print(total)
        return os.getpid()

    results = [dryrank.run(program, 2, backend) for _ in range(2)]
    monkeypatch.setenv("DRYRANK_FORK", "1")
    results.append(dryrank.run(program, 2, backend))
    assert results[0].values == results[1].values
    assert len({(it.outcome, it.digest, it.ranks[1].stdout) for it in results}) == 1


def test_a_script_is_read_anew_and_a_failure_keeps_the_interpreter(script):
    source = "import os, helper; print(os.getpid(), helper.VALUE); raise ValueError"
    printed = []
    for value in (1, 22):
        script(f"VALUE = {value}", "helper.py")
        printed.append(dryrank.run(script(source), 1).ranks[0].stdout.split())
    assert printed == [[printed[0][0], "1"], [printed[0][0], "22"]]


def test_the_callers_mocks_reach_the_ranks_and_end_with_the_run():
    def program(rank):
        return json.dumps(1), logging.root.getEffectiveLevel()

    real = values(program)
    with (
        mock.patch.object(json, "dumps", return_value="mocked"),
        mock.patch("logging.root.getEffectiveLevel", return_value=-1),
    ):
        assert values(program) == [("mocked", -1)] * 2
    assert values(program) == real
    with mock.patch("json.dumps", threading.Lock()), pytest.raises(dryrank.InputError) as raised:
        values(program)
    assert "the mock of `dumps` cannot be sent" in str(raised.value)


def leaves_something(rank):
    if rank == 0:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return os.getpid(), None
    return os.getpid(), int(subprocess.getoutput("sleep 60 > /dev/null 2>&1 & echo $!"))


def test_an_interpreter_that_cannot_be_put_back_is_replaced():
    (first, _), (second, child) = values(leaves_something)
    assert not {first, second} & set(values(pid_of))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
