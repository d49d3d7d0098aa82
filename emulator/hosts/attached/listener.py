"""The run's socket, at which real processes say that they are ranks, and call their stores."""

from __future__ import annotations

import array
import contextlib
import os
import queue
import socket
import threading
from dataclasses import dataclass

import psutil

from emulator.comm.protocol import CloseStore, OpenStore, StoreCall
from emulator.comm.stores.outside import OutsideStores
from emulator.errors import MachineError
from emulator.hosts.attached.messages import (
    Arrival,
    EarlyExit,
    TorchImported,
    socket_path,
)
from emulator.hosts.process.channel import Channel


@dataclass(eq=False)
class Caller:
    """A process that has connected, with its message."""

    process: psutil.Process
    ancestors: list[psutil.Process]
    message: Arrival | EarlyExit | TorchImported
    channel: Channel
    streams: list[int]  # its stdout and stderr

    def close(self) -> None:
        self.channel.close()
        while self.streams:
            os.close(self.streams.pop())


class Listener:
    """Answers store calls itself, each on a thread. All other callers go into `callers`."""

    def __init__(self, folder: str) -> None:
        self.stores = OutsideStores()
        self.callers: queue.SimpleQueue[Caller] = queue.SimpleQueue()
        self._path, self._is_closed = socket_path(folder), False
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(self._path)
        except OSError as error:
            self._socket.close()
            raise MachineError(f"cannot open a socket in {folder}: {error}") from None
        self._socket.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._accept, name="dryrank-listener", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while not self._is_closed:
            with contextlib.suppress(ConnectionError):
                connection = self._socket.accept()[0]
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError, psutil.Error), contextlib.ExitStack() as stack:
            with connection:
                streams = _receive_streams(connection)
                channel = Channel(connection.detach())
            stack.callback(channel.close)
            for stream in streams:
                stack.callback(os.close, stream)
            pid, message = channel.receive()
            process = psutil.Process(pid)
            if isinstance(message, OpenStore | StoreCall | CloseStore):
                channel.send(self.stores.serve(process, message))
                return
            caller = Caller(process, process.parents(), message, channel, streams)
            stack.pop_all()
            self.callers.put(caller)
            if not (isinstance(message, Arrival) or getattr(message, "is_held", False)):
                caller.close()

    def close(self) -> None:
        self._is_closed = True
        self.stores.shut_down()
        with socket.socket(socket.AF_UNIX) as last, contextlib.suppress(OSError):
            last.connect(self._path)  # ends the wait in `accept`
            self._thread.join()
        self._socket.close()
        while not self.callers.empty():
            self.callers.get().close()


def _receive_streams(connection: socket.socket) -> list[int]:
    """No child may inherit them, or the reader of a pipe would never see its end."""
    fds = array.array("i")
    flags = getattr(socket, "MSG_CMSG_CLOEXEC", 0)  # which `socket.recv_fds` would ignore
    for _, _, data in connection.recvmsg(1, socket.CMSG_LEN(2 * fds.itemsize), flags)[1]:
        fds.frombytes(data)
    for fd in fds:
        os.set_inheritable(fd, False)
    return list(fds)
