"""Where a TCPStore meets a socket that the program has opened for real."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import time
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


def take_over(descriptor: int, port: int, uses_libuv: bool) -> int:
    """Returns the port of a server's `master_listen_fd`, which the engine serves from now on."""
    with _borrowed(descriptor) as listener:
        bound = int(listener.getsockname()[1])
        if bound != port and (port or not uses_libuv):
            error = dist.DistStoreError if uses_libuv else dist.DistNetworkError
            raise error(
                f"listen fd {descriptor} is bound to port {bound}, "
                f"expected to be bound to port {port}"
            )
        with contextlib.suppress(OSError):  # it may not be listening yet
            listener.shutdown(socket.SHUT_RD)
    return bound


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
