"""One group's messages between members that run UCC's algorithms, matched by tag as UCX does."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from emulator.backends.gloo.ring import Array
from emulator.backends.ucc.algorithms import Algorithm, CannotReduce, Round, Side, Steps
from emulator.model.chunks import Chunks, finished

T = TypeVar("T")


@dataclass(frozen=True, eq=False, slots=True)
class History:
    """The hops that had to be crossed, however indirectly, for a member to get as far as it has."""

    hop: tuple[int, int] | None = None
    before: tuple[History, ...] = ()

    def __iter__(self) -> Iterator[tuple[int, int]]:
        unvisited, seen = [self], {self}
        while unvisited:
            if (step := unvisited.pop()).hop is not None:
                yield step.hop
            unvisited += [earlier for earlier in step.before if earlier not in seen]
            seen.update(step.before)


@dataclass(eq=False)
class Task(Generic[T]):
    """One member's run of an algorithm, for its `owner`."""

    owner: T
    side: Side
    algorithm: Algorithm
    tag: int
    steps: Steps | None = None
    unfinished: int = 0  # of the round's messages
    got: list[int] = field(default_factory=list)  # the bytes of each of the round's receives
    history: History = History()
    was_truncated: bool = False
    is_over: bool = False  # it has failed, whatever it still has posted
    result: Chunks = ()

    @property
    def has_failed(self) -> bool:
        return self.was_truncated and self.algorithm.reports_errors


class _Posted(NamedTuple):
    task: Task[Any] | None  # None for a send that is already in the receiver's buffer
    buffer: Array
    history: History  # of its member, when it was posted
    receive: int | None = None  # its number in the round, if it is one


class Wire(Generic[T]):
    def __init__(self, is_live: Callable[[T], bool], is_eager: Callable[[T, int], bool]) -> None:
        """A task whose owner is not live has stopped. An eager send need not wait for its peer."""
        self._is_live, self._is_eager = is_live, is_eager
        self._tags = Counter[int]()  # by position
        self._unmatched: defaultdict[tuple[int, int, int], deque[_Posted]] = defaultdict(deque)
        self._runnable: deque[Task[T]] = deque()

    def take_tags(self, position: int, count: int) -> int:
        """Returns the first. Members that disagree on a count never agree on a tag again."""
        self._tags[position] += count
        return self._tags[position] - count

    def start(self, task: Task[T]) -> list[Task[T]]:
        """Runs all that can go on, and returns the tasks that have finished."""
        ended = []
        self._runnable.append(task)
        while self._runnable:
            if (round_ := self._next_round(task := self._runnable.popleft())) is None:
                ended.append(task)
            else:
                self._post(task, round_)
        return ended

    def _next_round(self, task: Task[T]) -> Round | None:
        try:
            if task.steps is None:
                task.steps = task.algorithm.run(task.side)
                return next(task.steps)
            return None if task.has_failed else task.steps.send(task.got)
        except CannotReduce:
            return None
        except StopIteration as end:
            if task.side.parts is not None:
                task.result = tuple(finished(part.data) for part in end.value)
            return None

    def _post(self, task: Task[T], round_: Round) -> None:
        me, history, task.unfinished, task.got = task.side.position, task.history, 1, []
        for peer, buffer, stage in round_.sends:
            if self._is_eager(task.owner, len(buffer)):
                send = _Posted(None, buffer.copy() if buffer.flags.writeable else buffer, history)
            else:
                send = _Posted(task, buffer, history)
                task.unfinished += 1
            self._match((task.tag + stage, me, peer), send)
        for peer, buffer, stage in round_.receives:
            task.unfinished += 1
            task.got.append(0)
            receive = _Posted(task, buffer, history, len(task.got) - 1)
            self._match((task.tag + stage, peer, me), receive)
        self._count_down(task)

    def _match(self, channel: tuple[int, int, int], new: _Posted) -> None:
        waiting = self._unmatched[channel]
        while (
            waiting
            and (task := waiting[0].task)
            and (task.is_over or not self._is_live(task.owner))
        ):
            waiting.popleft()
        if not waiting or (waiting[0].receive is None) == (new.receive is None):
            waiting.append(new)
            return
        send, receive = sorted((new, waiting.popleft()), key=lambda it: it.receive is not None)
        if not waiting:
            del self._unmatched[channel]
        assert receive.task is not None
        assert receive.receive is not None
        if len(send.buffer) > len(receive.buffer):
            receive.task.was_truncated = True  # and nothing is written
        else:
            receive.task.got[receive.receive] = len(send.buffer)
            if receive.buffer.flags.writeable:
                receive.buffer[: len(send.buffer)] = send.buffer
        _, source, target = channel
        for own, other, hop in (send, receive, (target, source)), (receive, send, (source, target)):
            if own.task is not None:
                own.task.history = History(hop, (own.task.history, other.history))
                self._count_down(own.task)

    def _count_down(self, task: Task[T]) -> None:
        task.unfinished -= 1
        if not task.is_over and (task.has_failed or not task.unfinished):
            task.is_over = task.has_failed
            self._runnable.append(task)
