"""A rank's virtual GPUs."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from emulator.cuda.allocations import DeviceMemory
from emulator.cuda.generators import Generator
from emulator.cuda.streams import Stream
from emulator.runtime.current_rank import current
from emulator.runtime.rank import Rank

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
        self.streams: dict[int, Stream] = {}  # the current stream of each device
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
        self.is_capturing = False
        self.has_tensors = False
        # Set while a collective is pending on a stream, and called before every torch function.
        self.on_torch_function: Callable[[str, Any, Any], None] | None = None
        self._visible: list[int] | None = None
        self._memories: dict[int, DeviceMemory] = {}
        self._generators: dict[int, Generator] = {}
        self.seed = rank.job.seed_for("cuda", rank.index)  # of the generators yet to be made
        self._streams: dict[int, list[Stream]] = {}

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

    def memory(self, index: int) -> DeviceMemory:
        if (memory := self._memories.get(index)) is None:
            memory = self._memories[index] = DeviceMemory(self.index(index))
            self.has_tensors = True
        return memory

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
            self._streams[index] = [Stream(self, index, 0)]
        return self._streams[index]

    def default_stream(self, device: Any = None) -> Stream:
        return self._streams_of(self.index(device))[0]

    def current_stream(self, device: Any = None) -> Stream:
        index = self.index(device)
        return self.thread.streams.get(index) or self._streams_of(index)[0]

    def set_stream(self, stream: Stream) -> None:
        self.thread.device = stream.device_index
        self.thread.streams[stream.device_index] = stream

    def new_stream(self, device: Any = None, priority: int = 0) -> Stream:
        index = self.index(device)
        streams = self._streams_of(index)
        streams.append(Stream(self, index, len(streams), priority))
        return streams[-1]

    def synchronize(self, device: Any = None) -> None:
        for stream in list(self._streams_of(self.index(device))):
            stream.synchronize()

    def forbid_in_capture(self) -> None:
        """Raises during a graph capture, in which the host must not wait for the device."""
        if self.is_capturing:
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing"
            )

    def close(self) -> None:
        for memory in self._memories.values():
            memory.index = None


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
