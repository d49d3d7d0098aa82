"""A rank's virtual GPUs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from emulator.cuda.allocations import DeviceMemory
from emulator.cuda.generators import Generator
from emulator.cuda.pinned import PinnedMemory
from emulator.cuda.stream_table import StreamsOfGpus
from emulator.model.gpu_memory import GpuMemoryUse, MemoryHistory
from emulator.model.trace.rank_events import StepEnded
from emulator.runtime.current_rank import current
from emulator.runtime.function_modes import all_modes
from emulator.runtime.rank import Rank

HOST = -1  # in place of a GPU's index
_BAD_ORDINAL = (
    "CUDA error: invalid device ordinal\nGPU device may be out of range, do you have enough GPUs?"
)
_BAD_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
    "you must use the 'spawn' start method"
)


class Gpus(StreamsOfGpus):
    """One rank's CUDA state: its visible devices, and their memory, generators and streams."""

    is_initialized = False  # as `torch.cuda` sees it
    is_bad_fork = False  # the rank was forked from a parent that had initialized CUDA

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.mode: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self.queue_mode: Any = None  # the dispatch mode, which a scenario's steps do without
        self.has_data = not rank.job.skips_large_tensors
        self.has_tensors = not self.has_data  # the modes must then see those of the host too
        self.has_copied_pinned_memory = False
        self.races: Counter[object] = Counter()
        self.pinned = PinnedMemory()
        self.settings: dict[str, object] = {}  # that a program may read back
        self.lazy_calls: list[Callable[[], object]] = []  # to make once CUDA is initialized
        self._visible: list[int] | None = None
        self._memories: dict[int, DeviceMemory] = {}
        self._records = 0
        self._freed: dict[int, int] = {}
        self._claimed: set[int] = set()
        self._last_claimed: int | None = None
        self._generators: dict[int, Generator] = {}
        self.seed = rank.job.seed_for("cuda", rank.index)  # of the generators yet to be made

    @property
    def has_queues(self) -> bool:
        """Whether operators on GPU tensors go on streams. Otherwise they run as the CPU's do."""
        return self.queue_mode is not None

    def queue_operators(self) -> None:
        """Turns the dispatch mode on for this thread. Until its first use, a GPU costs nothing."""
        if not self.thread.has_queue_mode and self.queue_mode is not None:
            self.thread.has_queue_mode = True
            self.queue_mode.turn_on()

    def initialize(self) -> list[int]:
        """Returns the visible GPUs. As in CUDA, CUDA_VISIBLE_DEVICES is read only once."""
        if self.is_in_a_bad_fork:
            raise RuntimeError(_BAD_FORK)
        if self._visible is None:
            if not (visible := self._read_visible_devices()):
                raise RuntimeError("No CUDA GPUs are available")
            self._visible = visible
        if not (self.is_initialized or self.thread.is_in_a_backend):
            self.is_initialized = True
            while self.lazy_calls:
                self.lazy_calls.pop(0)()
        return self._visible

    @property
    def is_in_a_bad_fork(self) -> bool:
        return self.is_bad_fork or (self._visible is not None and self.rank.is_in_a_fork)

    @contextlib.contextmanager
    def in_a_backend(self) -> Iterator[None]:
        """C++ starts the driver without `torch.cuda` knowing, so a mesh still picks a device."""
        before, self.thread.is_in_a_backend = self.thread.is_in_a_backend, True
        try:
            yield
        finally:
            self.thread.is_in_a_backend = before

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
        with self.in_a_backend():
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
        before = thread.destination
        thread.destination = HOST if destination is None else destination
        try:
            yield
        finally:
            thread.destination = before

    @contextlib.contextmanager
    def reading_directly(self) -> Iterator[None]:
        """Within this block nothing is deferred, since C++ reads GPU tensors as CPU memory."""
        before, self.thread.reads_directly = self.thread.reads_directly, True
        try:
            yield
        finally:
            self.thread.reads_directly = before

    def memory(self, index: int) -> DeviceMemory:
        if (memory := self._memories.get(index)) is None:
            memory = DeviceMemory(
                self.index(index),
                self.rank.job.gpu.memory,
                self.report_soon,
                self.wait_for_values,
                functools.partial(self._stream_number, index),
            )
            self._memories[index], self.has_tensors = memory, True
        return memory

    def _stream_number(self, index: int) -> int:
        stream = self.thread.streams.get(index)
        return 0 if stream is None else int(stream.cuda_stream)

    @property
    def has_tensors_on_several(self) -> bool:
        return len(self._memories) > 1

    def with_cached_memory(self) -> list[int]:
        """Returns the GPUs on which something has been freed since the last call."""
        freed = {index: it.total_allocated - it.used for index, it in self._memories.items()}
        before, self._freed = self._freed, freed
        return [index for index in freed if freed[index] != before.get(index, 0)]

    def claim(self, index: int) -> None:
        """Notes that the program means this GPU to be one of the rank's own."""
        self._last_claimed = index
        if index not in self._claimed:
            self._claimed.add(index)
            self.report_soon()

    def has_used(self, index: int) -> bool:
        return index in self._claimed or index in self._memories

    def report_soon(self) -> None:
        self.rank.due_reports[self._report_memory] = None

    def _report_memory(self) -> None:
        rank, visible = self.rank, self._visible or []
        for index in sorted(self._claimed.union(self._memories)):
            use = GpuMemoryUse(
                rank.job.node_of(rank.index), visible[index], 0, index in self._claimed, ()
            )
            if memory := self._memories.get(index):
                parameters, gradients, state = memory.by_kind_at_highest
                use = use._replace(
                    peak=memory.highest,
                    frames=memory.first_filled,
                    capacity=memory.capacity,
                    reserved=max(memory.highest_reserved, memory.highest),
                    kinds=(parameters, gradients, state),
                )
            rank.record(use)

    def take_new_peak(self) -> bool:
        """Returns whether a GPU has reached a new peak since the last call."""
        before, self._records = self._records, sum(it.records for it in self._memories.values())
        return self._records > before

    def memory_in_use(self, index: int) -> int:
        return self._memories[index].used if index in self._memories else 0

    def note_kernel(self, index: int, start: int, used: int) -> None:
        if (memory := self._memories.get(index)) and memory.history.add(start, used):
            self.rank.due_reports[self._report_history] = None

    def _report_history(self) -> None:
        for index, memory in self._memories.items():
            gpu, history = (self._visible or [])[index], memory.history
            self.rank.record(MemoryHistory(gpu, history.start, history.interval, (*history.highs,)))

    def report_end_of(self, step: int) -> None:
        """The step ends when the current stream has done what has been launched so far."""
        if not self._memories or self.is_capturing:
            self.rank.record(StepEnded(step, self.rank.now))
            return
        index = (
            self.current_device if self.current_device in self._memories else min(self._memories)
        )
        self.current_stream(index).queue.when_reached(
            self.rank.now, functools.partial(self._report_step, step)
        )

    def _report_step(self, step: int, time: int) -> None:
        self.rank.record(StepEnded(step, time))

    def fail(self, message: str) -> bool:
        """Gives the GPU that the rank works on an error. Returns False if it has used none."""
        used = sorted(self._memories, key=lambda index: -self._memories[index].highest)
        index = next(iter(used), None) if self._last_claimed is None else self._last_claimed
        if index is not None:
            self.errors.setdefault(index, message)
        return index is not None

    def generator(self, index: int) -> Generator:
        if index not in self._generators:
            self._generators[index] = Generator(index).manual_seed(self.seed)
        return self._generators[index]

    def seed_all(self, seed: int) -> None:
        self.seed = seed
        for generator in self._generators.values():
            generator.manual_seed(seed)

    def stop_queueing(self) -> None:
        if self.thread.has_queue_mode:
            self.thread.has_queue_mode = False
            self.queue_mode.turn_off()

    def close(self) -> None:
        for memory in self._memories.values():
            memory.close()
        self.stop_queueing()
        self.drop_backlogs()


# The GPUs of each rank that is running in this process. The key None is for code outside any rank.
ATTACHED: dict[Rank | None, Gpus] = {}


def current_gpus() -> Gpus | None:
    return ATTACHED.get(current()) if ATTACHED else None


def call_in_gpu_mode(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call with the rank's torch function mode on the stack."""
    if (gpus := current_gpus()) is None or any(mode is gpus.mode for mode in all_modes()):
        return call(*args, **kwargs)
    with gpus.mode:
        return call(*args, **kwargs)
