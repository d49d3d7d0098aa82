"""Pickled messages over a socket. A large chunk goes as the descriptor of its shared memory."""

from __future__ import annotations

import contextlib
import copyreg
import errno
import functools
import io
import os
import pickle
import select
import struct
from collections import deque
from collections.abc import Iterator
from socket import MSG_CTRUNC, recv_fds, send_fds, socket  # which a program may replace
from typing import Any, NamedTuple

from emulator.model.chunks import Chunk, Segment, from_descriptor
from emulator.model.operations import Signature
from emulator.model.source import CallSite

_HEADER = struct.Struct("!QI")  # the pickle's length, and how many spans follow it
# A start and a length, in the latest segment. A new one comes as a descriptor, or as so many bytes.
_SPAN = struct.Struct("!QQQ")
_SMALL = 1 << 16
_MOST_CACHED = 4096


class _Part(NamedTuple):
    data: bytes | memoryview
    segment: Segment | None = None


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


def _encode(message: object) -> list[_Part]:
    shared: dict[pickle.PickleBuffer, tuple[memoryview, Segment]] = {}

    def reduce_view(view: memoryview) -> tuple[Any, ...]:
        if len(view) < _SMALL or not isinstance(view.obj, Segment):
            return bytes, (view.tobytes(),)
        shared[buffer := pickle.PickleBuffer(view)] = view, view.obj
        return memoryview, (buffer,)

    (file := io.BytesIO()).seek(_HEADER.size)
    pickler = pickle.Pickler(file, 5, buffer_callback=lambda buffer: buffer not in shared)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_REPEATED, memoryview: reduce_view}
    pickler.dump(message)
    _HEADER.pack_into(data := file.getbuffer(), 0, file.tell() - _HEADER.size, len(shared))
    parts, latest = [_Part(data)], None
    for view, segment in shared.values():
        new, latest = None if segment is latest else segment, segment
        parts.append(_Part(_SPAN.pack(segment.offset_of(view), len(view), len(new or b"")), new))
    return parts


class Channel:
    """Used in place of multiprocessing's Connection, whose methods are intercepted in ranks."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._reader = open(fd, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._unsent: deque[_Part] = deque()

    def send(self, message: object) -> None:
        self._unsent += _encode(message)
        self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent:
                data, segment = self._unsent[0]
                count = os.write(self.fd, data) if segment is None else self._attach(data, segment)
                self._unsent.popleft()
                if count < len(data):
                    self._unsent.appendleft(_Part(data[count:]))
        except BlockingIOError:
            raise
        except BaseException:  # a signal handler's too, after which a part must not go twice
            self._unsent.clear()
            raise

    def _attach(self, span: bytes | memoryview, segment: Segment) -> int:
        try:
            with self._as_socket() as connection:
                return send_fds(connection, [span], [segment.fd])
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # the user has too many on their way
                raise
        self._unsent.insert(1, _Part(memoryview(segment)))
        return 0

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
        length, spans = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(length)
        return pickle.loads(body, buffers=list(self._read_spans(spans)) if spans else ())

    def _read_spans(self, count: int) -> Iterator[Chunk]:
        segment: Chunk = b""
        with self._as_socket() as connection:
            for _ in range(count):
                if not connection.getblocking():
                    self._poller.poll()
                data, fds, flags, _ = recv_fds(connection, _SPAN.size, 1)
                if flags & MSG_CTRUNC:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                start, length, size = _SPAN.unpack(data + self._read(_SPAN.size - len(data)))
                if size:
                    segment = from_descriptor(fds[0]) if fds else bytes(self._read(size))
                yield memoryview(segment)[start : start + length]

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
