"""The engine: it serves what each rank asks for in its turn, and writes the trace."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from emulator.comm import protocol
from emulator.comm.communicators import Communicators
from emulator.comm.host import Host
from emulator.comm.life_cycle import LifeCycle
from emulator.comm.rendezvous import Rendezvous
from emulator.comm.stores.calls import StoreRequest
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.engine import gpu_turns, threads
from emulator.engine.helpers import TIME_TO_FINISH, HelperProcesses
from emulator.engine.inbox import read_inbox
from emulator.engine.injections import Injections
from emulator.engine.main_loop import MainLoop
from emulator.engine.missing_gpu import note_missing_gpus
from emulator.engine.signals import Signals
from emulator.engine.sleeps import sleep
from emulator.engine.teardown import Teardown
from emulator.engine.turns import StillRunning
from emulator.kernel.choices import Choices
from emulator.kernel.tasks import Steps
from emulator.model.faults.fault import Fault
from emulator.model.gpu_memory import GpuMemoryUse, MemoryHistory
from emulator.model.job import Job
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.injections import Injection
from emulator.model.trace.rank_events import GpuWork, RankEvent, StepEnded, TimedEvent
from emulator.model.trace.stream_order import drop_ordered_races
from emulator.model.trace.trace import Trace
from emulator.model.trace.trimming import keep_gpu_work
from emulator.model.trace.waits import NoProgress, RankEnd, Status


def _empty_trace(job: Job, world: int, choices: Choices) -> Trace:
    return Trace(
        world,
        faults=job.faults,
        cluster=job.effective_cluster,
        choices=choices.made,
        launcher_port=job.options.master_port if job.shares_launchers_store else None,
        is_without_data=job.without_data,
        has_made_up_values=job.skips_large_tensors,
        attempt=job.attempt,
        start=job.start,
        start_time=job.resources.clocks.wall,
        is_restartable=job.is_restartable,
    )


class Engine(MainLoop):
    def __init__(self, job: Job, hosts: Sequence[Host], choices: Choices) -> None:
        self.values: list[object] = [None] * len(hosts)  # what the ranks have returned
        self._job = job
        world = World(
            hosts,
            choices,
            _empty_trace(job, len(hosts), choices),
            runs_user_code=not job.runs_steps,
            keeps_every_call=job.keeps_every_call,
        )
        super().__init__(world, job)
        self._servers = StoreServers(world)
        self._reset_groups()
        self._signals = Signals(world)
        self._injections = Injections(
            world,
            self._servers,
            self._signals,
            lambda fault: self._life_cycle.interrupt(fault),
            self._kill,
        )
        self._teardown = Teardown(world, job, self._signals, self._stop, self._terminate)
        self._assumptions: dict[str, None] = {}
        wait, give_up = job.options.outside_wait, lambda: self._stop(Status.KILLED)
        self.helpers = HelperProcesses(world, self._servers, wait, self._start, give_up)
        self._outside.admit_helpers = self.helpers.admit

    def inherit(self, earlier: Engine) -> None:
        """Takes over what outlives a restart."""
        self._servers.inherit(earlier._servers)
        self._injections.inherit(earlier._world, earlier._job, self._job)

    def _reset_groups(self) -> None:
        """Makes the parts that know ranks by their numbers."""
        self._life_cycle = LifeCycle(self._world, self._abort)
        self._rendezvous = Rendezvous(self._world, self._servers, self._life_cycle)
        self._communicators = Communicators(self._world, self._servers, self._life_cycle)

    def run(self) -> Trace:
        self._run_turns()
        self._teardown.finish()
        self._finish_trace()
        return self._world.trace

    def _tasks_with_gpu_work(self) -> list[RankTask]:
        due = (rank for rank in self._life_cycle.unreleased if rank.alive and rank.completions)
        parked = (gpu_turns.parked_task(rank, self._outside.aside) for rank in due)
        return [task for task in parked if task is not None]

    def _wait_in_real_time(self, next_time: float) -> bool:
        if not self.helpers.are_possible:
            return super()._wait_in_real_time(next_time)
        messages = list(self.helpers.late_messages(self._outside.aside))
        for helper, message in messages:
            self._serve_out_of_turn(helper, message)
        if messages or self.helpers.admit():
            return True
        return super()._wait_in_real_time(next_time) or self.helpers.wait(next_time)

    def _serve(self, rank: RankTask, messages: list[Any]) -> Steps[object] | None:
        request = messages.pop()
        if rank.background is not None and type(request) is protocol.Exit:
            for note in [*messages, request]:
                self._serve_out_of_turn(rank, note)
            return None
        if not messages:
            return self._answer(rank, request)
        for count, note in enumerate(messages, start=1):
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

    def _serve_out_of_turn(self, rank: RankTask, message: Any) -> None:
        if isinstance(message, protocol.Exit):
            self._exit_from_any_thread(rank, message)
        else:
            self._note(rank, message)

    def _exit_from_any_thread(self, task: RankTask, request: protocol.Exit) -> None:
        """The process has ended, while its main thread was parked."""
        self._kill_task(task.main)
        self._answer(task.main, request)

    def _note(self, rank: RankTask, note: object) -> None:
        """Handles a message that gets no reply."""
        world = self._world
        match note:
            case protocol.Post():
                self._life_cycle.post(rank, note)
            case protocol.Release():
                self._life_cycle.release(rank, note)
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
            case protocol.ResetRecorder(recorder):
                self._life_cycle.recorders.reset(rank.index, recorder)
            case protocol.Notice(text):
                world.notice(text)
            case protocol.ThreadStarted():
                threads.start(world, rank, note)
            case protocol.Wake():
                threads.wake(world, rank, note)
            case protocol.SignalHandlerSet():
                self._signals.on_handler_set(rank.main, note)
            case protocol.TriggerMatched(fault):
                world.trace.trigger_counts[fault, rank.index] += 1
            case GpuWork():
                keep_gpu_work(world.trace, rank.index, note)
            case GpuMemoryUse():
                world.trace.note_gpu_memory(rank.index, note)
            case MemoryHistory():
                world.trace.memory_history[rank.index, note.gpu] = note
            case StepEnded(step, time):
                (ends := world.trace.step_ends.setdefault(rank.index, {}))[step] = time
                ends.pop(step - 2, None)
            case _ if isinstance(note, RankEvent):
                world.trace.events.append(TimedEvent(rank.index, world.now, note))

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
        if rank.signals and type(request) in (protocol.Sleep, protocol.AwaitThread):
            return None  # a signal has come while the rank's turn was being served
        rank.last_site = getattr(request, "site", rank.last_site)
        if type(request) is protocol.Sleep and not self._turns.is_past_wall_limit(rank):
            if request.awaited:
                world.keeps_turn = rank.process
            return sleep(world, self._servers, self._externals, rank, request)
        # The rank may have done what a poller waits for, unless it is only polling itself.
        is_poll = rank.is_polling and isinstance(request, protocol.StoreCall)
        if not (is_poll or isinstance(request, protocol.Sleep)):
            world.wake_pollers()
        if self.helpers.tasks and isinstance(request, protocol.JoinGroup | protocol.RegisterGroup):
            self.helpers.check_member(rank, request.group_spec, request.site)
        match request:
            case protocol.Exit() if rank.owner is not None:
                self._end_helper(rank, was_killed=False)
            case protocol.Exit(error, value):
                self.values[rank.index] = value
                self._end(rank, self._own_end(rank, error))
            case protocol.RegisterGroup():
                rank.result = self._communicators.register(rank, request)
            case protocol.Connect():
                keys = [(request.group, communicator) for communicator in request.communicators]
                return self._join(rank, request, keys, self._communicators.connect(rank, request))
            case protocol.JoinGroup():
                steps = self._rendezvous.join(rank, request)
                return self._join(rank, request, [request.group_spec.rendezvous_key], steps)
            case protocol.DumpRecorder():
                rank.result = life_cycle.recorders.dump(rank.index, request)
            case protocol.EstimateTime():
                rank.result = life_cycle.estimate_time(rank, request)
            case protocol.OpenStore():
                return self._servers.open(rank, request)
            case protocol.StoreCall():
                handle = self._servers.handles[request.handle]
                return StoreRequest(world, rank, handle, request).serve()
            case protocol.Inject():
                self._injections.on_request(rank, request)
            case protocol.ThreadExit():
                world.keeps_turn = rank.process
                threads.end(rank)
            case (
                protocol.Sleep() | protocol.Unblocked() | protocol.AwaitThread() | protocol.Yield()
            ) if self._turns.is_past_wall_limit(rank):
                self._outside.overdue.append(rank)
                world.park(rank, world.new_wait(rank, NoProgress.SPINNING, request.site))
            case protocol.AwaitThread():
                world.keeps_turn = rank.process
                return threads.wait(world, rank, request)
            case protocol.Yield():
                world.keeps_turn, self._goes_first = rank.process, request.goes_first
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

    def _abort(self, rank: RankTask, last_words: str) -> None:
        if rank.alive:
            site = wait.site if (wait := rank.wait_of_rank()) else CallSite()
            rank.host.log(last_words)
            rank.host.mute()
            self._fail(rank, ErrorInfo("SIGABRT", last_words, site.frames, thread=site.thread))

    def _own_end(self, rank: RankTask, error: ErrorInfo | None) -> RankEnd:
        status = Status.FAILED if error else Status.FINISHED
        return RankEnd(status, self._world.now, error, fault=self._injections.cause_of(rank, error))

    def _kill(self, rank: RankTask, injection: Injection, number: int) -> None:
        is_at_trigger = injection.rank == rank.index and injection.time == self._world.now
        site = injection.site if is_at_trigger else rank.last_site or CallSite()
        error = ErrorInfo.of_signal(number, site.frames)._replace(thread=site.thread)
        self._fail(rank, error, injection.fault)

    def _fail(self, rank: RankTask, error: ErrorInfo, fault: Fault | None = None) -> None:
        self._terminate(rank, RankEnd(Status.FAILED, self._world.now, error, fault=fault))

    def _terminate(self, rank: RankTask, end: RankEnd) -> None:
        """Ends a rank from outside."""
        self._kill_task(rank)
        self._end(rank, end, was_killed=True)

    def _end(self, rank: RankTask, end: RankEnd, was_killed: bool = False) -> None:
        if rank.owner is not None:
            self._end_helper(rank, was_killed)
            return
        world = self._world
        self._remove(rank)
        if self.helpers.tasks:
            self._wind_up_helpers(rank, end)
        self._record_end(rank, end)
        world.note_progress()
        self._life_cycle.on_exit(rank, was_killed)
        is_torn_down = was_killed and self._teardown.has_begun
        self._servers.close_all(rank, has_crashed=end.fault is not None or is_torn_down)
        if end.status is Status.FAILED and not (end.fault and end.fault.silent):
            self._teardown.on_failure()

    def _end_helper(self, helper: RankTask, was_killed: bool) -> None:
        """The end of a helper is not its rank's, which learns of it as it really would."""
        assert helper.owner is not None
        helper.owner.helpers = tuple(each for each in helper.owner.helpers if each is not helper)
        self._remove(helper)
        self._world.note_progress()
        self._life_cycle.on_exit(helper, was_killed)
        self._servers.close_all(helper)

    def _wind_up_helpers(self, rank: RankTask, end: RankEnd) -> None:
        for helper in () if end.status is Status.FINISHED else self.helpers.dying_with(rank):
            self._terminate(helper, end)
        if not any(other.alive for other in self._world.ranks):
            self._world.after(TIME_TO_FINISH, lambda: self._stop(Status.KILLED))

    def _finish_trace(self) -> None:
        world = self._world
        world.trace.duration = world.now
        self.helpers.finish()
        drop_ordered_races(world.trace, is_final=True)
        waits = self._externals.assumptions() + self._outside.assumptions()
        waits += self.helpers.assumptions
        world.trace.assumptions = list(dict.fromkeys([*self._assumptions, *waits]))
        world.trace.digest = world.digest.hex()
        read_inbox(self._job, world.trace)
        if self._job.gpus:
            note_missing_gpus(world.trace)
