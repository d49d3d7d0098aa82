"""The dispatch mode that sees every operator of a rank with GPU tensors, backward ones too."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from emulator.cuda import large_tensors
from emulator.cuda.composites.overrides import COMPOSITES
from emulator.cuda.devices import HOST, Gpus
from emulator.cuda.fake_devices import is_faking
from emulator.cuda.kernels.gpu_call import GpuCall
from emulator.cuda.kernels.launches import launch
from emulator.cuda.kernels.loans import free_dropped_storages
from emulator.cuda.kernels.outlines import is_dense
from emulator.cuda.kernels.resizing import resize
from emulator.cuda.kernels.schemas import Operator, Role, describe
from emulator.cuda.kernels.skipping import compute, grading, try_to_skip
from emulator.cuda.operators.arguments import NoStandIn
from emulator.cuda.operators.missing import refuse_missing_kernel
from emulator.cuda.placement import (
    first_tag,
    no_torch_function,
    read_tag,
    tag_untagged,
    tensors_among,
)
from emulator.cuda.uses import check_host_uses, note_allocated
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import driving
from emulator.runtime.dispatch_mode import DispatchMode
from emulator.runtime.function_modes import modes_lifted

_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl
_LIFTS = torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default
_ON_THE_HOST = Role.COMPOSED, Role.PYTHON
_push, _pop = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
_is_profiling = torch.autograd._profiler_enabled
_record_functions = torch._C._autograd._enable_record_function


class QueueMode(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, gpus: Gpus) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpus = gpus
        self._grading = functools.cache(lambda func: grading(gpus, describe(func)))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._len_torch_dispatch_stack():  # only a tracer's modes come after this one
            if not is_faking():
                self._gpus.wait_for_values()  # it runs the operator on real values
            elif func in _LIFTS:  # the graph keeps what `torch.tensor` has made
                tag_untagged(self._gpus, args, self._gpus.thread.op_device)
            return func(*args, **kwargs)
        if not isinstance(func, torch._ops.OpOverload):
            self._gpus.wait_for_values()  # such an operator runs functions with the mode off
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented  # a tensor subclass dispatches again, with its inner tensors
        operator = describe(func)
        if operator.role in _ON_THE_HOST:
            return self._run_on_host(operator, args, kwargs)
        with no_torch_function():
            if not _is_profiling():
                return self._dispatch(operator, args, kwargs)
            with _unprofiled():
                return self._dispatch(operator, args, kwargs)

    def _dispatch(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        gpus, role = self._gpus, operator.role
        args = operator.with_tensors_for_numbers(args)
        if role is Role.NO_KERNEL:
            return operator.func._op(*args, **kwargs)
        read = operator.tensors_at(operator.read, args, kwargs)
        written = operator.written_tensors(args, kwargs)
        source, target = self._devices(operator, args, kwargs, read, written)
        if target == HOST and source == HOST:
            if gpus.has_copied_pinned_memory:
                check_host_uses(gpus, operator.name, read, written)
            return self._run_on_cpu(operator, args, kwargs, read, written)
        free_dropped_storages()
        if role is Role.RESIZES:
            return _resize(gpus, args, kwargs)
        if role is Role.ALLOCATES:
            result = self._run_on_cpu(operator, args, kwargs, read, written)
            if not result.is_meta:
                tag_untagged(gpus, (result,), target)
                note_allocated(gpus, result)
            return result
        driving()  # a thread that was blocked outside the engine must get its turn back
        operator = operator if gpus.has_data else self._grading(operator.func)
        generator, site = gpus.thread.generator, capture_site()
        call = GpuCall(operator, args, kwargs, read, written, source, target, generator, site)
        try:
            return launch(gpus, call)
        except NoStandIn as what:
            gpus.rank.refuse(f"the operator {operator.func.name()} with {what}")
        except RuntimeError as error:
            refuse_missing_kernel(gpus, error)
            large_tensors.explain_full_host(gpus, call.gpu, error)
            raise

    def _run_on_cpu(
        self, operator: Operator, args: Any, kwargs: Any, read: list[Tensor], written: list[Tensor]
    ) -> Any:
        if (gpus := self._gpus).has_data:
            return operator.func._op(*args, **kwargs)
        if operator.role is Role.RESIZES and is_dense(args[0]):
            return _resize(gpus, args, kwargs)
        operator = _on_the_cpu(operator.func)
        if (skipped := try_to_skip(gpus, operator, args, kwargs, read, written)) is None:
            return compute(gpus, operator, *args, **kwargs)
        if skipped.finish is not None:
            skipped.finish(list(skipped.used))
        return skipped.result

    def _devices(
        self, operator: Operator, args: Any, kwargs: Any, read: list[Tensor], written: list[Tensor]
    ) -> tuple[int, int]:
        """Returns where the operator's inputs and its results are.

        C++ sees only CPU tensors, so what it makes for itself has no tag until it meets a GPU's.
        """
        if (device := kwargs.get("device")) is not None and device.type != "cpu":
            return HOST, HOST
        source, asked = _first_gpu(read), self._gpus.thread.destination
        if (target := _first_gpu(written)) is None:
            if written and written[0].is_meta:
                return HOST, HOST
            if asked is not None and (operator.is_copy or source is None or asked == HOST):
                target = asked
            else:  # a factory such as `zeros_like` follows a tensor that it does not read
                target = _first_gpu(tensors_among(args[:1])) if source is None else source
        if target is None:
            return HOST, HOST
        if source is None:
            source = HOST if operator.is_copy and asked is not None else target
        return source, target

    def _run_on_host(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Runs the operator's own code with the mode back on, to see what that launches."""
        gpus, func = self._gpus, operator.func
        tensors = tensors_among((*args, *kwargs.values()))
        with no_torch_function():
            is_plain = all(
                it.is_cpu and it.layout is torch.strided and not it.is_nested for it in tensors
            )
        index = first_tag(tensors)
        if gpus.thread.capture is not None and func.namespace == "c10d":
            devices = gpus.thread.op_device, index, gpus.thread.backward_device
            if (index := next((it for it in devices if it is not None), None)) is not None:
                return gpus.thread.capture.add_collective(index, func, args)
        if index is not None and (operator.role is Role.PYTHON or not is_plain):
            gpus.current_stream(index).wait_for_values()
        # Function modes would dispatch the operator anew. A callback can still turn them back on.
        with modes_lifted():
            if not (tensors and is_plain and operator.cpu_key):
                return func._op(*args, **kwargs)
            _push(self)
            try:
                if index is not None and func in COMPOSITES:  # in inference mode
                    return COMPOSITES[func](gpus, *args, **kwargs)
                return func._op_dk(operator.cpu_key, *args, **kwargs)
            finally:
                _pop(None)

    def turn_on(self) -> None:
        """The mode goes below the program's own, which pop by position."""
        with _program_modes_lifted(self):
            _push(self)

    def turn_off(self) -> None:
        with _program_modes_lifted(self):
            pass


@functools.cache
def _on_the_cpu(func: Any) -> Operator:
    return describe(func)._replace(kernel=func._op)


def _resize(gpus: Gpus, args: Any, kwargs: Any) -> Any:
    resize(gpus, args[0], args[1].shape if isinstance(args[1], Tensor) else args[1], **kwargs)
    return args[0]


def _first_gpu(tensors: list[Tensor]) -> int | None:
    for tensor in tensors:
        if (index := read_tag(tensor)) is not None:
            return index
    return None


@contextlib.contextmanager
def _program_modes_lifted(own: QueueMode) -> Iterator[None]:
    modes = [_pop(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    yield
    for mode in reversed(modes):
        if mode is not own:
            torch.utils._python_dispatch._push_mode(mode)


@contextlib.contextmanager
def _unprofiled() -> Iterator[None]:
    """The profiler has already seen the operator, on its way to this mode."""
    _record_functions(False)
    try:
        yield
    finally:
        _record_functions(True)
