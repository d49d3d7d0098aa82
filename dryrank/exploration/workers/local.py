"""Executors that run tasks on this machine, and return the results in submission order."""

from __future__ import annotations

import contextlib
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
from emulator.launch import process_ranks

TaskFunction = Callable[[Any], Any]

# torch keeps a little for every thread that it has seen, and a program may leak more.
MAX_TASKS_PER_WORKER = 1000

_EXIT_TIMEOUT = 5
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main()"


class Executor(Protocol):
    queue_depth: int  # the number of submitted tasks that keeps all workers busy

    def submit(self, task: object) -> None: ...

    def next_result(self) -> Any:
        """Waits for the result of the oldest task."""

    def wait_idle(self) -> None:
        """Waits until no task runs. None starts before the next `submit` or `next_result`."""

    def discard_pending(self) -> None:
        """Forgets the tasks whose results have not been returned."""

    def close(self) -> None: ...


class InlineExecutor:
    queue_depth = 1

    def __init__(self, function: TaskFunction) -> None:
        self._function = function
        self._tasks: deque[object] = deque()
        self.submit: Callable[[object], None] = self._tasks.append

    def next_result(self) -> Any:
        return self._function(self._tasks.popleft())

    def wait_idle(self) -> None:
        pass

    def discard_pending(self) -> None:
        self._tasks.clear()

    close = discard_pending


def cores() -> list[int]:
    """Returns the cores that this process may use."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def pickle_function(function: TaskFunction) -> bytes:
    from emulator.hosts.pickling import module_state

    try:
        return module_state.dumps(function)
    except Exception as error:
        raise InputError(f"the program cannot be sent to another process: {error}") from None


@dataclass(eq=False)
class _WorkerProcess:
    connection: socket.socket
    channel: Channel
    process: psutil.Process
    task_count: int = 0
    current_task: int | None = None  # its number

    def fileno(self) -> int:
        return self.connection.fileno()

    def stop(self) -> None:
        self.connection.close()
        if self.current_task is not None:
            with contextlib.suppress(psutil.Error):
                self.process.terminate()


def _stop_workers(workers: list[_WorkerProcess]) -> None:
    for worker in workers:
        worker.stop()
    for survivor in psutil.wait_procs([worker.process for worker in workers], _EXIT_TIMEOUT)[1]:
        survivor.kill()
        survivor.wait()


class ProcessExecutor:
    """Workers are forks, which inherit the imports, or new interpreters where forking is unsafe."""

    def __init__(self, function: TaskFunction, count: int) -> None:
        self.queue_depth = 4 * count
        self._function = function
        self._pickled = None if process_ranks.can_fork_here() else pickle_function(function)
        self._workers: list[_WorkerProcess] = []
        self._backlog: deque[tuple[int, object]] = deque()
        self._results: dict[int, Any] = {}
        self._submitted = self._returned = 0
        try:
            for _ in range(count):
                self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()  # or a fork would write it again
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about forking with threads, and an unwaited Popen
            if self._pickled is not None:
                arguments = [str(theirs.fileno()), *pool.import_path()]
                pid = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *arguments],
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                ).pid
            elif (pid := pool.fork_with_warm_servers()) == 0:
                for other in (ours, *(worker.connection for worker in self._workers)):
                    other.close()
                _serve(Channel(theirs.fileno()), lambda: self._function)
        channel = Channel(ours.fileno())
        self._workers.append(_WorkerProcess(ours, channel, psutil.Process(pid)))

    def submit(self, task: object) -> None:
        self._backlog.append((self._submitted, task))
        self._submitted += 1
        self._dispatch()

    def _dispatch(self) -> None:
        for worker in self._workers:
            if self._backlog and worker.current_task is None:
                worker.current_task, task = self._backlog.popleft()
                with contextlib.suppress(ConnectionError):  # `_collect` reports a dead worker
                    if self._pickled is not None and worker.task_count == 0:
                        worker.channel.send(self._pickled)
                    worker.channel.send(task)
                worker.task_count += 1

    def _busy(self) -> list[Any]:
        return [worker for worker in self._workers if worker.current_task is not None]

    def _collect(self) -> None:
        ready: list[Any] = wait(self._busy())
        for worker in ready:
            try:
                self._results[worker.current_task] = worker.channel.receive()
                worker.current_task = None
            except (EOFError, ConnectionError):
                raise MachineError(
                    "a worker died. A program that takes its process down needs process isolation"
                ) from None
            if worker.task_count >= MAX_TASKS_PER_WORKER:
                _stop_workers([worker])
                self._workers.remove(worker)
                self._start()

    def next_result(self) -> Any:
        self._dispatch()
        while self._returned not in self._results:
            self._collect()
            self._dispatch()
        result = self._results.pop(self._returned)
        self._returned += 1
        if isinstance(result, Exception):
            raise result
        return result

    def wait_idle(self) -> None:
        while self._busy():
            self._collect()

    def discard_pending(self) -> None:
        self.wait_idle()
        self._backlog.clear()
        self._results.clear()
        self._returned = self._submitted

    def close(self) -> None:
        stopping, self._workers = self._workers, []
        _stop_workers(stopping)


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    with pool.keep_warm():
        _serve(channel, lambda: pickle.loads(channel.receive()))


def _serve(channel: Channel, load: Callable[[], TaskFunction]) -> NoReturn:
    """The loop of a worker. It exits, so that a fork never returns into its parent's code."""
    try:
        if os.getsid(0) != os.getpid():
            os.setsid()  # Ctrl-C is for the coordinator, which passes it on once
        child.die_with_parent()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        os.register_at_fork(after_in_child=channel.close)
        function = load()
        while True:
            task = channel.receive()
            try:
                channel.send(function(task))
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
