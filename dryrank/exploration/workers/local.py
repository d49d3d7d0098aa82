"""Doing tasks in other processes, and getting the answers back in the order asked."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, NoReturn, Protocol

import psutil

from emulator.errors import InputError, MachineError
from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.servers import pool
from emulator.launch import launcher

Work = Callable[[Any], Any]

# torch keeps a little for every thread that it has seen, and a program may leak more.
TASKS_IN_A_LIFE = 1000

_TIME_TO_LEAVE = 5
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main()"


class Workers(Protocol):
    width: int  # how many tasks it pays to have handed in

    def submit(self, task: object) -> None: ...

    def take(self) -> Any:
        """The answer to the oldest task."""

    def settle(self) -> None:
        """Returns once nothing is running. Nothing starts before the next `submit` or `take`."""

    def drop(self) -> None:
        """Forgets the tasks whose answers have not been taken."""

    def close(self) -> None: ...


class InProcess:
    width = 1

    def __init__(self, work: Work) -> None:
        self._work = work
        self._tasks: deque[object] = deque()
        self.submit: Callable[[object], None] = self._tasks.append

    def take(self) -> Any:
        return self._work(self._tasks.popleft())

    def settle(self) -> None:
        pass

    def drop(self) -> None:
        self._tasks.clear()

    close = drop


def cores() -> list[int]:
    """Those that this process may use."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def shipped(work: Work) -> bytes:
    from emulator.hosts.pickling import module_state

    try:
        return module_state.dumps(work)
    except Exception as error:
        raise InputError(f"the program cannot be sent to another process: {error}") from None


@dataclass(eq=False)
class _Worker:
    line: socket.socket
    channel: Channel
    process: psutil.Process
    core: int
    tasks: int = 0
    doing: int | None = None  # the number of its task

    def fileno(self) -> int:
        return self.line.fileno()

    def dismiss(self) -> None:
        self.line.close()
        if self.doing is not None:
            with contextlib.suppress(psutil.Error):
                self.process.terminate()


def _see_off(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.dismiss()
    for stubborn in psutil.wait_procs([it.process for it in workers], _TIME_TO_LEAVE)[1]:
        stubborn.kill()
        stubborn.wait()


class Processes:
    """Forks of this process, which have its imports; or new interpreters where that is unsafe."""

    def __init__(self, work: Work, count: int) -> None:
        self.width = 4 * count
        self._work = work
        self._data = None if launcher.can_fork_here() else shipped(work)
        self._workers: list[_Worker] = []
        self._backlog: deque[tuple[int, object]] = deque()
        self._answers: dict[int, Any] = {}
        self._submitted = self._taken = 0
        try:
            for core in itertools.islice(itertools.cycle(cores()), count):
                self._start(core)
        except BaseException:
            self.close()
            raise

    def _start(self, core: int) -> None:
        ours, theirs = socket.socketpair()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()  # or a fork would write it again
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a fork beside threads, and of a Popen let go
            if self._data is not None:
                words = [str(theirs.fileno()), str(core), *pool.import_path()]
                pid = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, *words],
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                ).pid
            elif (pid := pool.fork_with_warm_servers()) == 0:
                for other in (ours, *(worker.line for worker in self._workers)):
                    other.close()
                _serve(Channel(theirs.fileno(), theirs.fileno()), lambda: self._work, core)
        channel = Channel(ours.fileno(), ours.fileno())
        self._workers.append(_Worker(ours, channel, psutil.Process(pid), core))

    def submit(self, task: object) -> None:
        self._backlog.append((self._submitted, task))
        self._submitted += 1
        self._hand_out()

    def _hand_out(self) -> None:
        for worker in self._workers:
            if self._backlog and worker.doing is None:
                worker.doing, task = self._backlog.popleft()
                with contextlib.suppress(ConnectionError):  # `_collect` finds out
                    if self._data is not None and worker.tasks == 0:
                        worker.channel.send(self._data)
                    worker.channel.send(task)
                worker.tasks += 1

    def _busy(self) -> list[Any]:
        return [worker for worker in self._workers if worker.doing is not None]

    def _collect(self) -> None:
        ready: list[Any] = wait(self._busy())
        for worker in ready:
            try:
                self._answers[worker.doing], worker.doing = worker.channel.receive(), None
            except (EOFError, ConnectionError):
                raise MachineError(
                    "a worker died. A program that takes its process down needs process isolation"
                ) from None
            if worker.tasks >= TASKS_IN_A_LIFE:
                _see_off([worker])
                self._workers.remove(worker)
                self._start(worker.core)

    def take(self) -> Any:
        self._hand_out()
        while self._taken not in self._answers:
            self._collect()
            self._hand_out()
        answer = self._answers.pop(self._taken)
        self._taken += 1
        if isinstance(answer, Exception):
            raise answer
        return answer

    def settle(self) -> None:
        while self._busy():
            self._collect()

    def drop(self) -> None:
        self.settle()
        self._backlog.clear()
        self._answers.clear()
        self._taken = self._submitted

    def close(self) -> None:
        leaving, self._workers = self._workers, []
        _see_off(leaving)


def main() -> None:
    channel = Channel(int(sys.argv[1]), int(sys.argv[1]))
    with pool.keep_warm():
        _serve(channel, lambda: pickle.loads(channel.receive()), int(sys.argv[2]))


def _serve(channel: Channel, load: Callable[[], Work], core: int) -> NoReturn:
    """This never returns into the code that forked it."""
    try:
        if os.getsid(0) != os.getpid():
            os.setsid()  # Ctrl-C is for the coordinator, which passes it on once
        child.die_with_parent()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        os.register_at_fork(after_in_child=channel.close)
        work = load()
        while True:
            task = channel.receive()
            _move_to(core)
            try:
                channel.send(work(task))
            except (InputError, MachineError) as error:
                channel.send(error)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            pool.close_warm_servers()
        finally:
            os._exit(0)


def _move_to(core: int) -> None:
    """A run on threads stays on the core where it starts, which must not be another worker's."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            allowed = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)
