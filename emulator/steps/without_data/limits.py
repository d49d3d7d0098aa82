"""What needs real tensors in spite of `data: false`: values, and some of torch's own Python."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from emulator.backends import versions
from emulator.backends.call_policy import StreamCallPolicy
from emulator.model.faults.fault import FaultKind
from emulator.model.job import Job
from emulator.model.operations import OPERATIONS
from emulator.model.tensors import is_complex
from emulator.scenario.steps import Step, every_step
from emulator.steps.store_steps import CONTROL_STEPS
from emulator.steps.without_data.shared import SharedRun

_ABOUT_VALUES = {"read", "write", *CONTROL_STEPS}
_ABOUT_VALUES |= {row.object_function for row in OPERATIONS.values()}
# With the values that change nothing.
_VARIABLES = {"TORCH_DISTRIBUTED_DEBUG": ("OFF", "INFO"), "TORCH_DIST_INIT_BARRIER": ("0",)}


class NeedForTensors(NamedTuple):
    what: str
    line: int | None = None


def need_for_tensors(job: Job) -> NeedForTensors | None:
    run = SharedRun(job)
    for step in run.steps:
        if what := _of_a_step(run, step):
            return NeedForTensors(what, step.line)
    return next(map(NeedForTensors, _of_the_environment(run)), None)


def _of_a_step(run: SharedRun, step: Step) -> str | None:
    options = step.options
    if step.action in _ABOUT_VALUES:
        return f"the step {step.action}"
    if step.action in run.policy.traits.missing_functions:  # each release refuses them differently
        return f"{step.action} on {run.policy.traits.name}"
    if getattr(options, "input", None) is not None:
        return "`input`"
    if is_complex(dtype := getattr(options, "dtype", "")):
        return f"the dtype {dtype}"
    if step.action.endswith("_coalesced") and options.async_op:
        return "a coalesced collective with `async_op`"
    if _catches_an_error_in_a_batch(run.job, step):
        return "a batch_isend_irecv that may raise within `try`"
    return None


def _catches_an_error_in_a_batch(job: Job, step: Step) -> bool:
    """torch then leaves the batch open, and swallows some of the calls that follow."""
    batches = (inner.batch_isend_irecv or () for inner in every_step(step.attempt or ()))
    dtypes = {message.options.dtype for batch in batches for message in batch}
    faults = {fault.dtype or fault.kind for fault in job.faults}
    return bool(dtypes) and not {"int16", FaultKind.RAISE}.isdisjoint(dtypes | faults)


def _of_the_environment(run: SharedRun) -> Iterator[str]:
    job, policy = run.job, run.policy
    for name, harmless in _VARIABLES.items():
        if run.variables.get(name, harmless[0]).upper() not in harmless:
            yield f"{name}={run.variables[name]}"
    if any(fault.kind is FaultKind.GPU_ERROR for fault in job.faults):
        yield "the fault gpu_error"
    if job.gpu_memory is not None and run.is_on_gpus:
        yield "`gpu_memory`"
    are_hidden = policy.traits.uses_gpus and "CUDA_VISIBLE_DEVICES" in dict(job.variables)
    if are_hidden or (policy.traits.needs_gpus and not job.gpus):
        yield f"{job.backend} with its GPUs missing or hidden"
    expects_a_device = isinstance(policy, StreamCallPolicy) and policy.connects_at_creation
    if expects_a_device and versions.release() < versions.NCCL2_BY_DEFAULT_SINCE:
        yield f"{versions.NCCL2} on torch {versions.installed()}"  # it passes no device by itself
