"""The supervisor: the worker process that torchrun starts for each rank.

It imports torch once, and forks the rank anew for every run. Faults kill or stop that child, so
torchrun never sees a failure, and what the child has written outlives it.

For a run that may restart, one supervisor forks an elastic agent. That agent's workers are
supervisors too, each for one attempt, and they do exit as failed when it is to be restarted.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from time import monotonic, monotonic_ns, sleep
from typing import Any, NoReturn, cast

import psutil
import torch
import torch.distributed as dist

from emulator.hosts.process.channel import Channel
from emulator.hosts.process.child import die_with_parent
from emulator.runtime.output import STREAMS
from emulator.temp_folders import remove_folder
from hwmode import protocol
from hwmode.launch import connections, process_tree
from hwmode.rank.gpus import count_gpus, preload
from hwmode.rank.groups import available_backends
from hwmode.rank.lifecycle import run_real_rank

_POLL_INTERVAL = 0.02
_SELF_STOP_TIMEOUT = 1.0
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)


class Supervisor:
    def __init__(self, connection: connections.WorkerConnection) -> None:
        self._connection = connection
        self._rank_pid: int | None = None
        self._store_pid: int | None = None
        self._pipes: dict[int, str] = {}
        self._proceed_fd = -1
        self._folder = self._scratch = ""
        self._got_sigterm = False

    def serve_one_attempt(self) -> None:
        """Serves as an agent's worker. Its SIGTERM may overtake the coordinator's Shutdown."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
        self._connection.send(_worker_info())
        status = self.serve()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if status or self._got_sigterm:
            os._exit(status or 128 + signal.SIGTERM)

    def serve(self) -> int:
        """Executes commands until Shutdown, and returns the exit status that it holds."""
        try:
            while True:
                # The pipe of records closes just before the rank can be waited for.
                is_dying = protocol.RECORDS not in self._pipes.values()
                timeout = None if self._rank_pid is None else 0.001 if is_dying else _POLL_INTERVAL
                ready = select.select([self._connection.fileno(), *self._pipes], [], [], timeout)[0]
                self._relay(ready)
                self._poll_rank()
                if self._connection.fileno() in ready:
                    command = self._connection.receive()
                    if isinstance(command, protocol.Shutdown):
                        return command.status
                    self._execute(command)
        except (EOFError, OSError):
            return 1
        finally:
            self._kill_children()

    def _execute(self, command: protocol.Command) -> None:
        match command:
            case protocol.ReadClock():
                self._connection.send(monotonic_ns())
            case protocol.ServeStore():
                self._connection.send(self._serve_store(command))
            case protocol.KillStore() if self._store_pid is not None:
                os.kill(self._store_pid, signal.SIGKILL)
                os.waitpid(self._store_pid, 0)
                self._store_pid = None
            case protocol.StartRank():
                self._start(command)
            case protocol.Proceed():
                with contextlib.suppress(OSError):
                    os.write(self._proceed_fd, b".")
            case protocol.SendSignal(number) if self._rank_pid is not None:
                self._signal(self._rank_pid, number)
            case protocol.Terminate() if self._rank_pid is not None:
                process_tree.terminate(self._rank_pid)
            case protocol.StopRun():
                self._kill_children()
                self._drain()
                self._close_pipes()
                self._connection.send(protocol.RunStopped())

    def _relay(self, ready: list[int]) -> None:
        for fd in self._pipes.keys() & ready:
            if data := os.read(fd, 1 << 16):
                self._connection.send(protocol.PipeData(self._pipes[fd], data))
            else:
                del self._pipes[fd]
                os.close(fd)

    def _drain(self) -> None:
        deadline = monotonic() + 1  # a child of the rank may go on writing
        while (ready := select.select(list(self._pipes), [], [], 0)[0]) and monotonic() < deadline:
            self._relay(ready)

    def _poll_rank(self) -> None:
        if self._rank_pid is not None and (ended := os.waitpid(self._rank_pid, os.WNOHANG))[0]:
            exited = protocol.RankExited(monotonic_ns(), os.waitstatus_to_exitcode(ended[1]))
            # The rank's own children would keep its connections open.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._rank_pid, signal.SIGKILL)
            self._rank_pid = None
            self._drain()
            self._connection.send(exited)

    @staticmethod
    def _signal(pid: int, number: int) -> None:
        if number == signal.SIGCONT:
            # A stalling rank stops itself just after it reports that, so wait until it has.
            deadline = monotonic() + _SELF_STOP_TIMEOUT
            while monotonic() < deadline and psutil.Process(pid).status() != psutil.STATUS_STOPPED:
                sleep(0.001)
        os.kill(pid, number)

    def _fork(self) -> int:
        if (pid := os.fork()) == 0:
            self._connection.close()
            self._close_pipes()
        return pid

    def _serve_store(self, command: protocol.ServeStore) -> protocol.StoreInfo | str:
        serve = _run_store if command.agent is None else _prepare_agent(command.agent)
        try:
            self._scratch = os.path.join(process_tree.make_process_folder(), "scratch")
            os.mkdir(self._scratch)
            ours, theirs = (Channel(end.detach()) for end in socket.socketpair())
            self._store_pid = self._fork()
        except OSError as error:
            return _cannot_serve(command, error)
        if self._store_pid == 0:
            try:
                ours.close()
                serve(command.host, *_listen(command, self._scratch, theirs))
            finally:
                os._exit(1)
        theirs.close()
        with contextlib.closing(ours):
            return cast(protocol.StoreInfo | str, ours.receive())

    def _start(self, command: protocol.StartRank) -> None:
        preload(command.preloads.torch)
        self._pipes, write_ends = {}, {}
        for name in (*STREAMS, protocol.RECORDS, protocol.STACK):
            read_end, write_ends[name] = os.pipe()
            self._pipes[read_end] = name
        proceed_fd, self._proceed_fd = os.pipe()
        self._folder = process_tree.make_process_folder()
        self._rank_pid = self._fork()
        if self._rank_pid == 0:
            run_real_rank(command, write_ends, proceed_fd, self._folder)
        for fd in (proceed_fd, *write_ends.values()):
            os.close(fd)

    def _close_pipes(self) -> None:
        for fd in {*self._pipes, self._proceed_fd} - {-1}:
            os.close(fd)
        self._pipes, self._proceed_fd = {}, -1

    def _kill_children(self) -> None:
        with process_tree.uninterrupted():
            process_tree.kill_descendants(os.getpid())
            process_tree.reap_children()
            self._rank_pid = self._store_pid = None
            for folder in (self._folder, os.path.dirname(self._scratch)):
                remove_folder(folder)


def _cannot_serve(command: protocol.ServeStore, error: OSError) -> str:
    cause = os.strerror(error.errno or 0)
    return f"cannot serve a store on {command.host}, port {command.port}: {cause}"


def _listen(command: protocol.ServeStore, scratch: str, answer: Channel) -> tuple[int, int]:
    """Runs in the store's process. Returns the port and its socket, or exits."""
    try:
        if command.namespace is not None:
            command.namespace.enter()
        listener = connections.listen(command.host, command.port)
        with connections.listen(command.host) as spare:
            port, spare_port = listener.getsockname()[1], spare.getsockname()[1]
    except OSError as error:
        answer.send(_cannot_serve(command, error))
        os._exit(1)
    answer.send(protocol.StoreInfo(port, spare_port, scratch))
    answer.close()
    return port, listener.detach()


def _run_store(host: str, port: int, fd: int) -> NoReturn:
    die_with_parent()
    _store = dist.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=fd)
    while True:
        signal.pause()


def _prepare_agent(agent: protocol.AgentSpec) -> Callable[[str, int, int], NoReturn]:
    from hwmode.rank.agent import run_agent  # late, as few runs need the launcher's modules

    preload(agent.preloads.torch)
    return functools.partial(run_agent, agent, work=_run_agent_worker)


def _run_agent_worker(coordinator: str) -> None:
    _set_up_process()
    Supervisor(connections.connect(coordinator)).serve_one_attempt()


@functools.cache  # an agent's workers inherit it
def _gpus() -> tuple[str, ...]:
    count, visible = count_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(visible.split(",")[:count] if visible else map(str, range(count)))


def _worker_info() -> protocol.WorkerInfo:
    return protocol.WorkerInfo(
        int(os.environ["RANK"]),
        int(os.environ.get("GROUP_RANK", 0)),
        _gpus(),
        available_backends(),
        torch.__version__,
        int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )


def _connect_to_coordinator(under_torchrun: bool) -> tuple[connections.WorkerConnection, object]:
    """Under the user's torchrun, rank 0 knows the address and the others get it from the store."""
    address = os.environ.pop(connections.ADDRESS_VARIABLE, None)
    store: Any = None
    if under_torchrun:
        store, _, _ = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    key = f"dryrank/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/coordinator"
    if address and store:
        store.set(key, address)
    return connections.connect(address or store.get(key).decode()), store


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _set_up_process() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _exit_on_signal)
    process_tree.adopt_orphans()


def main(under_torchrun: bool) -> int:
    """Returns the coordinator's exit status, which is what the user's own torchrun should see."""
    _set_up_process()
    try:
        info = _worker_info()  # first, as it may take longer than the coordinator waits for it
        connection, store = _connect_to_coordinator(under_torchrun)
        connection.send(info)
        # The store must last until the first command, which comes once all have connected.
        connection.poll(_RENDEZVOUS_TIMEOUT.total_seconds())
    except (OSError, RuntimeError) as error:
        print(f"dryrank: rank {os.environ['RANK']} cannot reach rank 0: {error}", file=sys.stderr)
        return 3
    del store
    return Supervisor(connection).serve()


if __name__ == "__main__":
    status = main(under_torchrun="--under-torchrun" in sys.argv)
    os._exit(status)  # unloading torch takes a second
