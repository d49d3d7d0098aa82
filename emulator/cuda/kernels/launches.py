"""Launching one operator on a stream: its order, its time, and running it now or later."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emulator.client.invocation import OBJECT_FUNCTIONS
from emulator.cuda import marks, roofline
from emulator.cuda.devices import HOST, Gpus
from emulator.cuda.generators import seeded
from emulator.cuda.kernels.deferring import Kernel, as_a_kernel
from emulator.cuda.kernels.gpu_call import GpuCall
from emulator.cuda.kernels.loans import borrow
from emulator.cuda.kernels.outlines import (
    NoOutline,
    Settings,
    are_views,
    is_dense,
    map_tensors,
    outline_of,
)
from emulator.cuda.kernels.resizing import resize
from emulator.cuda.kernels.skipping import Skipped, try_to_skip
from emulator.cuda.placement import is_pinned, pin, read_tag, tag_untagged, tensors_among
from emulator.cuda.streams import Stream
from emulator.cuda.uses import check_host_uses, reallocate, record_uses
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard, MemoryAccess
from emulator.runtime.call_sites import capture_site


def launch(gpus: Gpus, call: GpuCall) -> Any:
    """Returns the operator's result, whose values may come later."""
    operator, args, kwargs = call.operator, call.args, call.kwargs
    blocks = call.blocks_host()
    if gpus.thread.capture is not None:
        return _capture(gpus, call, blocks)
    stream = _prepare(gpus, call)
    seed = _take_seed(gpus, call) if operator.is_random else None
    if not gpus.has_data and (skipped := try_to_skip(gpus, *call[:5])):
        if not skipped.is_a_view:
            _launch_skipped(gpus, stream, call, skipped)
        if blocks:
            stream.synchronize()
        return skipped.result
    if stream.queue.backlog and (call.read or call.written):
        if not (blocks or gpus.thread.reads_directly):
            with contextlib.suppress(NoOutline):
                result, kernel = _plan(gpus, call)
                if kernel is not None:
                    _defer(gpus, stream, call, result, kernel, seed)
                return result
        stream.wait_for_values()
        gpus.check(call.gpu)
    sizes = [tensor.numel() for tensor in call.written] if "out" in kwargs else None
    if seed is None:
        result = operator.run(args, kwargs)
    else:
        with seeded(seed):
            result = operator.run(args, _without_generator(kwargs))
    if sizes is not None and sizes != [tensor.numel() for tensor in call.written]:
        for tensor in call.written:
            reallocate(gpus, tensor.untyped_storage())
    if call.written or not are_views(result, call.read):
        result = result if call.written else _compact(result)
        _put_on(gpus, stream, call, result, _place_results(gpus, call, result))
        if blocks:
            stream.synchronize()
    return result


def _compact(result: Any) -> Any:
    """Some losses keep the storage of their unreduced values, unlike a deferred or skipped one."""
    is_a_scalar = type(result) is Tensor and not result.dim() and is_dense(result)
    if is_a_scalar and result.untyped_storage().nbytes() > result.itemsize:
        marks.raise_grade(copy := result.clone(), marks.grade_of((result,)))
        return copy
    return result


def _launch_skipped(gpus: Gpus, stream: Stream, call: GpuCall, skipped: Skipped) -> None:
    written, run = _place_results(gpus, call, skipped.result), None
    if skipped.finish is not None and not stream.queue.backlog:
        skipped.finish(list(skipped.used))
    elif skipped.finish is not None:
        with as_a_kernel():
            finish = functools.partial(
                skipped.finish, [_as_launched(call, it) for it in skipped.used]
            )
        run = functools.partial(_run_later, gpus, call.gpu, call.operator.name, finish)
    _put_on(gpus, stream, call, skipped.result, written, run)


def _prepare(gpus: Gpus, call: GpuCall) -> Stream:
    stream = gpus.current_stream(call.gpu)
    for other in _other_gpus(gpus, call):
        stream.wait_stream(gpus.current_stream(other))
    stream.prepare_launch()
    return stream


def _other_gpus(gpus: Gpus, call: GpuCall) -> list[int]:
    """torch orders a copy between GPUs on both.

    Any other operator spans GPUs only because C++ takes them for one device, as when DDP puts
    parameters in buckets. For real, each GPU would do its own part in order.
    """
    if not gpus.has_tensors_on_several:
        return [] if call.source in (call.target, HOST) or call.target == HOST else [call.source]
    used = call.source, *map(read_tag, call.read)
    return sorted({index for index in used if index is not None} - {HOST, call.gpu})


def _take_seed(gpus: Gpus, call: GpuCall) -> int | None:
    """The seed is taken at the launch, so that values do not depend on when the operator runs."""
    operator, args, kwargs = call.operator, call.args, call.kwargs
    if call.target == HOST or not operator.draws(args, kwargs):
        return None
    return (call.generator or gpus.generator(call.gpu)).take_seed()


def _without_generator(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"generator": None} if kwargs.get("generator") else kwargs


def _place_results(gpus: Gpus, call: GpuCall, result: object) -> list[Tensor]:
    """Returns all the tensors that the operator writes."""
    written = call.written
    if result is not None and not (written and result is written[0]):
        fresh = tensors_among([result])
        written = written + [it for it in fresh if not any(it is each for each in written)]
    if call.target != HOST:
        tag_untagged(gpus, written, call.target, call.site)
    elif call.is_non_blocking and not call.written:
        pin(written[0])
    return written


def _put_on(
    gpus: Gpus,
    stream: Stream,
    call: GpuCall,
    result: object,
    written: list[Tensor],
    run: Callable[[CallSite], None] | None = None,
) -> None:
    site, read = call.site, call.read
    if gpus.thread.cpu_inputs and not call.is_a_transfer:
        check_host_uses(gpus, call.operator.name, gpus.thread.cpu_inputs, ())
        read = [tensor for tensor in read if read_tag(tensor) is not None]
    picked = call.args[0] if call.operator.picks_elements else None
    access = MemoryAccess(call.operator.name, stream.name, site)
    record_uses(gpus, stream, access, read, written, picked)
    # A pickle holds addresses and random ids, so its length must not decide any time.
    is_pickled = site.api in OBJECT_FUNCTIONS
    duration = roofline.LAUNCH if is_pickled else call.duration(gpus, result, written)
    stream.launch(duration, site, run and functools.partial(run, site))
    for other in _other_gpus(gpus, call):
        gpus.current_stream(other).wait_stream(stream)
    stream.finish_launch()


def _plan(gpus: Gpus, call: GpuCall) -> tuple[Any, Kernel | None]:
    """Returns the result, and the kernel that is to fill it, unless the result is a view."""
    operator, args, kwargs = call.operator, call.args, _without_generator(call.kwargs)
    tensors = tensors_among((*args, *kwargs.values()))
    if not all(map(is_dense, tensors)):
        raise NoOutline
    with as_a_kernel():
        outline = outline_of(operator, args, kwargs)
    if outline.is_a_view:
        return operator.func._op(*args, **kwargs), None
    for position, size in outline.resized:
        resize(gpus, tensors[position], size)
    with as_a_kernel():
        result = outline.allocate(tensors)
    own = {id(tensor) for tensor in tensors}
    outputs = [None if id(it) in own else it for it in tensors_among([result])]
    return result, Kernel(operator, args, kwargs, outputs, Settings.current())


def _as_launched(call: GpuCall, tensor: Tensor) -> Tensor:
    """Only a copy uses the host's memory after its launch, and only if that is pinned."""
    is_used_later = read_tag(tensor) is not None or (call.is_a_transfer and is_pinned(tensor))
    if is_used_later:
        return borrow(tensor)
    marks.raise_grade(copy := tensor.clone(), marks.grade_of((tensor,)))
    return copy


def _defer(
    gpus: Gpus, stream: Stream, call: GpuCall, result: object, kernel: Kernel, seed: int | None
) -> None:
    written = _place_results(gpus, call, result)
    with as_a_kernel():
        kernel = kernel.with_tensors(functools.partial(_as_launched, call))
    compute = functools.partial(_compute, kernel, seed)
    run = functools.partial(_run_later, gpus, call.gpu, call.operator.name, compute)
    _put_on(gpus, stream, call, result, written, run)


def _compute(kernel: Kernel, seed: int | None) -> None:
    with contextlib.nullcontext() if seed is None else seeded(seed):
        kernel.run()


def _run_later(gpus: Gpus, index: int, name: str, run: Callable[[], None], site: CallSite) -> None:
    """As on a real GPU, an error reaches the program at one of its later calls."""
    try:
        with gpus.rank.processor_time.paused(), as_a_kernel():
            run()
    except NoOutline:
        what = f"{name}, whose result's shape depends on values that were not ready"
        gpus.rank.record(Hazard("unsupported", what, site))
    except Exception as error:
        gpus.fail_an_assert(index, name, site, str(error))


def _capture(gpus: Gpus, call: GpuCall, blocks: bool) -> Any:
    """A captured operator does not run. The graph keeps its tensors, as its private pool would."""
    assert gpus.thread.capture is not None
    if blocks and call.source != HOST:
        gpus.forbid_in_capture()
    if not gpus.has_data:
        gpus.rank.refuse("a CUDA graph in a run without data")
    try:
        result, kernel = _plan(gpus, call)
    except NoOutline:
        gpus.rank.refuse(f"{call.operator.name} on these tensors in a CUDA graph")
    if kernel is not None:
        _place_results(gpus, call, result)
        keep = functools.cache(_as_captured)
        with as_a_kernel():
            for output in tensors_among(kernel.outputs):
                output.zero_()
            kernel = kernel.with_tensors(keep)
            (read, written, kept), _ = map_tensors((call.read, call.written, result), {}, keep)
        call = call._replace(args=kernel.args, kwargs=kernel.kwargs, read=read, written=written)
        gpus.thread.capture.steps.append(functools.partial(_replay, gpus, call, kept, kernel))
    return result


def _as_captured(tensor: Tensor) -> Tensor:
    """Detached, so that a replay uses the same memory even if `.data` is rebound."""
    return tensor.detach() if read_tag(tensor) is not None or is_pinned(tensor) else tensor.clone()


def _replay(gpus: Gpus, call: GpuCall, result: object, kernel: Kernel) -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        call = call._replace(site=capture_site())
        stream = _prepare(gpus, call)
        seed = _take_seed(gpus, call) if call.operator.is_random else None
        _defer(gpus, stream, call, result, kernel, seed)
