"""Letting the host run ahead of its streams, for as long as it needs no result.

A GPU would queue the arithmetic that follows an operation. Here arithmetic is done at once, so the
host blocks at the first use of the operation's output: later than in wait(), sooner than for real.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from emulator.backends import nccl, ordered_delivery
from emulator.intercept.gpus.devices import Gpus
from emulator.intercept.gpus.placement import storages_of, tag_of, tensors_among, unobserved
from emulator.intercept.gpus.streams import Stream
from emulator.intercept.rank import Rank, driving
from emulator.intercept.sites import capture_site
from emulator.trace.records import Hazard
from emulator.trace.source import Site

if TYPE_CHECKING:
    from emulator.intercept.streamed.flights import StreamFlight

# These bring a value to the host, which then waits for all that is on the stream.
_READS_BACK = frozenset(
    {"item", "tolist", "cpu", "nonzero", "equal", "allclose", "is_nonzero", "masked_select"}
    | {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__repr__", "__format__"}
    | {"__contains__", "__reduce_ex__", "unique", "argwhere"}
)
# What these go on to read is out of sight.
_OPAQUE = frozenset({"backward", "grad", "TorchScript"})
_BLIND = frozenset({"size", "dim", "numel", "stride", "element_size", "record_stream", "__len__"})


class Backlog:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._gpus = rank, rank.part(Gpus)
        self._behind: list[StreamFlight] = []  # the host has run ahead of these
        self._recent: defaultdict[int, deque[int]] = defaultdict(
            lambda: deque(maxlen=nccl.SEND_SLOTS)
        )

    def recent(self, stream: Stream) -> deque[int]:
        """Its last operations, over or not: with no send buffered, they might still hold it up."""
        return self._recent[id(stream)]

    def order(
        self, flights: Sequence[StreamFlight], gpu: int, site: Site, may_go_on: bool, drain: bool
    ) -> None:
        """The current stream is to wait for these."""
        rank, stream = self._rank, self._gpus.current_stream(gpu)
        self.recent(stream).extend(flight.op for flight in flights)
        covered = {id(earlier) for flight in flights for earlier in (flight, *flight.after)}
        stream.pending[:] = [it for it in stream.pending if not (it.done or id(it) in covered)]
        stream.pending += flights
        for flight in flights:
            flight.is_awaited_at_exit = True
        if drain or not may_go_on or torch._C._current_graph_task_id() != -1:
            for entry in list(stream.pending) if drain else flights:
                entry.wait(site)
            return
        # When all the members are there it is soon over, and then nothing has to be watched.
        until = rank.now + 3 * max(ordered_delivery.duration(it.signature) for it in flights)
        while rank.now < until and not all(flight.done for flight in flights):
            rank.nap(until)
        self._behind += [it for it in flights if not (it.done or it in self._behind)]
        self._gpus.on_use = self.on_use

    def on_use(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._behind = [flight for flight in self._behind if not flight.done]
        if not self._behind:
            self._gpus.on_use = None
        elif driving() and not (name in _BLIND or name.startswith(("get ", "set ", "is_"))):
            tensors = tensors_among((*args, *kwargs.values()))
            if name in _OPAQUE:
                self.catch_up()
            elif name in _READS_BACK or _leaves_the_gpu(name, args, kwargs, tensors):
                for gpu in set(map(tag_of, tensors)) - {None}:
                    self._gpus.current_stream(gpu).synchronize()
            self.before_using(tensors)

    def catch_up(self) -> None:
        for flight in list(self._behind):
            flight.wait(capture_site())

    def before_using(self, tensors: Sequence[torch.Tensor]) -> None:
        if not self._behind:
            return
        with unobserved():
            used = {id(storage) for tensor in tensors for storage in storages_of(tensor)}
            needed = [
                (flight, tag_of(output))
                for flight in self._behind
                for output in flight.outputs
                if not used.isdisjoint(map(id, storages_of(output)))
            ]
        for flight, gpu in needed:
            if not flight.done:
                if not _follows(self._gpus.current_stream(gpu).pending, flight):
                    kind = flight.kind.value
                    what = f"use[s], on a stream that has not waited, the output of {kind}"
                    self._rank.tell(Hazard("output-touched", what, capture_site()))
                flight.wait(capture_site())


def _leaves_the_gpu(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> bool:
    if kwargs.get("non_blocking"):
        return False
    if name == "copy_":
        return tag_of(tensors[0]) is None
    targets = (it for it in (*args, *kwargs.values()) if isinstance(it, str | torch.device))
    return name == "to" and any(str(target) == "cpu" for target in targets)


def _follows(pending: Sequence[Any], flight: StreamFlight) -> bool:
    unseen, seen = list(pending), set()
    while unseen:
        if (entry := unseen.pop()) is flight:
            return True
        if id(entry) not in seen:
            seen.add(id(entry))
            unseen += entry.after
    return False
