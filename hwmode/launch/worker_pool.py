"""Starting the supervisors with torchrun, keeping them between runs, and shutting them down."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic, monotonic_ns
from typing import Any, NamedTuple, NoReturn

import psutil

from emulator.errors import MachineError
from emulator.hosts.process.servers.pool import import_path
from emulator.model.job import ENVIRONMENT_DEFAULTS
from hwmode import protocol
from hwmode.launch import process_tree
from hwmode.launch.connections import ADDRESS_VARIABLE, CoordinatorServer, WorkerConnection
from hwmode.settings import LOOPBACK, torchrun_rank

START_TIMEOUT = 300.0
_REPLY_TIMEOUT = 30.0
_EXIT_TIMEOUT = 3.0
_CLOCK_READINGS = 5
_BYTES_PER_RANK = 300 << 20  # of a process that has imported torch
_LAUNCHER = ["-m", "hwmode.launch.launcher"]
_SUPERVISOR = ["-m", "hwmode.launch.supervisor"]
_SUPERVISOR_UNDER_TORCHRUN = [*_SUPERVISOR, "--under-torchrun"]
_NEUTRAL_FOLDER = "/"  # in the user's folder, a module could shadow one that is needed


class Worker(NamedTuple):
    """A supervisor, as the coordinator sees it."""

    info: protocol.WorkerInfo
    connection: WorkerConnection

    @property
    def _name(self) -> str:
        return f"worker {self.info.rank} on node {self.info.node}"

    @contextlib.contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise MachineError(f"{self._name} was lost in the middle of the run") from None

    def send(self, command: protocol.Command) -> None:
        with self._reporting_loss():
            self.connection.send(command)

    def receive(self, after_imports: bool = False) -> Any:
        timeout = START_TIMEOUT if after_imports else _REPLY_TIMEOUT
        with self._reporting_loss():
            if not self.connection.poll(timeout):
                raise MachineError(f"{self._name} did not answer within {timeout:g} s")
            return self.connection.receive()

    def clock_offset(self) -> int:
        """Returns what to add to its clock to get ours, from the quickest of a few round trips."""
        trips = []
        for _ in range(_CLOCK_READINGS):
            sent = monotonic_ns()
            self.send(protocol.ReadClock())
            theirs, back = self.receive(), monotonic_ns()
            is_same_clock = sent <= theirs <= back
            trips.append((back - sent, 0 if is_same_clock else (sent + back) // 2 - theirs))
        return min(trips)[1]


class WorkerPool:
    """Under the user's own torchrun, this process is rank 0, and the others become supervisors."""

    def __init__(self, size: int) -> None:
        self.under_torchrun = torchrun_rank() is not None
        self.host = os.environ.get("MASTER_ADDR", LOOPBACK) if self.under_torchrun else LOOPBACK
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if self.under_torchrun else size
        self.workers: list[Worker] = []
        self.is_broken = False
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def start(self) -> None:
        if self.workers:
            return
        with contextlib.closing(CoordinatorServer(self.host)) as server:
            self._launch(server.address)
            self.accept_workers(server, self.workers, self.size, START_TIMEOUT)

    def accept_workers(
        self, server: CoordinatorServer, workers: list[Worker], count: int, timeout: float
    ) -> None:
        """Appends to `workers`, so that after an error the caller can close those that came."""
        deadline = monotonic() + timeout
        while len(workers) < count:
            if connection := server.accept(0.1):
                with contextlib.suppress(EOFError, OSError):
                    workers.append(Worker(connection.receive(), connection))
            elif self._process is None or self._process.poll() is not None:
                raise MachineError(f"the workers did not start: {self._launcher_error()}")
            elif monotonic() > deadline:
                started = f"{len(workers)} of {count} workers"
                raise MachineError(f"only {started} started within {timeout:g} s")
        workers.sort(key=lambda worker: worker.info.rank)

    def _launch(self, address: str) -> None:
        launcher = [*_LAUNCHER, "--standalone", f"--local-addr={LOOPBACK}", "--max-restarts=0"]
        launcher += [f"--nproc-per-node={self.size}", f"--log-dir={os.devnull}"]
        launcher += ["--monitor-interval=0.02"]
        command = _SUPERVISOR_UNDER_TORCHRUN if self.under_torchrun else [*launcher, *_SUPERVISOR]
        self._process = subprocess.Popen(
            [sys.executable, *command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            **launch_options({ADDRESS_VARIABLE: address}),
        )

    def _launcher_error(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        causes = (line for line in lines if "Error: " in line or line.startswith("dryrank: "))
        return next(causes, lines[-1] if lines else "the launcher said nothing").strip()

    def shut_down(self, status: int = 0) -> None:
        with process_tree.uninterrupted():
            all_started = len(self.workers) == self.size
            for worker in self.workers:
                with contextlib.suppress(MachineError):
                    worker.send(protocol.Shutdown(status))
            if self._process is not None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_TIMEOUT if all_started else 0)
                if self._process.poll() is None:
                    process_tree.kill_descendants(self._process.pid, including_root=True)
                    self._process.wait()
            for worker in self.workers:
                worker.connection.close()
            self.workers, self._process = [], None

    def abandon(self) -> None:
        """Call it after an error, which may have left a supervisor in the middle of a reply."""
        if self.under_torchrun:
            self.is_broken = True  # if they exited now, torchrun would end rank 0 before its report
        else:
            self.shut_down(status=3)

    def close(self) -> None:
        self.shut_down()
        self._log.close()


def _environment() -> dict[str, str]:
    root = str(Path(__file__).parents[2])  # the folder that holds dryrank's packages
    path = [entry for entry in import_path() if entry != os.getcwd() or entry == root]
    return {**ENVIRONMENT_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join([*path, root])}


def launch_options(variables: dict[str, str]) -> dict[str, Any]:
    """For `Popen`, to start a module of dryrank's that the terminal's Ctrl-C does not reach."""
    return {"cwd": _NEUTRAL_FOLDER, "env": _environment() | variables, "start_new_session": True}


def become_a_supervisor() -> NoReturn:
    """Under the user's torchrun, every rank but 0 replaces itself with a supervisor."""
    environment = _environment()
    os.chdir(_NEUTRAL_FOLDER)
    os.execve(sys.executable, [sys.executable, *_SUPERVISOR_UNDER_TORCHRUN], environment)


def count_gpus_here() -> int:
    """Asks another process, since this one may not have torch, and may be forked for ranks."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    asked = subprocess.run(command, capture_output=True, text=True, **launch_options({}))
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise MachineError(f"cannot count this machine's GPUs: {cause}")
    return int(asked.stdout.split()[-1])


def has_room_for(world: int) -> bool:
    return bool(world * _BYTES_PER_RANK <= psutil.virtual_memory().total)


_active_pools: list[WorkerPool] = []


@contextlib.contextmanager
def keep_worker_pool(size: int = 0) -> Iterator[WorkerPool]:
    """The hardware runs in this block share supervisors, which start when the first needs them."""
    if _active_pools:
        pool = _active_pools[0]
        if not (pool.workers or pool.under_torchrun):
            pool.size = max(pool.size, size)
        yield pool
    else:
        with contextlib.closing(WorkerPool(size)) as pool, use_worker_pool(pool):
            yield pool


@contextlib.contextmanager
def use_worker_pool(pool: WorkerPool) -> Iterator[None]:
    """The runs in this block use the caller's pool, which outlives the block."""
    _active_pools.insert(0, pool)
    try:
        yield
    finally:
        _active_pools.remove(pool)


@contextlib.contextmanager
def worker_pool_for(world: int, has_agent: bool = False) -> Iterator[WorkerPool]:
    """A run with its own elastic agent needs only one worker, from which the agent is forked."""
    with keep_worker_pool() as pool:
        if pool.is_broken:
            raise MachineError("the workers that torchrun started were lost in an earlier run")
        if pool.under_torchrun and world > pool.size:
            raise MachineError(f"the run needs {world} ranks, and torchrun started {pool.size}")
        if not (pool.under_torchrun or has_room_for(world)):
            raise MachineError(f"this machine has too little memory for {world} real ranks")
        if (needed := 1 if has_agent else world) > pool.size:
            pool.shut_down()
            pool.size = needed
        try:
            pool.start()
        except BaseException:
            pool.shut_down(status=1)
            raise
        yield pool
