"""What the coordinator and a supervisor say to each other."""

from __future__ import annotations

from typing import NamedTuple

# The pipes that a rank writes to, beside its stdout and stderr.
RECORDS = "records"
STACK = "stack"


class WorkerInfo(NamedTuple):
    """A supervisor's first words: where it is, and what it has there."""

    rank: int
    node: int
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    backends: tuple[str, ...]
    torch: str
    restarts: int = 0  # as its agent counts them


class ReadClock(NamedTuple):
    """Answered with the supervisor's monotonic clock."""


class AgentSpec(NamedTuple):
    """An elastic agent is to serve the store, and to start and restart supervisors of its own."""

    world: int
    max_restarts: int
    run_id: str
    preloads: tuple[str, ...]
    coordinator: str  # where those supervisors are to report


class ServeStore(NamedTuple):
    """Answered with Serving, or with the reason why not."""

    host: str
    port: int
    agency: AgentSpec | None = None


class StoreInfo(NamedTuple):
    port: int
    spare_port: int
    scratch: str  # a folder that lasts as long as the store


class KillStore(NamedTuple):
    pass


class StartRank(NamedTuple):
    rank: int
    job: bytes  # unpickled in the rank, since a function brings its module's imports along
    preloads: tuple[str, ...]  # for the supervisor, so that later runs find them imported
    libraries: tuple[str, ...]  # for the rank, before the clock starts
    environment: dict[str, str] | None  # in place of the supervisor's own
    variables: dict[str, str]  # on top of that
    defaults: dict[str, str]  # under it
    cwd: str
    path: list[str]
    gpu: int | None
    store: tuple[str, int]
    time_scale: float


class Proceed(NamedTuple):
    """The rank is waiting for the start, or for its fault to take effect."""


class SendSignal(NamedTuple):
    number: int


class StopRun(NamedTuple):
    """End the rank, the store and all that they started. Answered with Stopped."""


class Shutdown(NamedTuple):
    status: int


class PipeData(NamedTuple):
    pipe: str
    data: bytes


class RankExited(NamedTuple):
    time: int
    code: int  # minus the signal, if any


class AgentTerminating(NamedTuple):
    """The supervisor's agent has noticed a failure, and is ending its workers."""


class RunStopped(NamedTuple):
    pass


Command = ReadClock | ServeStore | KillStore | StartRank | Proceed | SendSignal | StopRun | Shutdown
