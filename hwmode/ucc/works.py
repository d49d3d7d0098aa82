"""The `Work` of a request. It is a C++ one, so that torch's own C++ can hold it and wait for it.

Python can fail a C++ future only from a callback, and torch then adds a traceback to the error's
text. The program's waits take that off again.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.runtime.patches import Patches
from hwmode.ucc import library
from hwmode.ucc.context import WhenEnded

_c10d: Any = torch._C._distributed_c10d
_sources: weakref.WeakKeyDictionary[dist.Work, int | None] = weakref.WeakKeyDictionary()


class RequestFailed(RuntimeError):
    pass


_FROM_A_CALLBACK = re.compile(rf"Got the following error[^\n]*?: {RequestFailed.__name__}: (.*)")


def new_work(result: Sequence[torch.Tensor], source: int | None) -> tuple[dist.Work, WhenEnded]:
    """`source` is the sender, if the request is a receive."""

    def conclude(ended: torch.futures.Future[int]) -> list[torch.Tensor]:
        if (status := ended.value()) < 0:
            raise RequestFailed(library.describe(status))
        return list(result)

    ended: torch.futures.Future[int] = torch.futures.Future()
    work = _c10d._create_work_from_future(ended.then(conclude))
    _sources[work] = source
    return work, ended.set_result


def _with_plain_errors(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return real(*args, **kwargs)
    except RuntimeError as error:
        if found := _FROM_A_CALLBACK.match(str(error)):
            error.args = (found[1],)
        raise


def _wait(wait: Callable[..., bool], work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
    """UCC's `Work` ignores the timeout of a wait."""
    return _with_plain_errors(wait, work) if work in _sources else wait(work, *args, **kwargs)


def _source_rank(real: Callable[[dist.Work], int], work: dist.Work) -> int:
    return real(work) if (source := _sources.get(work)) is None else source


def install(patches: Patches) -> None:
    patches.wrap(dist.Work, "wait", _wait)
    patches.wrap(dist.Work, "_source_rank", _source_rank)
    patches.wrap(torch._C.Future, "wait", _with_plain_errors)
    patches.wrap(torch._C.Future, "value", _with_plain_errors)
    patches.wrap(torch.autograd, "_engine_run_backward", _with_plain_errors)
