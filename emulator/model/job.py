"""What to run, on how many ranks, and how."""

from __future__ import annotations

import enum
import functools
import hashlib
import importlib
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from emulator.model.active_nodes import ActiveNodes
from emulator.model.dates import Clocks, now
from emulator.model.faults.fault import Fault
from emulator.model.source import Frame
from emulator.model.units import MILLISECOND, SECOND
from emulator.network.hardware import DEFAULT_GPU, GPUS, Gpu

if TYPE_CHECKING:
    from emulator.network.cluster import Cluster

MONITOR_INTERVAL = 100 * MILLISECOND  # how often torchrun looks for a failed worker
TEARDOWN_GRACE = 30 * SECOND  # from its SIGTERM to its SIGKILL
RESTART_TIME = SECOND  # from the end of an attempt to the start of the next
SCRATCH = "$DRYRANK_SCRATCH"
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"  # which torchrun's elastic rendezvous reads
MOST_GPUS = 127  # torch keeps a device's index in one signed byte
MOST_RESTARTS = 2**31
DEFAULT_WALL_LIMIT = 1800.0
DEFAULT_OUTSIDE_WAIT = 10.0
DEFAULT_HASH_SEEDS = 2
DEFAULT_SPAWNED = 4  # the ranks that a program which spawns is expected to start
DEFAULT_COMMAND_GPUS = 8  # that a launcher sees, as on a typical node
DEFAULT_MASTER_ADDR = "127.0.0.1"
DEFAULT_MASTER_PORT = 29500


@dataclass(frozen=True)
class Script:
    """A file or a module that is run as `__main__`, as torchrun would."""

    path: str  # of the source file, even for a module
    args: tuple[str, ...] = ()
    module: str | None = None  # for a package, its __main__

    @property
    def argv(self) -> list[str]:
        return [os.path.abspath(self.path) if self.module else self.path, *self.args]

    @property
    def search_folder(self) -> str:
        """The folder that Python puts first on sys.path."""
        return os.getcwd() if self.module else os.path.dirname(os.path.realpath(self.path))


@dataclass(frozen=True)
class Command(Script):
    """Any program, such as a launcher, which runs for real and starts the ranks' scripts."""

    adjusts_gpus: bool = True  # a process gets as many as its environment shows that it needs


@dataclass(frozen=True)
class Function:
    """A program that each rank runs as `call(rank, *args)`."""

    call: Callable[..., object]
    args: tuple[object, ...] = ()
    takes_store: bool = False  # its second argument is the default group's store
    is_steps: bool = False  # it runs a scenario's steps
    preloads: tuple[str, ...] = ()  # modules that a reused interpreter may import in advance
    packs_module_state: bool = False  # pickling `call` already includes its modules' state
    # Caches the pickle for all runs of an exploration. Pickling a large project takes a second.
    pickle: list[bytes] = field(default_factory=list, init=False, compare=False, repr=False)

    @property
    def namespace(self) -> dict[str, Any]:
        """The globals of the function's module."""
        return getattr(self.call, "__globals__", {})


@dataclass(frozen=True)
class EntryPoint:
    """A function that is only imported once a rank calls it."""

    folder: str
    module: str
    name: str
    file: str

    def __call__(self, *args: object) -> object:
        sys.path.insert(0, self.folder)
        return operator.attrgetter(self.name)(importlib.import_module(self.module))(*args)


class Isolation(str, enum.Enum):
    THREAD = "thread"
    PROCESS = "process"


@dataclass(frozen=True, eq=False)
class Instrumentation:
    """Makes the ranks report their clock readings, for an exploration."""

    lists_calls: bool = False  # they also report each call that a fault could hit
    # An earlier run's clock readings, by attempt, rank and line. The ranks read these again.
    readings: Mapping[tuple[int, int, tuple[Frame, ...]], Sequence[int]] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class Spawning:
    """Settings for a program that starts its own ranks. The job's `world` is then a guess."""

    adds_gpus: bool = True  # if the program starts more ranks than there are GPUs
    folder: str = ""  # where the ranks find the engine's socket


class OpenFile(NamedTuple):
    """A descriptor with its device and inode, which reveal whether the number was reused."""

    fd: int
    identity: tuple[int, int]

    @classmethod
    def of(cls, fd: int) -> OpenFile:
        status = os.fstat(fd)
        return cls(fd, (status.st_dev, status.st_ino))

    def is_still_open(self) -> bool:
        try:
            return self == self.of(self.fd)
        except OSError:
            return False


@dataclass(frozen=True)
class JobOptions:
    """The user's options that no scenario can set."""

    wall_limit: float = DEFAULT_WALL_LIMIT
    outside_wait: float = DEFAULT_OUTSIDE_WAIT
    hash_seeds: int = DEFAULT_HASH_SEEDS
    start_time: int | None = None  # the date at which the clocks start; None is when the run does
    # As for torchrun.
    master_addr: str = DEFAULT_MASTER_ADDR
    master_port: int = DEFAULT_MASTER_PORT
    role: str = "default"
    run_id: str = "none"


@dataclass(frozen=True)
class JobResources:
    """What the machine provides for one run of a job."""

    clocks: Clocks = field(default_factory=Clocks.starting, compare=False)
    folder: str | None = None  # the run's temporary folder
    scratch: str | None = None  # a folder for the program, which outlives restarts but not the run
    leaves_children: bool = False  # child processes may outlive a job that succeeds
    console: tuple[OpenFile, ...] = ()  # the stdout and stderr of those children


@dataclass(frozen=True)
class Job:
    # What runs, and on what.
    program: Script | Function
    world: int
    isolation: Isolation
    nodes: int = 1
    min_nodes: int | None = None  # with which an elastic job goes on
    gpus: int = 0  # virtual GPUs on each node
    gpu_memory: int | None = None  # of each, in place of what its kind has
    cluster: Cluster | None = None
    spawning: Spawning | None = None

    # What the user or the scenario asks for.
    seed: int = 0
    backend: str | None = None
    timeout: float | None = None  # of the default group that is set up for a function
    imposes_timeout: bool = False  # it also applies to groups that the program creates
    faults: tuple[Fault, ...] = ()
    teardown: bool | None = None  # None leaves it to the kind of program
    max_restarts: int = 0
    data: bool = True  # whether tensors have values, however large
    max_steps: int | None = None  # of the optimizer, after which each rank ends
    variables: tuple[tuple[str, str], ...] = ()
    options: JobOptions = JobOptions()

    # How dryrank carries out this particular run.
    without_data: bool = False  # its steps run as generators, with no tensors
    keeps_every_call: bool = False  # however long the run
    rank_hash_seeds: tuple[int, ...] = ()  # one for each rank, if an exploration chooses them
    instrumentation: Instrumentation | None = None
    attempt: int = 0  # how many restarts came before
    start: int = 0  # of this attempt, in the run's time
    active_nodes: ActiveNodes | None = None  # after a restart; `world` and `nodes` count these
    resources: JobResources = field(default_factory=JobResources)

    @property
    def effective_cluster(self) -> Cluster | None:
        """The given cluster, or the default one if a fault names a part of a cluster."""
        if self.cluster is None and any(fault.part for fault in self.faults):
            from emulator.network.cluster import default_cluster

            return default_cluster(self.world, self.nodes)
        return self.cluster

    @functools.cached_property
    def gpu(self) -> Gpu:
        """What each virtual GPU is: the cluster's GPU, or the default one."""
        gpu = self.cluster.gpu if self.cluster else GPUS[DEFAULT_GPU].gpu
        return gpu if self.gpu_memory is None else replace(gpu, memory=self.gpu_memory)

    @property
    def is_script(self) -> bool:
        return isinstance(self.program, Script)

    @property
    def is_command(self) -> bool:
        return isinstance(self.program, Command)

    @property
    def runs_steps(self) -> bool:
        return isinstance(self.program, Function) and self.program.is_steps

    @property
    def skips_large_tensors(self) -> bool:
        return not (self.data or self.runs_steps)

    @property
    def has_launcher(self) -> bool:
        """Scripts run as under torchrun, which serves a store, unless they spawn."""
        return self.is_script and not (self.spawning or self.is_command)

    @property
    def has_emulated_helpers(self) -> bool:
        """Whether a rank's child that opens a store joins the run."""
        return self.isolation is Isolation.PROCESS and not (self.spawning or self.runs_steps)

    @property
    def shares_launchers_store(self) -> bool:
        """Otherwise it is for rank 0 to serve MASTER_PORT, anew in each attempt."""
        if not self.has_launcher or self.min_nodes is None:
            return self.has_launcher
        return dict(self.variables).get(_OWN_STORE, os.environ.get(_OWN_STORE)) != "1"

    def node_of(self, rank: int) -> int:
        return 0 if self.spawning else max(rank, 0) // (self.world // self.nodes)

    def local_rank_of(self, rank: int) -> int:
        return rank if self.spawning else rank % (self.world // self.nodes)

    @property
    def tears_down(self) -> bool:
        """Whether one rank's failure ends the others."""
        is_supervised = self.has_launcher or self.max_restarts > 0
        return is_supervised if self.teardown is None else self.teardown

    @property
    def is_restartable(self) -> bool:
        return (self.active_nodes.restarts_used if self.active_nodes else 0) < self.max_restarts

    @property
    def next_join(self) -> int | None:
        """When the launcher ends this attempt, because a missing node is back."""
        return self.active_nodes.next_join if self.active_nodes and self.tears_down else None

    def first_numbers(self, ranks: Iterable[int]) -> list[int]:
        """Returns the numbers that this attempt's ranks had in the first attempt."""
        present = (rank for rank in ranks if rank < self.world)
        return list(map(self.active_nodes.first_number, present) if self.active_nodes else ranks)

    @property
    def counts_calls(self) -> bool:
        return bool(self.faults) or (
            self.instrumentation is not None and self.instrumentation.lists_calls
        )

    @property
    def mentions_scratch(self) -> bool:
        return any(map(_mentions_scratch, (*self.program.args, *dict(self.variables).values())))

    def with_options(self, **changes: Any) -> Job:
        return replace(self, options=replace(self.options, **changes))

    def with_resources(self, **changes: Any) -> Job:
        return replace(self, resources=replace(self.resources, **changes))

    def with_fixed_start_time(self) -> Job:
        """Returns a job whose runs all start their clocks at one date, so that they compare."""
        return self.with_options(start_time=now()) if self.options.start_time is None else self

    def with_scratch(self, folder: str) -> Job:
        """Sets the scratch folder, and expands its variable in arguments and the environment."""

        def filled(value: Any) -> Any:
            return value.replace(SCRATCH, folder) if _mentions_scratch(value) else value

        program = self.program
        if any(map(_mentions_scratch, program.args)):
            program = replace(program, args=tuple(map(filled, program.args)))
        return replace(
            self.with_resources(scratch=folder),
            program=program,
            variables=tuple((name, filled(value)) for name, value in self.variables),
        )

    def _derived_seed(self, purpose: str, index: int) -> int:
        """Returns a 32-bit seed that depends only on the arguments and the run's seed."""
        text = f"{self.seed} {purpose} {index}".encode()
        return int.from_bytes(hashlib.blake2s(text, digest_size=4).digest(), "big")

    def hash_seed(self, number: int) -> int:
        return self._derived_seed("hash", number)

    def seed_for(self, purpose: str, rank: int) -> int:
        """A restarted rank gets different random numbers, as a real one does."""
        nodes = self.active_nodes.max_nodes if self.active_nodes else self.nodes
        return self._derived_seed(purpose, self.attempt * self.world // self.nodes * nodes + rank)

    def environment(self, rank: int) -> dict[str, str]:
        """Returns the variables that torchrun sets for a worker, and those of the scenario."""
        per_node = self.world // self.nodes
        restarts = self.active_nodes.restart_counts[rank // per_node] if self.active_nodes else 0
        variables = {
            "RANK": rank,
            "LOCAL_RANK": rank % per_node,
            "GROUP_RANK": rank // per_node,
            "ROLE_RANK": rank,
            "ROLE_NAME": self.options.role,
            "WORLD_SIZE": self.world,
            "LOCAL_WORLD_SIZE": per_node,
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_WORLD_SIZE": self.world,
            "MASTER_ADDR": self.options.master_addr,
            "MASTER_PORT": self.options.master_port,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_RUN_ID": self.options.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": self.shares_launchers_store,
        }
        if self.spawning or self.is_command:
            variables.clear()  # such a program runs as under plain `python`
        if self.resources.scratch is not None:
            variables["DRYRANK_SCRATCH"] = self.resources.scratch
        return {name: str(value) for name, value in variables.items()} | dict(self.variables)


# torchrun sets these only where the user has not.
ENVIRONMENT_DEFAULTS = {"OMP_NUM_THREADS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


def _mentions_scratch(argument: object) -> bool:
    return isinstance(argument, str) and SCRATCH in argument
