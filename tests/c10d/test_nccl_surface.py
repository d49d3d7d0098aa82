"""Every name that torch declares for `ProcessGroupNCCL` and `Work` works, or is refused by name."""

import re

import pytest
import torch
import torch.distributed as dist

from tests.c10d.test_backend_surface import MESSAGES, STUBS, c10d, gloo, outcome, sample
from tests.running import run, values
from tests.torch_stubs import binding_surface, calls_of, stub_surface, unaccepted
from tests.torch_versions import NCCL_IS_NCCL2, by_nccl

REAL = getattr(c10d, "ProcessGroupNCCL", None)  # only a CUDA build has it
REFUSED = {
    *("allocate_tensor", "mem_allocator", "_comm_ptr", "suspend", "resume", "memory_stats"),
    # Only newer releases of torch have these.
    *("comm_ptr", "merge", "reconfigure", "get_reconfigure_handle", "new_window"),
    *("register_abort_hook", "unregister_abort_hook"),
}
# What real NCCL says of the sample arguments, where Gloo takes them.
OWN_ERRORS = "does not support (allgather_coalesced|monitoredBarrier)|cannot be empty"
if NCCL_IS_NCCL2:
    REFUSED.add("allgather_coalesced")
    OWN_ERRORS += "|Only ProcessGrouppNCCL supports"
else:
    REFUSED.add("split")


def nccl():
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    backend.eager_connect_single_device(torch.device("cuda", 0))
    return backend


def sample_on_a_gpu(parameter):
    if parameter.name == "timeout":
        return 12.5
    if "MemPool" in parameter.annotation:
        return None
    if "Work" in parameter.annotation:
        return nccl().barrier()
    with torch.device("cuda"):
        value = sample(parameter.annotation)
    return torch.device("cuda", 0) if isinstance(value, torch.device) else value


def walk(rank, surface):
    seen, shared = {}, nccl()
    for name, overloads in surface.items():
        if not overloads:
            seen[name, ""] = outcome(lambda name=name: type(getattr(shared, name)))
        for overload in overloads:
            for args, kwargs in calls_of(overload, sample_on_a_gpu):
                call = name, f"{overload} with {len(args)} and {list(kwargs)}"
                seen[call] = outcome(getattr(nccl(), name), *args, **kwargs)
                shared._group_end()  # in case that was `_group_start`
    return seen


def test_every_call_on_nccl_works_or_is_refused_by_name():
    surface = stub_surface(STUBS, "Backend") | stub_surface(STUBS, "ProcessGroupNCCL")
    surface |= binding_surface(REAL or c10d.Backend)
    called = {name: surface[name] for name in sorted(surface.keys() - MESSAGES - {"__init__"})}
    result = run(walk, 1, args=(called,), backend=None, gpus=1)
    assert {finding.code for finding in result.findings} == {"unsupported"}
    (seen,) = result.values
    errors = {call: error for call, error in seen.items() if isinstance(error, str)}
    assert len(seen) - len(errors) > 100
    for (name, call), error in errors.items():
        expected = "dryrank cannot emulate" if name in REFUSED else OWN_ERRORS
        assert re.search(expected, error), f"{name}{call}"


def test_nccl_and_its_options_have_the_constructors_and_fields_of_the_stubs():
    def program(rank):
        given = {"timeout": 30.0}
        if NCCL_IS_NCCL2:  # it takes a timeout only within its options
            given = {"options": dist.ProcessGroupNCCL.Options()}
            given["options"]._timeout = 30.0
        backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, **given)
        options = backend.options
        objects = {
            "ProcessGroupNCCL": backend,
            "ProcessGroupNCCL.Options": options,
            "ProcessGroupNCCL.NCCLConfig": options.config,
        }
        problems = sorted(stub_surface(STUBS, "Backend.Options").keys() - {*dir(options)})
        for kind, each in objects.items():
            surface = stub_surface(STUBS, kind)
            problems += sorted(surface.keys() - {*dir(each)})
            problems += unaccepted(each.__init__, surface.get("__init__", []))
        return problems, options._timeout.seconds

    assert values(program, 1, backend=None, gpus=1) == [([], 30)]


def walk_a_work(rank, make, device, surface):
    backend, seen = make(), {}
    for name, overloads in surface.items():
        for args, kwargs in calls_of(overloads[0], lambda parameter: 12.5):
            work = backend.allreduce([torch.ones(2, device=device)])
            work.wait(timeout=60.0)
            seen[name, len(args), len(kwargs)] = outcome(getattr(work, name), *args, **kwargs)
    return seen | {("unbox", 1, 0): dist.Work.unbox(work.boxed()).wait()}


@pytest.mark.parametrize(
    ("make", "device", "own"),
    [
        (gloo, "cpu", {}),
        (
            nccl,
            "cuda",
            {
                "_get_duration": "RuntimeError: getDuration only works if timing was enabled",
                "block_current_stream": (None, []),
                "get_future_result": ("Future", []),
                "is_success": by_nccl(
                    "NotImplementedError: WorkNCCL::isSuccess() is deprecated", (True, [])
                ),
            },
        ),
    ],
)
def test_every_method_of_a_work_gives_what_real_gloos_gives_unless_nccl_has_its_own(
    make, device, own
):
    surface = stub_surface(STUBS, "Work") | binding_surface(c10d.Work)
    left_out = {"__init__", "unbox"}
    called = {name: surface[name] for name in surface if surface[name] and name not in left_out}
    real = walk_a_work(0, gloo, "cpu", called)
    (seen,) = values(walk_a_work, 1, args=(make, device, called), backend=None, gpus=1)
    assert len(real) > 14
    assert seen == {call: own.get(call[0], value) for call, value in real.items()}


def results_of_works(rank):
    works = [gloo().allreduce(torch.ones(1), op) for op in (dist.ReduceOp.SUM, dist.ReduceOp.BAND)]
    return [work.get_future_result().wait() for work in works]


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="Gloo's Work has no such future yet")
def test_the_result_of_a_work_on_gloo_says_whether_it_failed():
    assert run(results_of_works, 1, backend=None).values == [results_of_works(0)]
