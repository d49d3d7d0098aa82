"""CUDA graphs: a list of the launches that were captured, to make again on the same memory."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from emulator.cuda.devices import Gpus
from emulator.cuda.placement import tensors_among
from emulator.cuda.streams import Stream
from emulator.cuda.tensors.calls import Args
from emulator.runtime.call_sites import capture_site
from emulator.runtime.thread_tasks import wake
from emulator.runtime.threads.waits import Awaited, wait

_ReplayStep = Callable[[], object]
_Pool = tuple[int, int]
_RESET_FIRST = (
    "NCCL waits for such a graph, with no timeout. Call its reset(), or delete it, first."
)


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


class _Capture:
    def __init__(self, gpus: Gpus) -> None:
        self._gpus, self.site = gpus, capture_site()
        self.steps: list[_ReplayStep] = []
        self.collectives: list[_CapturedCollective] = []
        self.groups: list[dist.ProcessGroup] = []

    def add_collective(self, index: int, func: Any, args: Args) -> object:
        # Detached, so that a replay uses the same memory even if `.data` is rebound.
        detached = tree_map_only(Tensor, Tensor.detach, args)
        self.collectives.append(call := _CapturedCollective(self.steps, index, func, detached))
        self.steps.append(functools.partial(call.issue, self._gpus))
        boxes = zip(args, func._schema.arguments, strict=False)
        self.groups += (
            dist.ProcessGroup.unbox(it) for it, at in boxes if at.name == "process_group"
        )
        return (None, call.boxed(), (args[0], call.boxed()))[len(func._schema.returns)]


def wait_for_graphs(gpus: Gpus, is_affected: Callable[[dist.ProcessGroup], bool]) -> None:
    """NCCL cannot destroy a communicator while a graph that has captured its calls is alive."""

    def site_of_a_graph() -> str | None:
        captures = (graph.captured for graph in gpus.graphs if graph.captured)
        sites = [each.site.frames for each in captures if any(map(is_affected, each.groups))]
        return min((f" at line {it[0].line}" if it else "" for it in sites), default=None)

    if site_of_a_graph() is not None:
        gc.collect()  # whether a real process has collected a cycle by now is a matter of luck
    if (where := site_of_a_graph()) is not None:
        text = f"to destroy a group whose calls a live CUDA graph has captured{where}"
        wait(
            Awaited(gpus, text, advice=_RESET_FIRST),
            lambda seconds: site_of_a_graph() is None,
            None,
        )


class CUDAGraph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, gpus: Gpus, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._gpus = gpus
        self._capturing: _Capture | None = None
        self.captured: _Capture | None = None
        self._pool = gpus.new_graph_pool()
        gpus.graphs.add(self)
        weakref.finalize(self, wake, gpus).atexit = False

    def capture_begin(
        self,
        pool: _Pool | None = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,
    ) -> None:
        gpus = self._gpus
        if self.captured is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if gpus.current_stream() is gpus.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        gpus.thread.capture = self._capturing = _Capture(gpus)
        self._pool = pool or self._pool

    def capture_end(self) -> None:
        if self._capturing is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a capture under way.")
        self.captured, self._capturing, self._gpus.thread.capture = self._capturing, None, None

    def replay(self) -> None:
        if self.captured is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        for step in (*self.captured.steps, *(call.finish for call in self.captured.collectives)):
            step()

    def reset(self) -> None:
        self.captured = None
        wake(self._gpus)

    def pool(self) -> _Pool:
        return self._pool

    def pools(self) -> list[_Pool]:
        return [self._pool]

    @property
    def _has_graph_exec(self) -> bool:
        return self.captured is not None

    def instantiate(self) -> None:
        """There is nothing to compile."""

    def register_generator_state(self, generator: object) -> None:
        """Each replay draws new random numbers without this."""


class AcceleratorGraph(CUDAGraph):
    """Stands in for `torch.accelerator.Graph`, which captures on the current stream."""

    def __init__(
        self,
        gpus: Gpus,
        keep_graph: bool = False,
        *,
        pool: _Pool | None = None,
        capture_error_mode: str = "default",
    ) -> None:
        super().__init__(gpus, keep_graph)
        self.graph_pool, self.capture_error_mode = pool, capture_error_mode
        self._pool = pool or self._pool

    def __enter__(self) -> None:
        self._gpus.synchronize()
        self.capture_begin()

    def __exit__(self, *error: object) -> None:
        self.capture_end()


class GraphCapture:
    """Stands in for `torch.cuda.graph`, which would share one stream among all ranks."""

    def __init__(
        self,
        gpus: Gpus,
        cuda_graph: CUDAGraph,
        pool: _Pool | None = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
        *options: object,  # for debugging, which differ between releases
        **named_options: object,
    ) -> None:
        self._gpus, self.cuda_graph, self._pool = gpus, cuda_graph, pool
        self.capture_stream = stream or gpus.stream_from_pool()

    def __enter__(self) -> None:
        self._gpus.synchronize()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.capture_stream)
            self.cuda_graph.capture_begin(self._pool)
            stack.callback(self.cuda_graph.capture_end)
            self._exit_stack = stack.pop_all()

    def __exit__(self, *error: object) -> None:
        self._exit_stack.close()
