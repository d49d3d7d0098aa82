"""Operations that have met their partners: getting them across, or finding the way blocked."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from emulator.backends import gloo, gloo_routes
from emulator.engine.choices import Topic
from emulator.engine.messages import Completion
from emulator.engine.network import Hop, Trouble
from emulator.engine.world import World
from emulator.faults.model import FaultKind
from emulator.trace.operations import Kind, Signature
from emulator.trace.records import Call


class Transferable(Protocol):
    call: Call
    slot: object
    under_way: bool
    ending: Completion | None

    def call_off_deadline(self) -> None: ...


Operation = TypeVar("Operation", bound=Transferable)


def _hops(operation: Transferable) -> list[Hop]:
    call = operation.call
    signature, members = call.signature, call.group.members
    if call.was_buffered:
        return []
    if call.group.backend != "gloo" and call.peer is None:
        signature = Signature(Kind.ALL_REDUCE)  # every collective of theirs is taken for a ring
    if call.partner is not None:
        signature = signature._replace(peer=call.partner.position)
    return [
        (members[a], members[b])
        for a, b in gloo_routes.hops(signature, call.position, len(members))
    ]


class Transfers(Generic[Operation]):
    def __init__(
        self,
        world: World,
        end: Callable[[Operation, Completion], None],
        can_go_on: Callable[[Operation], bool],
    ) -> None:
        self._world = world
        self._end = end
        self._can_go_on = can_go_on  # whether its partners are still there

    def start(
        self, delay: int, endings: list[tuple[Operation, Completion]], delays: bool = True
    ) -> None:
        def complete() -> None:
            for operation, completion in endings:
                if operation.ending is completion:
                    self._end(operation, completion)

        if self._world.network.troubles:
            endings = [ending for ending in endings if not self._hold(ending, delay, delays)]
        for operation, completion in endings:
            operation.under_way, operation.ending = True, completion
            operation.call_off_deadline()
        self._world.after(delay, complete)

    def _hold(self, ending: tuple[Operation, Completion], delay: int, delays: bool) -> bool:
        world, (operation, _) = self._world, ending
        obstacle = world.network.obstacle(_hops(operation), world.now, delays)
        if obstacle is None:
            world.release(operation.call)
            return False

        def try_again() -> None:
            if operation.call.ended is None and self._can_go_on(operation):
                was_delayed = obstacle.injection.fault.kind is FaultKind.DELAY
                self.start(delay, [ending], delays and not was_delayed)

        world.trace.holdups[operation.call] = obstacle.injection
        world.trace.releases.pop(operation.call, None)
        if obstacle.until < math.inf:
            world.after(int(obstacle.until) - world.now, try_again)
        return True

    def interrupt(self, operations: Iterable[Operation], trouble: Trouble) -> list[Operation]:
        """Of those that the trouble catches under way, the ones that now do not finish."""
        caught: defaultdict[object, list[Operation]] = defaultdict(list)
        for operation in operations:
            if operation.ending is not None and trouble.crosses(_hops(operation)):
                call = operation.call
                caught[operation.slot or frozenset((call, call.partner))].append(operation)
        victims = trouble.injection.victims
        stopped = [it for together in caught.values() for it in self._unlucky(together, victims)]
        for operation in stopped:
            assert operation.ending is not None
            completion = Completion(
                *operation.ending
            )  # a copy, which the first start does not know
            operation.under_way, operation.ending = False, None
            self._hold((operation, completion), gloo.duration(operation.call.signature), False)
        return stopped

    def _unlucky(self, together: list[Operation], victims: tuple[int, ...]) -> list[Operation]:
        """How many of the others had all their data by then is a choice."""
        call = together[0].call
        members = call.group.members
        origin = next((at for at, rank in enumerate(members) if rank in victims), 0)
        others = [it for it in together if it.call.rank not in victims]
        others.sort(
            key=lambda it: gloo_routes.upstream(
                call.signature, origin, it.call.position, len(members)
            )
        )
        lucky = others[: self._world.choices.pick(len(others) + 1, Topic.REACH, call)]
        return [it for it in together if it not in lucky]
