"""What each thread of a rank knows of its GPUs, and of the torch function that it is in."""

from __future__ import annotations

import threading
from typing import Any

import torch

from emulator.cuda.backward_streams import BackwardStreams, StreamHistory, Streams
from emulator.cuda.generators import Generator


class ThreadState(threading.local):
    """As in CUDA, a new thread starts on device 0 and its default stream."""

    def __init__(self) -> None:
        self.device = 0
        self.is_in_a_backend = False
        self.hides_gpus = False  # while set, `torch.cuda.is_available` returns False
        self.streams: Streams = {}
        self.history = StreamHistory()
        self.backward: BackwardStreams | None = None  # in a pass that spans several streams
        self.outer_node: object = None  # that started the running backward pass, if that is nested
        self.generator: Generator | None = None  # of the running function; C++ drops its class
        self.capture: Any = None  # of a CUDA graph, while that is under way
        self.has_queue_mode = False
        self.destination: int | None = None  # the GPU, or HOST, that the running function names
        self.follows_numbers = False  # the running function's result keeps a tensor's grade
        self.reads_directly = False  # C++ is about to read GPU tensors as CPU memory
        # A tensor that C++ creates has no tag. It belongs to the device of the running operation,
        # or else to the device of the running backward pass.
        self.op_device: int | None = None
        self.backward_device: int | None = None
        self.cpu_inputs: list[torch.Tensor] = []  # of the running operation
