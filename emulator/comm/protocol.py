"""The messages between a rank and the engine.

A rank's turn is any number of notes, which need no answer, and then one request. The engine's
`Reply` to that request begins the rank's next turn. Times are virtual nanoseconds.

A rank's threads take turns in the same way, over the one connection. The requests of all but the
main thread are wrapped in `FromThread`. Notes belong to the thread that has the turn.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from emulator.backends.nccl import rules as nccl
from emulator.backends.stores import StoreKind
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.chunks import Chunks
from emulator.model.gpu_memory import GpuMemoryUse, MemoryHistory
from emulator.model.operations import Signature
from emulator.model.recorder_entries import DumpOptions, Entry
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.calls import QueuePlace
from emulator.model.trace.rank_events import RankEvent, StepEnded
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.trace.waits import ThreadWait
from emulator.model.training import TrainingContext

# The bytes of each tensor; or one tensor's memory, to work on in place; or None without data.
Payload = Chunks | BorrowedBuffer | None


class Elapsed(NamedTuple):
    """The rank's own clock has got ahead of the engine's."""

    until: int


class CpuTimeUsed(NamedTuple):
    """The rank's own code has used this much more processor time."""

    duration: int


class ChildStarted(NamedTuple):
    """The rank has started a process. Its host takes this note, and the engine never sees it."""

    pid: int | None  # None if the process can only be found by its mark
    mark: str  # in the environment of the rank's descendants


class HelperArrival(NamedTuple):
    """A rank's child is about to open a store. It sends this over a connection of its own."""

    rank: int
    pids: tuple[int, ...]  # its own, and then its ancestors'
    is_in_ranks_session: bool  # so it is killed with the rank
    workers_port: int | None  # it stays real, unless the store on this port is emulated
    is_lone_worker: bool
    site: CallSite


class Assumption(NamedTuple):
    """A notice that is only shown if the run is not ok."""

    text: str


class StreamLaunch(NamedTuple):
    """How an operation of NCCL or UCC is queued."""

    after: tuple[int, ...]  # the rank's operations that must end before it starts
    number: int = 0  # the watchdog's sequence number
    label: str = ""  # the watchdog's description of the Work
    is_private: bool = False  # on the communicator of its two ranks alone
    communicator: int = 0  # which of the group's, if the rank has used it on several GPUs
    start: int | None = 0  # when the GPU gets to it; None if a `Release` is to tell
    place: QueuePlace | None = None
    details: Any = None  # in the backend's own form
    entries: tuple[Entry, ...] = ()  # what the rank's Flight Recorder notes of it


class Post(NamedTuple):
    """Starts a collective, a send or a receive. A `Completion` tells of its end."""

    op: int  # an id of the rank's choosing
    group: int
    seq: int  # from 1 in each group; collectives and messages are counted apart
    signature: Signature
    site: CallSite
    timeout: int
    payload: Payload = None
    rejected: str | None = None  # an error on this rank alone; the call still uses up its `seq`
    continues: bool = False  # it is a further part of the program's call before it
    marks: tuple[str, ...] = ()  # the names of the marked stretches of code that it is in
    launch: StreamLaunch | None = None
    is_mismatch: bool = False  # it was rejected for disagreeing with the others' calls
    training: TrainingContext | None = None

    @property
    def parts(self) -> Chunks:
        """The payload's bytes. A borrowed or absent payload has none."""
        return self.payload if isinstance(self.payload, tuple) else ()


class BlockingPost(Post):
    """A `Post` and the `Await` for it, with no timeout of its own, as one request."""

    __slots__ = ()


class Release(NamedTuple):
    """The GPU has done the work before an operation that was posted without its start and data."""

    op: int
    start: int
    payload: Payload


class GpuTurn(NamedTuple):
    """An answer that ends no wait. The rank lets its GPUs go on, and asks `BackToWaiting`."""


class BackToWaiting(NamedTuple):
    """The request that ends a `GpuTurn`."""


UNKNOWN_HORIZON = -1  # of a rank that starts before its turn


class AskHorizon(NamedTuple):
    """Block until the rank's turn has come. The host answers this, and the engine never sees it."""


class TriggerMatched(NamedTuple):
    """A call matched this fault's trigger."""

    fault: int


class Inject(NamedTuple):
    """A fault fires. Whatever it does outside the rank's own code is done before the answer."""

    fault: int
    trigger_text: str
    site: CallSite
    keys: tuple[str, ...] = ()


class Drop(NamedTuple):
    """The program let go of a send's or receive's Work."""

    op: int


class CloseGroup(NamedTuple):
    """The program has destroyed, aborted or let go of the group."""

    group: int


class CloseStore(NamedTuple):
    handle: int


class Notice(NamedTuple):
    """A remark for the user, which the result shows once."""

    text: str


class Releaser(enum.Enum):
    """Who can end a wait outside torch.distributed."""

    TASK = enum.auto()  # another rank, or another of the rank's threads
    OWN_HELPER = enum.auto()  # a process that the rank started
    DATA_LOADER = enum.auto()  # its workers, which depend on no task
    UNKNOWN = enum.auto()


class BlockedOutside(NamedTuple):
    """The rank is about to block outside the engine, on a file lock, a pipe or the like."""

    site: CallSite
    releaser: Releaser
    has_timeout: bool = False
    children: tuple[int, ...] = ()  # the pids of the rank's child processes


class Unblocked(NamedTuple):
    """The rank is no longer blocked outside the engine, and goes on once it has the turn."""

    site: CallSite
    has_expired: bool = False  # the wait's timeout has, so the thread is probably polling


class ThreadStarted(NamedTuple):
    """The rank has a new thread, which waits for its first turn."""

    thread: int  # its number in the rank
    name: str
    is_daemon: bool
    ident: int  # Python's id of it
    native_id: int  # the system's


class AwaitThread(NamedTuple):
    """Block until `Wake`, or until an operation that this thread has posted ends."""

    site: CallSite
    on: ThreadWait
    releaser: Releaser


class Wake(NamedTuple):
    """What a thread is blocked on has been released, so it should try again."""

    thread: int
    rank: int | None = None  # if it is another one, which shares the process


class Yield(NamedTuple):
    """Another of the rank's threads may run here."""

    site: CallSite
    goes_first: bool  # in the plain schedule


class ThreadExit(NamedTuple):
    """A thread's last request, which gets no reply."""


class FromThread(NamedTuple):
    thread: int
    request: Any


class Await(NamedTuple):
    """Block until any of the rank's operations ends. `op` is the one that it waits for."""

    op: int
    site: CallSite
    timeout: int | None = None
    since: int = 0  # when the program began this wait


class ExternalKind(enum.Enum):
    CHILD = enum.auto()  # a process that is still running
    PATH = enum.auto()  # that is missing
    FOLDER = enum.auto()  # that the rank lists again and again
    PORT = enum.auto()  # on which nothing listens


class External(NamedTuple):
    """Something outside the job, for which a rank may be waiting."""

    kind: ExternalKind
    name: str
    pid: int = 0


class Sleep(NamedTuple):
    """Block until this time, or until any of the rank's operations ends.

    The answer is None, or the externals that get no more real time.
    """

    until: int
    site: CallSite
    polls: int = 1  # how many sleeps this stands for
    repeats: int = 0  # how many sleeps came before it, since the rank last did anything else
    polled: tuple[int, tuple[str, ...]] | None = None  # the store handle and keys that it checks
    externals: tuple[External, ...] = ()
    checks_siblings: bool = False  # it checks a lock, a pipe or a sibling process between sleeps
    awaited: AwaitThread | None = None  # if the sleep is the timeout of that wait
    is_for_gpu: bool = False  # the rank waits for its own kernels


class JoinGroup(NamedTuple):
    """Block until all members of a group have connected. The answer is its id."""

    group_spec: GroupSpec  # with the rank's handle as its store, or -1 for a foreign store
    site: CallSite
    timeout: int
    backend: str
    worker_threads: int | None = None  # if the program has chosen their number


class RegisterGroup(NamedTuple):
    """Create a group that connects later. The answer is its id."""

    group_spec: GroupSpec
    site: CallSite
    backend: str
    watchdog: nccl.WatchdogSettings | None
    split: tuple[int, int] | None = None  # the parent group, and which of its splits makes this one


class Communicator(NamedTuple):
    """Something that members must all set up before any can use it."""

    key: str
    pair: tuple[int, int] | None = None  # positions; None for the whole group
    uses_the_store: bool = True
    is_transport: bool = False  # connections within a communicator: its rings, or one direction


class Connect(NamedTuple):
    """Block until the other members have also asked for these communicators.

    The answer is whether they all did so in a collective.
    """

    group: int
    communicators: tuple[Communicator, ...]
    gpu: int | None  # unique in the whole cluster
    site: CallSite
    timeout: int  # the store's; 0 if it has no part
    is_in_a_collective: bool = False
    gpus: tuple[int, ...] = ()  # on which the rank has used the group, by its own numbers
    training: TrainingContext | None = None


class EstimateTime(NamedTuple):
    """The answer is how long these operations would take, one after another."""

    group: int
    signatures: tuple[Signature, ...]


class DumpRecorder(NamedTuple):
    """The answer is the dump of one of the rank's Flight Recorders."""

    recorder: str
    options: DumpOptions
    is_json: bool


class ResetRecorder(NamedTuple):
    recorder: str


# The handle of the run's own store, which every rank has without opening it.
RUN_STORE = 0


class OpenStore(NamedTuple):
    """The answer is a handle and the store's port."""

    kind: StoreKind
    site: CallSite
    timeout: int
    address: str = ""  # a host or a path
    port: int = 0
    world_size: int | None = None
    is_server: bool = False
    wait_for_clients: bool = False
    multi_tenant: bool = False
    uses_libuv: bool = True
    node: int = 0

    @property
    def announces_itself(self) -> bool:
        """Whether a TCPStore adds to the count of workers that its server may wait for."""
        return self.wait_for_clients and self.world_size is not None


class StoreCall(NamedTuple):
    """The answer is the call's value."""

    handle: int
    verb: str  # the name of a store's method, such as "get"
    keys: tuple[str, ...]
    values: tuple[Any, ...]
    site: CallSite
    timeout: int
    is_too_slow: bool = False  # a fault keeps the answer back until the timeout


class Exit(NamedTuple):
    """The rank's last request, which gets no reply."""

    error: ErrorInfo | None = None
    value: Any = None


class Spawn(NamedTuple):
    """The parent has started a rank. Its end completes `op`."""

    op: int
    pid: int
    is_from_a_rank: bool  # the parent has a default group itself


class Reaped(NamedTuple):
    """Tells the parent, in a completion, that a rank's process has ended."""

    code: int  # minus the signal, if any


class Signal(NamedTuple):
    """The parent sends a signal to a rank."""

    op: int  # of the rank's Spawn
    number: int


class SignalHandlerSet(NamedTuple):
    """The rank has set or removed its handler for a signal."""

    number: int
    is_handled: bool


class ExitCodeRead(NamedTuple):
    """The parent has read the exit code of a rank that failed."""


class SiblingsNotified(NamedTuple):
    """The process has written to a pipe or freed a lock, which another may be waiting for."""


class AwaitSiblings(NamedTuple):
    """Block until this time, until `SiblingsNotified`, or until any operation of the rank ends."""

    since: int
    until: int | None
    site: CallSite
    is_for_an_exit: bool
    polls: int  # 1, or 0 if it has been woken in vain and waits on
    repeats: int  # as for a Sleep
    has_helpers: bool  # threads or real processes, which may write to anyone's pipes


class RegisterRank(NamedTuple):
    """A spawned rank's first request. The answer is its number, and how many ranks there are."""


class CollectGenerations(NamedTuple):
    """The answer is the generations of ranks since the parent last asked."""


Note = (
    Elapsed
    | Post
    | Release
    | Drop
    | CloseGroup
    | CloseStore
    | Notice
    | BlockedOutside
    | TriggerMatched
    | RankEvent
    | GpuMemoryUse
    | MemoryHistory
    | StepEnded
) | (
    Assumption
    | ChildStarted
    | CpuTimeUsed
    | Spawn
    | Signal
    | SignalHandlerSet
    | ExitCodeRead
    | SiblingsNotified
    | ThreadStarted
    | Wake
    | ResetRecorder
)
_RankRequest = (
    Await
    | Sleep
    | Unblocked
    | JoinGroup
    | RegisterGroup
    | Connect
    | OpenStore
    | StoreCall
    | Inject
    | Exit
) | (BlockingPost | AwaitSiblings | RegisterRank | CollectGenerations | DumpRecorder | EstimateTime)
Request = _RankRequest | AskHorizon | BackToWaiting | AwaitThread | Yield | ThreadExit | FromThread
Message = Note | Request


class Completion(NamedTuple):
    """An operation has ended."""

    op: int
    payload: Chunks = ()
    error: str | None = None
    source: int | None = None  # of a receive
    missing: tuple[int, ...] = ()  # the members that a failed monitored_barrier lacked
    is_interim: bool = False  # the Work has its error, and the operation has yet to end
    process_event: Any = None  # of what is no transfer: `Reaped`
    time: int = 0  # the rank may be told later


class Reply(NamedTuple):
    now: int
    horizon: int  # nothing else happens before this, so the rank may sleep until then unasked
    completions: Sequence[Completion] = ()
    answer: Any = None  # an ErrorReply is for the rank to raise
    thread: int = 0  # whose turn it is
    signals: Sequence[int] = ()  # for the main thread to handle
