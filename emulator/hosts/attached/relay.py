"""Passing an attached rank's output on to where its launcher has sent it, such as a log file."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Sequence

from emulator.model.job import OpenFile
from emulator.runtime.output import STREAMS, Echo, Output, echo_log

_TIME_TO_DRAIN = 5.0  # real seconds


class _Writer:
    """Writes on a thread, since the reader of a pipe may be waiting for another rank to exit."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[int, bytes | threading.Event]] = queue.SimpleQueue()
        self.put, self.users = self._queue.put, 0
        threading.Thread(target=self._run, name="dryrank-relay", daemon=True).start()

    def _run(self) -> None:
        while (item := self._queue.get())[0] >= 0:
            fd, data = item
            if isinstance(data, threading.Event):
                os.close(fd)
                data.set()
                continue
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(fd, data) :]


class Relay:
    """One process's streams. Those that share a file share a writer, which keeps their order."""

    def __init__(
        self, fds: Sequence[int], echo: Echo | None, writers: dict[object, _Writer]
    ) -> None:
        self._echo, self._writers = echo, writers
        self._own: dict[str, str] = {}  # the streams that are one of this process's own
        self._files: dict[str, OpenFile] = {}
        for name, fd in zip(STREAMS, fds, strict=False):
            file = OpenFile.of(fd)
            if own := _own_stream(file, name):
                self._own[name] = own
                os.close(fd)
                continue
            if file.identity not in writers:
                writers[file.identity] = _Writer()
            writers[file.identity].users += 1
            self._files[name] = file

    def __call__(self, name: str, text: str) -> None:
        if name in self._own and self._echo is not None:
            self._echo(self._own[name], text)

    def pass_on(self, name: str, data: bytes) -> None:
        if file := self._files.get(name):
            self._writers[file.identity].put((file.fd, data))

    def log(self, text: str) -> None:
        """A file or a pipe gets all of a backend's log."""
        self.pass_on("stderr", text.encode(errors="backslashreplace"))
        if "stderr" in self._own:
            echo_log(self._echo, text)

    def is_redirected(self, name: str) -> bool:
        return name in self._files

    def close(self) -> None:
        """Whoever sees the process exit must find its output complete."""
        while self._files:
            file = self._files.popitem()[1]
            writer = self._writers[file.identity]
            writer.put((file.fd, is_closed := threading.Event()))
            writer.users -= 1
            if not writer.users:
                self._writers.pop(file.identity).put((-1, b""))
            is_closed.wait(_TIME_TO_DRAIN)


class RelayedOutput(Output):
    """A file or a pipe gets the rank's own bytes, which need not be text."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._relay = relay

    def add(self, name: str, data: bytes) -> None:
        if not self.muted:
            self._relay.pass_on(name, data)
        super().add(name, data)

    def _pass_on_log(self, text: str) -> None:
        self._relay.log(text)


Writers = dict[object, _Writer]


def _own_stream(file: OpenFile, preferred: str) -> str | None:
    for name in (preferred, *STREAMS):
        if file._replace(fd=STREAMS.index(name) + 1).is_still_open():
            return name
    return None
