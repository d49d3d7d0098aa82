"""Making and destroying one rank's groups, with the names and store prefixes that torch gives."""

from __future__ import annotations

import sys
from collections.abc import Callable

from emulator.backends import versions
from emulator.backends.nccl import nccl2
from emulator.backends.nccl import rules as nccl
from emulator.client.fault_firing import Due
from emulator.comm.protocol import RUN_STORE
from emulator.model.faults.fault import DEFAULT_GROUP, INIT, NEW_GROUP, STORE_USE, Phase
from emulator.model.faults.triggers import Occasion
from emulator.model.trace.records import GroupSpec, NewGroup
from emulator.scenario.step_options import OnGroup
from emulator.shapes.backend import Backend
from emulator.shapes.faults import Faults
from emulator.shapes.gloo import Gloo
from emulator.shapes.nccl import Nccl
from emulator.shapes.nccl2 import Nccl2, NcclLazy
from emulator.shapes.player import Play, Player, Raised, as_torch_takes_it
from emulator.shapes.score import Part, Score
from emulator.shapes.streamed import Gpu, Ucc
from emulator.steps.roster import Group, Roster, prefix_of_a_new_world

_NO_WORLD = (
    "Default process group has not been initialized, please make sure to call init_process_group."
)


class Groups(Roster):
    __slots__ = (
        *("_alive", "_communicators", "_counted", "_faults", "_player", "_prefix", "_score"),
        *("_worlds", "backends", "gpu"),
    )

    def __init__(self, score: Score, player: Player, faults: Faults | None) -> None:
        super().__init__(player.index, score.everyone)
        self._score, self._player, self._faults = score, player, faults
        self.gpu = Gpu(player, score.timeout, score.has_messages)
        self.backends: dict[str, Backend] = {}  # of the groups that the rank is in
        self._alive: list[Backend] = []  # also those whose names the steps have given to others
        self._prefix = ""
        self._counted = self._worlds = self._communicators = 0

    def takes(self, part: Part) -> bool:
        """A step on a group that is gone is taken, and raises."""
        is_outside = part.group in self.groups and part.group not in self.backends
        return not is_outside and (part.ranks is None or self.rank in part.ranks)

    def backend(self, options: OnGroup) -> Backend:
        self.group(options)  # which raises for one that is gone
        if options.group not in self.backends:
            raise Raised("ValueError", _NO_WORLD)
        return self.backends[options.group]

    def init(self, ranks: tuple[int, ...] | None = None) -> Play[None]:
        attempt = self._player.job.attempt
        prefix = f"attempt_{attempt}/" * bool(attempt) + "default_pg"
        if self._worlds:
            self.world, prefix = (
                ranks or self.everyone,
                prefix_of_a_new_world(attempt, self._worlds),
            )
        self._worlds += 1
        return self._set_up(Occasion((INIT, STORE_USE)), lambda during: self._init(prefix, during))

    def _init(self, prefix: str, during: list[Due]) -> Play[None]:
        if DEFAULT_GROUP in self.backends:
            raise Raised("ValueError", "trying to initialize the default process group twice!")
        name, members = self._count(), self._numbered(self.world)
        self._prefix = f"{prefix}/{name}//"
        if self._faults and during:
            yield from self._faults.fire(during)
        own = self._enrolment(self._prefix, name, members, is_default=True)
        backend = yield from self._join(own, "default_pg", members, self._score.timeout)
        self.backends[DEFAULT_GROUP] = backend

    def make(
        self,
        name: str,
        members: tuple[int, ...],
        timeout: int | None = None,
        is_local: bool = False,
    ) -> Play[None]:
        numbered = self._numbered(members)
        patience = as_torch_takes_it(timeout) if timeout else self._score.timeout

        def create(during: list[Due]) -> Play[None]:
            backend = yield from self._make(name, numbered, patience, is_local, during)
            self.groups[name] = Group(backend, members)
            self.backends.pop(name, None)
            if backend is not None:
                self.backends[name] = backend

        return self._set_up(Occasion((NEW_GROUP, STORE_USE), numbered, name), create)

    def _make(
        self, label: str, members: tuple[int, ...], timeout: int, is_local: bool, during: list[Due]
    ) -> Play[Backend | None]:
        if (world := self.backends.get(DEFAULT_GROUP)) is None:
            raise Raised("ValueError", _NO_WORLD)
        is_member = world.enrolment.position in members
        if is_local and not is_member:
            return None
        name = self._hashed_name(members) if is_local else self._count()
        if self._faults and during:
            yield from self._faults.fire(during)
        if not is_local:
            self._player.tell(NewGroup(world.id, name, members, is_member, self._player.site))
        split = (yield from world.split()) if isinstance(world, Nccl2) else None
        if not is_member:
            return None
        own = self._enrolment(f"{self._prefix}{name}//", name, members, is_default=False)
        return (yield from self._join(own, label, members, timeout, split))

    def destroy(self, options: OnGroup) -> Play[None]:
        if options.group == DEFAULT_GROUP and DEFAULT_GROUP not in self.backends:
            raise Raised("AssertionError", "Process group cannot be None")
        backend = self.backend(options)
        doomed = list(self._alive) if options.group == DEFAULT_GROUP else [backend]
        for each in sorted(doomed, key=lambda it: it.enrolment.name, reverse=True):
            yield from each.shut_down()
        for each in doomed:
            self._alive.remove(each)
            each.abandon()
        for name in [name for name, it in self.backends.items() if it in doomed]:
            del self.backends[name]
        self._counted *= options.group != DEFAULT_GROUP
        self.forget(options)

    def _count(self) -> str:
        self._counted += 1
        return str(self._counted - 1)

    def _hashed_name(self, members: tuple[int, ...]) -> str:
        """From torch 2.14 such a group is counted too, and the count goes into its name."""
        so_far = int(self._count()) if self._score.counts_every_group else len(self._alive)
        return self._score.hashed_name(members, so_far)

    def _numbered(self, members: tuple[int, ...]) -> tuple[int, ...]:
        try:
            return self._score.as_torch_numbers(members, self.world)
        except ValueError:
            return tuple(map(self.torch_rank, members))  # for its words

    def _set_up(self, occasion: Occasion, create: Callable[[list[Due]], Play[None]]) -> Play[None]:
        faults, player = self._faults, self._player
        if faults is None:
            yield from create([])
            return
        site, outside = player.site, player.site._replace(api=None)
        player.site = outside
        due = yield from faults.due(occasion, site)
        yield from faults.fire(due[Phase.BEFORE])
        player.site = site
        try:
            yield from create(due[Phase.DURING])
        except Raised:
            for each in due[Phase.AFTER]:
                faults.misfire(each, "failed")
            raise
        player.site = outside
        yield from faults.fire(due[Phase.AFTER])

    def _enrolment(
        self, prefix: str, name: str, members: tuple[int, ...], is_default: bool
    ) -> GroupSpec:
        prefix = sys.intern(prefix + ("cuda//" if self._score.watch else "cpu//"))
        position, declared = (
            members.index(self.torch_rank(self.rank)),
            () if is_default else members,
        )
        return GroupSpec(RUN_STORE, prefix, name, position, len(members), declared, is_default)

    def _join(
        self,
        own: GroupSpec,
        description: str,
        members: tuple[int, ...],
        timeout: int,
        split: tuple[int, int] | None = None,
    ) -> Play[Backend]:
        backend: Backend
        if (watch := self._score.watch) and watch.is_nccl2:
            watch = watch._replace(prefix=nccl2.log_prefix(own.name, own.position))
            # A split of the lazy variant is a plain one.
            is_lazy = own.is_default and self._score.implementation == versions.LAZY
            kind = NcclLazy if is_lazy else Nccl2
            backend = kind(self.gpu, watch, own, description, members, timeout)
        elif watch:
            prefix = nccl.log_prefix(self._communicators, own.name, description, own.position)
            self._communicators += 1
            watch = nccl.WatchdogSettings(prefix, *watch[1:])
            backend = Nccl(self.gpu, watch, own, description, members, timeout)
        elif self._player.job.backend == "ucc":
            backend = Ucc(self.gpu, None, own, description, members, timeout)
        else:
            backend = Gloo(self._player, own, description, members, timeout)
        yield from backend.join(split) if isinstance(backend, Nccl2) else backend.join()
        self._alive.append(backend)
        return backend
