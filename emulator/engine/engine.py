"""The engine: each rank is a SimPy process that turns its requests into waits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Sequence

import simpy

from emulator.backends.stores import ErrorReply
from emulator.comm import protocol
from emulator.comm.communicators import Communicators
from emulator.comm.host import Host
from emulator.comm.rendezvous import Rendezvous
from emulator.comm.stores.calls import call_store
from emulator.comm.stores.servers import Servers
from emulator.comm.streams import Streams
from emulator.comm.transport import Transport
from emulator.comm.world import RankState, Steps, World
from emulator.engine.express import Express
from emulator.engine.external_waits import ExternalWaits
from emulator.engine.inbox import read_the_inbox
from emulator.engine.injections import Injections
from emulator.engine.lockstep import Lockstep
from emulator.engine.missing_gpu import note_missing_gpus
from emulator.engine.progress import Silence
from emulator.engine.sleeping import sleep
from emulator.engine.turns import Turns, TurnsOfGenerators
from emulator.kernel.choices import Choices
from emulator.model.faults.fault import Fault
from emulator.model.job import MONITOR_INTERVAL, Job
from emulator.model.source import Error, Site
from emulator.model.trace.records import (
    End,
    Injection,
    RankEvent,
    RankLocations,
    Stall,
    Status,
    TimedEvent,
    Trace,
    Wait,
)


class Engine:
    def __init__(self, job: Job, hosts: Sequence[Host], choices: Choices) -> None:
        self._world = world = World(hosts, choices, job.start)
        world.moves_data, world.runs_user_code = not job.on_shapes, not job.runs_steps
        world.trace.attempt, world.trace.start_time = job.attempt, job.clocks.wall
        world.trace.is_restartable = job.attempt < job.max_restarts
        self._job = job
        self._tears_down = job.tears_down
        self._may_go_in_step = not (job.faults or job.spawning or job.on_shapes or job.runs_on)
        world.trace.faults = job.faults
        world.trace.launcher_port = job.master_port if job.has_launcher else None
        world.abort, world.trims = self._abort, not job.keeps_every_call
        if (cluster := job.runs_on) is not None:
            from emulator.comm.links.cluster_traffic import (
                ClusterTraffic,  # only those runs pay for it
            )

            world.trace.cluster, world.traffic = cluster, ClusterTraffic(world, cluster)
        silence = Silence(self.whereabouts)
        self._turns = (TurnsOfGenerators if job.on_shapes else Turns)(
            world, job.wall_limit, silence
        )
        self._outside = ExternalWaits(world, job.outside_wait, silence)
        self._holds_time_back = self._turns.wait_for_those_aside
        self._servers = Servers(world)
        self._connect_the_parts()
        self._injections = Injections(
            world, lambda: (self._transport, self._streams), self._servers, self._kill
        )
        self._assumed: dict[str, None] = {}
        self._lives: dict[RankState, simpy.Process] = {}
        self._alive = 0
        for rank in world.ranks:
            self._start(rank)
        self.values: list[object] = [None] * len(hosts)

    def inherit(self, earlier: Engine) -> None:
        """Take over what outlives a restart."""
        self._servers.inherit(earlier._servers)
        self._injections.inherit(earlier._world)

    def _connect_the_parts(self) -> None:
        """Those that know ranks by their numbers."""
        world = self._world
        self._transport = Transport(world)
        self._rendezvous = Rendezvous(world, self._servers, self._transport)
        self._communicators = Communicators(world, self._servers)
        self._streams = Streams(world, self._communicators)
        self._express = Express(world, self._turns, self._communicators, self._streams)
        self._lockstep = Lockstep(world, self._turns, self._transport)

    def _start(self, rank: RankState) -> None:
        self._lives[rank] = self._world.env.process(self._live(rank))
        self._alive += 1

    def run(self) -> Trace:
        self._go_on()
        self._close_the_books()
        return self._world.trace

    def _go_on(self) -> None:
        world, turns = self._world, self._turns
        while self._alive:
            time = world.next_time()
            # Ranks run once all else of this instant has happened.
            if time > world.now and self._lockstep.aboard and self._lockstep.take_turns():
                continue
            if time > world.now and self._express.aboard and self._express.take_turns():
                if world.next_event() > world.now:
                    continue
                time = world.now
            elif time > world.now and (turns.grant(time) or self._holds_time_back(time)):
                time = world.now
            elif time > world.now and turns.overdue:
                self._run_out_of_time()
                break
            elif time == math.inf:
                if self._give_up():
                    break
                time = world.now
            elif self._outside.sleepers:
                self._outside.pace(time)
            world.step(time)

    def whereabouts(self) -> RankLocations:
        """Where each rank is, for a run that has gone silent or is being interrupted."""
        world = self._world
        with contextlib.suppress(KeyError):  # it may have been interrupted in the middle of one
            world.unload()
        found = {
            r.index: world.trace.ends.get(r.index) or r.wait or r.last_site for r in world.ranks
        }
        found.update(self._lockstep.waits())
        found.update((wait.rank, wait) for wait in self._turns.waits_outside())
        return found

    def _live(self, rank: RankState) -> Steps[None]:
        world, turns = self._world, self._turns
        answer: object = None
        with contextlib.suppress(simpy.Interrupt):
            while rank.alive:
                if rank.failed_at == world.now:
                    yield world.pause(1)  # so that the trace tells a failure from its effects
                    rank.is_lined_up = False
                if not rank.is_lined_up:
                    yield world.line_up(rank)
                rank.is_lined_up = False
                if world.now < rank.frozen_until:
                    yield from self._stay_frozen(rank)
                    continue
                turn, answer = turns.play(rank, answer), None
                ride = self._lockstep.board(rank, turn) if self._may_go_in_step else None
                if ride is not None and (turn := (yield ride)) is None:
                    continue
                said, is_whole = turn
                answer = yield from self._hear(rank, said)
                if not is_whole and rank.alive:
                    answer = yield from self._hear(rank, (yield from turns.wait_aside(rank)))

    def _stay_frozen(self, rank: RankState) -> Steps[None]:
        wait = self._world.wait_for(rank, Stall.FROZEN, rank.last_site or Site())
        self._world.put_off(rank, rank.wake)
        yield from self._world.block(rank, wait)

    def _hear(self, rank: RankState, said: list[protocol.Message]) -> Steps[object]:
        world = self._world
        for message in said:
            match message:
                case protocol.BlockingPost():
                    (self._streams if message.launch else self._transport).post(rank, message)
                    request = protocol.Await(message.op, message.site, None, world.now)
                    return (yield from self._await(rank, request))
                case protocol.Post():
                    (self._streams if message.launch else self._transport).post(rank, message)
                case protocol.Await():
                    return (yield from self._await(rank, message))
                case protocol.Stride():
                    if not self._express.board(rank, message):
                        return (yield from self._hear(rank, message.in_full(world.now)))
                    yield from self._express.ride(rank)
                case protocol.Elapsed(until):
                    if until > world.now:
                        yield world.pause(until - world.now)
                case protocol.CpuTimeUsed(duration):
                    world.workloads.add(rank.index, duration)
                case protocol.Assumption(text):
                    self._assumed[text] = None
                case protocol.ChildStarted():
                    pass
                case protocol.Drop(op):
                    self._transport.drop(rank, op)
                case protocol.CloseGroup(group):
                    is_gloo = world.trace.groups[group].backend == "gloo"
                    (self._transport if is_gloo else self._streams).leave(rank, group)
                case protocol.CloseStore(handle):
                    self._servers.close(handle)
                case protocol.Notice(text):
                    world.notice(text)
                case protocol.TriggerMatched(fault):
                    world.trace.tallies[fault, rank.index] += 1
                case _ if isinstance(message, RankEvent):
                    world.trace.remarks.append(TimedEvent(rank.index, world.now, message))
                case _:
                    return (yield from self._answer(rank, message))
        return None

    def _answer(self, rank: RankState, request: protocol.Message) -> Steps[object]:
        world = self._world
        rank.last_site = getattr(request, "site", rank.last_site)
        # It may have done what a poller waits for, unless it is only polling a store itself.
        is_a_look = isinstance(request, protocol.StoreCall) and rank.is_polling
        if not (is_a_look or isinstance(request, protocol.Sleep)):
            world.wake_pollers()
        match request:
            case protocol.Sleep() | protocol.Unparked() if self._turns.is_past_the_limit(rank):
                self._turns.overdue.append(rank)
                yield from world.block(rank, world.wait_for(rank, Stall.SPINNING, request.site))
            case protocol.Sleep():
                return (yield from sleep(world, self._servers, self._outside, rank, request))
            case protocol.JoinGroup():
                joining = self._rendezvous.join(rank, request)
                return (yield from self._meet(rank, request, [request.enrolment.meeting], joining))
            case protocol.RegisterGroup():
                return self._communicators.enrol(rank, request)
            case protocol.Connect():
                lanes = [(request.group, lane) for lane in request.lanes]
                connecting = self._communicators.connect(rank, request)
                return (yield from self._meet(rank, request, lanes, connecting))
            case protocol.OpenStore():
                return (yield from self._servers.open(rank, request))
            case protocol.StoreCall():
                handle = self._servers.handles[request.handle]
                return (yield from call_store(self._world, rank, handle, request))
            case protocol.Inject():
                self._injections.on_request(rank, request)
            case protocol.Exit(error, value):
                self.values[rank.index] = value
                self._end(rank, End(Status.FAILED if error else Status.FINISHED, world.now, error))
        return None

    def _meet(
        self,
        rank: RankState,
        request: protocol.JoinGroup | protocol.Connect,
        places: Sequence[Hashable],
        steps: Steps[object],
    ) -> Steps[object]:
        workloads = self._world.workloads
        workloads.arrive(rank.index, places, request.site)
        answer = yield from steps
        workloads.leave(rank.index, places, request.site, request.timeout)
        return answer

    def _await(self, rank: RankState, request: protocol.Await) -> Steps[ErrorReply | None]:
        if rank.completions:
            return None
        world = self._world
        if world.pollers:
            world.wake_pollers()
        transport = self._streams if self._streams.holds(rank, request.op) else self._transport
        call = transport.begin_wait(rank, request.op, request.timeout)
        # A host that runs ahead of its streams blocks at a line that has no part in the matter.
        is_telling = transport is self._transport and request.site.frames  # it has none at exit
        site = request.site if is_telling else call.site
        wait = Wait(rank.index, call, site, request.since)
        patience = None
        if request.timeout and transport.limits_the_wait(rank, request.op):
            patience = max(request.since + request.timeout - world.now, 0)
        if (yield from world.block(rank, wait, patience, wakes_on_completion=True)):
            return None
        return transport.time_out_the_wait(rank, request.op, wait)

    def _abort(self, rank: RankState, last_words: str) -> None:
        if rank.alive:
            frames = rank.wait.site.frames if rank.wait else ()
            rank.host.mute(last_words + "\n")
            self._die(rank, Error("SIGABRT", last_words, frames))

    def _kill(self, rank: RankState, injection: Injection) -> None:
        site = injection.site if injection.rank == rank.index else rank.last_site or Site()
        self._die(rank, Error("SIGKILL", "Killed", site.frames), injection.fault)

    def _die(self, rank: RankState, error: Error, fault: Fault | None = None) -> None:
        self._cut_off(rank, End(Status.FAILED, self._world.now, error, fault=fault))

    def _cut_off(self, rank: RankState, end: End) -> None:
        self._world.unload()
        rank.host.stop()
        self._turns.forget(rank)
        self._end(rank, end, abruptly=True)
        if (life := self._lives[rank]) is not self._world.env.active_process:
            life.interrupt()

    def _end(self, rank: RankState, end: End, abruptly: bool = False) -> None:
        world = self._world
        rank.alive = False
        self._alive -= 1
        self._record_end(rank, end)
        if world.runs_user_code:
            world.workloads.review(rank.index)
        world.progress()
        self._transport.leave(rank, abruptly=abruptly)
        self._streams.leave(rank)
        self._servers.close_all(rank, has_crashed=end.fault is not None)
        is_noticed = end.status is Status.FAILED and not (end.fault and end.fault.silent)
        if is_noticed and self._tears_down:
            world.after(MONITOR_INTERVAL, self._tear_down)

    def _record_end(self, rank: RankState, end: End) -> None:
        self._world.trace.ends[rank.index] = end
        self._world.digest.event(end.time, rank.index, end.status.value)

    def _tear_down(self) -> None:
        """The launcher ends the run. No rank gets another turn."""
        world = self._world
        world.unload()
        for rank in world.ranks:
            if rank.alive:
                self._record_end(rank, End(Status.KILLED, world.now, wait=rank.wait))
        self._alive = 0

    def _run_out_of_time(self) -> None:
        """No timeout fires, since the overdue ranks might yet have come."""
        world = self._world
        current = {wait.rank: wait for wait in self._turns.waits_outside()}
        waits = (current.get(rank.index) or rank.wait for rank in self._turns.overdue)
        world.trace.overdue = list(filter(None, waits))
        for rank in world.ranks:
            if rank.alive:
                if rank.wait is not None and not isinstance(rank.wait.subject, Stall):
                    world.fail(rank.wait, None)  # it may be part of a deadlock all the same
                self._record_end(rank, End(Status.STUCK, world.now, wait=rank.wait))

    def _give_up(self) -> bool:
        """Nothing is left that could wake anyone. False if someone has been woken after all."""
        world = self._world
        for rank in world.ranks:
            if rank.alive:
                assert rank.wait is not None
                world.fail(rank.wait, None)
                self._record_end(rank, End(Status.STUCK, world.now, wait=rank.wait))
        return True

    def _close_the_books(self) -> None:
        world = self._world
        world.trace.duration = world.now
        world.trace.assumptions = [*self._assumed, *self._outside.assumptions()]
        world.trace.digest = world.digest.hex()
        read_the_inbox(self._job, world.trace)
        if self._job.gpus:
            note_missing_gpus(world.trace)
