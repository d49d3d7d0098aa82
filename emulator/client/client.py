"""One rank's end of the protocol with the engine: its clock, and its operations in flight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from emulator.backends.stores import ErrorReply
from emulator.client.blocking import Blocking
from emulator.comm.protocol import Await, Completion, Note, Reply, Request, Sleep
from emulator.model.job import Job
from emulator.model.source import CallSite
from emulator.model.torch_errors import error_class
from emulator.model.trace.marks import Mark
from emulator.model.trace.rank_events import UnobservedError

T = TypeVar("T")

_NOWHERE = CallSite()


class InFlight(Protocol):
    """Something that the engine will send a `Completion` for."""

    def complete(self, completion: Completion) -> Blocking[None] | None: ...


class Awaitable(Protocol):
    id: int
    done: bool


class Client:
    """A large run has a hundred thousand of these, so it has slots and few containers."""

    __slots__ = (
        "activity",
        "in_flight",
        "index",
        "job",
        "location",
        "marks",
        "may_send",
        "next_op",
        "now",
        "polled",
        "record",
        "undelivered",
        "unobserved",
    )

    def __init__(
        self, job: Job, index: int, record: Callable[[Note], None], may_send: bool = True
    ) -> None:
        """`may_send` is False for a program that is known to have no point-to-point messages."""
        self.job, self.index, self.may_send = job, index, may_send
        self.record = record  # sends a note, with no effect on the rank's turns
        self.now = job.start
        self.location = _NOWHERE
        self.next_op = 0
        self.activity = 0  # counts what the rank has done other than wait and poll
        self.polled: tuple[int, tuple[str, ...]] | None = None  # the store and keys that it polls
        self.marks: list[Mark] = []  # the marked stretches of code that the rank is in
        self.in_flight: dict[int, InFlight] = {}
        self.undelivered: list[Completion] = []
        self.unobserved: dict[int, UnobservedError] = {}  # errors that the program has not seen

    def site(self) -> CallSite:
        """Returns where the rank is in its program."""
        return self.location

    def elapsed(self) -> int:
        return self.now

    def tell(self, note: Note) -> None:
        self.record(note)

    def new_op(self, op: InFlight) -> int:
        number = self.next_op
        self.in_flight[number] = op
        self.next_op += 1
        self.activity += 1
        self.polled = None
        return number

    def request(self, request: Request) -> Blocking[Any]:
        """Returns the engine's answer, or raises the error that it sends."""
        return (yield from self.receive((yield request)))

    def receive(self, reply: Reply) -> Blocking[Any]:
        if reply.now > self.now:
            self.now = reply.now
        if reply.completions:
            self.undelivered += reply.completions
            yield from self.apply_completions()
        answer = reply.answer
        if type(answer) is ErrorReply:
            raise error_class(answer.type)(answer.message)
        return answer

    def apply_completions(self) -> Blocking[None]:
        """A callback may block, so this is re-entered, and the queue is shared."""
        while self.undelivered:
            completion = self.undelivered.pop(0)
            op = self.in_flight[completion.op]
            if not completion.is_interim:
                del self.in_flight[completion.op]
            yield from op.complete(completion) or ()

    def block_on(self, request: Request) -> Blocking[None]:
        """Makes one round of a wait. Completions that have already come may end it first."""
        return self.apply_completions() if self.undelivered else self.request(request)

    def wait(
        self, op: Awaitable, site: CallSite, timeout: int | None = None, since: int | None = None
    ) -> Blocking[None]:
        since = self.now if since is None else since
        while not op.done:
            if self.undelivered:
                yield from self.apply_completions()
            else:  # `block_on`, without the frames that each rank of a large hang would hold
                yield from self.receive((yield Await(op.id, site, timeout, since)))

    def interruptibly(self, steps: Blocking[T]) -> Blocking[T]:
        """Only a rank that runs Python code of the user's can have signal handlers."""
        return steps

    def pause(self, duration: int) -> Blocking[None]:
        """Lets virtual time pass. Even a pause of no length ends the rank's turn."""
        return self.wait_out(Sleep(self.now + duration, self.site(), polls=0))

    def wait_out(self, sleep: Sleep) -> Blocking[None]:
        while True:
            if self.undelivered:
                yield from self.apply_completions()
            elif (reply := (yield sleep)).completions:
                yield from self.receive(reply)
            else:
                self.now = reply.now
            if self.now >= sleep.until:
                return
