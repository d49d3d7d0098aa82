"""CUDA graphs: a list of the operators that were dispatched, to run again on the same memory.

At capture the arithmetic does run, since the program needs its results' shapes. What it wrote is
undone when the capture ends. Collectives are only noted.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from emulator.cuda.devices import Gpus
from emulator.cuda.streams import Stream
from emulator.cuda.tensors.calls import Args, Kwargs, generator_for
from emulator.cuda.tensors.placement import (
    PLAIN,
    Tensor,
    claim,
    first_tag,
    storages_of,
    tensors_among,
    unobserved,
)
from emulator.runtime import memory

Step = Callable[[], object]

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_NEEDS_THE_HOST = frozenset(
    {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
)


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    size = storage.nbytes()
    return memory.at_address(storage.data_ptr(), size) if size else memoryview(bytearray())


class _Collective(dist.Work):
    """The Work that a captured call returns. A replay waits where the program waited for it."""

    def __init__(self, steps: list[Step], index: int, operator: Any, args: Args) -> None:
        super().__init__()
        self._steps, self._index, self._operator, self._args = steps, index, operator, args
        self._work: Any = None

    def issue(self, gpus: Gpus) -> None:
        with gpus.working_on(self._index):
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


class _Recorder(TorchDispatchMode):
    def __init__(self, gpus: Gpus) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpus = gpus
        self.steps: list[Step] = []
        self.collectives: list[_Collective] = []
        # What each storage held before the capture: nothing, for one that the capture made.
        self._before: dict[int, tuple[torch.UntypedStorage, bytes]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, thread = kwargs or {}, self._gpus.thread
        inputs = tensors_among((*args, *kwargs.values()))
        if any(type(tensor) not in PLAIN and _has_own_dispatch(tensor) for tensor in inputs):
            return NotImplemented  # a wrapper comes back here with its parts
        places = thread.working_on, first_tag(inputs), thread.differentiating_on
        index = next((place for place in places if place is not None), None)
        with unobserved():
            if index is None or func.is_view or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            if func.namespace == "c10d":
                return self._note_collective(index, func, args)
            if "c10d" in func.namespace and func.has_kernel_for_dispatch_key(_COMPOSITE):
                with self:  # a functional collective, which is made of the others
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if func._opname in _NEEDS_THE_HOST:
                self._gpus.forbid_in_capture()
            return self._note_arithmetic(index, func, args, kwargs, inputs)

    def _note_collective(self, index: int, func: Any, args: Args) -> object:
        call = _Collective(self.steps, index, func, _frozen(args))
        self.collectives.append(call)
        self.steps.append(functools.partial(call.issue, self._gpus))
        return (None, call.boxed(), (args[0], call.boxed()))[len(func._schema.returns)]

    def _note_arithmetic(
        self, index: int, func: Any, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> object:
        # Every input, since not all that write to one say so: batch norm's statistics, for one.
        for storage in (storage for tensor in inputs for storage in storages_of(tensor)):
            if id(storage) not in self._before:
                self._before[id(storage)] = storage, _bytes_of(storage).tobytes()
        result = func(*args, **kwargs)
        made: dict[int, Tensor] = {}
        for position, output in enumerate(tensors_among([result])):
            for storage in storages_of(output):
                if id(storage) not in self._before:
                    self._before[id(storage)] = storage, b""
                    made[position] = output.detach()
        if func._opname != "_to_copy":  # which may be leaving the GPU
            claim(self._gpus, made.values(), index)
        if "empty" not in func._opname:
            again = self._gpus, index, func, _frozen(args), _frozen(kwargs), made
            self.steps.append(functools.partial(_run_again, *again))
        return result

    def undo(self) -> None:
        for storage, before in self._before.values():
            now = _bytes_of(storage)
            if now != (wanted := before[: len(now)].ljust(len(now), b"\0")):
                now[:] = wanted
        self._before.clear()


def _has_own_dispatch(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def _frozen(values: Any) -> Any:
    """The same memory, whatever becomes of the program's tensors."""
    return tree_map_only(Tensor, Tensor.detach, values)


def _run_again(
    gpus: Gpus, index: int, func: Any, args: Args, kwargs: Kwargs, made: dict[int, Tensor]
) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(unobserved())
        # A kernel knows nothing of autograd or autocast, and counts no versions.
        stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
        stack.enter_context(torch._C._DisableAutocast())
        if torch.Tag.nondeterministic_seeded in func.tags:
            stack.enter_context(generator_for(gpus, index, {}).drawing())
        outputs = tensors_among([func(*args, **kwargs)])
        for position, kept in made.items():
            kept.copy_(outputs[position])


class Graph:
    def __init__(self, gpus: Gpus, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._gpus = gpus
        self._recording = contextlib.ExitStack()
        self._capturing: _Recorder | None = None
        self._captured: _Recorder | None = None

    def capture_begin(self, pool: object = None, *args: object, **kwargs: object) -> None:
        gpus = self._gpus
        if self._captured is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if gpus.current_stream() is gpus.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        gpus.synchronize()  # a result that arrived during the capture would be undone with it
        gpus.is_capturing = True
        self._capturing = self._recording.enter_context(_Recorder(gpus))

    def capture_end(self) -> None:
        recorder, self._capturing = self._capturing, None
        if recorder is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a capture under way.")
        self._gpus.is_capturing = False
        self._recording.close()
        recorder.undo()
        recorder.steps = [*recorder.steps, *(call.finish for call in recorder.collectives)]
        self._captured = recorder

    def replay(self) -> None:
        if self._captured is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        for step in self._captured.steps:
            step()

    def reset(self) -> None:
        self._captured = None

    def pool(self) -> tuple[int, int]:
        return 0, 1

    def instantiate(self) -> None:
        """There is nothing to compile."""

    def register_generator_state(self, generator: object) -> None:
        """Each replay draws new numbers as it is."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("raw_cuda_graph", "debug_dump", "enable_debug", "get_graph_data")):
            self._gpus.rank.refuse(f"CUDAGraph.{name}")
        raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")


class Capture:
    """`torch.cuda.graph`, whose own keeps one stream for the whole process."""

    def __init__(
        self,
        gpus: Gpus,
        cuda_graph: Graph,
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
            self._leave = stack.pop_all()

    def __exit__(self, *error: object) -> None:
        self._leave.close()
