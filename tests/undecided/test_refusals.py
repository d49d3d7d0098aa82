"""What dryrank cannot emulate, whoever asks for it and whatever they make of the error."""

import _thread
import ctypes
import os
import queue
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from emulator.engine.missing_gpu import what_is_missing
from emulator.model.source import ErrorInfo
from tests.running import error_of, run, verdict

REFUSED = "undecided", "unsupported", []


def test_a_refusal_on_a_thread_that_belongs_to_no_rank_counts(isolation):
    def program(rank):
        group, errors = dist.group.WORLD, queue.SimpleQueue()
        _thread.start_new_thread(lambda: errors.put(error_of(group.allreduce, [torch.ones(1)])), ())
        return errors.get()

    result = run(program, 1, isolation=isolation)
    assert result.values[0].startswith("UnsupportedError")
    assert verdict(result) == REFUSED


def symmetric_memory(folder):
    import torch.distributed._symmetric_memory as symmetric

    symmetric.rendezvous(symmetric.empty(8, device="cuda"), dist.group.WORLD)


def cuda_extension(folder):
    from torch.utils.cpp_extension import load_inline

    load_inline("fused", "", cuda_sources="__global__ void k() {}", build_directory=str(folder))


def rpc(folder):
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store")
    rpc.init_rpc("one of two", rank=0, world_size=2, rpc_backend_options=options)


NEEDS = {
    "symmetric memory": symmetric_memory,
    "the CUDA extension fused": cuda_extension,
    "torch.distributed.rpc": rpc,
    "the NVIDIA driver": lambda folder: ctypes.CDLL(str(folder / "libcuda.so.1")),
    "the CUDA compiler": lambda folder: subprocess.run([folder / "nvcc", "--version"]),
}


@pytest.mark.parametrize("need", NEEDS)
def test_what_needs_a_real_gpu_is_no_crash(need, tmp_path):
    def program(rank):
        NEEDS[need](tmp_path) if rank else dist.barrier()

    result = run(program, backend="nccl", max_restarts=2, isolation="process")
    assert (verdict(result), result.restarts) == (REFUSED, 0)
    assert need in result.findings[0].message
    assert "crash" not in [finding.kind for finding in result.findings]


def test_a_lone_rpc_worker_starts_and_shuts_down_but_makes_no_call(tmp_path):
    def program(rank, makes_a_call):
        from torch.distributed import rpc

        os.environ["TP_SOCKET_IFNAME"] = "lo"
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{tmp_path}/{makes_a_call}", _transports=["uv"], _channels=["basic"]
        )
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        if makes_a_call:
            rpc.rpc_sync("only", abs, (-1,))
        rpc.shutdown()

    options = {"backend": None, "isolation": "process"}
    assert run(program, 1, args=(False,), **options).outcome == "ok"
    assert verdict(run(program, 1, args=(True,), **options)) == REFUSED


def test_without_virtual_gpus_a_missing_driver_is_the_programs_own(tmp_path):
    result = run(lambda rank: NEEDS["the NVIDIA driver"](tmp_path), 1, gpus=0)
    assert verdict(result) == ("crash", "exception", [0])


def own_check(folder):
    if not torch.ones(1).is_cuda:
        raise RuntimeError("input must be a CUDA tensor")


def without_the_tool(handle):
    def program(folder):
        try:
            subprocess.run([folder / "nvidia-smi"])
        except FileNotFoundError:
            if handle is None:
                raise RuntimeError("this needs a GPU") from None
            handle()

    return program


FAILURES = {
    "own check": (own_check, "crash"),
    "native check": (lambda _: torch._assert_async(torch.zeros(1), "must be on CUDA"), "undecided"),
    "typo in a handler": (without_the_tool(lambda: {}["typo"]), "crash"),
    "error below a handler": (without_the_tool(lambda: os.environ["TYPO"]), "crash"),
    "handler that raises": (without_the_tool(None), "undecided"),
    "handler that exits": (without_the_tool(lambda: sys.exit("no GPU")), "undecided"),
}


@pytest.mark.parametrize(("fail", "outcome"), FAILURES.values(), ids=FAILURES)
def test_the_programs_own_bug_is_not_put_down_to_a_missing_gpu(fail, outcome, tmp_path):
    assert run(lambda rank: fail(tmp_path), 1, backend="nccl").outcome == outcome


def test_a_fault_may_raise_a_drivers_error():
    fault = {"raise": {"rank": 1, "before": "barrier", "message": "Found no NVIDIA driver"}}
    result = run(lambda rank: dist.barrier(), backend="nccl", faults=[fault])
    assert (result.outcome, result.culprits) == ("crash", [1])


@pytest.mark.parametrize(
    ("kind", "message", "is_missing"),
    [
        ("ImportError", "libcudart.so.12: cannot open shared object file: No such file", True),
        ("AssertionError", "libcuda.so cannot found!", True),
        ("OSError", "CUDA_HOME environment variable is not set. Please set it", True),
        ("RuntimeError", "0 active drivers ([]). There should only be one.", True),
        ("NVMLError_LibraryNotFound", "NVML Shared Library Not Found", True),
        ("AttributeError", "module 'torch._C' has no attribute '_cuda_setStream'", True),
        ("ModuleNotFoundError", "No module named 'triton'", True),
        ("RuntimeError", "q must be a CUDA tensor", True),
        ("AssertionError", "q must be a CUDA tensor", False),
        ("OSError", "libjpeg.so.8: cannot open shared object file: No such file", False),
        ("RuntimeError", "CUDA error: invalid device ordinal", False),
        ("RuntimeError", "CUDA out of memory", False),
        ("KeyError", "'nvcc'", False),
    ],
)
def test_which_errors_tell_of_a_missing_gpu(kind, message, is_missing):
    assert (what_is_missing(ErrorInfo(kind, message)) is not None) == is_missing


def test_a_recovery_that_needs_the_driver_is_undecided_whatever_it_recovers_from():
    def program(rank):
        try:
            dist.barrier()
        except RuntimeError as error:
            time.sleep(100)
            raise OSError("NVML Shared Library Not Found") from error

    fault = {"raise": {"rank": 1, "before": "barrier"}}
    assert verdict(run(program, 2, backend="gloo", timeout=10, gpus=2, faults=[fault])) == REFUSED
