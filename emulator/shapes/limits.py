"""What cannot be run on shapes alone: steps that are about values, and calls that torch refuses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from emulator.backends import versions
from emulator.model.faults.fault import DEFAULT_GROUP, Fault, FaultKind
from emulator.model.job import Job
from emulator.model.operations import POINT_TO_POINT
from emulator.model.units import MILLISECOND
from emulator.scenario.selections import Position
from emulator.scenario.step_options import ANY_SOURCE
from emulator.scenario.steps import Step, every_step
from emulator.shapes.calls import FORMS
from emulator.shapes.score import implementation_of, program_of, variables_of, watch_of
from emulator.steps.program import Program

_FLOW = {"wait", "compute", "fail", "exit", "repeat", "attempt", "batch_isend_irecv"}
_ON_GROUPS = {"new_group", "destroy_process_group", "init_process_group"}
_NOT_CARRIED = ("int16", "complex64", "complex128")
_ALWAYS_REDUCED = ("sum", "product", "min", "max")
_MISSING = {
    "gloo": (),
    "nccl": ("all_gather_coalesced", "monitored_barrier"),
    "ucc": ("all_gather_coalesced", "all_reduce_coalesced", "monitored_barrier"),
}
# With the values that change nothing.
_VARIABLES = {
    "TORCH_DISTRIBUTED_DEBUG": ("OFF", "INFO"),
    "TORCH_DIST_INIT_BARRIER": ("0",),
    "TORCH_UCC_BLOCKING_WAIT": ("NONE",),
}


class Need(NamedTuple):
    """For real tensors, and so for torch."""

    what: str
    line: int | None = None


def need_for_tensors(job: Job) -> Need | None:
    program = program_of(job)
    steps = list(every_step(program.steps))
    for step, takers in _with_their_takers(program.steps, ()):
        if what := _of_a_step(job, step) or _of_a_message(job, program, steps, step, takers):
            return Need(what, step.line)
    for fault in job.faults:
        if any(_upsets(fault, step) for step in steps):
            return Need(f"the fault `{fault.text}` on these steps")
    return next(map(Need, _of_the_surroundings(job)), None)


def _of_the_surroundings(job: Job) -> Iterator[str]:
    variables = variables_of(job)
    for name, harmless in _VARIABLES.items():
        if variables.get(name, harmless[0]).upper() not in harmless:
            yield f"{name}={variables[name]}"
    if job.backend != "gloo" and (not job.gpus or "CUDA_VISIBLE_DEVICES" in dict(job.variables)):
        yield f"{job.backend} with its GPUs missing or hidden"
    is_nccl2 = implementation_of(job) in (versions.NCCL2, versions.LAZY)
    if is_nccl2 and versions.release() < versions.NCCL2_BY_DEFAULT_SINCE:
        yield f"nccl2 on torch {versions.installed()}"  # which binds no device of its own accord
    try:
        watch_of(job)
    except RuntimeError:
        yield "an invalid setting of NCCL's"


def _of_a_step(job: Job, step: Step) -> str | None:
    action, own, backend = step.action, step.options, versions.library_of(job.backend) or "gloo"
    if action in _FLOW | _ON_GROUPS:
        return None
    if action not in FORMS:
        return f"the step {action}"
    if action in _MISSING[backend]:
        return f"{action} on {backend}"
    if action == "monitored_barrier":
        is_instant = (own.timeout or MILLISECOND) < MILLISECOND or (job.timeout or 1) < 1e-3
        return "a timeout under a millisecond" if is_instant else None
    return None if action == "barrier" else _of_tensors(own, backend)


def _of_tensors(own: Any, backend: str) -> str | None:
    if own.input is not None:
        return "`input`"
    if own.dtype in _NOT_CARRIED:
        return f"the dtype {own.dtype}"
    if own.nbytes == 0:
        return "a tensor with no elements"
    if not _can_reduce(op := getattr(own, "op", "sum"), own.dtype, backend):
        return f"{op} of {own.dtype} on {backend}"
    if hasattr(own, "count") and own.async_op:
        return "a coalesced collective with `async_op`"
    sends, receives = (getattr(own, f"{side}_split_sizes", None) for side in ("input", "output"))
    if receives and (backend == "gloo" or len(receives) != len(sends or ())):
        return "these `output_split_sizes`"
    return None


def _can_reduce(op: str, dtype: str, backend: str) -> bool:
    if op == "avg":
        return "float" in dtype or (dtype != "bool" and backend != "gloo")
    return op in _ALWAYS_REDUCED or ("float" not in dtype and backend != "nccl")


def _with_their_takers(
    steps: Sequence[Step], limits: tuple[tuple[int, ...], ...]
) -> Iterator[tuple[Step, tuple[tuple[int, ...], ...]]]:
    """A rank takes a step only if it is within all the limits."""
    for step in steps:
        given = (step.ranks, getattr(step.options, "ranks", None))
        own = (*limits, *(ranks for ranks in given if ranks is not None))
        yield step, own
        for inner in (step.steps, step.attempt, step.fallback, step.batch_isend_irecv):
            yield from _with_their_takers(inner or (), own)


def _of_a_message(
    job: Job, program: Program, steps: Sequence[Step], step: Step, takers: Sequence[tuple[int, ...]]
) -> str | None:
    if step.action not in FORMS or FORMS[step.action].kind not in POINT_TO_POINT:
        return None
    peer = getattr(step.options, "src", getattr(step.options, "dst", None))
    if peer == ANY_SOURCE:
        return None if job.backend == "gloo" else f"a receive from any source on {job.backend}"
    for members in _versions_of(step.options.group, job, program, steps):
        itself = members[peer.place] if isinstance(peer, Position) else peer
        if isinstance(itself, str):
            itself = members[0] if len(members) == 1 else None
        if itself is not None and all(itself in ranks for ranks in takers):
            return f"a message from rank {itself} to itself"
        if isinstance(peer, int) and peer not in members and step.options.group != DEFAULT_GROUP:
            return f"a message to rank {peer}, which is not always in the group"
    return None


def _versions_of(
    group: str, job: Job, program: Program, steps: Sequence[Step]
) -> Iterator[Sequence[int]]:
    """All the members that a group of this name may have."""
    if group == DEFAULT_GROUP:
        yield range(job.world)
    elif group in program.groups:
        yield program.groups[group]
    elif group in (mesh := program.mesh).sizes:
        yield from (mesh.members(group, first) for first in mesh.select({group: [0]}))
    for step in steps:
        if step.action == "new_group" and step.options.name == group:
            yield step.options.members
        elif step.action == "init_process_group" and group == DEFAULT_GROUP:
            yield step.ranks or step.options.ranks or range(job.world)


def _upsets(fault: Fault, step: Step) -> bool:
    """Whether the fault could make of the step a call that torch refuses, or half makes."""
    if fault.kind is FaultKind.WRONG_DTYPE:
        op = getattr(step.options, "op", "sum")
        return fault.dtype in _NOT_CARRIED or op not in _ALWAYS_REDUCED
    if fault.kind is FaultKind.WRONG_SHAPE and fault.shape is not None:
        return step.action == "all_to_all_single" or not fault.shape or 0 in fault.shape
    if fault.kind is FaultKind.RAISE:
        return any(it.batch_isend_irecv for it in every_step(step.attempt or ()))
    return False
