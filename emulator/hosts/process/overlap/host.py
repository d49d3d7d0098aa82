"""The host of a rank that may start before its turn."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from emulator.comm.host import OPEN_TO_ALL, StartsEarly
from emulator.comm.protocol import AskHorizon, Message, Reply
from emulator.hosts.process.coverage_data import is_measured
from emulator.hosts.process.host import ProcessHost, rank_file
from emulator.hosts.process.overlap import system_calls
from emulator.hosts.process.overlap.tracer import Tracer
from emulator.model import segments
from emulator.runtime.output import STREAMS, Echo

_SEGMENT = f"{segments.PATH} (deleted)"
_SYSTEM_FILES = "/usr/lib"  # such as glibc's table of encodings


class OverlappingHost(ProcessHost, StartsEarly):
    """What the rank sends and prints meanwhile is left unread, and is dropped if it is killed."""

    def __init__(self, index: int, folder: str, echo: Echo | None) -> None:
        super().__init__(index, folder, echo)
        self._socket = f"socket:[{os.fstat(self.rank_end.fd).st_ino}]"
        self._own_files: set[str] = set()  # as /proc names them
        self._tracer: Tracer | None = None
        self._is_early = self._may_wake_threads = False
        self._turn = Reply(0, 0)

    def _in_proc(self, name: str) -> str:
        return f"/proc/{self.child and self.child.pid}/{name}"

    def shared_memory(self) -> frozenset[str]:
        try:
            lines = Path(self._in_proc("maps")).read_text(errors="replace").splitlines()
        except OSError:
            return frozenset({OPEN_TO_ALL} if self.child else ())
        own = _SEGMENT, _SYSTEM_FILES, os.path.realpath(self._file("window"))
        # A private mapping of a file shows others' writes too. Libraries are taken not to change.
        mappings = [line.split(maxsplit=5) for line in lines if "/" in line]
        libraries = {path for _, access, _, _, _, path in mappings if "x" in access}
        has_children = self.descendants.are_possible
        return frozenset(
            f"{device} {inode}" if path.endswith(" (deleted)") and not has_children else OPEN_TO_ALL
            for _, _, _, device, inode, path in mappings
            if not (path in libraries or path.startswith(own))
        )

    def _file(self, name: str) -> Path:
        return rank_file(self._folder, self._index, name)

    def start_early(self, reply: Reply, tasks: int) -> bool:
        """A rank that is killed in the middle of a turn would lose its coverage data."""
        if self.child is None or not system_calls.NAMES or is_measured(self._folder):
            return False
        if self._tracer is None:
            self._own_files = {os.path.realpath(self._file(name)) for name in STREAMS}
            self._own_files |= {self._socket, _SEGMENT}
            self._tracer = Tracer(self.child.pid, self._is_private)
        with contextlib.suppress(OSError):
            # Only the main thread is traced, and a thread that is no task may do anything.
            self._may_wake_threads = len(os.listdir(self._in_proc("task"))) == tasks
            self._read_output()
            self._is_early = self._tracer.confine()
        if self._is_early:
            self.resume(reply)
        return self._is_early

    def _is_private(self, number: int, args: Sequence[int]) -> bool:
        return system_calls.is_private(number, args, self._is_own_file, self._may_wake_threads)

    def _is_own_file(self, fd: int) -> bool:
        try:
            return os.readlink(self._in_proc(f"fd/{fd}")) in self._own_files
        except OSError:
            return False

    def give_turn(self, reply: Reply) -> None:
        assert self._tracer is not None
        self._is_early, self._turn = False, Reply(reply.now, reply.horizon)
        self._tracer.release()

    def receive(self, seconds: float) -> list[Message]:
        messages = super().receive(seconds)
        if messages and type(messages[-1]) is AskHorizon:
            self.resume(self._turn)
            messages[-1:] = super().receive(seconds)
        return messages

    def _read_output(self) -> None:
        if not self._is_early:
            super()._read_output()

    def _reap(self) -> int:
        if self._tracer is not None:
            self._tracer.close()
        return super()._reap()
