"""Getting the data of matched operations across, unless a fault is in the way."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from emulator.backends.gloo import routes as gloo_routes
from emulator.backends.gloo.collective import start_times
from emulator.backends.in_flight import AnyOperation
from emulator.comm.links import routes
from emulator.comm.links.faults import LinkFault
from emulator.comm.world import World
from emulator.kernel.choices import Topic
from emulator.model.faults.fault import FaultKind
from emulator.model.trace.calls import Call


class Transfers:
    def __init__(self, world: World) -> None:
        self._world = world

    def start(
        self, call: Call, jitter: int, operations: list[AnyOperation], delays: bool = True
    ) -> None:
        """One event completes all the operations, after the time that `call` takes.

        Without `delays`, the faults that only delay a link have already been waited for.
        """
        world = self._world
        if world.network.faults:
            operations = self._not_held_up(call, jitter, operations, delays)
            if not operations:
                return
        transfer, keeps_deadline = object(), world.traffic.can_outlast_timeout(call)
        for operation in operations:
            operation.is_under_way, operation.transfer = True, transfer
            if not keeps_deadline:
                operation.cancel_deadline()
        world.traffic.carry(call, jitter, partial(self._arrive, transfer, operations))

    def _arrive(self, transfer: object, operations: list[AnyOperation]) -> None:
        for operation in operations:
            if operation.transfer is transfer:
                operation.member.group.policy.complete(operation)

    def _not_held_up(
        self, call: Call, jitter: int, operations: list[AnyOperation], delays: bool
    ) -> list[AnyOperation]:
        """Operations that need the same links are held up, and released, together."""
        if routes.common_route(call) is not None and operations:
            batches = [operations]
        else:
            batches = [[operation] for operation in operations]
        free = (batch for batch in batches if not self._hold_up(call, jitter, batch, delays))
        return [operation for batch in free for operation in batch]

    def _hold_up(self, call: Call, jitter: int, batch: list[AnyOperation], delays: bool) -> bool:
        world = self._world
        obstacle = world.network.obstacle_to(
            batch[0].call, world.now, start_times(batch[0]), delays
        )
        if obstacle is None:
            for operation in batch:
                world.record_release(operation.call)
            return False

        def try_again() -> None:
            if left := self._still_wanted(batch):
                was_delayed = obstacle.injection.fault.kind is FaultKind.DELAY
                self.start(call, jitter, left, delays and not was_delayed)

        for operation in batch:
            world.trace.blocked_by[operation.call] = obstacle.injection
            world.trace.unblocked_at.pop(operation.call, None)
        if obstacle.until < math.inf:
            world.after(int(obstacle.until) - world.now, try_again)
        return True

    def _still_wanted(self, batch: list[AnyOperation]) -> list[AnyOperation]:
        policy = batch[0].member.group.policy
        left = [operation for operation in batch if operation.call.ended is None]
        if left and policy.traits.uses_streams:  # they go on together or not at all
            return left if policy.has_partners(left[0]) else []
        return list(filter(policy.has_partners, left))

    def interrupt(self, operations: Iterable[AnyOperation], fault: LinkFault) -> list[AnyOperation]:
        """Returns the operations that the fault catches under way and keeps from finishing."""
        caught: defaultdict[object, list[AnyOperation]] = defaultdict(list)
        for operation in operations:
            call, now = operation.call, self._world.now
            if operation.transfer is not None and fault.hits(call, now, start_times(operation)):
                caught[operation.collective or frozenset((call, call.partner))].append(operation)
        victims = frozenset(fault.injection.victims)
        stopped = [self._cut_short(matched, victims) for matched in caught.values()]
        for matched in filter(None, stopped):
            for operation in matched:
                operation.is_under_way, operation.transfer = False, None
                operation.cancel_deadline()
            self._not_held_up(routes.sending_side(matched[0].call), 0, matched, delays=False)
        return [operation for matched in stopped for operation in matched]

    def _cut_short(
        self, matched: list[AnyOperation], victims: frozenset[int]
    ) -> list[AnyOperation]:
        """Returns those that still lack data. How many peers already have theirs is a choice."""
        call = matched[0].call
        members, origin = call.group.members, 0
        if len(matched) > 1 and call.partner is None:
            origin = next((position for position, rank in enumerate(members) if rank in victims), 0)
        peers = [operation.call for operation in matched if operation.call.rank not in victims]
        distance = partial(gloo_routes.upstream, call.signature, origin, size=len(members))
        peers.sort(key=lambda peer: distance(peer.position))
        finished = set(peers[: self._world.choices.pick(len(peers) + 1, Topic.REACH, call)])
        return [operation for operation in matched if operation.call not in finished]
