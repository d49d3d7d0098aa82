"""The engine's main loop: it gives each rank its turn, and serves what the rank then asks for."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from emulator.comm import protocol
from emulator.comm.communicators import Communicators
from emulator.comm.host import Host, SharesEngineProcess
from emulator.comm.life_cycle import LifeCycle
from emulator.comm.rendezvous import Rendezvous
from emulator.comm.stores.calls import StoreRequest
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.engine.external_waits import RealTimePacer
from emulator.engine.inbox import read_the_inbox
from emulator.engine.injections import Injections
from emulator.engine.missing_gpu import note_missing_gpus
from emulator.engine.progress import SilenceMonitor
from emulator.engine.sleeps import sleep
from emulator.engine.turns import CHECK_INTERVAL, StillRunning, Turns
from emulator.kernel.choices import Choices
from emulator.kernel.hand_over import HandOver
from emulator.kernel.tasks import Steps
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
)


def _empty_trace(job: Job, world: int, choices: Choices) -> Trace:
    return Trace(
        world,
        faults=job.faults,
        cluster=job.runs_on,
        choices=choices.made,
        launcher_port=job.master_port if job.has_launcher else None,
        attempt=job.attempt,
        start=job.start,
        start_time=job.clocks.wall,
        is_restartable=job.attempt < job.max_restarts,
    )


class Engine:
    def __init__(self, job: Job, hosts: Sequence[Host], choices: Choices) -> None:
        self.values: list[object] = [None] * len(hosts)  # what the ranks have returned
        self._job = job
        self._world = world = World(
            hosts,
            choices,
            _empty_trace(job, len(hosts), choices),
            runs_user_code=not job.runs_steps,
            keeps_every_call=job.keeps_every_call,
        )
        silence = SilenceMonitor(self.whereabouts)
        self._turns = Turns(world, job.wall_limit, silence)
        self._externals = RealTimePacer(world, job.outside_wait, silence)
        self._servers = StoreServers(world)
        self._reset_groups()
        self._injections = Injections(
            world, self._servers, lambda fault: self._life_cycle.interrupt(fault), self._kill
        )
        self._assumptions: dict[str, None] = {}
        self._hosts_to_stop: list[Host] = []  # by the main thread
        self._hand_over = HandOver(self._pass_turn)
        self._has_thread_ranks = bool(hosts) and isinstance(hosts[0], SharesEngineProcess)
        self._living = 0
        for rank in world.ranks:
            self._start(rank)
            if self._has_thread_ranks and isinstance(rank.host, SharesEngineProcess):
                rank.host.use_hand_over(self._hand_over)

    def inherit(self, earlier: Engine) -> None:
        """Takes over what outlives a restart."""
        self._servers.inherit(earlier._servers)
        self._injections.inherit(earlier._world)

    def _reset_groups(self) -> None:
        """Makes the parts that know ranks by their numbers."""
        self._life_cycle = LifeCycle(self._world, self._abort)
        self._rendezvous = Rendezvous(self._world, self._servers, self._life_cycle)
        self._communicators = Communicators(self._world, self._servers, self._life_cycle)

    def _start(self, rank: RankTask) -> None:
        self._living += 1
        self._world.proceed(rank)

    def run(self) -> Trace:
        self._run_turns()
        self._finish_trace()
        return self._world.trace

    def whereabouts(self) -> RankLocations:
        """Returns where each rank is, for a run that has gone silent or is being interrupted."""
        ends = self._world.trace.ends
        found = {r.index: ends.get(r.index) or r.wait or r.last_site for r in self._world.ranks}
        found.update((wait.rank, wait) for wait in self._turns.waits_in_mid_turn())
        return found

    # Turns.

    def _run_turns(self) -> None:
        turns = self._turns
        while (rank := self._next_rank()) is not None:
            if self._has_thread_ranks and not self._needs_main_thread():
                # The ranks' threads call `_pass_turn` for as long as they can.
                self._hand_over.supervise(partial(turns.begin, rank), turns.is_late, CHECK_INTERVAL)
            else:
                turns.begin(rank)
            self._finish_turn()

    def _pass_turn(self) -> bool:
        """On the running rank's own thread, which has just made a request."""
        self._finish_turn()
        if (rank := self._next_rank()) is not None:
            self._turns.begin(rank)
        return rank is not None

    def _finish_turn(self) -> None:
        if (rank := self._turns.running) is not None:
            self._world.proceed(rank, self._serve(rank, self._turns.finish(rank)))

    def _needs_main_thread(self) -> bool:
        return bool(self._hosts_to_stop or self._turns.aside or self._externals.sleepers)

    def _next_rank(self) -> RankTask | None:
        """Moves time on until a rank has the turn. Ranks run once all else of an instant is done.

        Returns None at the end of the run, and on a rank's thread if the main thread is needed.
        """
        world, turns = self._world, self._turns
        while True:
            if not world.is_settled:
                world.settle()
            if self._hand_over.is_open and self._needs_main_thread():
                return None
            while self._hosts_to_stop:
                self._hosts_to_stop.pop(0).stop()
            if world.is_stopped:
                return None
            if (rank := world.choose()) is None:
                self._pass_time(world.next_time())
                continue
            turns.set_horizon(rank)
            if not world.dispatch(rank):
                continue
            if world.now >= rank.frozen_until:
                return rank
            rank.sleep, rank.last_site = None, rank.last_site or Site()
            world.defer_while_frozen(rank, partial(world.wake, rank))
            world.park(rank, world.new_wait(rank, Stall.FROZEN, rank.last_site))

    def _pass_time(self, next_time: float) -> None:
        if self._wait_in_real_time(next_time):
            return
        if self._turns.overdue:
            self._stop_at_wall_limit()
        elif next_time == math.inf:
            self._stop_in_deadlock()
        else:
            if self._externals.sleepers:
                self._externals.pace(int(next_time))
            self._world.advance(int(next_time))

    def _wait_in_real_time(self, next_time: float) -> bool:
        """Returns whether something has happened meanwhile, so that virtual time must not pass."""
        return self._turns.wait_for_ranks_aside(next_time)

    # What a rank has sent in its turn.

    def _serve(self, rank: RankTask, messages: list[Any]) -> Steps[object] | None:
        """Takes a turn's notes and then its request. Returns the steps that remain, if any."""
        request = messages.pop()
        for count, note in enumerate(messages, start=1) if messages else ():
            if type(note) is not protocol.Elapsed:
                self._note(rank, note)
            elif note.until > self._world.now:
                return self._serve_later(rank, note.until, [*messages[count:], request])
        return self._answer(rank, request)

    def _serve_later(self, rank: RankTask, time: int, messages: list[Any]) -> Steps[object]:
        yield from self._world.pause(rank, time - self._world.now)
        steps = self._serve(rank, messages)
        return rank.result if steps is None else (yield from steps)

    def _serve_rest_of_turn(self, rank: RankTask) -> Steps[object]:
        steps = self._serve(rank, (yield from self._turns.set_aside(rank)))
        return rank.result if steps is None else (yield from steps)

    def _note(self, rank: RankTask, note: object) -> None:
        world = self._world
        match note:
            case protocol.Post():
                self._life_cycle.post(rank, note)
            case protocol.CpuTimeUsed(duration):
                world.workloads.add(rank.index, duration)
            case protocol.Assumption(text):
                self._assumptions[text] = None
            case protocol.Drop(op):
                self._life_cycle.drop(rank, op)
            case protocol.CloseGroup(group):
                self._life_cycle.close_group(rank, group)
            case protocol.CloseStore(handle):
                self._servers.close(handle)
            case protocol.Notice(text):
                world.notice(text)
            case protocol.TriggerMatched(fault):
                world.trace.tallies[fault, rank.index] += 1
            case _ if isinstance(note, RankEvent):
                world.trace.remarks.append(TimedEvent(rank.index, world.now, note))

    def _answer(self, rank: RankTask, request: object) -> Steps[object] | None:
        """Returns the steps that lead to the answer, or leaves the answer in `rank.result`."""
        world, life_cycle = self._world, self._life_cycle
        if type(request) is protocol.BlockingPost:
            life_cycle.post(rank, request)
            return life_cycle.wait(rank, request.op, request.site, None, world.now)
        if type(request) is protocol.Await:
            return life_cycle.wait(rank, *request)
        if type(request) is StillRunning:
            return self._serve_rest_of_turn(rank)
        rank.last_site = getattr(request, "site", rank.last_site)
        if type(request) is protocol.Sleep and not self._turns.is_past_wall_limit(rank):
            return sleep(world, self._servers, self._externals, rank, request)
        # The rank may have done what a poller waits for, unless it is only polling itself.
        is_poll = rank.is_polling and isinstance(request, protocol.StoreCall)
        if not (is_poll or isinstance(request, protocol.Sleep)):
            world.wake_pollers()
        match request:
            case protocol.Exit(error, value):
                self.values[rank.index] = value
                self._end(rank, End(Status.FAILED if error else Status.FINISHED, world.now, error))
            case protocol.RegisterGroup():
                rank.result = self._communicators.register(rank, request)
            case protocol.Connect():
                keys = [(request.group, communicator) for communicator in request.lanes]
                return self._join(rank, request, keys, self._communicators.connect(rank, request))
            case protocol.JoinGroup():
                steps = self._rendezvous.join(rank, request)
                return self._join(rank, request, [request.enrolment.meeting], steps)
            case protocol.OpenStore():
                return self._servers.open(rank, request)
            case protocol.StoreCall():
                handle = self._servers.handles[request.handle]
                return StoreRequest(world, rank, handle, request).serve()
            case protocol.Inject():
                self._injections.on_request(rank, request)
            case protocol.Sleep() | protocol.Unparked() if self._turns.is_past_wall_limit(rank):
                self._turns.overdue.append(rank)
                world.park(rank, world.new_wait(rank, Stall.SPINNING, request.site))
        return None

    def _join(
        self,
        rank: RankTask,
        request: protocol.JoinGroup | protocol.Connect,
        keys: Sequence[Hashable],
        steps: Steps[object],
    ) -> Steps[object]:
        """Wraps the steps of connecting a group, in which ranks wait for each other's work."""
        workloads = self._world.workloads
        workloads.arrive(rank.index, keys, request.site)
        answer = yield from steps
        workloads.leave(rank.index, keys, request.site, request.timeout)
        return answer

    # The end of a rank, and of the run.

    def _abort(self, rank: RankTask, last_words: str) -> None:
        if rank.alive:
            frames = rank.wait.site.frames if rank.wait else ()
            rank.host.mute(last_words + "\n")
            self._fail(rank, Error("SIGABRT", last_words, frames))

    def _kill(self, rank: RankTask, injection: Injection) -> None:
        site = injection.site if injection.rank == rank.index else rank.last_site or Site()
        self._fail(rank, Error("SIGKILL", "Killed", site.frames), injection.fault)

    def _fail(self, rank: RankTask, error: Error, fault: Fault | None = None) -> None:
        self._terminate(rank, End(Status.FAILED, self._world.now, error, fault=fault))

    def _terminate(self, rank: RankTask, end: End) -> None:
        """Ends a rank from outside."""
        if self._hand_over.is_open:  # this may be the very thread that is to be stopped
            rank.host.mute()
            self._hosts_to_stop.append(rank.host)
        else:
            rank.host.stop()
        self._turns.aside.pop(rank, None)
        self._world.kill(rank)
        self._end(rank, end, was_killed=True)

    def _end(self, rank: RankTask, end: End, was_killed: bool = False) -> None:
        world = self._world
        rank.alive = False
        self._living -= 1
        world.is_stopped = not self._living
        self._record_end(rank, end)
        if world.runs_user_code:
            world.workloads.review(rank.index)
        world.note_progress()
        self._life_cycle.on_exit(rank, was_killed)
        self._servers.close_all(rank, has_crashed=end.fault is not None)
        is_noticed = end.status is Status.FAILED and not (end.fault and end.fault.silent)
        if is_noticed and self._job.tears_down:
            world.after(MONITOR_INTERVAL, partial(self._stop, Status.KILLED))  # as torchrun does

    def _record_end(self, rank: RankTask, end: End) -> None:
        self._world.trace.ends[rank.index] = end
        self._world.digest.event(end.time, rank.index, end.status.value)

    def _stop(self, status: Status, failing: frozenset[RankTask] = frozenset()) -> None:
        """Ends the run, and gives the living ranks this status. Some of their waits may fail."""
        world = self._world
        world.is_stopped = True
        for rank in world.ranks:
            if rank.alive:
                if rank in failing and rank.wait is not None:
                    world.fail(rank.wait, None)
                self._record_end(rank, End(status, world.now, wait=rank.wait))

    def _stop_at_wall_limit(self) -> None:
        """No timeout fires, since the overdue ranks might yet have come."""
        world = self._world
        current = {wait.rank: wait for wait in self._turns.waits_in_mid_turn()}
        waits = (current.get(rank.index) or rank.wait for rank in self._turns.overdue)
        world.trace.overdue = list(filter(None, waits))
        # A rank that waits for a peer may be part of a deadlock all the same.
        blocked = (r for r in world.ranks if r.wait and not isinstance(r.wait.subject, Stall))
        self._stop(Status.STUCK, frozenset(blocked))

    def _stop_in_deadlock(self) -> None:
        """Nothing is left that could wake any rank."""
        self._stop(Status.STUCK, frozenset(self._world.ranks))

    def _finish_trace(self) -> None:
        world = self._world
        world.trace.duration = world.now
        world.trace.assumptions = [*self._assumptions, *self._externals.assumptions()]
        world.trace.digest = world.digest.hex()
        read_the_inbox(self._job, world.trace)
        if self._job.gpus:
            note_missing_gpus(world.trace)
