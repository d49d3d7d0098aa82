"""The streams of a rank's GPUs: which there are, which are current, and waiting for them all."""

from __future__ import annotations

import abc
import functools
import itertools
import weakref
from collections import Counter
from typing import Any

import torch

from emulator.cuda.backward_streams import Streams
from emulator.cuda.queues import HostClock
from emulator.cuda.streams import Connections, Stream, wait_for_values
from emulator.cuda.thread_state import ThreadState
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import StreamName
from emulator.model.trace.waits import WHOLE_GPU
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank

CALLBACK_STREAM = StreamName("the stream of a future's callback")
_DEFAULT_STREAM = StreamName("the default stream")
_BACKENDS_STREAM = StreamName("a backend's stream")
_STREAMS_IN_A_POOL = 32
_STICKY_ERROR = (
    "CUDA error: {}\nCUDA kernel errors might be asynchronously reported at some other API call, "
    "so the stacktrace below might be incorrect.\nFor debugging consider passing "
    "CUDA_LAUNCH_BLOCKING=1\n"
)


class StreamsOfGpus(abc.ABC):
    def __init__(self, rank: Rank) -> None:
        self.rank, self.thread, self.host = rank, ThreadState(), HostClock()
        self.errors: dict[int, str] = {}  # by device, the words that follow "CUDA error: "
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._graph_pools = itertools.count(1)
        self._streams: dict[int, list[Stream]] = {}
        self._pools: dict[tuple[int, object], list[Stream]] = {}  # by GPU and purpose
        self._taken: Counter[tuple[int, object]] = Counter()

    @abc.abstractmethod
    def index(self, device: Any = None) -> int: ...

    @abc.abstractmethod
    def memory_in_use(self, index: int) -> int: ...

    @abc.abstractmethod
    def note_kernel(self, index: int, start: int, used: int) -> None: ...

    def check(self, index: int) -> None:
        """Raises the GPU's error, if it has one. As in CUDA, nothing clears it."""
        if index in self.errors:
            raise torch.AcceleratorError(_STICKY_ERROR.format(self.errors[index]))

    def fail_an_assert(self, index: int, kernel: str, site: CallSite, why: str) -> None:
        where = f" at {site.frames[0].file}:{site.frames[0].line}" if site.frames else ""
        text = f"device-side assert triggered\nIt was in {kernel}{where}: {why}"
        self.errors.setdefault(index, text)

    @functools.cached_property
    def connections(self) -> Connections:
        return Connections()

    @property
    def is_capturing(self) -> bool:
        return self.thread.capture is not None

    def new_graph_pool(self) -> tuple[int, int]:
        return 0, next(self._graph_pools)

    def _streams_of(self, index: int) -> list[Stream]:
        if index not in self._streams:
            self._streams[index] = [Stream(self, index, 0, _DEFAULT_STREAM)]
        return self._streams[index]

    def default_stream(self, device: Any = None) -> Stream:
        return self._streams_of(self.index(device))[0]

    def stream_numbered(self, number: int, device: Any = None) -> Stream:
        """A stream's number on its GPU is both its id and its handle."""
        streams = self._streams_of(self.index(device))
        if not 0 <= number < len(streams):
            self.rank.refuse("a CUDA stream that was made outside torch")
        return streams[number]

    def current_stream(self, device: Any = None) -> Stream:
        thread = self.thread
        if thread.backward is not None and (streams := thread.backward.next_streams()) is not None:
            self.switch_streams(streams)
        if type(device) is not int or device not in self._streams:
            device = self.index(device)
        return thread.streams.get(device) or self._streams_of(device)[0]

    def set_stream(self, stream: Stream) -> None:
        thread, index = self.thread, stream.device_index
        others = {gpu: each for gpu, each in thread.streams.items() if gpu != index}
        thread.device = index
        thread.streams = others | {index: stream} if stream.cuda_stream else others
        thread.history.note(thread.streams)

    def switch_streams(self, streams: Streams) -> None:
        """Makes these the current streams, each ordered after the one that it replaces."""
        thread = self.thread
        for index in sorted(streams.keys() | thread.streams.keys()):
            default = self._streams_of(index)[0]
            old, new = thread.streams.get(index, default), streams.get(index, default)
            if old is not new:
                new.wait_stream(old)
        thread.streams = streams
        thread.history.note(streams)

    def new_stream(
        self, device: Any = None, name: StreamName = _BACKENDS_STREAM, priority: int = 0
    ) -> Stream:
        index = self.index(device)
        streams = self._streams_of(index)
        streams.append(Stream(self, index, len(streams), name, priority))
        return streams[-1]

    def stream_from_pool(
        self, device: Any = None, priority: int = 0, name: StreamName | None = None
    ) -> Stream:
        """As in torch, a pool hands out the same 32 streams in turn."""
        lowest, highest = Stream.priority_range()
        priority = max(min(priority, lowest), highest)
        key = self.index(device), (priority, name)
        pool, taken = self._pools.setdefault(key, []), self._taken[key]
        self._taken[key] += 1
        if taken < _STREAMS_IN_A_POOL:
            number = sum(len(each) for (gpu, _), each in self._pools.items() if gpu == key[0]) + 1
            named = name or StreamName(f"stream {number}", capture_site())
            pool.append(self.new_stream(device, named, priority))
        return pool[taken % _STREAMS_IN_A_POOL]

    def synchronize(self, device: Any = None) -> None:
        streams = list(self._streams_of(self.index(device)))
        for stream in (each for each in streams if each.name is not _BACKENDS_STREAM):
            stream.synchronize()
        for stream in (each for each in streams if each.name is _BACKENDS_STREAM):
            if stream.queue.backlog:
                wait_for_values(stream.mark(), capture_site()._replace(api=WHOLE_GPU))
            stream.synchronize()

    def wait_for_values(self) -> None:
        """Blocks until no kernel is deferred, for code that is about to bypass the streams."""
        for index, streams in list(self._streams.items()):
            busy = [it for it in streams if it.queue.kernels_in_backlog]
            for stream in (self.current_stream(index), *busy):
                if stream.name is not _BACKENDS_STREAM:
                    stream.wait_for_values()

    def forbid_in_capture(self) -> None:
        """Raises during a graph capture, in which the host must not wait for the device."""
        if self.is_capturing:
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing"
            )

    def drop_backlogs(self) -> None:
        """The rank has ended. Tensors that outlive it get their memory back."""
        for stream in (stream for each in self._streams.values() for stream in each):
            stream.queue.backlog.clear()
