"""The life of every collective and message: posted, started, matched, transferred and ended.

This module keeps the records and wakes the ranks. Wherever backends differ, it asks the group's
policy, in `backends/NAME/policy.py`. The policy in turn calls the methods of `RunServices` here.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, cast

from emulator.backends.gloo.collective import start_times
from emulator.backends.in_flight import (
    AnyOperation,
    LiveGroup,
    MatchedCollective,
    Member,
    Operation,
)
from emulator.backends.outages import Outage
from emulator.backends.policy import Policy
from emulator.backends.registry import backend_named
from emulator.backends.round_numbers import RoundNumbers
from emulator.backends.stores import ErrorReply
from emulator.comm.links.faults import LinkFault
from emulator.comm.links.routes import Socket
from emulator.comm.protocol import Completion, EstimateTime, Post, Release
from emulator.comm.recorder.live import LiveRecorders
from emulator.comm.transfers import Transfers
from emulator.comm.world import RankTask, World
from emulator.kernel.choices import Topic
from emulator.kernel.tasks import Steps, Task
from emulator.model.made_up import Grade, GradedChunks, grade_of_payload
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.matching import split_calls
from emulator.model.trace.stream_order import drop_ordered_races
from emulator.model.trace.trimming import Trimmer
from emulator.model.trace.waits import RankWait
from emulator.model.units import MICROSECOND

JITTER_STEP = 50 * MICROSECOND
_JITTER_OPTIONS = 4


def _grade_of_result(operation: AnyOperation) -> Grade:
    if operation.collective is not None:
        payloads = [other.post.payload for other in operation.collective.present.values()]
    else:  # a message's chunks keep their grade, and an absent one has none
        is_missing = operation.call.signature.kind is OpKind.RECV and not operation.result
        payloads = [None if is_missing else operation.result]
    return max(Grade.MADE_UP if it is None else grade_of_payload(it) for it in payloads)


class LifeCycle:
    def __init__(self, world: World, abort: Callable[[RankTask, str], None]) -> None:
        """`abort` ends a rank as by SIGABRT, with the last words of its stderr."""
        self.scheduler = self._world = world
        self.fail, self.duration = world.fail, world.traffic.duration
        self._abort = abort
        self._policies: dict[str, Policy[Any]] = {}  # by backend
        self._groups: dict[int, LiveGroup] = {}  # by id
        self._transfers = Transfers(world)
        self.transfer = self._transfers.start
        self.unreleased = Counter[RankTask]()  # how many operations each rank has yet to release
        self._trimmer = Trimmer(world.trace)
        self.recorders = LiveRecorders(world)
        self.write_dumps = self.recorders.write
        # Each of these is by rank, and then by the id of the group or the operation.
        self._members: defaultdict[int, dict[int, Member]] = defaultdict(dict)
        self._in_flight: defaultdict[int, dict[int, AnyOperation]] = defaultdict(dict)
        self._stream_calls: defaultdict[int, dict[int, Call]] = defaultdict(dict)  # ended ones too

    def add_group(
        self, name: str, ranks: tuple[int, ...], is_default: bool, backend: str
    ) -> LiveGroup:
        groups, found = self._world.trace.groups, backend_named(backend)
        groups.append(record := Group(len(groups), name, ranks, is_default, backend, found.traits))
        if found.traits.name not in self._policies:
            self._policies[found.traits.name] = found.policy(found.traits, self)
        group = self._groups[record.id] = LiveGroup(record, self._policies[found.traits.name])
        return group

    def add_member(self, member: Member) -> None:
        member.group.members[member.position] = member
        self._members[member.rank.index][member.group.record.id] = member

    def member(self, rank: int, group: int) -> Any:
        return self._members[rank][group]

    def policy(self, group: int) -> Any:
        return self._groups[group].policy

    # What a rank asks for.

    def post(self, rank: RankTask, post: Post) -> None:
        world, member = self._world, self._members[rank.index][post.group]
        call, policy = self._record_call(member, post), member.group.policy
        operation = self._in_flight[rank.index][post.op] = Operation(member, post, call)
        operation.poster = rank
        if world.workloads.has_lag:
            operation.lag = world.workloads.post(call)
        if (launch := post.launch) is not None:
            call.started, call.place, call.entries = None, launch.place, launch.entries
        if post.rejected is not None:
            if post.is_mismatch or policy.traits.uses_streams:
                self.fail(operation.as_wait(), post.rejected)
            self.end(operation, post.rejected)
            return
        if launch is not None:
            self._stream_calls[rank.index][post.op] = call
            if launch.after:
                self._queue_behind(operation, launch.after)
            if launch.start is None:
                operation.is_held = True
                self.unreleased[rank.main] += 1
            elif launch.start > world.now:
                self._hold_until(operation, launch.start)
        policy.submit(operation)

    def release(self, rank: RankTask, release: Release) -> None:
        self.unreleased[main := rank.main] -= 1
        if self.unreleased[main] <= 0:
            del self.unreleased[main]
        if (operation := self._in_flight[rank.index].get(release.op)) is not None:
            operation.post = cast(Post, operation.post)._replace(payload=release.payload)
            self._world.digest.call(operation.call, release.payload)
            self._hold_until(operation, release.start)

    def _hold_until(self, operation: AnyOperation, time: int) -> None:
        def let_go() -> None:
            operation.is_held = False
            if operation.can_start:
                operation.member.group.policy.start(operation)

        operation.is_held, operation.call.computes_until = True, time
        self._world.after(max(time - self._world.now, 0), let_go)

    def _record_call(self, member: Member, post: Post) -> Call:
        world, group, rank = self._world, member.group.record, member.rank.index
        call = Call(rank, group, member.position, post.seq, post.signature, post.site, world.now)
        call.continues, call.marks, group.timeout = post.continues, post.marks, post.timeout
        call.training = post.training
        if post.launch is not None and (post.launch.communicator or member.group.numbers):
            call.communicator = post.launch.communicator
            self._renumber(member.group, call)
        world.trace.calls.append(call)
        world.digest.call(call, post.payload)
        if len(world.trace.calls) > world.trace.trim_threshold:
            self._trim()
        return call

    def _renumber(self, group: LiveGroup, call: Call) -> None:
        if call.signature.kind in POINT_TO_POINT:
            return
        if group.numbers is None:  # trimming keeps each group's last round
            rounds = split_calls(self._world.trace.calls)[0].get(group.record, {})
            group.numbers = RoundNumbers(group.size, max(rounds, default=0))
        group.numbers.renumber(call)

    def _trim(self) -> None:
        if self._world.keeps_every_call:
            self._world.trace.trim_threshold = math.inf
            return
        drop_ordered_races(self._world.trace, is_final=False)
        if self._trimmer.trim():
            self._world.forget_cancelled_deadlines()
            for rank, calls in self._stream_calls.items():
                kept = {op: call for op, call in calls.items() if not call.is_trimmed}
                self._stream_calls[rank] = kept

    def _queue_behind(self, operation: AnyOperation, earlier_ops: Sequence[int]) -> None:
        call = operation.call
        in_flight, calls = self._in_flight[call.rank], self._stream_calls[call.rank]
        call.after = tuple(filter(None, map(calls.get, earlier_ops)))
        operation.behind = [in_flight[op] for op in earlier_ops if op in in_flight]
        for earlier in operation.behind:
            if earlier.followers is None:
                earlier.followers = []
            earlier.followers.append(operation)

    def wait(
        self, rank: RankTask, op: int, site: CallSite, timeout: int | None, since: int
    ) -> Steps[ErrorReply | None] | None:
        """Parks the rank until any of its operations ends. Only a timeout needs further steps."""
        if rank.main.completions or rank.is_woken:
            rank.is_woken = False
            return None
        if (operation := self._in_flight[rank.index].get(op)) is None:
            return None  # another thread has just been told of its end
        world = self._world
        if world.pollers:
            world.wake_pollers()
        policy = operation.member.group.policy
        call, traits = policy.begin_wait(operation, timeout), policy.traits
        # A host that runs ahead of its streams blocks at an unrelated line, and at exit at none.
        host_site = None
        if traits.uses_streams or not site.frames:
            is_elsewhere = site.frames and site.frames != call.site.frames
            site, host_site = call.site, site if is_elsewhere else None
        wait, rank.last_site = RankWait(rank.index, call, site, since, host_site=host_site), site
        if not timeout or (
            traits.times_messages_from_wait and call.signature.kind in POINT_TO_POINT
        ):
            world.park(rank, wait, None, True)
            return None
        return self._wait_until(rank, operation, wait, since + timeout)

    def _wait_until(
        self, rank: RankTask, operation: AnyOperation, wait: RankWait, time: int
    ) -> Steps[ErrorReply | None]:
        timeout = max(time - self._world.now, 0)
        if (yield from self._world.block(rank, wait, timeout, is_interruptible=True)):
            return None
        policy: Policy[Any] = operation.member.group.policy
        return policy.time_out_wait(operation, wait)

    def drop(self, rank: RankTask, op: int) -> None:
        if operation := self._in_flight[rank.index].get(op):
            operation.member.group.policy.drop(operation)

    def estimate_time(self, rank: RankTask, request: EstimateTime) -> int:
        member = self._members[rank.index][request.group]
        about = rank.index, member.group.record, member.position, 0
        calls = (Call(*about, each, CallSite(), self._world.now) for each in request.signatures)
        return sum(map(self.duration, calls))

    def close_group(self, rank: RankTask, group: int) -> None:
        self.policy(group).close(self._members[rank.index][group])

    # What happens to a rank from outside.

    def on_exit(self, rank: RankTask, was_killed: bool) -> None:
        if self._world.workloads.has_lag:
            self._world.workloads.count_messages(rank.index)
        for member in self._members[rank.index].values():
            if member.rank is rank:  # a rank and its helper processes end apart
                member.group.policy.on_exit(member, was_killed)

    def interrupt(self, fault: LinkFault) -> None:
        """Stops the transfers that the fault catches under way."""
        operations = [op for _, own in sorted(self._in_flight.items()) for op in own.values()]
        operations.sort(key=lambda operation: operation.post.launch is not None)
        for operation in self._transfers.interrupt(operations, fault):
            operation.member.group.policy.on_interrupted(operation)

    # What a policy asks for.

    def join(self, operation: AnyOperation, key: Hashable, kind: type[MatchedCollective]) -> Any:
        """Returns the record of the group's collective with this match key, made if it is new."""
        group = operation.member.group
        if (collective := group.collectives.get(key)) is None:
            collective = group.collectives[key] = kind(key, group.size)
        operation.collective = collective
        return collective

    def leave_collective(self, operation: AnyOperation) -> None:
        collective, operation.collective = operation.collective, None
        collective.departures += 1
        if collective.departures == collective.size:
            del operation.member.group.collectives[collective.key]

    def jitter(self, call: Call) -> int:
        """Chooses how much longer than its least a transfer takes."""
        return self._world.choices.pick(_JITTER_OPTIONS, Topic.DELAY, call) * JITTER_STEP

    def slowest(self, operations: list[AnyOperation]) -> Call:
        """Returns the call that decides how long these operations take together."""
        return self._world.traffic.slowest(operation.call for operation in operations)

    def end(
        self, operation: AnyOperation, error: str | None = None, missing: tuple[int, ...] = ()
    ) -> None:
        """Records the operation's end, and tells its rank."""
        world, call, op = self._world, operation.call, operation.post.op
        call.ended = world.now
        operation.cancel_deadline()
        del self._in_flight[call.rank][op]
        if error is None:
            if world.trace.has_made_up_values:
                operation.result = GradedChunks.of(operation.result, _grade_of_result(operation))
            completion = Completion(op, operation.result, None, operation.source, time=world.now)
        else:
            call.error = call.error or error
            completion = Completion(op, error=error, missing=missing, time=world.now)
        world.digest.event(world.now, call.rank, op, completion.source)
        rank = operation.member.rank
        if world.workloads.has_lag and rank.alive:
            world.workloads.end(op, call, operation.lag, operation.post.timeout)
        world.complete(rank, completion, operation.poster)
        if operation.followers:
            self.release_followers(operation)

    def release_followers(self, operation: AnyOperation) -> None:
        """Starts the operations that were queued behind this one and no other."""
        followers, operation.followers = operation.followers or (), None
        for follower in followers:
            follower.behind = [other for other in follower.behind if other is not operation]
            if follower.can_start:
                self._world.after(0, partial(follower.member.group.policy.start, follower))

    def report_error(self, operation: AnyOperation, error: str) -> None:
        """Gives the rank's Work an error, while the operation itself goes on waiting."""
        completion = Completion(operation.post.op, error=error, is_interim=True)
        self._world.complete(operation.member.rank, completion, operation.poster)

    def blame_same_fault(self, held: AnyOperation, followers: Iterable[AnyOperation]) -> None:
        """Blames the fault that holds one operation up for those that are queued behind it."""
        blocked_by = self._world.trace.blocked_by
        if held.call in blocked_by and held.call not in self._world.trace.unblocked_at:
            blocked_by.update((follower.call, blocked_by[held.call]) for follower in followers)

    def in_flight(self, rank: Task) -> list[AnyOperation]:
        return [op for op in self._in_flight[rank.index].values() if op.member.rank is rank]

    def cut_until(self, source: int, target: int) -> float | None:
        """Returns when Gloo's link from one rank to another heals, or None if it is up."""
        world = self._world
        obstacle = world.network.obstacle(Socket(source, target), world.now, delays=False)
        return None if obstacle is None else obstacle.until

    def outages(self, operation: AnyOperation) -> list[Outage]:
        """Returns the network faults that a Gloo operation meets now."""
        world, call = self._world, operation.call
        blocker = world.trace.blocked_by.get(call)
        return world.network.outages(call, world.now, start_times(operation), blocker)

    def log(self, rank: Task, text: str) -> None:
        """Writes to the rank's stderr, as a backend's own thread would."""
        cast(RankTask, rank).host.log(text)

    def abort(self, rank: Task, last_words: str) -> None:
        self._abort(cast(RankTask, rank), last_words)
