"""The engine's side of the ranks' helper processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Callable, Iterator, Sequence

from emulator.comm.host import Host
from emulator.comm.protocol import Exit, HelperArrival, Message
from emulator.engine.engine import Engine
from emulator.hosts.attached.messages import Admission, socket_path
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.host import ProcessHost, RankProcess, dumped_signal
from emulator.model.job import Function, Job, Script


class _HelperHost(ProcessHost):
    def __init__(self, admission: Admission, pid: int, channel: Channel, rank: ProcessHost) -> None:
        folder, number = admission.job.resources.folder, admission.number
        assert folder is not None
        super().__init__(number, folder, None)
        self._rank = rank
        self.use_socket(channel.detach())
        self.attach(RankProcess(pid, lambda: -dumped_signal(folder, number)))
        with contextlib.suppress(ConnectionError):  # `receive` reports that it has died
            self.channel.send(admission)

    def receive(self, seconds: float) -> list[Message]:
        messages = super().receive(seconds)
        if messages and isinstance(messages[-1], Exit):
            self.child = None  # it exits by itself, with the status that its rank expects
        return messages

    def log(self, text: str) -> None:
        self._rank.log(text)


class _HelperListener:
    """The engine polls it, so that it needs no thread."""

    def __init__(self, job: Job, ranks: Sequence[ProcessHost], listening: socket.socket) -> None:
        self.started = 0
        self._job, self._ranks, self._socket = job, ranks, listening
        self._hosts: list[_HelperHost] = []
        self._channels: list[Channel] = []
        for host in ranks:
            host.descendants.on_add = self._count_a_process

    def _count_a_process(self) -> None:
        self.started += 1

    def children(self) -> set[int]:
        return {pid for host in self._ranks for pid in host.descendants.running_children()}

    def arrivals(self) -> list[tuple[HelperArrival, Callable[[bool], Host | None]]]:
        found: list[tuple[HelperArrival, Callable[[bool], Host | None]]] = []
        with contextlib.suppress(BlockingIOError, ConnectionError, EOFError):
            while True:
                with self._socket.accept()[0] as connection:
                    connection.setblocking(True)
                    connection.recv(1)
                    self._channels.append(channel := Channel(connection.detach()))
                arrival = channel.receive()[1]
                found.append((arrival, functools.partial(self._answer, arrival, channel)))
        return found

    def _answer(self, arrival: HelperArrival, channel: Channel, admits: bool) -> Host | None:
        if not admits:
            with contextlib.suppress(ConnectionError):
                channel.send(None)
            return None
        # The rank's faults count only its own calls, and its function need not be picklable.
        program = Script("") if self._job.is_script else Function(bool)
        job = dataclasses.replace(self._job, program=program, faults=(), instrumentation=None)
        admission = Admission(job, arrival.rank, job.world + len(self._hosts))
        host = _HelperHost(admission, arrival.pids[0], channel, self._ranks[arrival.rank])
        self._hosts.append(host)
        return host

    def close(self) -> None:
        for host in self._ranks:
            host.descendants.on_add = bool
        for host in self._hosts:
            host.stop()
        for channel in self._channels:
            channel.close()


@contextlib.contextmanager
def admitting_helpers(engine: Engine, job: Job, ranks: Sequence[ProcessHost]) -> Iterator[None]:
    """Without the socket, as where its path is too long, helpers stay real processes."""
    with contextlib.ExitStack() as stack:
        if job.has_emulated_helpers and job.resources.folder is not None:
            listening = stack.enter_context(socket.socket(socket.AF_UNIX))
            with contextlib.suppress(OSError):
                listening.bind(path := socket_path(job.resources.folder))
                stack.callback(os.unlink, path)
                listening.listen(socket.SOMAXCONN)
                listening.setblocking(False)
                listener = engine.helpers.source = _HelperListener(job, ranks, listening)
                stack.callback(listener.close)
        yield
