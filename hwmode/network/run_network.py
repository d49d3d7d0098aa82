"""A run's own network, as the coordinator sees it."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from emulator.comm.links.faults import lasting_injections
from emulator.errors import MachineError, Skipped
from emulator.hosts.process.channel import Channel
from emulator.model.faults.fault import ON_THE_NETWORK, Fault, FaultKind
from emulator.model.job import Job
from emulator.model.trace.injections import Injection
from hwmode.network.impairments import Impairment, bytes_per_nanosecond
from hwmode.network.namespaces import Namespace
from hwmode.network.switch import StartAttempt
from hwmode.settings import torchrun_rank

_FASTEST_THROTTLE = 1 / 8  # bytes in a real nanosecond, which is 1 Gbps


def _network_faults(job: Job) -> list[Fault]:
    return [fault for fault in job.faults if fault.kind in ON_THE_NETWORK]


def _refusal(fault: Fault, cause: str) -> Skipped:
    return Skipped(f"a real `{fault.kind.value}` needs network namespaces, {cause}")


def check_network_faults(job: Job, time_scale: float) -> None:
    for fault in _network_faults(job):
        if sys.platform != "linux":
            raise _refusal(fault, "which only Linux has")
        if torchrun_rank() is not None:
            raise _refusal(fault, "which dryrank does not make under your own torchrun")
        is_throttle = fault.kind is FaultKind.THROTTLE
        if is_throttle and (rate := bytes_per_nanosecond(fault) / time_scale) > _FASTEST_THROTTLE:
            raise Skipped(
                f"a real `throttle` to {rate * 8:.3g}Gbps would slow nothing: "
                f"the ranks' own network is good for {_FASTEST_THROTTLE * 8:g}Gbps"
            )


class RunNetwork:
    """It lasts through the run's restarts."""

    def __init__(self, namespaces: Sequence[Namespace], channel: Channel, listener: socket.socket):
        *self.of_ranks, self.of_launcher = namespaces
        self.listener = listener  # on the launcher's loopback, for an agent's workers
        self._channel = channel
        self._job: Job | None = None
        self._injections: list[Injection] = []

    def start_attempt(self, job: Job, origin: int, time_scale: float) -> list[Injection]:
        """Returns the faults of earlier attempts that go on."""
        lasting = lasting_injections(self._injections, self._job or job, job, job.start)
        self._job, self._injections = job, []
        self._command(StartAttempt(origin, time_scale))
        for injection in lasting:
            self.inject(injection)
        return lasting

    def inject(self, injection: Injection) -> None:
        """Returns once the fault holds."""
        assert self._job is not None
        self._injections.append(injection)
        self._command(Impairment(injection, self._job))

    def fileno(self) -> int:
        return self._channel.fd

    def check(self) -> None:
        """Call it when `fileno` is readable. Without the switch, the ranks would seem to hang."""
        if self._channel.poll(0):
            with _reporting_loss():
                self._channel.receive()

    def _command(self, command: StartAttempt | Impairment) -> None:
        with _reporting_loss():
            self._channel.send(command)
            self._channel.receive()


@contextlib.contextmanager
def _reporting_loss() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise MachineError("the switch between the ranks' network namespaces was lost") from None


@contextlib.contextmanager
def network_for(job: Job, launch: Mapping[str, Any]) -> Iterator[RunNetwork | None]:
    """A job with no network fault gets none. `launch` has the options for starting a process."""
    if not (faults := _network_faults(job)):
        yield None
        return
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            command = [sys.executable, "-m", "hwmode.network", str(job.world)]
            switch = subprocess.Popen(command, stdin=theirs.fileno(), **launch)
        try:
            channel = Channel(ours.fileno())
            with _reporting_loss():
                if isinstance(namespaces := channel.receive(), str):
                    raise _refusal(faults[0], f"which cannot be made here ({namespaces})")
                (fd,) = socket.recv_fds(ours, 1, 1)[1]
            with socket.socket(fileno=fd) as listener:
                yield RunNetwork(namespaces, channel, listener)
        finally:
            switch.kill()
            switch.wait()
