"""The `Work` of a request, and its future.

Python can fail a future, as C++ sees it, only from a callback, and torch then adds a traceback to
the error's text. The program's waits take that off again.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from emulator.c10d.works.kept import KeptWorks
from emulator.client.invocation import Invocation
from emulator.model.operations import OpKind
from emulator.runtime.patches import Patches
from hwmode.ucc import library
from hwmode.ucc.progress import keep_going_until

_kept = KeptWorks()


class RequestFailed(RuntimeError):
    pass


_FROM_A_CALLBACK = re.compile(rf"Got the following error[^\n]*?: {RequestFailed.__name__}: (.*)")


class UccWork(dist.Work):
    """Apart from `end`, `future` and what `KeptWorks` needs, its names are torch's."""

    settled = False

    def __init__(self, call: Invocation, request: object) -> None:
        super().__init__()
        spec, tensors = call.spec, call.tensors
        assert tensors is not None
        self._source = spec.peer if spec.kind is OpKind.RECV else None
        self._result = list(spec.outputs_among(tensors) or spec.inputs_among(tensors))
        self._in_use: object = request, tensors  # by the library
        self._error: str | None = None
        self._ended: Any = torch.futures.Future()
        self.future: Any = self._ended.then(self._conclude)
        _kept.tidy()
        _kept.add(self)

    def end(self, status: int) -> None:
        if status < 0:
            self._error = library.describe(status)
        self._ended.set_result(None)
        self.settled = status >= 0  # after an error, a late message may still be written

    def _conclude(self, ended: object) -> list[torch.Tensor]:
        if self._error is not None:
            raise RequestFailed(self._error)
        return self._result

    def release_tensors(self) -> None:
        self._result, self._in_use, self.future = [], None, self._ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        """UCC's `Work` ignores the timeout."""
        self.future.wait()
        return True

    def get_future(self) -> Any:
        return self.future

    def is_completed(self) -> bool:
        return bool(self.future.done())

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Any:
        return None if self._error is None else RuntimeError(self._error)

    def result(self) -> list[torch.Tensor]:
        return self._result

    def source_rank(self) -> int:
        return super()._source_rank() if self._source is None else self._source

    _source_rank = source_rank


def _with_plain_errors(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return real(*args, **kwargs)
    except RuntimeError as error:
        if found := _FROM_A_CALLBACK.match(str(error)):
            error.args = (found[1],)
        raise


def _wait(wait: Callable[[Any], Any], future: Any) -> Any:
    keep_going_until(future.done)
    return _with_plain_errors(wait, future)


def install(patches: Patches) -> None:
    patches.wrap(torch._C.Future, "wait", _wait)
    patches.wrap(torch._C.Future, "value", _with_plain_errors)
    patches.wrap(torch.autograd, "_engine_run_backward", _with_plain_errors)
