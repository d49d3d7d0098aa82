"""One rank's dealings with the engine. Whatever may block is a generator."""

from __future__ import annotations

import linecache
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from emulator.backends.stores import ErrorReply
from emulator.comm.protocol import Await, Completion, Message, Note, Reply, Request, Sleep
from emulator.model.job import Job
from emulator.model.source import Error, Site
from emulator.model.trace.records import UnobservedError
from emulator.model.tracebacks import Traceback, TracebackEntry
from emulator.model.units import from_seconds, to_seconds

T = TypeVar("T")
Play = Generator[Request, Any, T]


class Raised(Exception):
    """What the step would have raised, by the name of its type."""

    def __init__(self, type: str, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.type, self.message, self.cause = type, message, cause

    def at(self, site: Site) -> Error:
        entries = [TracebackEntry("Traceback (most recent call last):\n")]
        for file, line, function in site.frames:
            place = f'  File "{file}", line {line}, in {function}'
            source = linecache.getline(file, line).strip()
            entries.append(TracebackEntry(f"{place}\n    {source}\n", file))
        error = Error(self.type, self.message, site.frames, (self.cause or self.message,))
        return error._replace(traceback=Traceback((*entries, TracebackEntry(f"{error}\n"))))


def as_torch_takes_it(timeout: int | None) -> int:
    """In whole microseconds; 0 for none."""
    return from_seconds(timedelta(seconds=to_seconds(timeout or 0)).total_seconds())


@dataclass(eq=False, slots=True)
class Flight:
    """An operation between its posting and its end."""

    op: int
    name: UnobservedError
    error_type: str
    is_awaited_at_exit: bool
    posted: int | None = None
    done: bool = False
    error: str | None = None
    missing: tuple[int, ...] = ()
    after: tuple[int, ...] = ()  # the operations that it is queued behind
    on_landing: list[Callable[[Completion], Play[None]]] = field(default_factory=list)


class Player:
    __slots__ = (
        "_undelivered",
        "in_flight",
        "index",
        "job",
        "notes",
        "now",
        "ops",
        "site",
        "timed_out",
        "unheeded",
    )

    def __init__(self, job: Job, index: int, notes: list[Message]) -> None:
        self.job, self.index, self.notes = job, index, notes
        self.now = job.start
        self.site = Site()  # of what it is doing
        self.ops = 0
        self.in_flight: dict[int, Flight] = {}
        self.unheeded: dict[int, UnobservedError] = {}  # errors that no step has been told of
        self.timed_out: tuple[int, ...] = ()  # the groups in which a watchdog has seen a timeout
        self._undelivered: deque[Completion] | None = None

    def elapsed(self) -> int:
        return self.now

    def tell(self, note: Note) -> None:
        self.notes.append(note)

    def ask(self, request: Request) -> Play[Any]:
        return (yield from self.hear((yield request)))

    def hear(self, reply: Reply) -> Play[Any]:
        self.now = reply.now
        if reply.completions:
            self._undelivered = deque([*(self._undelivered or ()), *reply.completions])
            yield from self._deliver()
        if isinstance(reply.answer, ErrorReply):
            raise Raised(*reply.answer)
        return reply.answer

    def _deliver(self) -> Play[None]:
        """A fault that fires at a landing may block, and so come back here."""
        while self._undelivered:
            completion = self._undelivered.popleft()
            flight = self.in_flight[completion.op]
            verdict, flight.error, flight.missing = (
                flight.error,
                completion.error,
                completion.missing,
            )
            if completion.is_interim:
                self.timed_out += (flight.name.group,)
            else:
                del self.in_flight[flight.op]
                flight.done, flight.error = True, verdict or flight.error
                if flight.error is not None and flight.is_awaited_at_exit:
                    self.unheeded[flight.op] = flight.name
                while flight.on_landing:
                    yield from flight.on_landing.pop(0)(completion)
        self._undelivered = None

    def _block(self, request: Request) -> Play[None]:
        yield from self._deliver() if self._undelivered else self.ask(request)

    def sleep(self, duration: int) -> Play[None]:
        yield from self.sleep_until(self.now + duration, at_least_once=True)

    def sleep_until(self, until: int, at_least_once: bool = False) -> Play[None]:
        while self.now < until or at_least_once:
            at_least_once = False
            yield from self._block(Sleep(until, self.site, polls=0))

    def wait(
        self, flight: Flight, site: Site, timeout: int | None = None, since: int | None = None
    ) -> Play[None]:
        since = self.now if since is None else since
        while not flight.done:
            if self._undelivered:
                yield from self._deliver()
            else:  # `ask`, without the two frames that each rank of a large hang would hold
                yield from self.hear((yield Await(flight.op, site, timeout, since)))

    def wait_for_a_verdict(self, flight: Flight, timeout: int) -> Play[None]:
        """The time counts from when it was queued."""
        while not (flight.done or flight.error):
            yield from self._block(Await(flight.op, self.site, timeout, flight.posted or 0))

    def heed(self, flight: Flight) -> Raised | None:
        """The error, which from here on the steps know of."""
        if flight.error is None:
            return None
        self.unheeded.pop(flight.op, None)
        return Raised(flight.error_type, flight.error)

    def finish(self) -> Play[None]:
        """As a backend does before its process exits."""
        while awaited := [it for it in self.in_flight.values() if it.is_awaited_at_exit]:
            yield from self.wait(awaited[0], Site())
        while self.unheeded:
            self.tell(self.unheeded.popitem()[1])
