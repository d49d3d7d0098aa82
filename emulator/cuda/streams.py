"""CUDA streams and events. Computation is eager, so only collectives are ever pending on them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import torch

from emulator.client.stream_ops import StreamOp
from emulator.model.units import MICROSECOND, MILLISECOND
from emulator.runtime.call_sites import capture_site
from emulator.runtime.clock import ClockRecorder
from emulator.runtime.pending_futures import PendingFutures
from emulator.runtime.rank import Rank

_CUDA = 1  # in c10::DeviceType
_RealStream: Any = torch.Stream


class StreamOwner(Protocol):
    """What streams and events need from the rank's GPUs."""

    rank: Rank
    is_capturing: bool

    def current_stream(self, device: Any = None) -> Stream: ...

    def set_stream(self, stream: Stream) -> None: ...

    def forbid_in_capture(self) -> None: ...


def _unfinished(entries: Iterable[StreamOp]) -> list[StreamOp]:
    return list({id(entry): entry for entry in entries if not entry.done}.values())


class _WorkQueue:
    """The unfinished operations that a stream or an event waits for."""

    def __init__(self, gpus: StreamOwner) -> None:
        self._gpus = gpus
        self.pending: list[StreamOp] = []

    def _drop_finished(self) -> list[StreamOp]:
        self.pending[:] = _unfinished(self.pending)
        return self.pending

    def query(self) -> bool:
        if self._drop_finished():
            self._gpus.rank.thread.part(PendingFutures).poll()
        return not self._drop_finished()

    def synchronize(self) -> None:
        self._gpus.forbid_in_capture()
        for entry in list(self._drop_finished()):
            self._gpus.rank.wait_for(entry, capture_site())
        self._drop_finished()


class Stream(_WorkQueue, _RealStream):  # type: ignore[misc]
    """Inherits from `torch.Stream`, because `Tensor.record_stream` accepts no other type."""

    def __new__(cls, gpus: StreamOwner, index: int, number: int, priority: int = 0) -> Stream:
        ids = {"stream_id": number, "device_index": index, "device_type": _CUDA}
        return _RealStream.__new__(cls, **ids)  # type: ignore[no-any-return]

    def __init__(self, gpus: StreamOwner, index: int, number: int, priority: int = 0) -> None:
        super().__init__(gpus)
        self.cuda_stream = number
        self.priority = priority
        self.recent: tuple[int, ...] = ()  # the client keeps this, as its `StreamQueue` says
        self._saved_streams: list[tuple[Stream, Stream]] = []

    def wait_event(self, event: Event) -> None:
        self.pending[:] = _unfinished([*self.pending, *event.pending])

    def wait_stream(self, stream: Stream) -> None:
        self.pending[:] = _unfinished([*self.pending, *stream.pending])

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._gpus)
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return self._gpus.is_capturing

    def __enter__(self) -> Stream:
        gpus = self._gpus
        self._saved_streams.append((gpus.current_stream(self.device_index), gpus.current_stream()))
        gpus.set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        for stream in self._saved_streams.pop():
            self._gpus.set_stream(stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event(_WorkQueue):
    def __init__(self, gpus: StreamOwner, enable_timing: bool = False) -> None:
        super().__init__(gpus)
        self.device: torch.device | None = None
        self._is_timed = enable_timing
        self._time = 0

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self._gpus.current_stream()
        self.device, self.pending = stream.device, list(stream._drop_finished())
        self._record_time()
        if self._is_timed:
            for entry in self.pending:
                # The event's time is when its last operation ends, not when it is queried.
                entry.after_done.append(self._record_time)

    def _record_time(self) -> None:
        self._time = self._gpus.rank.now

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._gpus.current_stream()).wait_event(self)

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.device is None or end_event.device is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self._drop_finished() or end_event._drop_finished():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        rank, elapsed = self._gpus.rank, end_event._time - self._time
        if rank.job.instrumentation:
            elapsed = rank.part(ClockRecorder).read_clock(elapsed)
        # Never zero, since programs divide by it.
        return (elapsed or MICROSECOND) / MILLISECOND

    def ipc_handle(self) -> bytes:
        self._gpus.rank.refuse("sharing a CUDA event between processes")

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {'uninitialized' if self.device is None else self.device}>"
