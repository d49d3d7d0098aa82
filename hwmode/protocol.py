"""The commands that the coordinator sends to a supervisor, and the messages that it gets back."""

from __future__ import annotations

from typing import NamedTuple

from emulator.hosts.process.preload.modules import Preloads
from hwmode.network.namespaces import Namespace

# The pipes that a rank writes to, beside its stdout and stderr.
RECORDS = "records"
STACK = "stack"


class WorkerInfo(NamedTuple):
    """A supervisor's first message: its place in torchrun's job, and what its machine has."""

    rank: int
    node: int
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    backends: tuple[str, ...]
    torch: str  # the version
    restarts: int = 0  # as its agent counts them


class ReadClock(NamedTuple):
    """Answered with the supervisor's monotonic clock."""


class AgentSpec(NamedTuple):
    """Describes an elastic agent, which serves the store and restarts supervisors of its own."""

    world: int
    max_restarts: int
    run_id: str
    preloads: Preloads
    coordinator: str  # the address that those supervisors connect to


class ServeStore(NamedTuple):
    """Answered with StoreInfo, or with a string that says why it failed."""

    host: str
    port: int
    agent: AgentSpec | None
    namespace: Namespace | None


class StoreInfo(NamedTuple):
    port: int
    spare_port: int
    scratch: str  # a folder that lasts as long as the store


class KillStore(NamedTuple):
    pass


class StartRank(NamedTuple):
    rank: int
    job: bytes  # unpickled in the rank, since a function brings its module's imports along
    preloads: Preloads  # the supervisor imports torch's modules for later runs too
    environment: dict[str, str] | None  # in place of the supervisor's own
    variables: dict[str, str]  # these override the environment
    defaults: dict[str, str]  # the environment overrides these
    cwd: str
    path: list[str]
    gpu: int | None
    store: tuple[str, int]
    time_scale: float
    namespace: Namespace | None  # None for the host's own network


class Proceed(NamedTuple):
    """Releases a rank that waits for the run to start, or for its fault to take effect."""


class SendSignal(NamedTuple):
    number: int


class Terminate(NamedTuple):
    """Sends SIGTERM, which also ends a stalled rank unless that handles or ignores it."""


class StopRun(NamedTuple):
    """Ends the rank, the store and their descendants. Answered with RunStopped."""


class Shutdown(NamedTuple):
    status: int  # for the supervisor to exit with


class PipeData(NamedTuple):
    pipe: str
    data: bytes


class RankExited(NamedTuple):
    time: int
    code: int  # minus the signal, if any


class RunStopped(NamedTuple):
    pass


Command = (
    ReadClock
    | ServeStore
    | KillStore
    | StartRank
    | Proceed
    | SendSignal
    | Terminate
    | StopRun
    | Shutdown
)
