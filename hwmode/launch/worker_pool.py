"""Starting the supervisors, keeping them between runs, and leaving none behind."""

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
from hwmode.launch import connections, process_tree
from hwmode.settings import LOOPBACK, torchrun_rank

TIME_TO_START = 300.0
_TIME_TO_ANSWER = 30.0
_TIME_TO_LEAVE = 3.0
_CLOCK_READINGS = 5
_BYTES_FOR_A_RANK = 300 << 20  # of a process that has imported torch
_LAUNCHER = "from torch.distributed.run import main; main(); import os; os._exit(0)"
_SUPERVISOR = ["-m", "hwmode.launch.supervisor"]
_GUEST = [*_SUPERVISOR, "--guest"]
_AWAY = "/"  # from the program's modules, which could hide those of the same name


class Worker(NamedTuple):
    """A supervisor, as the coordinator sees it."""

    seat: protocol.WorkerInfo
    link: connections.Link

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            where = f"worker {self.seat.rank} on node {self.seat.node}"
            raise MachineError(f"{where} was lost in the middle of the run") from None

    def send(self, order: protocol.Command) -> None:
        with self._talking():
            self.link.send(order)

    def receive(self) -> Any:
        with self._talking():
            if not self.link.poll(_TIME_TO_ANSWER):
                raise EOFError
            return self.link.receive()

    def clock_offset(self) -> int:
        """What to add to its clock to get ours, by the quickest of a few round trips."""
        trips = []
        for _ in range(_CLOCK_READINGS):
            sent = monotonic_ns()
            self.send(protocol.ReadClock())
            theirs, back = self.receive(), monotonic_ns()
            is_same_clock = sent <= theirs <= back
            trips.append((back - sent, 0 if is_same_clock else (sent + back) // 2 - theirs))
        return min(trips)[1]


class WorkerPool:
    """A guest crew was started by the user's torchrun, with this process as its rank 0."""

    def __init__(self, size: int) -> None:
        self.is_guest = torchrun_rank() is not None
        self.host = os.environ.get("MASTER_ADDR", LOOPBACK) if self.is_guest else LOOPBACK
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if self.is_guest else size
        self.hands: list[Worker] = []
        self.is_broken = False
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def gather(self) -> None:
        if self.hands:
            return
        with contextlib.closing(connections.Door(self.host)) as door:
            self._launch(door.address)
            self.admit(door, self.hands, self.size, TIME_TO_START)

    def admit(
        self, door: connections.Door, hands: list[Worker], count: int, patience: float
    ) -> None:
        """Fills the list, so that those who came can be sent away if the others do not."""
        until = monotonic() + patience
        while len(hands) < count:
            if link := door.admit(0.1):
                with contextlib.suppress(EOFError, OSError):
                    hands.append(Worker(link.receive(), link))
            elif self._process is None or self._process.poll() is not None:
                raise MachineError(f"the workers did not start: {self._last_words()}")
            elif monotonic() > until:
                came = f"{len(hands)} of {count} workers"
                raise MachineError(f"only {came} started within {patience:g} s")
        hands.sort(key=lambda hand: hand.seat.rank)

    def _launch(self, address: connections.Address) -> None:
        launcher = [
            *("-c", _LAUNCHER, "--standalone", f"--local-addr={LOOPBACK}", "--max-restarts=0"),
            *(
                f"--nproc-per-node={self.size}",
                f"--log-dir={os.devnull}",
                "--monitor-interval=0.02",
            ),
        ]
        command = _GUEST if self.is_guest else [*launcher, *_SUPERVISOR]
        self._process = subprocess.Popen(
            [sys.executable, *command],
            cwd=_AWAY,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=_environment() | {connections.ADDRESS_VARIABLE: str(address)},
            start_new_session=True,
        )

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        causes = (line for line in lines if "Error: " in line or line.startswith("dryrank: "))
        return next(causes, lines[-1] if lines else "the launcher said nothing").strip()

    def dismiss(self, status: int = 0) -> None:
        with process_tree.uninterrupted():
            were_all_there = len(self.hands) == self.size
            for hand in self.hands:
                with contextlib.suppress(MachineError):
                    hand.send(protocol.Shutdown(status))
            if self._process is not None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_TIME_TO_LEAVE * were_all_there)
                if self._process.poll() is None:
                    process_tree.kill_descendants(self._process.pid, and_itself=True)
                    self._process.wait()
            for hand in self.hands:
                hand.link.close()
            self.hands, self._process = [], None

    def give_up(self) -> None:
        """After an error, which may have left a supervisor in the middle of an answer."""
        if self.is_guest:
            self.is_broken = True  # if they left now, torchrun would end rank 0 before its report
        else:
            self.dismiss(status=3)

    def close(self, status: int = 0) -> None:
        self.dismiss(status)
        self._log.close()


def _environment() -> dict[str, str]:
    home = str(Path(__file__).parents[2])
    path = [entry for entry in import_path() if entry != os.getcwd() or entry == home] + [home]
    return {**ENVIRONMENT_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(path)}


def become_a_supervisor() -> NoReturn:
    """For every rank but 0 of the user's torchrun."""
    environment = _environment()
    os.chdir(_AWAY)
    os.execve(sys.executable, [sys.executable, *_GUEST], environment)


def has_room_for(world: int) -> bool:
    return bool(world * _BYTES_FOR_A_RANK <= psutil.virtual_memory().total)


_kept: list[WorkerPool] = []


@contextlib.contextmanager
def keep_worker_pool(size: int = 0) -> Iterator[WorkerPool]:
    """The hardware runs in this block share supervisors, which start when the first needs them."""
    if _kept:
        if not (_kept[0].hands or _kept[0].is_guest):
            _kept[0].size = max(_kept[0].size, size)
        yield _kept[0]
        return
    _kept.append(WorkerPool(size))
    try:
        yield _kept[0]
    finally:
        _kept.pop().close()


@contextlib.contextmanager
def use_worker_pool(crew: WorkerPool) -> Iterator[None]:
    """The runs in this block use the caller's crew, which outlives the block."""
    _kept.insert(0, crew)
    try:
        yield
    finally:
        _kept.remove(crew)


@contextlib.contextmanager
def worker_pool_for(world: int, has_an_agent: bool = False) -> Iterator[WorkerPool]:
    """A run's own agent starts the supervisors for it, and needs only one to be forked from."""
    with keep_worker_pool() as crew:
        if crew.is_broken:
            raise MachineError("the workers that torchrun started were lost in an earlier run")
        if crew.is_guest and world > crew.size:
            raise MachineError(f"the run needs {world} ranks, and torchrun started {crew.size}")
        if not (crew.is_guest or has_room_for(world)):
            raise MachineError(f"this machine has too little memory for {world} real ranks")
        if (needed := 1 if has_an_agent else world) > crew.size:
            crew.dismiss()
            crew.size = needed
        try:
            crew.gather()
        except BaseException:
            crew.dismiss(status=1)
            raise
        yield crew
