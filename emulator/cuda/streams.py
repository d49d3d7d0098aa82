"""CUDA streams and events, and the host's waits for them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from emulator.client.stream_ops import StreamOp
from emulator.cuda.queues import HostClock, Launch, Point, Queue
from emulator.cuda.races import FreedBlocks
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import GpuWork, StreamName
from emulator.model.units import MICROSECOND, MILLISECOND
from emulator.runtime.call_sites import capture_site
from emulator.runtime.clock import ClockRecorder
from emulator.runtime.current_rank import driving, own_rank
from emulator.runtime.pending_futures import PendingFutures
from emulator.runtime.rank import Rank

QUEUE_DEPTH = 1024  # the launches that CUDA takes before it blocks the host
CUDA_TYPE = 1  # in c10::DeviceType
_RealStream: Any = torch.Stream


class StreamOwner(Protocol):
    """What streams and events need from the rank's GPUs."""

    rank: Rank
    host: HostClock

    @property
    def connections(self) -> Connections: ...

    @property
    def is_capturing(self) -> bool: ...

    def current_stream(self, device: Any = None) -> Stream: ...

    def set_stream(self, stream: Stream) -> None: ...

    def forbid_in_capture(self) -> None: ...

    def check(self, index: int) -> None: ...

    def memory_in_use(self, index: int) -> int: ...

    def note_kernel(self, index: int, start: int, used: int) -> None: ...


class Connections:
    """How launches get from the host to its GPUs. CUDA reads these variables when it starts."""

    def __init__(self) -> None:
        self.blocks_host = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        self.is_single = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        self._last_start: dict[int, Event] = {}  # by GPU

    def take_turn(self, stream: Stream, gpus: StreamOwner) -> None:
        """On a single connection, no kernel starts before the one that was launched before it."""
        if earlier := self._last_start.get(stream.device_index):
            assert earlier.point is not None
            stream.queue.delay_until(earlier.point)
            stream.follow(earlier.pending)
        self._last_start[stream.device_index] = stream.record_event(Event(gpus))


def _unfinished(ops: Iterable[StreamOp]) -> list[StreamOp]:
    return [op for op in dict.fromkeys(ops) if not op.done]


def wait_for_values(point: Point, site: CallSite | None = None) -> None:
    """Blocks the host until all the work before the point has been done, in whatever time."""
    while point.time is None:
        rank, obstacle = own_rank("waiting for a GPU"), point.first_obstacle()
        rank.wait_for(obstacle.op, site or capture_site())
        obstacle.reach(rank.now)  # for a wait inside one of that operation's own callbacks


def _synchronize(gpus: StreamOwner, point: Point, index: int) -> None:
    gpus.forbid_in_capture()
    wait_for_values(point)
    _wait_until(point.time or 0)
    gpus.host.learn(point)
    gpus.check(index)


def _wait_until(time: int) -> None:
    if (rank := driving()) and time > rank.now:
        rank.wait_for_gpu(time)


def _query(gpus: StreamOwner, point: Point) -> bool:
    def is_reached() -> bool:
        return point.time is not None and point.time <= gpus.rank.now

    if not is_reached() and (rank := driving()):
        rank.thread.part(PendingFutures).poll()
    if is_reached():
        gpus.host.learn(point)
    return is_reached()


class Stream(_RealStream):  # type: ignore[misc]
    """Inherits from `torch.Stream`, because `Tensor.record_stream` accepts no other type."""

    def __new__(cls, gpus: StreamOwner, index: int, number: int, *rest: object) -> Stream:
        ids = {"stream_id": number, "device_index": index, "device_type": CUDA_TYPE}
        return _RealStream.__new__(cls, **ids)  # type: ignore[no-any-return]

    def __init__(
        self, gpus: StreamOwner, index: int, number: int, name: StreamName, priority: int = 0
    ) -> None:
        self._gpus, self._index, self.name = gpus, index, name
        self.cuda_stream, self.priority = number, priority
        self.queue = Queue(gpus.host, self._note_work)
        self.freed = FreedBlocks(name, self.queue)
        # The client keeps these two, as its `StreamQueue` says.
        self.pending: list[StreamOp] = []
        self.recent: tuple[int, ...] = ()
        self._ends: deque[int] = deque(maxlen=QUEUE_DEPTH)  # of the latest kernels
        self._unreported: list[Any] | None = None  # the fields of a `GpuWork`, from its start on
        self._saved_streams: list[tuple[Stream, Stream]] = []

    def prepare_launch(self) -> None:
        """Must come before each launch. It blocks the host while the queue is full."""
        gpus, queue, ends = self._gpus, self.queue, self._ends
        if gpus.connections.is_single:
            gpus.connections.take_turn(self, gpus)
        while queue.kernels_in_backlog >= QUEUE_DEPTH:
            wait_for_values(queue.obstacle)
        waiting = queue.kernels_in_backlog
        if len(ends) + waiting >= QUEUE_DEPTH and ends[waiting - QUEUE_DEPTH] > gpus.rank.now:
            _wait_until(ends[(waiting - QUEUE_DEPTH) // 2])  # a turn for each launch would be slow
        gpus.check(self.device_index)

    def launch(
        self, duration: int, site: CallSite, run: Callable[[], object] | None = None
    ) -> None:
        gpus = self._gpus
        self.queue.add(Launch(gpus.rank.now, duration, site, run, gpus.memory_in_use(self._index)))

    def finish_launch(self) -> None:
        if self._gpus.connections.blocks_host:
            self.synchronize()

    def _note_work(self, start: int, end: int, launch: Launch) -> None:
        self._ends.append(end)
        self._gpus.note_kernel(self._index, start, launch.memory)
        if (work := self._unreported) is not None and work[1] == start:
            work[1:3] = end, work[2] + 1
            return
        self._report_work()
        self._unreported = [start, end, 1, launch.site]
        self._gpus.rank.due_reports[self._report_work] = None

    def _report_work(self) -> None:
        work, self._unreported = self._unreported, None
        if work is not None:
            self._gpus.rank.record(GpuWork(self.device_index, self.name.text, *work))

    def mark(self) -> Point:
        return self.queue.mark(self._gpus.rank.now)

    def wait_for_values(self) -> None:
        """For code that reads memory in the GPU's place. It orders nothing."""
        if self.queue.backlog:
            wait_for_values(self.mark())

    def follow(self, ops: Sequence[StreamOp]) -> None:
        """Of each backend's stream, only the latest call or batch needs to be kept."""
        known = _unfinished([*self.pending, *ops])
        latest = {id(op.stream): op for op in sorted(known, key=lambda op: op.id)}
        self.pending[:] = [op for op in known if op.after is latest[id(op.stream)].after]
        for op in ops:
            op.is_awaited_at_exit = True

    # The rest is torch's interface.

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    @property
    def native_handle(self) -> int:
        return self.cuda_stream

    @property
    def _as_parameter_(self) -> object:
        self._gpus.rank.refuse("handing a CUDA stream to native code")

    def __cuda_stream__(self) -> tuple[int, int]:
        self._gpus.rank.refuse("handing a CUDA stream to another library")

    def query(self) -> bool:
        return _query(self._gpus, self.mark())

    def synchronize(self) -> None:
        _synchronize(self._gpus, self.mark(), self.device_index)

    def wait_event(self, event: Event) -> None:
        if event.point is not None:
            self.queue.wait(event.point)
            self.follow(event.pending)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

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


class Event:
    def __init__(self, gpus: StreamOwner, enable_timing: bool = False) -> None:
        self._gpus, self._is_timed = gpus, enable_timing
        self.device: torch.device | None = None
        self.point: Point | None = None
        self.pending: list[StreamOp] = []  # the operations that come before it

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self._gpus.current_stream()
        if self.device is not None and self.device != stream.device:
            raise RuntimeError(
                f"Event device {self.device.index} does not match recording stream's device "
                f"{stream.device_index}."
            )
        self.device, self.point = stream.device, stream.mark()
        self.pending = _unfinished(stream.pending)

    def record_end_of(self, ops: Sequence[StreamOp], device: torch.device) -> None:
        """Takes the operations of one call or batch."""
        self.device, self.point, self.pending = device, ops[-1].end, _unfinished(ops)
        if len(ops) > 1:
            together = Queue(self._gpus.host, lambda *work: None)
            for op in ops:
                together.wait(op.end)
            self.point = together.mark(0)

    def query(self) -> bool:
        return self.point is None or _query(self._gpus, self.point)

    def synchronize(self) -> None:
        if self.point is not None and self.device is not None:
            _synchronize(self._gpus, self.point, self.device.index)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._gpus.current_stream()).wait_event(self)

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.point is None or end_event.point is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        rank, start, end = self._gpus.rank, self.point.time, end_event.point.time
        # The host takes no time here. A real one would often be late enough not to get this error.
        if start is None or end is None:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        elapsed = end - start
        if rank.job.instrumentation:
            elapsed = rank.part(ClockRecorder).read_clock(elapsed)
        # Never zero, since programs divide by it.
        return (elapsed or MICROSECOND) / MILLISECOND

    @property
    def cuda_event(self) -> int:
        """As in torch, an event gets its handle when it is first recorded."""
        return 0 if self.device is None else id(self)

    event_id = cuda_event

    @property
    def _as_parameter_(self) -> object:
        self._gpus.rank.refuse("handing a CUDA event to native code")

    def ipc_handle(self) -> bytes:
        self._gpus.rank.refuse("sharing a CUDA event between processes")

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {'uninitialized' if self.device is None else self.device}>"
