"""Facts that a rank reports for the trace, beside its calls."""

from __future__ import annotations

from typing import NamedTuple

from emulator.model.made_up import MadeUpUse
from emulator.model.operations import POINT_TO_POINT, OpKind, Shape
from emulator.model.source import CallSite, ErrorInfo, Frame
from emulator.model.trace.calls import QueuePlace
from emulator.model.training import MissingGradients


class NewGroupCall(NamedTuple):
    """A call of new_group, which every rank must make, whether or not it is a member."""

    world: int  # the default group's id
    name: str
    members: tuple[int, ...]
    is_member: bool
    site: CallSite
    description: str = "undefined"  # torch's `group_desc`


class Hazard(NamedTuple):
    """A mistake that one rank can detect by itself."""

    code: str  # of the finding
    what: str  # completes the sentence "rank 0 ..."
    site: CallSite
    other: tuple[str, CallSite] | None = None  # the operation involved, and where it started


class StreamName(NamedTuple):
    text: str
    made_at: CallSite = CallSite()


class MemoryAccess(NamedTuple):
    """An operator, a copy or a collective that uses a tensor."""

    name: str
    stream: StreamName | None  # None for the host
    site: CallSite
    is_write: bool = False
    has_work: bool = False  # it is an asynchronous collective or message


class StreamRace(NamedTuple):
    """Two uses of the same memory with nothing to order them, in the order of their launches."""

    first: MemoryAccess
    second: MemoryAccess
    freed_to: StreamName | None  # the stream that reused the memory, if it was freed in between
    places: tuple[QueuePlace, QueuePlace]
    since: int  # when the first was launched


# These codes report a limit of dryrank rather than a mistake, and so blame no rank. After an
# invalidating one, the program no longer runs as it really would.
INVALIDATING_LIMITS = frozenset({"unseen-ranks", "unsupported"})
EMULATOR_LIMITS = INVALIDATING_LIMITS | {"no-data"}


def is_emulator_limit(event: object, codes: frozenset[str] = EMULATOR_LIMITS) -> bool:
    return isinstance(event, Hazard) and event.code in codes


class ReplicaState(NamedTuple):
    """A fingerprint of a DDP model's weights, taken at the same point on every replica."""

    moment: tuple[int, ...]  # identifies that point; it starts with the group's id
    fingerprint: int
    after_step: bool  # taken after an optimizer's step; otherwise before a forward pass
    site: CallSite


class ReplicaShapes(NamedTuple):
    """The shapes of the parameters of a model that is being wrapped in DDP."""

    moment: tuple[int, int]  # the group's id, and how many collectives it has run
    shapes: tuple[Shape, ...]
    site: CallSite


class UnobservedError(NamedTuple):
    """An operation failed, and the program finished without checking its Work."""

    group: int
    seq: int  # negated for a message

    @classmethod
    def of(cls, group: int, seq: int, kind: OpKind) -> UnobservedError:
        return cls(group, -seq if kind in POINT_TO_POINT else seq)


class ThreadFailed(NamedTuple):
    """An exception has ended one of the rank's threads. The rank goes on."""

    thread: str
    error: ErrorInfo
    is_daemon: bool = False


class FaultNotApplied(NamedTuple):
    """A fault was due at a call that it cannot affect."""

    fault: int
    why: str


class DataCorrupted(NamedTuple):
    """A fault has left some rank with wrong values."""

    fault: int


class MarkOpened(NamedTuple):
    """The rank entered a mark. Without this event, a mark with no operations would go unseen."""

    name: str


class FaultPointReached(NamedTuple):
    """In an instrumented run: the rank made a call that a fault could hit."""

    names: tuple[str, ...]  # the operation's name, then the names of its families
    site: CallSite


class ClockRead(NamedTuple):
    """In an instrumented run: the rank read a clock."""

    place: tuple[Frame, ...]
    time: int


class CallerMessage(NamedTuple):
    """Data for whoever started the run. Unlike a return value, it arrives however the rank ends."""

    content: object


class GpuWork(NamedTuple):
    """Operators that ran back to back on one stream. It may be sent before or after its time."""

    gpu: int
    stream: str  # its name, such as "default stream"
    start: int
    end: int
    operators: int
    site: CallSite


class StepEnded(NamedTuple):
    """Step 0 ends when the optimizer is made. A later update of the same step replaces this."""

    step: int
    time: int  # at which the GPU gets there


class StoppedAtLimit(NamedTuple):
    steps: int
    site: CallSite


RankEvent = (
    NewGroupCall
    | Hazard
    | StreamRace
    | ReplicaState
    | ReplicaShapes
    | MissingGradients
    | UnobservedError
    | ThreadFailed
    | FaultNotApplied
    | DataCorrupted
    | MarkOpened
    | FaultPointReached
    | ClockRead
    | CallerMessage
    | GpuWork
    | MadeUpUse
    | StoppedAtLimit
)


class TensorKeys(NamedTuple):
    """The keys under which the program's dicts hold the tensors. Sent just before the call."""

    keys: tuple[str, ...]
    are_of_outputs: bool


class TimedEvent(NamedTuple):
    rank: int
    time: int
    event: RankEvent
