"""The interpreter's calls as torch.distributed calls, each shown at its line of the scenario."""

from __future__ import annotations

import ast
import functools
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends.registry import traits_of
from emulator.client.blocking import as_generator, run_in_place
from emulator.client.groups import world_prefix
from emulator.client.invocation import OBJECT_FUNCTIONS
from emulator.model.operations import Extent, OpKind, Role
from emulator.model.rank_set import RankSet
from emulator.model.source import Frame
from emulator.model.units import to_seconds
from emulator.runtime.rank_base import any_rank
from emulator.steps.arguments import arguments_of
from emulator.steps.compiled import CompiledProgram, CompiledStep
from emulator.steps.interpreter import Interpreter, StepOutcome
from emulator.steps.store_steps import CONTROL_STEPS, STORE_METHODS, StoreSteps
from emulator.steps.with_data.tensors import RealTensors, as_plain_data


def run_with_data(program: CompiledProgram, rank: int, store: dist.Store) -> dict[str, object]:
    """Returns the results of the steps that have finished."""
    warnings.filterwarnings("ignore", ".*_coalesced` will be deprecated")
    interpreter = TorchInterpreter(program, rank, store)
    run_in_place(interpreter.run())
    unfinished = {name for names, _ in interpreter.in_flight for name in names}
    results = interpreter.results.items()
    return {name: as_plain_data(result) for name, result in results if name not in unfinished}


@functools.lru_cache(maxsize=4096)
def _caller_at(place: Frame) -> Callable[..., Any]:
    """Returns a function that calls its first argument, and whose frame claims to be there."""
    tree: Any = ast.parse("def step(action, *args): return action(*args)")
    for node in ast.walk(tree):
        vars(node).update(
            lineno=place.line, end_lineno=place.line, col_offset=-1, end_col_offset=-1
        )
    namespace: dict[str, Callable[..., Any]] = {}
    exec(compile(tree, place.file, "exec"), namespace)
    return namespace["step"]


def _as_timedelta(length: int | None) -> Any:
    return None if length is None else timedelta(seconds=to_seconds(length))


class TorchInterpreter(Interpreter):
    def __init__(self, program: CompiledProgram, rank: int, store: dist.Store) -> None:
        super().__init__(program, rank, RankSet(range(dist.get_world_size())))
        self._store, self._backend = store, dist.get_backend()
        self._store_steps = StoreSteps(program.timeout)
        traits = traits_of(self._backend)
        self._is_on_a_gpu = (traits is None or traits.uses_gpus) and torch.cuda.is_available()
        device = f"cuda:{torch.cuda.current_device()}" if self._is_on_a_gpu else "cpu"
        self._tensors = RealTensors(rank, torch.device(device), self.results)
        # Left to itself, NCCL's barrier guesses a GPU from the rank's number.
        is_guessed = self._is_on_a_gpu and traits is not None and traits.needs_gpus
        self._barrier_devices = [torch.cuda.current_device()] if is_guessed else None

    @as_generator
    def take(self, step: CompiledStep) -> None:
        _caller_at(step.site.frames[0])(run_in_place, super().take(step))

    @as_generator
    def call(self, step: CompiledStep) -> StepOutcome:
        if step.call is not None:
            return self._call_function(step)
        if step.action in OBJECT_FUNCTIONS:
            return StepOutcome(self._call_with_objects(step))
        if step.action in STORE_METHODS or step.action in CONTROL_STEPS:
            return StepOutcome(self._store_steps.take_with(self._store, self, step))
        if step.action == "read":
            return StepOutcome(self._tensors.earlier(step.options.tensor).clone())
        self._write(step.options.tensor)
        return StepOutcome()

    def _write(self, name: str) -> None:
        result = self.results.get(name)
        for tensor in result if isinstance(result, list) else [self._tensors.earlier(name)]:
            tensor.copy_(tensor + 1)

    def _call_with_objects(self, step: CompiledStep) -> object:
        group, members, _ = self.group(step.group)
        value = getattr(step.options, "value", None)
        own = self.rank + 1 if value is None else value
        gathered: list[Any] = [None] * len(members)
        if step.action == "all_gather_object":
            dist.all_gather_object(gathered, own, group)
            return gathered
        other = self.resolve(step.group, step.other)  # the root or the peer
        is_root = other == self.torch_rank(self.rank)
        objects: list[Any] = [None]
        match step.action:
            case "gather_object":
                dist.gather_object(own, gathered if is_root else None, other, group)
                return gathered if is_root else None
            case "broadcast_object_list":
                objects = [own]
                dist.broadcast_object_list(objects, other, group)
            case "scatter_object_list":
                shares = own if isinstance(own, list) else [own] * len(members)
                dist.scatter_object_list(objects, shares if is_root else None, other, group)
            case "send_object_list":
                dist.send_object_list([own], other, group)
            case "recv_object_list":
                dist.recv_object_list(objects, other, group)
        return objects[0]

    def _message_arguments(self, step: CompiledStep) -> tuple[Any, ...]:
        sent, received, _ = arguments_of(step, self._tensors, size=2, position=0, is_root=False)
        peer, group = self.resolve(step.group, step.other), self.group(step.group).handle
        return received if sent is None else sent, peer, group, step.options.tag

    def _call_function(self, step: CompiledStep) -> StepOutcome:
        assert step.call is not None
        options, operation = step.options, step.call.operation
        function = getattr(dist, step.call.function)
        if operation.is_message:
            arguments = self._message_arguments(step)
            work = function(*arguments)
            return StepOutcome(arguments[0], work if step.is_async else None)
        handle, members, _ = self.group(step.group)
        if operation.kind is OpKind.MONITORED_BARRIER:
            timeout = _as_timedelta(options.timeout or self.program.timeout)
            return StepOutcome(function(handle, timeout, options.wait_all_ranks))
        root = [self.resolve(step.group, step.other)] if operation.root else []
        is_root = bool(root) and self.rank in self.world and root[0] == self.torch_rank(self.rank)
        position = members.index(self.rank) if self.rank in members else 0
        sent, received, splits = arguments_of(step, self._tensors, len(members), position, is_root)
        if operation.output is Extent.NOTHING:
            tensors = []
        elif operation.is_in_place:
            tensors = [sent]
        else:  # a function with a root takes the rank's own share first
            tensors = [sent, received] if operation.root is Role.DESTINATION else [received, sent]
        keywords = {"group": handle, "async_op": options.async_op}
        if operation.reduces:
            keywords["op"] = getattr(dist.ReduceOp, options.op.upper())
        if operation.kind is OpKind.BARRIER:
            keywords["device_ids"] = self._barrier_devices
        work = function(*tensors, *root, *splits, **keywords)
        has_result = is_root or operation.root is not Role.DESTINATION
        return StepOutcome(received if has_result else None, work)

    @as_generator
    def batch(self, steps: Sequence[CompiledStep]) -> Sequence[dist.Work]:
        calls = [(step, self._message_arguments(step)) for step in steps]
        batch = [dist.P2POp(getattr(dist, step.action), *arguments) for step, arguments in calls]
        works = dist.batch_isend_irecv(batch)
        self.results.update((step.name, arguments[0]) for step, arguments in calls)
        return works

    @as_generator
    def wait(self, work: Any, timeout: int | None) -> None:
        # A coalesced collective returns a future, which takes no timeout.
        if timeout and isinstance(work, dist.Work):
            work.wait(_as_timedelta(timeout))
        else:
            work.wait()

    @as_generator
    def synchronize(self) -> None:
        if self._is_on_a_gpu:
            torch.cuda.current_stream().synchronize()

    @as_generator
    def compute(self, step: CompiledStep) -> None:
        time.sleep(to_seconds(step.options.length))

    @as_generator
    def new_group(
        self, name: str, members: tuple[int, ...], timeout: int | None, is_local: bool
    ) -> Any:
        ranks, limit = [self.torch_rank(rank) for rank in members], _as_timedelta(timeout)
        return dist.new_group(ranks, limit, use_local_synchronization=is_local, group_desc=name)

    @as_generator
    def destroy_group(self, name: str) -> None:
        dist.destroy_process_group(self.group(name).handle)

    @as_generator
    def init_world(self, earlier_worlds: int) -> None:
        owner = any_rank()
        assert owner is not None
        store = dist.PrefixStore(world_prefix(owner.job.attempt, earlier_worlds), self._store)
        rank, size = self.torch_rank(self.rank), len(self.world)
        dist.init_process_group(self._backend, store=store, rank=rank, world_size=size)
