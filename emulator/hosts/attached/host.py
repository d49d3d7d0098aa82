"""The engine's side of an attached rank.

A launcher that saw one rank end would end the others, at a moment that real time decides. So every
process is held until all ranks have ended in virtual time, and only then exits or is killed.
"""

from __future__ import annotations

import contextlib
import signal

import psutil

from emulator.comm.protocol import Exit, Message
from emulator.hosts.attached.listener import Caller
from emulator.hosts.attached.messages import Admission, EarlyExit
from emulator.hosts.attached.relay import Relay, RelayedOutput, Writers
from emulator.hosts.process.host import ProcessHost, RankProcess, dumped_signal
from emulator.model.job import Job
from emulator.runtime.output import STREAMS, Echo


class AttachedHost(ProcessHost):
    def __init__(
        self, job: Job, index: int, caller: Caller, echo: Echo | None, writers: Writers
    ) -> None:
        folder = job.resources.folder
        assert folder is not None
        self._relay = Relay(caller.streams, echo, writers)
        caller.streams = []
        super().__init__(index, folder, None)
        self.output = RelayedOutput(self._relay)
        self.is_held = True
        self.process = caller.process
        self._early_exit = caller.message if isinstance(caller.message, EarlyExit) else None
        self._has_exited = self._early_exit is not None
        if self._early_exit is None or self._early_exit.is_held:
            self.use_socket(caller.channel.detach())
        self.attach(RankProcess(self.process.pid, lambda: -dumped_signal(folder, index)))
        if self._early_exit is None:
            with contextlib.suppress(ConnectionError):  # `receive` reports that it has died
                self.channel.send(Admission(job, index, index))

    def _send(self, message: object) -> None:
        if self._early_exit is None:
            with contextlib.suppress(ConnectionError):
                self.channel.send(message)

    def receive(self, seconds: float) -> list[Message]:
        if self._early_exit is not None:
            return [Exit(self._early_exit.error)]
        messages = super().receive(seconds)
        if messages and isinstance(last := messages[-1], Exit):
            self._has_exited = True
            if last.error and last.error.traceback and self._relay.is_redirected("stderr"):
                self.log(
                    last.error.traceback.text.rstrip()
                )  # on the terminal, the diagnosis has it
            if not self.is_held:
                self.release()
        return messages

    def stop(self) -> None:
        self.mute()
        if not self.is_held:
            self.release()
        elif not (self._has_exited or self._is_waiting):
            self._signal(signal.SIGSTOP)

    def finish_output(self) -> bool:
        """Returns whether any of it goes to a file or a pipe of the command's."""
        is_redirected = any(map(self._relay.is_redirected, STREAMS))
        self.mute()
        self._relay.close()
        return is_redirected

    def release(self, number: int = signal.SIGKILL) -> None:
        """Lets the process exit. If it has not come to its own end, it dies of this signal."""
        self.finish_output()
        if self._has_exited:
            self.child = None
        else:
            self._signal(number)
        super().stop()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.send_signal(number)
