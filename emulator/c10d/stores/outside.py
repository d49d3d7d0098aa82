"""Stores in a process that is no rank, or not yet: a launcher, or a rank's child."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from emulator.backends.stores import ErrorReply
from emulator.comm.protocol import CloseStore, OpenStore, StoreCall
from emulator.model.torch_errors import error_class
from emulator.runtime.current_rank import current

# Set in a process below `dryrank exec`. It serves the store calls of code that is no rank's.
ask: Callable[[OpenStore | StoreCall | CloseStore], Any] | None = None
# Makes a rank's child its helper. It takes the port, if the child is about to connect to one.
before_opening: Callable[[int | None], None] | None = None


def is_outside() -> bool:
    return ask is not None and current() is None


def call(request: OpenStore | StoreCall | CloseStore) -> Any:
    assert ask is not None
    if isinstance(answer := ask(request), ErrorReply):
        raise error_class(answer.type)(answer.message)
    return answer


class CloseOnDelete:
    def __init__(self, handle: int) -> None:
        self._pid, self._close = os.getpid(), CloseStore(handle)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # the run may be over, or Python shutting down
            if self._pid == os.getpid():
                if rank := current():  # the process has become one since
                    rank.tell_later(self._close)
                call(self._close)


def port_dialed(
    host_name: object = None,
    port: int | None = None,
    world_size: object = None,
    is_master: bool = False,
    *args: object,
    **kwargs: object,
) -> int | None:
    """Takes the arguments of a TCPStore."""
    return None if is_master else port
