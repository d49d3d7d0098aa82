"""Asking a real backend whether an operation is over, and whether it failed.

A probe never blocks, and leaves the Work as the program would have found it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends.registry import traits_of
from emulator.c10d import torch_groups
from emulator.client.pending_ops import GroupState
from emulator.model.operations import POINT_TO_POINT, OpKind
from hwmode.ucc.works import UccWork

Probe = Callable[[], bool]  # returns whether the operation is over, and raises its error

# The originals, since the patched methods would take these calls for the program's.
_get_future, _is_completed, _wait = dist.Work.get_future, dist.Work.is_completed, dist.Work.wait
_c10d: Any = torch._C._distributed_c10d
_SUCCESS, _TIMEOUT = int(_c10d.WorkResult.SUCCESS), int(_c10d.WorkResult.TIMEOUT)


def host_probe(kind: OpKind, work: dist.Work | None) -> Probe | None:
    """Returns None for a Work that ends only in its wait()."""
    if work is None:
        return lambda: True
    if isinstance(work, UccWork):
        return functools.partial(_has_its_value, work.future)
    if kind not in POINT_TO_POINT:
        with contextlib.suppress(RuntimeError):
            return functools.partial(_has_its_value, _get_future(work))
    return None


def _has_its_value(future: Any) -> bool:
    if is_done := bool(future.done()):
        future.value()
    return is_done


def stream_probe(group: GroupState, work: dist.Work | None, gpu: int) -> Probe:
    """On a stream a future is complete as soon as it is queued, and a blocking call has no Work.

    `is_completed()` is also true after an error. `is_success()` and `exception()` cannot tell
    which it was: they print a warning, and the first raises on NCCL.
    """
    if torch.cuda.is_current_stream_capturing():
        return lambda: True
    if work is None:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(gpu))
        return event.query
    traits = traits_of(_backend_on_gpus(group))
    if traits is None:  # nothing is known of what another backend's wait() does
        return functools.partial(_is_completed, work)
    if traits.reports_work_results:
        return functools.partial(_completed_by_its_result, work)
    return functools.partial(_completed_by_its_wait, work, gpu)


def _backend_on_gpus(state: GroupState) -> str | None:
    for group in list(dist.distributed_c10d._world.pg_map):
        if isinstance(group, dist.ProcessGroup) and torch_groups.state_of(group) is state:
            config = dist.BackendConfig(dist.Backend(dist.get_backend_config(group)))
            return config.get_device_backend_map().get("cuda")
    return None


def _completed_by_its_result(work: Any) -> bool:
    """NCCL's wait() would abort the communicator after an error, and free tensors after none.

    An error is in the result by the time that the Work is complete. A success comes only with the
    watchdog's next round, and never where there is no watchdog.
    """
    if not _is_completed(work):
        return False
    result = _SUCCESS
    with contextlib.suppress(RuntimeError):  # from a Work that keeps no result
        future = work.get_future_result()
        result = int(future.value()) if future.done() else result
    if result == _TIMEOUT:
        raise RuntimeError("NCCL reported that the operation timed out")
    if result != _SUCCESS:
        raise RuntimeError("NCCL error: the communicator failed during the operation")
    return True


def _completed_by_its_wait(work: dist.Work, gpu: int) -> bool:
    """UCC's wait() raises the error. After a success it has nothing left to wait for."""
    if not _is_completed(work):
        return False
    with torch.cuda.device(gpu):  # or the polling thread would make a context on GPU 0
        _wait(work)
    return True
