"""Where a TCPStore meets a socket that the program has opened for real."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import time
import weakref
from collections.abc import Iterator

import torch.distributed as dist

from emulator.backends.stores import CONNECT_LATENCY
from emulator.model.units import to_seconds


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    blocks = os.get_blocking(descriptor)  # which Python changes if sockets have a default timeout
    own = socket.socket(fileno=descriptor)
    try:
        yield own
    finally:
        os.set_blocking(own.detach(), blocks)


class Listener:
    """A server's `master_listen_fd`, which is closed with the last store that runs the server."""

    def __init__(self, descriptor: int, port: int) -> None:
        self.port = port
        weakref.finalize(self, _close, descriptor, os.fstat(descriptor)).atexit = False


listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()  # by port


def _close(descriptor: int, opened: os.stat_result) -> None:
    with contextlib.suppress(OSError):  # the program may have closed it, and reused its number
        if os.path.samestat(os.fstat(descriptor), opened):
            os.close(descriptor)


def take_over(descriptor: int, port: int, uses_libuv: bool) -> Listener:
    """The engine serves the socket's port from now on."""
    with _borrowed(descriptor) as own:
        bound = int(own.getsockname()[1])
        if is_right := bound == port or (uses_libuv and not port):
            with contextlib.suppress(OSError):  # it may not be listening yet
                own.shutdown(socket.SHUT_RD)
    if not is_right:
        if not uses_libuv:
            os.close(descriptor)
        error = dist.DistStoreError if uses_libuv else dist.DistNetworkError
        raise error(
            f"listen fd {descriptor} is bound to port {bound}, expected to be bound to port {port}"
        )
    return listeners.get(bound) or listeners.setdefault(bound, Listener(descriptor, bound))


def is_served_by_this_process(port: object) -> bool:
    """Whether the process really listens on the port, as a store from before the run does."""
    listening = _sockets_on(port)
    if listening and not any(listening):  # a thread may be about to listen
        time.sleep(to_seconds(CONNECT_LATENCY))
        listening = _sockets_on(port)
    return any(listening)


def _sockets_on(port: object) -> list[bool]:
    """Returns for each socket that is bound to the port whether it listens."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd") if port else ()):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with _borrowed(descriptor) as own:
                    is_ip = own.family in (socket.AF_INET, socket.AF_INET6)
                    if is_ip and own.getsockname()[1] == port:
                        found.append(bool(own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)))
    return found
