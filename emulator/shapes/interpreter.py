"""Taking the steps in turn, as one generator for each rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from emulator.comm.protocol import Exit, Message, Reply, Stride
from emulator.hosts.generator.host import Life
from emulator.model.faults.fault import INIT, NEW_GROUP, START, Phase
from emulator.model.faults.triggers import Occasion
from emulator.model.source import Site
from emulator.shapes.backend import Backend, Work
from emulator.shapes.calls import Invocation, uneven_exchange
from emulator.shapes.faults import Faults
from emulator.shapes.groups import Groups
from emulator.shapes.player import Play, Player, Raised, as_torch_takes_it
from emulator.shapes.score import Part, Score
from emulator.shapes.streamed import Streamed

_NOWHERE, _AT_INIT, _AT_NEW_GROUP = Site(), Site(api=INIT), Site(api=NEW_GROUP)


class _Finished(Exception):
    pass


class Interpreter:
    __slots__ = ("_faults", "_groups", "_player", "_score", "_works")

    def __init__(self, score: Score, index: int, notes: list[Message]) -> None:
        self._score = score
        self._player = player = Player(score.job, index, notes)
        self._faults = Faults(player) if index in score.victims else None
        self._groups = Groups(score, player, self._faults)
        self._works: list[tuple[tuple[str, ...], Work]] = []  # with their steps' names

    def live(self) -> Life:
        yield Exit()  # nobody hears this one: the first reply starts the rank
        try:
            yield from self._start()
            with contextlib.suppress(_Finished):
                yield from self._take_all(self._score.parts)
            yield from self._finish()
        except Raised as raised:
            yield Exit(raised.at(self._player.site))
        else:
            yield Exit()

    def _start(self) -> Play[None]:
        player, groups, program = self._player, self._groups, self._score.program
        if faults := self._faults:
            due = yield from faults.due(Occasion((START,)), _NOWHERE)
            yield from faults.fire(due[Phase.BEFORE])
        player.site = _AT_INIT
        yield from groups.init()
        for name in program.mesh.sizes:
            player.site = _AT_NEW_GROUP
            yield from groups.make(name, program.mesh.members(name, player.index), is_local=True)
        for name, members in program.groups.items():
            player.site = _AT_NEW_GROUP
            yield from groups.make(name, members)

    def _finish(self) -> Play[None]:
        self._player.site = _NOWHERE
        while self._works:
            self._works.pop()[1].let_go()
        if self._faults:
            yield from self._faults.finish()
        yield from self._player.finish()

    def _take_all(self, parts: Iterable[Part]) -> Play[None]:
        """Nearly all of a large run is spent in this loop, with strides."""
        player, backends, is_spared = self._player, self._groups.backends, self._faults is None
        for part in parts:
            if part.ranks is not None and player.index not in part.ranks:
                continue
            stride, backend = part.sleep, None
            if player.in_flight:
                stride = None
            elif part.is_plain and is_spared and (backend := backends.get(part.group)):
                if backend.key is None:
                    player.site = part.site
                    yield from backend.warm_up(part.call_on(backend))
                if (stride := backend.stride_again(part.strides)) is None:
                    stride = backend.stride(part.call_on(backend))
            if stride is not None:
                if type(woken := (yield stride)) is int:
                    player.now = woken
                else:
                    yield from self._see_through(stride, backend, woken)
            elif part.action == "repeat":
                yield from self._take_all(chain.from_iterable(repeat(part.inner, part.times)))
            else:
                yield from self._take(part)

    def _see_through(self, stride: Stride, backend: Backend | None, reply: Reply) -> Play[None]:
        player = self._player
        player.site, until = stride.site, player.now + stride.length
        if stride.post is None:
            yield from player.hear(reply)
            yield from player.sleep_until(until)
        else:
            assert isinstance(backend, Streamed)
            flight, since = backend.take_back(stride.post), player.now
            yield from player.hear(reply)
            yield from player.wait(flight, stride.site, since=since)

    def _take(self, part: Part) -> Play[None]:
        if part.action == "attempt":
            yield from self._attempt(part)
        elif self._groups.takes(part):
            self._player.site = part.site
            try:
                yield from self._act(part)
            except LookupError as error:  # from the roster
                raise Raised("LookupError", str(error)) from None

    def _attempt(self, part: Part) -> Play[None]:
        try:
            yield from self._take_all(part.inner)
        except Raised as raised:
            if raised.type == "KeyboardInterrupt":
                raise
        else:
            return
        yield from self._take_all(part.fallback)

    def _act(self, part: Part) -> Play[None]:
        own, groups = part.options, self._groups
        if part.sleep is not None:
            yield from self._player.sleep(part.sleep.length)
            return
        match part.action:
            case "batch_isend_irecv":
                yield from self._batch([it for it in part.inner if groups.takes(it)])
                return
            case "wait":
                yield from self._wait(own.name, as_torch_takes_it(own.timeout))
            case "new_group":
                yield from groups.make(
                    own.name, own.members, own.timeout, own.use_local_synchronization
                )
            case "destroy_process_group":
                yield from groups.destroy(own)
            case "init_process_group":
                yield from groups.init(part.ranks)
            case "fail":
                raise Raised("RuntimeError", own.message)
            case "exit":
                raise _Finished
            case _:
                backend, call = self._call_of(part)
                work = yield from self._issue(backend, call)
                if work is not None and not call.is_blocking:
                    self._works.append(((part.name,), work))
                    return
                yield from work.wait() if work else ()
        yield from groups.gpu.drain()

    def _call_of(self, part: Part) -> tuple[Backend, Invocation]:
        groups, own, other, is_root = self._groups, part.options, None, False
        assert part.form is not None
        size = len(groups.group(own).members)
        if part.has_root:
            other, is_root = groups.root(own, part.other)
        elif part.other is not None:
            other = groups.peer(own, part.other)
        if (splits := getattr(own, "input_split_sizes", None)) and len(splits) != size:
            raise Raised("ValueError", f"{len(splits)} input splits for a group of {size}")
        backend = groups.backend(own)
        if splits:
            return backend, uneven_exchange(part.form, own, part.site, backend.enrolment.position)
        return backend, part.call(
            size, None if other is None else backend.members.index(other), is_root
        )

    def _issue(self, backend: Backend, call: Invocation) -> Play[Work | None]:
        faults, player = self._faults, self._player
        if faults is not None:
            due = yield from faults.due_at(backend, call)
            if faults.put_off or any(due.values()):
                return (yield from faults.carry_out(backend, call, due))
        if call.is_message or not call.is_blocking or player.in_flight:
            return (yield from backend.issue(call))
        yield from backend.warm_up(call)
        if (stride := backend.stride(call)) is None:
            return (yield from backend.issue(call))
        if type(woken := (yield stride)) is int:
            player.now = woken
        else:
            yield from self._see_through(stride, backend, woken)
        return None

    def _batch(self, parts: Sequence[Part]) -> Play[None]:
        if not (calls := [self._call_of(part) for part in parts]):
            return
        backend, works = calls[0][0], []
        if any(other is not backend for other, _ in calls):
            raise Raised("ValueError", "All ops need to use the same group.")
        backend.start_a_batch()
        for _, call in calls:
            if work := (yield from self._issue(backend, call)):
                works.append(work)
        names = tuple(part.name for part in parts)
        self._works += [(names, work) for work in (yield from backend.end_the_batch(works))]

    def _wait(self, name: str | None, timeout: int) -> Play[None]:
        for entry in list(self._works):
            if name is None or name in entry[0]:
                yield from entry[1].wait(timeout)
                self._works.remove(entry)
