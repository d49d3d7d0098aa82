"""A rank's virtual GPUs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from emulator.cuda.allocations import DeviceMemory
from emulator.cuda.backward_streams import BackwardStreams, StreamHistory, Streams
from emulator.cuda.generators import Generator
from emulator.cuda.queues import HostClock
from emulator.cuda.streams import Connections, Stream, wait_for_values
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import StreamName
from emulator.model.trace.waits import WHOLE_GPU
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current
from emulator.runtime.rank import Rank

HOST = -1  # in place of a GPU's index
CALLBACK_STREAM = StreamName("the stream of a future's callback")
_STREAMS_IN_A_POOL = 32
_DEFAULT_STREAM, _BACKENDS_STREAM = (
    StreamName("the default stream"),
    StreamName("a backend's stream"),
)
_BAD_ORDINAL = (
    "CUDA error: invalid device ordinal\nGPU device may be out of range, do you have enough GPUs?"
)
_BAD_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
    "you must use the 'spawn' start method"
)


class _ThreadState(threading.local):
    """As in CUDA, a new thread starts on device 0 and its default stream."""

    def __init__(self) -> None:
        self.device = 0
        self.hides_gpus = False  # while set, `torch.cuda.is_available` returns False
        self.streams: Streams = {}
        self.history = StreamHistory()
        self.backward: BackwardStreams | None = None  # in a pass that spans several streams
        self.outer_node: object = None  # that started the running backward pass, if that is nested
        self.generator: Generator | None = None  # of the running function; C++ drops its class
        self.has_queue_mode = False
        self.destination: int | None = None  # the GPU, or HOST, that the running function names
        self.reads_directly = False  # C++ is about to read GPU tensors as CPU memory
        # A tensor that C++ creates has no tag. It belongs to the device of the running operation,
        # or else to the device of the running backward pass.
        self.op_device: int | None = None
        self.backward_device: int | None = None
        self.cpu_inputs: list[torch.Tensor] = []  # of the running operation


class Gpus:
    """One rank's CUDA state: its visible devices, and their memory, generators and streams."""

    is_bad_fork = False  # the rank was forked from a parent that had initialized CUDA

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.thread = _ThreadState()
        self.mode: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self.queue_mode: Any = None  # the dispatch mode, which a scenario's steps do without
        self.has_tensors = self.has_copied_pinned_memory = False
        self.host = HostClock()
        self.races: Counter[object] = Counter()
        self.errors: dict[int, str] = {}
        self.capture: Any = None  # of a CUDA graph, while that is under way
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._visible: list[int] | None = None
        self._memories: dict[int, DeviceMemory] = {}
        self._freed: dict[int, int] = {}
        self._generators: dict[int, Generator] = {}
        self.seed = rank.job.seed_for("cuda", rank.index)  # of the generators yet to be made
        self._streams: dict[int, list[Stream]] = {}
        self._pools: dict[tuple[int, object], list[Stream]] = {}  # by GPU and purpose
        self._taken: Counter[tuple[int, object]] = Counter()

    def check(self, index: int) -> None:
        if index in self.errors:
            raise torch.AcceleratorError(self.errors[index])

    def fail_an_assert(self, index: int, kernel: str, site: CallSite, why: str) -> None:
        where = f" at {site.frames[0].file}:{site.frames[0].line}" if site.frames else ""
        text = f"CUDA error: device-side assert triggered\nIt was in {kernel}{where}: {why}"
        self.errors.setdefault(index, text)

    @functools.cached_property
    def connections(self) -> Connections:
        return Connections()

    @property
    def is_capturing(self) -> bool:
        return self.capture is not None

    @property
    def has_queues(self) -> bool:
        """Whether operators on GPU tensors go on streams. Otherwise they run as the CPU's do."""
        return self.queue_mode is not None

    def queue_operators(self) -> None:
        """Turns the dispatch mode on for this thread. Until its first use, a GPU costs nothing."""
        if not self.thread.has_queue_mode and self.queue_mode is not None:
            self.thread.has_queue_mode = True
            self.queue_mode.turn_on()

    @property
    def is_initialized(self) -> bool:
        return self._visible is not None

    def initialize(self) -> list[int]:
        """Returns the visible GPUs. As in CUDA, CUDA_VISIBLE_DEVICES is read only once."""
        if self.is_bad_fork:
            raise RuntimeError(_BAD_FORK)
        if self._visible is None:
            if not (visible := self._read_visible_devices()):
                raise RuntimeError("No CUDA GPUs are available")
            self._visible = visible
        elif self.rank.is_in_a_fork:
            raise RuntimeError(_BAD_FORK)
        return self._visible

    def _read_visible_devices(self) -> list[int]:
        present = range(self.rank.job.gpus)
        if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return list(present)
        # As in CUDA, the list ends at its first invalid entry, and a duplicate hides every GPU.
        words = itertools.takewhile(str.isdecimal, map(str.strip, named.split(",")))
        visible = list(itertools.takewhile(present.__contains__, map(int, words)))
        return visible if len(set(visible)) == len(visible) else []

    @property
    def count(self) -> int:
        return len(self._visible or self._read_visible_devices())

    def physical(self, index: int) -> int:
        """Returns the GPU's number on its node, whatever CUDA_VISIBLE_DEVICES calls it."""
        return self.initialize()[self.index(index)]

    def index(self, device: Any = None) -> int:
        """Returns the validated index of a GPU, given in any form that torch accepts."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        index = getattr(device, "idx", device)  # of torch.cuda.device
        count = len(self.initialize())
        if index is None or index < 0:
            return self.thread.device
        if index >= count:
            raise torch.AcceleratorError(_BAD_ORDINAL)
        return int(index)

    @property
    def current_device(self) -> int:
        return self.thread.device

    @current_device.setter
    def current_device(self, index: int) -> None:
        self.thread.device = self.index(index)

    @contextlib.contextmanager
    def using_device(self, index: int | None) -> Iterator[None]:
        """Tensors that C++ creates within this block belong to the given device."""
        before, self.thread.op_device = self.thread.op_device, index
        try:
            yield
        finally:
            self.thread.op_device = before

    @contextlib.contextmanager
    def sending_to(self, destination: int | None) -> Iterator[None]:
        """Copies and new tensors within this block go to this GPU, or with None to the host."""
        thread = self.thread
        before, thread.destination = (
            thread.destination,
            HOST if destination is None else destination,
        )
        try:
            yield
        finally:
            thread.destination = before

    def memory(self, index: int) -> DeviceMemory:
        if (memory := self._memories.get(index)) is None:
            memory = self._memories[index] = DeviceMemory(self.index(index))
            self.has_tensors = True
        return memory

    def with_cached_memory(self) -> list[int]:
        """Returns the GPUs on which something has been freed since the last call."""
        freed = {index: it.total_allocated - it.used for index, it in self._memories.items()}
        before, self._freed = self._freed, freed
        return [index for index in freed if freed[index] != before.get(index, 0)]

    def generator(self, index: int) -> Generator:
        if index not in self._generators:
            self._generators[index] = Generator(index).manual_seed(self.seed)
        return self._generators[index]

    def seed_all(self, seed: int) -> None:
        self.seed = seed
        for generator in self._generators.values():
            generator.manual_seed(seed)

    def _streams_of(self, index: int) -> list[Stream]:
        if index not in self._streams:
            self._streams[index] = [Stream(self, index, 0, _DEFAULT_STREAM)]
        return self._streams[index]

    def default_stream(self, device: Any = None) -> Stream:
        return self._streams_of(self.index(device))[0]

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
        thread.device, thread.streams = (
            index,
            others | {index: stream} if stream.cuda_stream else others,
        )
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

    def stop_queueing(self) -> None:
        if self.thread.has_queue_mode:
            self.thread.has_queue_mode = False
            self.queue_mode.turn_off()

    def close(self) -> None:
        for memory in self._memories.values():
            memory.index = None
        self.stop_queueing()
        for stream in (stream for each in self._streams.values() for stream in each):
            stream.queue.backlog.clear()  # which gives the tensors their memory back


# The GPUs of each rank that is running in this process. The key None is for code outside any rank.
ATTACHED: dict[Rank | None, Gpus] = {}


def current_gpus() -> Gpus | None:
    return ATTACHED.get(current()) if ATTACHED else None


def call_in_gpu_mode(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call with the rank's torch function mode on the stack."""
    gpus, levels = current_gpus(), range(torch._C._len_torch_function_stack())
    if gpus is None or any(torch._C._get_function_stack_at(level) is gpus.mode for level in levels):
        return call(*args, **kwargs)
    with gpus.mode:
        return call(*args, **kwargs)
