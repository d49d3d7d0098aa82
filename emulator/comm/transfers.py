"""Operations that have met their partners: getting them across, or finding the way blocked."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from emulator.backends.gloo import routes as gloo_routes
from emulator.comm.links import routes
from emulator.comm.links.faults import LinkFault
from emulator.comm.protocol import Completion
from emulator.comm.world import World
from emulator.kernel.choices import Topic
from emulator.model.faults.fault import FaultKind
from emulator.model.trace.records import Call


class Transferable(Protocol):
    call: Call
    slot: object
    under_way: bool
    ending: Completion | None

    def call_off_deadline(self) -> None: ...


Operation = TypeVar("Operation", bound=Transferable)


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
        self,
        call: Call,
        extra: int,
        endings: list[tuple[Operation, Completion]],
        delays: bool = True,
    ) -> None:
        """`call` stands for them all, and `extra` is what they take beyond the least."""
        if self._world.network.troubles:
            endings = self._not_held(call, extra, endings, delays)
            if not endings:
                return
        self._world.traffic.carry(call, extra, self.set_off(endings))

    def set_off(self, endings: list[tuple[Operation, Completion]]) -> Callable[[], None]:
        """What it returns ends those that nothing has stopped meanwhile."""

        def complete() -> None:
            for operation, completion in endings:
                if operation.ending is completion:
                    self._end(operation, completion)

        is_in_time = not (endings and self._world.traffic.can_outlast_a_timeout(endings[0][0].call))
        for operation, completion in endings:
            operation.under_way, operation.ending = True, completion
            if is_in_time:
                operation.call_off_deadline()
        return complete

    def _not_held(
        self, call: Call, extra: int, endings: list[tuple[Operation, Completion]], delays: bool
    ) -> list[tuple[Operation, Completion]]:
        """Those that have the same way to go are held, and let go, together."""
        is_common = routes.common_route(call) is not None
        batches = [endings] if is_common and endings else [[ending] for ending in endings]
        return [it for each in batches if not self._hold(call, extra, each, delays) for it in each]

    def _hold(
        self, call: Call, extra: int, batch: list[tuple[Operation, Completion]], delays: bool
    ) -> bool:
        world = self._world
        obstacle = world.network.obstacle_to(batch[0][0].call, world.now, delays)
        if obstacle is None:
            for operation, _ in batch:
                world.release(operation.call)
            return False

        def try_again() -> None:
            if left := self._still_wanted(batch):
                was_delayed = obstacle.injection.fault.kind is FaultKind.DELAY
                self.start(call, extra, left, delays and not was_delayed)

        for operation, _ in batch:
            world.trace.holdups[operation.call] = obstacle.injection
            world.trace.releases.pop(operation.call, None)
        if obstacle.until < math.inf:
            world.after(int(obstacle.until) - world.now, try_again)
        return True

    def pass_on_the_holdup(self, held: Operation, followers: Iterable[Operation]) -> None:
        """Those that spent all their time queued behind it were held up by the same fault."""
        trace = self._world.trace
        if held.call in trace.holdups and held.call not in trace.releases:
            trace.holdups.update((it.call, trace.holdups[held.call]) for it in followers)

    def _still_wanted(
        self, batch: list[tuple[Operation, Completion]]
    ) -> list[tuple[Operation, Completion]]:
        left = [ending for ending in batch if ending[0].call.ended is None]
        if left and left[0][0].call.group.backend != "gloo":  # they go on together or not at all
            return left if self._can_go_on(left[0][0]) else []
        return [ending for ending in left if self._can_go_on(ending[0])]

    def interrupt(self, operations: Iterable[Operation], trouble: LinkFault) -> list[Operation]:
        """Of those that the trouble catches under way, the ones that now do not finish."""
        caught: defaultdict[object, list[Operation]] = defaultdict(list)
        for operation in operations:
            if operation.ending is not None and trouble.hits(operation.call):
                call = operation.call
                caught[operation.slot or frozenset((call, call.partner))].append(operation)
        victims = frozenset(trouble.injection.victims)
        stopped = [self._unlucky(together, victims) for together in caught.values()]
        for together in filter(None, stopped):
            # Copies, which the first start does not know.
            endings = [(it, Completion(*it.ending)) for it in together if it.ending is not None]
            for operation in together:
                operation.under_way, operation.ending = False, None
                operation.call_off_deadline()
            self._not_held(routes.sending_side(together[0].call), 0, endings, delays=False)
        return [operation for together in stopped for operation in together]

    def _unlucky(self, together: list[Operation], victims: frozenset[int]) -> list[Operation]:
        """How many of the others had all their data by then is a choice."""
        call = together[0].call
        members = call.group.members
        origin = 0
        if len(together) > 1 and call.partner is None:
            origin = next((at for at, rank in enumerate(members) if rank in victims), 0)
        others = [it.call for it in together if it.call.rank not in victims]
        others.sort(
            key=lambda it: gloo_routes.upstream(call.signature, origin, it.position, len(members))
        )
        lucky = set(others[: self._world.choices.pick(len(others) + 1, Topic.REACH, call)])
        return [it for it in together if it.call not in lucky]
