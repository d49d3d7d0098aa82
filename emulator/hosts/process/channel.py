"""Pickled messages over a socket. A large chunk goes as the descriptor of its shared memory.

The sender keeps its lease on that memory until a later message says that the receiver is done.
"""

from __future__ import annotations

import array
import contextlib
import copyreg
import errno
import functools
import io
import itertools
import os
import pickle
import select
import struct
from collections import deque
from collections.abc import Iterator
from socket import MSG_CTRUNC, SCM_RIGHTS, SOL_SOCKET, recv_fds, socket  # a program may mock it
from typing import Any, NamedTuple, cast

from emulator.model import segments
from emulator.model.borrowed_buffers import BLOCK, pieces
from emulator.model.chunks import Chunk
from emulator.model.operations import Signature
from emulator.model.source import CallSite

_HEADER = struct.Struct("!QII")  # the pickle's length; how many ended leases and spans follow it
_NUMBER = struct.Struct("!Q")
_SPAN = struct.Struct("!QQQ")  # a lease's number, a start and a length
_SMALL = 1 << 16
_MOST_CACHED = 4096


class _Part(NamedTuple):
    data: bytes | memoryview
    sent: list[int]  # how many bytes each write has taken
    shared: memoryview | None = None  # what the span in `data` describes


_pickles: dict[int, tuple[object, bytes]] = {}  # by id, with the object that keeps the id its own


def _reduce_once(value: object) -> tuple[Any, ...]:
    if id(value) not in _pickles:
        if len(_pickles) > _MOST_CACHED:
            _pickles.clear()
        _pickles[id(value)] = value, pickle.dumps(value)
    return _load_once, (_pickles[id(value)][1],)


@functools.lru_cache(maxsize=_MOST_CACHED)
def _load_once(data: bytes) -> object:
    return pickle.loads(data)


# A loop sends the same ones again and again, and they are most of a message.
_REPEATED = dict.fromkeys((CallSite, Signature), _reduce_once)


def _pickled(message: object) -> tuple[io.BytesIO, list[memoryview]]:
    """Leaves room for the header, and leaves out the views of shared memory."""
    shared: dict[pickle.PickleBuffer, memoryview] = {}

    def reduce_view(view: memoryview) -> tuple[Any, ...]:
        if len(view) < _SMALL or segments.lease_of(view) is None:
            return bytes, (view.tobytes(),)
        shared[buffer := pickle.PickleBuffer(view)] = view
        return memoryview, (buffer,)

    (file := io.BytesIO()).seek(_HEADER.size)
    pickler = pickle.Pickler(file, 5, buffer_callback=lambda buffer: buffer not in shared)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_REPEATED, memoryview: reduce_view}
    pickler.dump(message)
    return file, list(shared.values())


def _lease_of(view: memoryview) -> segments.Lease:
    return cast(segments.Lease, segments.lease_of(view))


def _read_file(fd: int, start: int, length: int) -> bytes:
    spans = pieces(slice(start, start + length), BLOCK)
    return b"".join(os.pread(fd, span.stop - span.start, span.start) for span in spans)


class Channel:
    """Used in place of multiprocessing's Connection, whose methods are intercepted in ranks."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._reader = open(fd, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._unsent: deque[_Part] = deque()
        self._numbers = itertools.count()
        self._lent: dict[int, memoryview] = {}  # by the lease's number
        self._ended: deque[int] = deque()  # the other end's leases, of which it is yet to hear

    def send(self, message: object) -> None:
        file, shared = _pickled(message)
        length, ended = file.tell() - _HEADER.size, len(self._ended)
        for _ in range(ended):
            file.write(_NUMBER.pack(self._ended.popleft()))
        _HEADER.pack_into(data := file.getbuffer(), 0, length, ended, len(shared))
        self._unsent += [_Part(data, []), *map(self._lend, shared)]
        self._flush()

    def _lend(self, view: memoryview) -> _Part:
        self._lent[number := next(self._numbers)] = view
        return _Part(_SPAN.pack(number, _lease_of(view).offset_of(view), len(view)), [], view)

    def forget_leases(self) -> None:
        """For a process that has no further use for shared memory."""
        segments.forget_all()
        self._lent.clear()

    def _flush(self) -> None:
        """A signal handler may raise at any point. The next call then goes on from there."""
        while self._unsent:
            part = self._unsent[0]
            if not (rest := memoryview(part.data)[sum(part.sent) :]):
                self._unsent.popleft()
            elif part.shared is None or part.sent:
                part.sent.extend(map(os.write, [self.fd], [rest]))  # no handler can come between
            else:
                self._attach(part, part.shared)

    def _attach(self, part: _Part, shared: memoryview) -> None:
        """If the descriptor cannot go with the span, the bytes follow it."""
        rights = SOL_SOCKET, SCM_RIGHTS, array.array("i", [_lease_of(shared).segment.fd])
        try:
            with self._as_socket() as connection:
                part.sent.extend(map(connection.sendmsg, [[part.data]], [[rights]]))
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # the user has too many on their way
                raise
            self._unsent[0] = _Part(b"".join((part.data, shared)), [])

    @contextlib.contextmanager
    def _as_socket(self) -> Iterator[socket]:
        is_blocking = os.get_blocking(self.fd)
        connection = socket(fileno=self.fd)
        try:
            connection.setblocking(is_blocking)  # the program may have set a default timeout
            yield connection
        finally:
            connection.detach()

    def poll(self, seconds: float) -> bool:
        return bool(self._poller.poll(seconds * 1000))

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError once the other end is closed."""
        length, ended, spans = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(length + ended * _NUMBER.size)
        for (number,) in _NUMBER.iter_unpack(body[length:]):
            self._lent.pop(number, None)
        return pickle.loads(body, buffers=[self._read_span() for _ in range(spans)])

    def _read_span(self) -> Chunk:
        with self._as_socket() as connection:
            if not connection.getblocking():
                self._poller.poll()
            data, fds, flags, _ = recv_fds(connection, _SPAN.size, 1)
        if flags & MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        try:
            number, start, length = _SPAN.unpack(data + self._read(_SPAN.size - len(data)))
            on_end = functools.partial(self._ended.append, number)
            if fds and (whole := segments.borrow(fds[0], on_end)):
                return whole[start : start + length].toreadonly()
            copy = _read_file(fds[0], start, length) if fds else bytes(self._read(length))
            on_end()
            return copy
        finally:
            for fd in fds:
                os.close(fd)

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
        fd, self.fd = self.fd, -1
        return fd

    def close(self) -> None:
        if self.fd != -1:
            os.close(self.detach())
        self._lent.clear()
        segments.unmap_idle()


class ChannelToRank(Channel):
    """Never waits to send, since a rank reads nothing while one of its threads keeps the GIL.

    `poll` sends what the socket had no room for.
    """

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        os.set_blocking(fd, False)
        self._either = select.poll()
        self._either.register(fd, select.POLLOUT | select.POLLIN)

    def send(self, message: object) -> None:
        with contextlib.suppress(BlockingIOError):
            super().send(message)

    def poll(self, seconds: float) -> bool:
        while self._unsent:
            if not (events := self._either.poll(seconds * 1000)):
                return False
            with contextlib.suppress(BlockingIOError, ConnectionError):  # reading tells of a death
                self._flush()
            if any(event & select.POLLIN for _, event in events):
                return True
        return super().poll(seconds)
