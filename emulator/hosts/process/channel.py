"""Pickled messages over a pair of pipes."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import struct
from collections import deque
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
            self._write(memoryview(part))

    def _write(self, unsent: memoryview) -> None:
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
            if count is None:  # the socket of a ChannelToRank
                self._poller.poll()
            elif count == 0:
                raise EOFError
            else:
                unread = unread[count:]
        return data

    def detach(self) -> int:
        """Gives up a socket's descriptor."""
        (fd, _), self.fds = self.fds, (-1, -1)
        return fd

    def close(self) -> None:
        fds, self.fds = set(self.fds) - {-1}, (-1, -1)
        for fd in fds:
            os.close(fd)


class ChannelToRank(Channel):
    """Never waits to send, since a rank reads nothing while one of its threads keeps the GIL.

    `poll` sends what the pipe had no room for.
    """

    def __init__(self, read_fd: int, write_fd: int) -> None:
        super().__init__(read_fd, write_fd)
        os.set_blocking(write_fd, False)
        self._unsent: deque[memoryview] = deque()
        self._either = select.poll()
        self._either.register(read_fd, select.POLLIN)
        self._either.register(write_fd, select.POLLOUT | select.POLLIN * (read_fd == write_fd))

    def _write(self, unsent: memoryview) -> None:
        self._unsent.append(unsent)
        self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent:
                self._unsent[0] = self._unsent[0][os.write(self.fds[1], self._unsent[0]) :]
                if self._unsent[0]:
                    return
                self._unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
            raise

    def poll(self, seconds: float) -> bool:
        while self._unsent:
            if not (events := self._either.poll(seconds * 1000)):
                return False
            with contextlib.suppress(ConnectionError):  # reading tells that the rank has died
                self._flush()
            if any(event & select.POLLIN for _, event in events):
                return True
        return super().poll(seconds)
