"""A log of each rank's calls, to show where two runs diverge and what a departure delayed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from dryrank.exploration.schedules.departures import RecordingScheduler
from emulator.comm import protocol
from emulator.comm.protocol import Message, Reply
from emulator.model.borrowed_buffers import BorrowedBuffer, BufferOwnerGoneError
from emulator.model.operations import Signature
from emulator.model.source import CallSite

_MAX_SHAPES = 3


@dataclass(slots=True)
class LoggedEvent:
    rank: int
    turn: int  # counts this rank's turns
    time: int
    description: str
    site: CallSite
    content: int = 0  # a hash of the arguments and values that the digest covers
    keys: tuple[str, ...] = ()  # of a store call
    answer: int | None = None  # a hash of the store's answer

    @property
    def identity(self) -> tuple[int, str, int, int]:
        return self.rank, self.description, self.time, self.content


class EventLog:
    def __init__(self, scheduler: RecordingScheduler) -> None:
        self.events: list[LoggedEvent] = []
        self._turns = scheduler.turns
        self._unanswered: dict[tuple[int, int], LoggedEvent] = {}  # by rank and thread
        self._sites: dict[int, CallSite] = {}
        scheduler.add_observer(self._on_turn)

    def _on_turn(self, rank: int, reply: Reply, messages: Sequence[Message]) -> None:
        if store_call := self._unanswered.pop((rank, reply.thread), None):
            store_call.answer = xxhash.xxh3_64_intdigest(repr(reply.answer).encode())
        time = reply.now
        for message in messages:
            time = message.until if isinstance(message, protocol.Elapsed) else time
            is_pause = isinstance(message, protocol.Sleep) and (reply.thread or message.awaited)
            if is_pause or (description := _describe(message)) is None:
                continue
            site = self._sites[rank] = getattr(message, "site", self._sites.get(rank, CallSite()))
            event = LoggedEvent(rank, self._turns[rank], time, description, site)
            self.events.append(event)
            if isinstance(message, protocol.Post):
                event.content = _content_hash(message)
            elif isinstance(message, protocol.Sleep):
                event.content = message.until
            elif isinstance(message, protocol.StoreCall):
                event.keys, self._unanswered[rank, reply.thread] = message.keys, event


def _content_hash(post: protocol.Post) -> int:
    signature = post.signature
    if signature.pickled:
        return 0
    arguments = signature.root, signature.peer, signature.tag, signature.reduce_op, signature.sends
    state = xxhash.xxh3_64(repr(arguments).encode())
    with contextlib.suppress(BufferOwnerGoneError):  # the engine reports a dead owner itself
        payload = post.payload
        for part in payload.blocks() if isinstance(payload, BorrowedBuffer) else post.parts:
            state.update(part)
    return state.intdigest()


def _describe(message: Message) -> str | None:
    match message:
        case protocol.Post():
            return _describe_operation(message.signature)
        case protocol.StoreCall():
            return f"store.{message.verb}"
        case protocol.JoinGroup() | protocol.RegisterGroup():
            return "init_process_group" if message.group_spec.is_default else "new_group"
        case protocol.Connect():
            return "connecting a group"
        case protocol.OpenStore():
            return "opening a store"
        case protocol.Sleep():
            return "sleep"
        case protocol.Inject():
            return "a fault"
        case protocol.Exit():
            return f"exit with {message.error.type}" if message.error else "exit"
    return None


def _describe_operation(signature: Signature) -> str:
    shapes = [f"{signature.dtype}{list(shape)}" for shape in signature.shapes[:_MAX_SHAPES]]
    return f"{signature.kind.value}({'objects' if signature.pickled else ', '.join(shapes)})"
