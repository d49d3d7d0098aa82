"""Pickled messages over a pair of pipes."""

from __future__ import annotations

import os
import pickle
import select
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")
_SINGLE_WRITE_LIMIT = 1 << 16  # shorter messages are joined to their header


class Channel:
    """Used in place of multiprocessing's Connection, whose methods are intercepted in ranks."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.fds = (read_fd, write_fd)
        self._reader = open(read_fd, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._poller = select.poll()
        self._poller.register(read_fd, select.POLLIN)

    def send(self, message: object) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        header = _LENGTH.pack(len(body))
        for part in (header + body,) if len(body) < _SINGLE_WRITE_LIMIT else (header, body):
            unsent = memoryview(part)
            while unsent:
                unsent = unsent[os.write(self.fds[1], unsent) :]

    def poll(self, seconds: float) -> bool:
        return bool(self._poller.poll(seconds * 1000))

    def receive(self) -> Any:
        """Raises EOFError once the other end is closed."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        unread = memoryview(data)
        while unread:
            count = self._reader.readinto(unread)
            if not count:
                raise EOFError
            unread = unread[count:]
        return data

    def close(self) -> None:
        fds, self.fds = set(self.fds) - {-1}, (-1, -1)
        for fd in fds:
            os.close(fd)
