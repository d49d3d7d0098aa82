"""The process that the launcher starts for each rank.

It imports torch once, and forks the rank anew for every run. Faults kill or stop that child, so the
launcher never sees a failure, and what the child has written outlives it.

For a run that may restart, one of them forks an elastic agent. That agent's workers are supervisors
too, each for one attempt, and these do exit as their ranks did.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import select
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from time import monotonic, monotonic_ns, sleep
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from emulator.hosts.process.child import die_with_parent
from emulator.hosts.process.preload.modules import import_quietly
from emulator.runtime.output import STREAMS
from emulator.temp_folders import remove_folder
from hwmode import protocol
from hwmode.launch import connections, process_tree
from hwmode.rank.groups import available_backends
from hwmode.rank.lifecycle import live

_PR_SET_CHILD_SUBREAPER = 36
_LOOK_EVERY = 0.02
_TIME_TO_STOP_ITSELF = 1.0
_TIME_TO_MEET = timedelta(minutes=10)


class Supervisor:
    def __init__(self, link: connections.Link) -> None:
        self._link = link
        self._rank: int | None = None  # the processes' ids
        self._store: int | None = None
        self._pipes: dict[int, str] = {}
        self._cue = -1
        self._folder = self._scratch = ""
        self._is_terminated = self._has_said_so = False

    def serve_an_agent(self) -> None:
        """For one attempt. The agent's SIGTERM is meant for the rank, so this outlasts it."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))
        self._link.send(_seat())
        status = self.serve()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if status or self._is_terminated:
            os._exit(status or 128 + signal.SIGTERM)

    def serve(self) -> int:
        """Until it is dismissed. Returns the coordinator's exit status."""
        try:
            while True:
                # The pipe of records closes just before the rank can be waited for.
                is_dying = protocol.RECORDS not in self._pipes.values()
                patience = None if self._rank is None else 0.001 if is_dying else _LOOK_EVERY
                ready = select.select([self._link.fileno(), *self._pipes], [], [], patience)[0]
                self._relay(ready)
                self._check_on_the_rank()
                if self._is_terminated and not self._has_said_so and self._rank is not None:
                    self._has_said_so = True
                    self._link.send(protocol.AgentTerminating())
                if self._link.fileno() in ready:
                    order = self._link.receive()
                    if isinstance(order, protocol.Shutdown):
                        return order.status
                    self._obey(order)
        except (EOFError, OSError):
            return 1
        finally:
            self._end_everything()

    def _obey(self, order: protocol.Command) -> None:
        match order:
            case protocol.ReadClock():
                self._link.send(monotonic_ns())
            case protocol.ServeStore():
                self._link.send(self._serve_store(*order))
            case protocol.KillStore() if self._store is not None:
                os.kill(self._store, signal.SIGKILL)
                os.waitpid(self._store, 0)
                self._store = None
            case protocol.StartRank():
                self._start(order)
            case protocol.Proceed():
                with contextlib.suppress(OSError):
                    os.write(self._cue, b".")
            case protocol.SendSignal(number) if self._rank is not None:
                self._signal(self._rank, number)
            case protocol.StopRun():
                self._end_everything()
                self._drain()
                self._close_pipes()
                self._link.send(protocol.RunStopped())

    def _relay(self, ready: list[int]) -> None:
        for fd in self._pipes.keys() & ready:
            if data := os.read(fd, 1 << 16):
                self._link.send(protocol.PipeData(self._pipes[fd], data))
            else:
                del self._pipes[fd]
                os.close(fd)

    def _drain(self) -> None:
        until = monotonic() + 1  # a child of the rank may go on writing
        while (ready := select.select(list(self._pipes), [], [], 0)[0]) and monotonic() < until:
            self._relay(ready)

    def _check_on_the_rank(self) -> None:
        if self._rank is not None and (ended := os.waitpid(self._rank, os.WNOHANG))[0]:
            death = protocol.RankExited(monotonic_ns(), os.waitstatus_to_exitcode(ended[1]))
            # Its forks hold its connections open.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._rank, signal.SIGKILL)
            self._rank = None
            self._drain()
            self._link.send(death)

    @staticmethod
    def _signal(pid: int, number: int) -> None:
        # A rank stops itself just after it says so, and must not be woken before that.
        until = monotonic() + _TIME_TO_STOP_ITSELF * (number == signal.SIGCONT)
        while monotonic() < until and psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            sleep(0.001)
        os.kill(pid, number)

    def _fork(self) -> int:
        if (pid := os.fork()) == 0:
            self._link.close()
            self._close_pipes()
        return pid

    def _serve_store(
        self, host: str, port: int, agency: protocol.AgentSpec | None
    ) -> protocol.StoreInfo | str:
        serve = _be_the_store if agency is None else _prepare_an_agent(agency)
        try:
            self._scratch = os.path.join(process_tree.make_a_folder(), "scratch")
            os.mkdir(self._scratch)
            with connections.listen(host, port) as listener, connections.listen(host) as spare:
                port, spare_port = listener.getsockname()[1], spare.getsockname()[1]
                self._store = self._fork()
                if self._store == 0:
                    spare.close()
                    serve(host, port, listener.detach())
        except OSError as error:
            return f"cannot serve a store on {host}, port {port}: {os.strerror(error.errno or 0)}"
        return protocol.StoreInfo(port, spare_port, self._scratch)

    def _start(self, order: protocol.StartRank) -> None:
        for module in order.preloads:
            import_quietly(module)
        pipes = {name: os.pipe() for name in (*STREAMS, protocol.RECORDS, protocol.STACK)}
        cue, self._cue = os.pipe()
        self._pipes = {ours: name for name, (ours, _) in pipes.items()}
        self._folder = process_tree.make_a_folder()
        self._rank = self._fork()
        if self._rank == 0:
            live(order, {name: theirs for name, (_, theirs) in pipes.items()}, cue, self._folder)
        for fd in (cue, *(theirs for _, theirs in pipes.values())):
            os.close(fd)

    def _close_pipes(self) -> None:
        for fd in {*self._pipes, self._cue} - {-1}:
            os.close(fd)
        self._pipes, self._cue = {}, -1

    def _end_everything(self) -> None:
        with process_tree.uninterrupted():
            process_tree.kill_descendants(os.getpid())
            process_tree.reap_children()
            self._rank = self._store = None
            for folder in (self._folder, os.path.dirname(self._scratch)):
                remove_folder(folder)


def _be_the_store(host: str, port: int, fd: int) -> NoReturn:
    try:
        die_with_parent()
        store = dist.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=fd)
        while store:
            signal.pause()
    finally:
        os._exit(1)


def _prepare_an_agent(agency: protocol.AgentSpec) -> Callable[[str, int, int], NoReturn]:
    from hwmode.rank.agent import be_the_agent  # late, as few runs need the launcher's modules

    for module in agency.preloads:
        import_quietly(module)
    return functools.partial(be_the_agent, agency, work=_work_for_an_agent)


def _work_for_an_agent(coordinator: str) -> None:
    _take_charge()
    Supervisor(connections.dial(connections.Address.parse(coordinator))).serve_an_agent()


def _seat() -> protocol.WorkerInfo:
    count = torch.cuda.device_count()  # which does not initialise CUDA, so forks can
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = named.split(",")[:count] if named else map(str, range(count))
    return protocol.WorkerInfo(
        int(os.environ["RANK"]),
        int(os.environ.get("GROUP_RANK", 0)),
        tuple(gpus),
        available_backends(),
        torch.__version__,
        int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )


def _find_the_coordinator(is_guest: bool) -> tuple[connections.Link, object]:
    """Under the user's torchrun, rank 0 knows the address and the others get it from the store."""
    given = os.environ.pop(connections.ADDRESS_VARIABLE, None)
    store: Any = next(dist.rendezvous("env://", timeout=_TIME_TO_MEET))[0] if is_guest else None
    key = f"dryrank/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/coordinator"
    if given and store:
        store.set(key, given)
    return connections.dial(connections.Address.parse(given or store.get(key).decode())), store


def _leave(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _take_charge() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _leave)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that no orphan gets away


def main(is_guest: bool) -> int:
    """A guest was started by the user's torchrun, and exits as the coordinator does."""
    _take_charge()
    try:
        link, store = _find_the_coordinator(is_guest)
        link.send(_seat())
        link.poll(_TIME_TO_MEET.total_seconds())  # by its first order, all have come
    except (OSError, RuntimeError) as error:
        print(f"dryrank: rank {os.environ['RANK']} cannot reach rank 0: {error}", file=sys.stderr)
        return 3
    del store
    return Supervisor(link).serve()


if __name__ == "__main__":
    status = main(is_guest="--guest" in sys.argv)
    os._exit(status)  # unloading torch takes a second
