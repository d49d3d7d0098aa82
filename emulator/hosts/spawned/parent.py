"""The parent's side of spawning: `Process.start` starts an emulated rank."""

from __future__ import annotations

import contextlib
import inspect
import io
import multiprocessing.context
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partialmethod
from multiprocessing.popen_spawn_posix import _DupFd
from typing import Any

import torch.distributed as dist

from emulator.comm.protocol import Completion, ExitCodeRead, Reaped, Signal, Spawn
from emulator.cuda.devices import Gpus, current_gpus
from emulator.hosts.process.host import rank_file
from emulator.hosts.process.servers.pool import can_fork, import_path
from emulator.hosts.seams import can_fork_this_process, keep_to_one_thread
from emulator.hosts.spawned import child as spawned_child
from emulator.hosts.spawned.host import socket_path
from emulator.model.trace.waits import PARENT
from emulator.runtime import process_waits
from emulator.runtime.current_rank import driving, summon
from emulator.runtime.patches import Patches
from emulator.runtime.process_waits import ProcessWaits
from emulator.runtime.rank import Rank

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from emulator.launch.worker import spawned_rank_main; spawned_rank_main()"
)
_NOT_FATAL = {0, signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
_STOPPING = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_real_kill = inspect.unwrap(os.kill)


class SpawnedRanks:
    """The ranks that a parent has started and that have not exited."""

    def __init__(self, rank: Rank) -> None:
        self.living: dict[int, RankPopen] = {}  # by pid


def has_process_group() -> bool:
    return dist.is_initialized()


class RankPopen:
    """Replaces multiprocessing's Popen for a process that is a rank."""

    DupFd = _DupFd
    is_a_rank = True

    def __init__(self, parent: Rank, process: Any) -> None:
        self.parent = parent
        self._fds: list[int] = []
        self.returncode: int | None = None
        try:
            self._start(process)
        finally:
            while self._fds:
                os.close(self._fds.pop())
        self.sentinel, self._sentinel_writer = os.pipe()
        self.close = multiprocessing.util.Finalize(self, _close_sentinel, (parent, self.sentinel))
        parent.part(ProcessWaits).sentinels.add(self.sentinel)
        parent.part(SpawnedRanks).living[self.pid] = self
        parent.tell(Spawn(self._op, self.pid, has_process_group()))

    def duplicate_for_child(self, fd: int) -> int:
        self._fds.append(os.dup(fd))
        return self._fds[-1]

    def _start(self, process: Any) -> None:
        job, preparation = self.parent.job, None
        assert job.spawning is not None
        is_a_fork = (process._start_method or multiprocessing.get_start_method()) == "fork"
        can_be_a_fork = is_a_fork or (can_fork() and can_fork_this_process())
        if not is_a_fork:
            preparation = dict(multiprocessing.spawn.get_preparation_data(process.name))
            preparation["authkey"] = bytes(preparation["authkey"])
            for key in ("init_main_from_path", "init_main_from_name"):
                if can_be_a_fork and not job.is_script:
                    preparation.pop(key, None)  # the main module is pytest's
            process = self._pickled(process)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(socket_path(job.spawning.folder))
            self._fds.append(connection.detach())
        self._op = self.parent.new_op(self)
        *argument_fds, engine_fd = self._fds
        spec = spawned_child.SpawnedRankSpec(
            job, job.spawning.folder, self._op, engine_fd, tuple(argument_fds), preparation, process
        )
        # Only a script's fork loses its GPUs: pytest's process may have used them in another test.
        gpus = current_gpus() if is_a_fork and job.is_script else None
        keeps_gpus = gpus is None or not gpus.is_initialized
        self.pid = _fork(spec, keeps_gpus) if can_be_a_fork else _start_an_interpreter(spec)

    def _pickled(self, process: Any) -> bytes:
        """Pickles as the spawn method does: it refuses some objects, and shares tensors."""
        multiprocessing.context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            multiprocessing.reduction.dump(process, buffer := io.BytesIO())
        finally:
            multiprocessing.context.set_spawning_popen(None)
        return buffer.getvalue()

    def complete(self, completion: Completion) -> None:
        reaped: Reaped = completion.process_event
        self.mark_exited(reaped.code)

    def mark_exited(self, code: int) -> None:
        with contextlib.suppress(OSError):
            _real_kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.returncode = code
        del self.parent.part(SpawnedRanks).living[self.pid]
        with contextlib.suppress(OSError):
            # closing is not enough, since later forks hold this end too
            os.write(self._sentinel_writer, b".")
        os.close(self._sentinel_writer)

    def poll(self) -> int | None:
        if self.returncode is None and driving() is self.parent:
            self.parent.part(ProcessWaits).charge_poll()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            if driving() is not self.parent:
                self.parent.refuse("joining a spawned rank, except on the parent's main thread")
            waits = self.parent.part(ProcessWaits)
            waits.until(lambda _: self.returncode is not None, timeout, is_for_an_exit=True)
        return self.poll()

    def send_signal(self, number: int) -> None:
        if number in _STOPPING:
            self.parent.refuse("stopping a spawned rank with a signal; the `stall` fault does it")
        if self.returncode is None and number not in _NOT_FATAL:
            tell = self.parent.tell if driving() is self.parent else self.parent.line.tell
            tell(Signal(self._op, number))

    terminate = partialmethod(send_signal, signal.SIGTERM)
    kill = partialmethod(send_signal, signal.SIGKILL)
    interrupt = partialmethod(send_signal, signal.SIGINT)


def _close_sentinel(parent: Rank, sentinel: int) -> None:
    parent.part(ProcessWaits).sentinels.discard(sentinel)
    os.close(sentinel)


def _fork(spec: spawned_child.SpawnedRankSpec, keeps_gpus: bool) -> int:
    multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
    if spec.preparation is not None:
        spawned_child.user_modules()  # each fork asks, and thousands of origins are then cached
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        pid = os.fork()
    if pid == 0:
        try:
            Gpus.is_bad_fork = not keeps_gpus
            keep_to_one_thread(patches := Patches())
            with patches:
                spawned_child.run_and_exit(spec)
        except BaseException:
            traceback.print_exc()
        finally:
            inspect.unwrap(os._exit)(1)
    return pid


def _start_an_interpreter(spec: spawned_child.SpawnedRankSpec) -> int:
    tracker = spawned_child.tracker.getfd()
    file = rank_file(spec.folder, spec.op, "spec")
    file.write_bytes(pickle.dumps((tracker, spec)))
    argv = [sys.executable, "-u", "-c", _BOOT, str(file), *import_path()]
    fds = [spec.engine_fd, tracker, *spec.argument_fds]
    return multiprocessing.util.spawnv_passfds(os.fsencode(sys.executable), argv, fds)


def _start(start: Callable[[Any], None], process: Any) -> None:
    parent = None if process_waits.is_from_worker_library() or not summon() else driving()
    if parent is None or parent.index != PARENT:
        start(process)
        return

    def launch(process: Any) -> RankPopen:
        del process._Popen
        return RankPopen(parent, process)

    process._Popen = launch
    inspect.unwrap(start)(process)  # bypasses the wrapper that would count it as a helper


def _kill(kill: Callable[[int, int], None], pid: int, number: int) -> None:
    rank = driving()
    if rank and (child := rank.part(SpawnedRanks).living.get(pid)):
        child.send_signal(number)
    else:
        kill(pid, number)


def _exit_code(process: Any) -> int | None:
    code: int | None = _REAL_EXIT_CODE.fget(process)
    if code and isinstance(process._popen, RankPopen):
        process._popen.parent.line.tell(ExitCodeRead())
    return code


_REAL_EXIT_CODE = vars(multiprocessing.process.BaseProcess)["exitcode"]


def install(patches: Patches) -> None:
    process_waits.install(patches)
    patches.wrap(multiprocessing.process.BaseProcess, "start", _start)
    patches.set(multiprocessing.process.BaseProcess, "exitcode", property(_exit_code))
    patches.wrap(os, "kill", _kill)
