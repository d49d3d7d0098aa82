"""Letting the host run ahead of its streams, for as long as it needs no result.

A GPU would queue the arithmetic that follows an operation. Here arithmetic is done at once, so the
host blocks at the first use of the operation's output: later than in wait(), sooner than for real.
In this module "host" has CUDA's meaning: the program on the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from emulator.backends import ordered_delivery
from emulator.c10d.tensors.races import RaceWatcher, Watch, ignores_values
from emulator.c10d.tensors.spans import share_memory
from emulator.client.stream_ops import StreamOp
from emulator.cuda.devices import Gpus
from emulator.cuda.tensors.placement import tag_of, tensors_among
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import driving
from emulator.runtime.rank import Rank

# These bring a value to the host, which then waits for all that is on the stream.
_READS_BACK = frozenset(
    {"item", "tolist", "cpu", "nonzero", "equal", "allclose", "is_nonzero", "masked_select"}
    | {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__repr__", "__format__"}
    | {"__contains__", "__reduce_ex__", "unique", "argwhere"}
)
# These go on to read tensors in ways that the function mode does not see.
_OPAQUE = frozenset({"backward", "grad", "TorchScript", "Thread.start"})
# These may only make a view, so the host waits for them without blaming the program.
_MAY_NOT_READ = frozenset(
    {"view", "view_as", "reshape", "flatten", "contiguous", "detach", "narrow", "as_strided"}
    | {"__getitem__", "__setitem__", "select", "split", "split_with_sizes", "chunk", "unbind"}
    | {"t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "to", "cuda"}
)
# These hand out the memory itself.
_EXPOSING = frozenset({"data_ptr", "storage", "untyped_storage"})


class RunAhead:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._gpus = rank, rank.part(Gpus)
        self._outstanding: list[StreamOp] = []  # the host has run ahead of these
        self._watches: dict[StreamOp, Watch] = {}

    def watch_until_ordered(self, op: StreamOp, watch: Watch) -> None:
        """A GPU has many ways to wait, so the watch also ends when the operation does."""
        self._watches[op] = watch
        op.after_done.append(functools.partial(self._stop_watching, op))

    def _stop_watching(self, op: StreamOp) -> None:
        if (watch := self._watches.pop(op, None)) is not None:
            self._rank.part(RaceWatcher).release(watch)

    def after_ordering(self, ops: Sequence[StreamOp], may_run_ahead: bool, site: CallSite) -> None:
        """The current stream has been made to wait for these operations."""
        rank = self._rank
        awaited = _with_predecessors(ops, known=self._outstanding)
        for op in awaited:
            self._stop_watching(op)
        # Neither a backward pass nor a child process can be made to wait when it uses a result.
        if not may_run_ahead or torch._C._current_graph_task_id() != -1 or rank.has_helpers():
            for op in ops:
                rank.wait_for(op, site)
            return
        if not rank.job.runs_steps:  # steps synchronize after each wait anyway
            # Sleep briefly: if all members have called, it ends, and no use has to be watched.
            until = rank.now + 3 * max(ordered_delivery.duration(op.signature) for op in ops)
            while rank.now < until and not all(op.done for op in ops):
                rank.nap(until)
        self._outstanding += [op for op in awaited if not op.done]
        self._gpus.on_torch_function = self.on_torch_function

    def on_torch_function(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Called before each torch function, for as long as the host is ahead."""
        self._outstanding = [op for op in self._outstanding if not op.done]
        if not self._outstanding:
            self._gpus.on_torch_function = None
        elif driving() and _may_need_values(name):
            tensors = tensors_among((*args, *kwargs.values(), _slice_bounds(args)))
            if name in _OPAQUE:
                self.catch_up()
            elif name in _READS_BACK or _leaves_the_gpu(name, args, kwargs, tensors):
                for gpu in set(map(tag_of, tensors)) - {None}:
                    self._gpus.current_stream(gpu).synchronize()
            self.before_using(tensors, is_certain=name not in _MAY_NOT_READ | _EXPOSING)

    def catch_up(self) -> None:
        for op in list(self._outstanding):
            self._rank.wait_for(op, capture_site())

    def before_using(self, tensors: Sequence[torch.Tensor], is_certain: bool = True) -> None:
        for op in [op for op in self._outstanding if share_memory(tensors, op.writes)]:
            if op.done:
                continue
            stream = self._gpus.current_stream(op.gpu)
            if is_certain and op not in _with_predecessors(stream.pending):
                kind = op.kind.value
                what = f"use[s], on a stream with no wait_stream for it, the output of {kind}"
                self._rank.tell(Hazard("output-touched", what, capture_site(), (kind, op.site)))
            self._rank.wait_for(op, capture_site())


def _slice_bounds(values: Iterable[Any]) -> list[Any]:
    return [
        (value.start, value.stop, value.step) if type(value) is slice else _slice_bounds(value)
        for value in values
        if type(value) in (slice, tuple)
    ]


def _may_need_values(name: str) -> bool:
    is_attribute = name.startswith(("get ", "set "))
    return name in _OPAQUE or name in _EXPOSING or not (is_attribute or ignores_values(name))


def _leaves_the_gpu(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> bool:
    if kwargs.get("non_blocking"):
        return False
    if name == "copy_":
        return tag_of(tensors[0]) is None
    targets = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, str | torch.device))
    return name == "to" and any(str(target) == "cpu" for target in targets)


def _with_predecessors(ops: Iterable[Any], known: Iterable[StreamOp] = ()) -> list[StreamOp]:
    """Returns the operations and all that they are queued behind, but stops at the `known` ones."""
    unvisited, seen, found = list(ops), set(known), []
    while unvisited:
        if (op := unvisited.pop()) not in seen:
            seen.add(op)
            found.append(op)
            unvisited += op.after
    return found
