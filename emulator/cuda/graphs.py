"""CUDA graphs: a list of the operators that were dispatched, to run again on the same memory.

Arithmetic does run during a capture, because the program needs the shapes of its results. Its
writes are undone when the capture ends. Collectives are only recorded.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from emulator.cuda.devices import Gpus
from emulator.cuda.streams import Stream
from emulator.cuda.tensors.calls import Args, Kwargs, generator_for
from emulator.cuda.tensors.placement import (
    PLAIN_TYPES,
    first_tag,
    no_torch_function,
    storages_of,
    tag_untagged,
    tensors_among,
)
from emulator.runtime import memory

_ReplayStep = Callable[[], object]

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_SYNCHRONIZING_OPS = frozenset(
    {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
)


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    size = storage.nbytes()
    return memory.at_address(storage.data_ptr(), size) if size else memoryview(bytearray())


class _CapturedCollective(dist.Work):
    """The Work that a captured call returns. A replay waits where the program waited for it."""

    def __init__(self, steps: list[_ReplayStep], index: int, operator: Any, args: Args) -> None:
        super().__init__()
        self._steps, self._index, self._operator, self._args = steps, index, operator, args
        self._work: Any = None

    def issue(self, gpus: Gpus) -> None:
        with gpus.using_device(self._index):
            result = self._operator(*self._args)
        boxed = result[-1] if isinstance(result, tuple) else result
        self._work = None if boxed is None else dist.Work.unbox(boxed)

    def finish(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._steps.append(self.finish)
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(tensors_among(self._args[:1]))
        return future


class _GraphRecorder(TorchDispatchMode):
    def __init__(self, gpus: Gpus) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpus = gpus
        self.steps: list[_ReplayStep] = []
        self.collectives: list[_CapturedCollective] = []
        # Each storage's bytes before the capture. They are empty if the capture created it.
        self._before: dict[int, tuple[torch.UntypedStorage, bytes]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, thread = kwargs or {}, self._gpus.thread
        inputs = tensors_among((*args, *kwargs.values()))
        if any(type(tensor) not in PLAIN_TYPES and _has_own_dispatch(tensor) for tensor in inputs):
            return NotImplemented  # a tensor subclass dispatches again, with its inner tensors
        devices = thread.op_device, first_tag(inputs), thread.backward_device
        index = next((device for device in devices if device is not None), None)
        with no_torch_function():
            if index is None or func.is_view or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            if func.namespace == "c10d":
                return self._record_collective(index, func, args)
            if "c10d" in func.namespace and func.has_kernel_for_dispatch_key(_COMPOSITE):
                with self:  # a functional collective decomposes into c10d operators
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if func._opname in _SYNCHRONIZING_OPS:
                self._gpus.forbid_in_capture()
            return self._record_arithmetic(index, func, args, kwargs, inputs)

    def _record_collective(self, index: int, func: Any, args: Args) -> object:
        call = _CapturedCollective(self.steps, index, func, _detached(args))
        self.collectives.append(call)
        self.steps.append(functools.partial(call.issue, self._gpus))
        return (None, call.boxed(), (args[0], call.boxed()))[len(func._schema.returns)]

    def _record_arithmetic(
        self, index: int, func: Any, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> object:
        # Save every input, because some operators, such as batch norm, write without declaring it.
        for storage in (storage for tensor in inputs for storage in storages_of(tensor)):
            if id(storage) not in self._before:
                self._before[id(storage)] = storage, _bytes_of(storage).tobytes()
        result = func(*args, **kwargs)
        created: dict[int, Tensor] = {}
        for position, output in enumerate(tensors_among([result])):
            for storage in storages_of(output):
                if id(storage) not in self._before:
                    self._before[id(storage)] = storage, b""
                    created[position] = output.detach()
        if func._opname != "_to_copy":  # a copy's result may be on the CPU
            tag_untagged(self._gpus, created.values(), index)
        if "empty" not in func._opname:
            recorded = self._gpus, index, func, _detached(args), _detached(kwargs), created
            self.steps.append(functools.partial(_replay_op, *recorded))
        return result

    def undo(self) -> None:
        for storage, before in self._before.values():
            current = _bytes_of(storage)
            if current != (wanted := before[: len(current)].ljust(len(current), b"\0")):
                current[:] = wanted
        self._before.clear()


def _has_own_dispatch(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def _detached(values: Any) -> Any:
    """Detaches each tensor, so that a replay uses the same memory even if `.data` is rebound."""
    return tree_map_only(Tensor, Tensor.detach, values)


def _replay_op(
    gpus: Gpus, index: int, func: Any, args: Args, kwargs: Kwargs, created: dict[int, Tensor]
) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(no_torch_function())
        # A replayed kernel bypasses autograd, autocast and version counters.
        stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
        stack.enter_context(torch._C._DisableAutocast())
        if torch.Tag.nondeterministic_seeded in func.tags:
            stack.enter_context(generator_for(gpus, index, {}).seeding_one_op())
        outputs = tensors_among([func(*args, **kwargs)])
        for position, kept in created.items():
            kept.copy_(outputs[position])


class CUDAGraph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, gpus: Gpus, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._gpus = gpus
        self._recording = contextlib.ExitStack()
        self._capturing: _GraphRecorder | None = None
        self._steps: list[_ReplayStep] | None = None

    def capture_begin(self, pool: object = None, *args: object, **kwargs: object) -> None:
        gpus = self._gpus
        if self._steps is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if gpus.current_stream() is gpus.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        gpus.synchronize()  # a result that arrived during the capture would be undone with it
        gpus.is_capturing = True
        self._capturing = self._recording.enter_context(_GraphRecorder(gpus))

    def capture_end(self) -> None:
        recorder, self._capturing = self._capturing, None
        if recorder is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a capture under way.")
        self._gpus.is_capturing = False
        self._recording.close()
        recorder.undo()
        self._steps = [*recorder.steps, *(call.finish for call in recorder.collectives)]

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        for step in self._steps:
            step()

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> tuple[int, int]:
        return 0, 1

    def instantiate(self) -> None:
        """There is nothing to compile."""

    def register_generator_state(self, generator: object) -> None:
        """Each replay draws new random numbers without this."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("raw_cuda_graph", "debug_dump", "enable_debug", "get_graph_data")):
            self._gpus.rank.refuse(f"CUDAGraph.{name}")
        raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")


class GraphCapture:
    """Stands in for `torch.cuda.graph`, which would share one stream among all ranks."""

    def __init__(
        self,
        gpus: Gpus,
        cuda_graph: CUDAGraph,
        pool: object = None,
        stream: Stream | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        self.cuda_graph = cuda_graph
        self.capture_stream = stream or gpus.new_stream()

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.capture_stream)
            self.cuda_graph.capture_begin()
            stack.callback(self.cuda_graph.capture_end)
            self._exit_stack = stack.pop_all()

    def __exit__(self, *error: object) -> None:
        self._exit_stack.close()
