"""Steps with all that can be worked out once, for every rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from emulator.backends import versions
from emulator.model.operations import KIND_OF_FUNCTION, OPERATIONS, C10dOperator, OperationSpec
from emulator.model.source import CallSite, Frame
from emulator.scenario.mesh import Mesh
from emulator.scenario.steps import Step

_SET_UP_FUNCTIONS = ("new_group", "destroy_process_group", "init_process_group")
# torch 2.13 renamed these two, and warns of the old names.
_RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


class StepCall(NamedTuple):
    """What a step that is named after a function in the table of operations calls."""

    function: str  # of torch.distributed, as the installed release names it
    operation: OperationSpec
    operator: C10dOperator


def call_of(action: str) -> StepCall | None:
    if action not in KIND_OF_FUNCTION:
        return None
    operation = OPERATIONS[KIND_OF_FUNCTION[action]]
    layout = action.endswith(("_tensor", "_single")), action.endswith("_coalesced")
    operator = next(op for op in operation.operators if (op.is_whole, op.is_coalesced) == layout)
    for old, new in _RENAMED.items():
        if action in (old, new):
            return StepCall(new if versions.release() >= (2, 13) else old, operation, operator)
    return StepCall(action, operation, operator)


class CompiledStep:
    def __init__(self, step: Step, file: str, batch: CallSite | None = None) -> None:
        """`batch` is the site of the batch_isend_irecv that holds this step, if one does."""
        options = step.options
        self.action, self.options, self.line, self.times = (
            step.action,
            options,
            step.line,
            step.repeat,
        )
        self.ranks = getattr(options, "ranks", None) if step.ranks is None else step.ranks
        self.group: str = getattr(options, "group", "")
        self.name: str = getattr(options, "name", None) or step.action
        self.other = getattr(options, "src", getattr(options, "dst", None))  # the root or the peer
        self.call = call_of(step.action)
        is_a_function = step.action in (*_SET_UP_FUNCTIONS, "batch_isend_irecv")
        function = self.call.function if self.call else step.action if is_a_function else None
        self.site = batch or CallSite((Frame(file, step.line, "step"),), function)
        self.inner = [CompiledStep(each, file) for each in step.steps or step.attempt or ()]
        self.inner += [CompiledStep(each, file, self.site) for each in step.batch_isend_irecv or ()]
        self.fallback = [CompiledStep(each, file) for each in step.fallback or ()]
        self.is_async = getattr(options, "async_op", False) or step.action in ("isend", "irecv")
        operation = self.call.operation if self.call else None
        self.has_other = operation is not None and bool(operation.root or operation.peer)
        self.is_blocking_collective = bool(operation and not (operation.peer or self.is_async))
        splits = (getattr(options, f"{side}_split_sizes", None) for side in ("input", "output"))
        # Otherwise the call depends only on whether the rank is its root, or its own peer.
        self.differs_by_position = any(splits) or step.action == "monitored_barrier"
        self.cache: dict[object, Any] = {}  # what ranks without data have made of the step


class CompiledProgram(NamedTuple):
    steps: Sequence[CompiledStep]
    groups: Mapping[str, tuple[int, ...]]
    mesh: Mesh
    timeout: int | None
