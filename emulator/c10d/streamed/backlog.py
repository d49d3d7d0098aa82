"""Letting the host run ahead of its streams, for as long as it needs no result.

A GPU would queue the arithmetic that follows an operation. Here arithmetic is done at once, so the
host blocks at the first use of the operation's output: later than in wait(), sooner than for real.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from emulator.backends import ordered_delivery
from emulator.backends.nccl import rules as nccl
from emulator.c10d.races import is_blind
from emulator.c10d.spans import has_memory, overlaps
from emulator.cuda.devices import Gpus
from emulator.cuda.streams import Stream
from emulator.cuda.tensors.placement import shares_storage, tag_of, tensors_among, unobserved
from emulator.model.source import Site
from emulator.model.trace.records import Hazard
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank, driving

if TYPE_CHECKING:
    from emulator.c10d.streamed.pending_ops import PendingStreamOp

# These bring a value to the host, which then waits for all that is on the stream.
_READS_BACK = frozenset(
    {"item", "tolist", "cpu", "nonzero", "equal", "allclose", "is_nonzero", "masked_select"}
    | {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__repr__", "__format__"}
    | {"__contains__", "__reduce_ex__", "unique", "argwhere"}
)
# What these go on to read is out of sight.
_OPAQUE = frozenset({"backward", "grad", "TorchScript", "Thread.start"})
# These may only make a view, so the host waits for them without blaming the program.
_MAY_NOT_READ = frozenset(
    {"view", "view_as", "reshape", "flatten", "contiguous", "detach", "narrow", "as_strided"}
    | {"__getitem__", "__setitem__", "select", "split", "split_with_sizes", "chunk", "unbind"}
    | {"t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "to", "cuda"}
)
# These hand out the memory itself.
_EXPOSING = frozenset({"data_ptr", "storage", "untyped_storage"})


class Backlog:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._gpus = rank, rank.part(Gpus)
        self._naps = not rank.job.runs_steps  # which synchronize after each wait anyway
        self._behind: list[PendingStreamOp] = []  # the host has run ahead of these
        self._recent: defaultdict[int, deque[int]] = defaultdict(
            lambda: deque(maxlen=nccl.SEND_SLOTS)
        )

    def recent(self, stream: Stream) -> deque[int]:
        """Its last operations, over or not: with no send buffered, they might still hold it up."""
        return self._recent[id(stream)]

    def order(
        self, flights: Sequence[PendingStreamOp], gpu: int, site: Site, may_go_on: bool, drain: bool
    ) -> None:
        """The current stream is to wait for these."""
        rank, stream = self._rank, self._gpus.current_stream(gpu)
        self.recent(stream).extend(flight.op for flight in flights)
        covered = {id(earlier) for flight in flights for earlier in (flight, *flight.after)}
        stream.pending[:] = [it for it in stream.pending if not (it.done or id(it) in covered)]
        stream.pending += flights
        for flight in flights:
            flight.is_awaited_at_exit = True
        # Waiting for one is waiting for all that it is queued behind.
        awaited = _with_those_ahead(flights, self._behind)
        for flight in awaited:
            flight.stop_watching()
        # The rank's other threads cannot be made to wait when they use a result.
        may_go_on &= torch._C._current_graph_task_id() == -1 and not rank.has_helpers()
        if drain or not may_go_on:
            for entry in list(stream.pending) if drain else flights:
                entry.wait(site)
            return
        # When all the members are there it is soon over, and then nothing has to be watched.
        until = rank.now + 3 * max(ordered_delivery.duration(it.signature) for it in flights)
        while self._naps and rank.now < until and not all(flight.done for flight in flights):
            rank.nap(until)
        self._behind += [flight for flight in awaited if not flight.done]
        self._gpus.on_use = self.on_use

    def on_use(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._behind = [flight for flight in self._behind if not flight.done]
        if not self._behind:
            self._gpus.on_use = None
        elif driving() and _may_need_values(name):
            tensors = tensors_among((*args, *kwargs.values(), _bounds_among(args)))
            if name in _OPAQUE:
                self.catch_up()
            elif name in _READS_BACK or _leaves_the_gpu(name, args, kwargs, tensors):
                for gpu in set(map(tag_of, tensors)) - {None}:
                    self._gpus.current_stream(gpu).synchronize()
            self.before_using(tensors, is_certain=name not in _MAY_NOT_READ | _EXPOSING)

    def catch_up(self) -> None:
        for flight in list(self._behind):
            flight.wait(capture_site())

    def before_using(self, tensors: Sequence[torch.Tensor], is_certain: bool = True) -> None:
        for flight in [it for it in self._behind if share_memory(tensors, it.outputs)]:
            if flight.done:
                continue
            assert flight.stream is not None
            stream = self._gpus.current_stream(flight.stream.device_index)
            if is_certain and flight not in _with_those_ahead(stream.pending):
                kind = flight.kind.value
                what = f"use[s], on a stream with no wait_stream for it, the output of {kind}"
                self._rank.tell(Hazard("output-touched", what, capture_site(), (kind, flight.site)))
            flight.wait(capture_site())


def share_memory(tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    with unobserved():
        return any(
            overlaps(tensor, others) if has_memory(tensor) else shares_storage(tensor, others)
            for tensor in tensors
        )


def _bounds_among(values: Iterable[Any]) -> list[Any]:
    return [
        (value.start, value.stop, value.step) if type(value) is slice else _bounds_among(value)
        for value in values
        if type(value) in (slice, tuple)
    ]


def _may_need_values(name: str) -> bool:
    is_attribute = name.startswith(("get ", "set "))
    return name in _OPAQUE or name in _EXPOSING or not (is_attribute or is_blind(name))


def _leaves_the_gpu(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> bool:
    if kwargs.get("non_blocking"):
        return False
    if name == "copy_":
        return tag_of(tensors[0]) is None
    targets = (it for it in (*args, *kwargs.values()) if isinstance(it, str | torch.device))
    return name == "to" and any(str(target) == "cpu" for target in targets)


def _with_those_ahead(flights: Iterable[Any], known: Iterable[Any] = ()) -> list[PendingStreamOp]:
    """Those that are `known` are left out, and are taken to have nothing new ahead of them."""
    unseen, seen, found = list(flights), set(known), []
    while unseen:
        if (flight := unseen.pop()) not in seen:
            seen.add(flight)
            found.append(flight)
            unseen += flight.after
    return found
