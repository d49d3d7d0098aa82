"""Running a command to its end, with one run of the engine for each set of ranks that it starts."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import signal
import sys
from pathlib import Path
from time import sleep

from emulator.engine.inbox import inbox_of, read_inbox
from emulator.engine.launched import LaunchedEngine
from emulator.errors import InputError
from emulator.hosts.attached.helper_host import admitting_helpers
from emulator.hosts.attached.host import AttachedHost
from emulator.hosts.attached.listener import Listener
from emulator.hosts.attached.messages import EarlyExit, job_path
from emulator.hosts.attached.relay import Writers
from emulator.hosts.process.host import error_of_exit_code
from emulator.kernel.choices import Choices
from emulator.launch.command import jobs, nvidia_smi
from emulator.launch.command.gathering import Gathering, Roster
from emulator.launch.command.guard import Guard
from emulator.launch.interrupts import Interrupted, run_engine
from emulator.launch.restarts import Execution
from emulator.launch.server_ranks import fixed_hash_seed
from emulator.model.faults.fault import FaultKind
from emulator.model.job import Command, Job
from emulator.model.source import CallSite, exit_code_of
from emulator.model.trace.rank_events import Hazard, TimedEvent, is_emulator_limit
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, NoProgress, RankEnd, RankWait, Status
from emulator.runtime.children.descendants import NOTICE
from emulator.runtime.output import Echo, Output
from emulator.startup import sitecustomize as hook

_ENTRY = "emulator.hosts.hooked.below_command"
_TIME_TO_LOG = 0.2  # real seconds for a program such as tee, before it is killed
_TWO_JOBS = (
    "two jobs at once. This one failed while dryrank held back another, which it may have needed"
)
_PERHAPS_STEPS = Hazard(
    "unsupported",
    "a process that fails before it joins a group, in a command that succeeds. It may be a rank "
    "of a further job, or a step whose failure the script tolerates",
    CallSite(),
)
_EXITED = (
    "Rank {} exited before it joined a group. After {:g} s of real time, dryrank assumed that no "
    "other process would take its place. To wait longer, use --outside-wait SECONDS."
)


def run_command(job: Job, echo: Echo | None, choices: Choices) -> Execution:
    """`job` has its inbox and its folder."""
    assert job.resources.folder is not None
    with contextlib.closing(Listener(job.resources.folder)) as listener:
        run = _CommandRun(job, listener, echo, choices)
        for _ in range(job.max_restarts + 1):
            if not (status := run.run_once()) or not run.done:
                break
        return run.execution(status)


class _CommandRun:
    def __init__(self, job: Job, listener: Listener, echo: Echo | None, choices: Choices) -> None:
        assert isinstance(job.program, Command)
        assert job.resources.folder is not None
        self._job, self._listener, self._echo, self._choices = job, listener, echo, choices
        self._argv, self._folder = [job.program.path, *job.program.args], job.resources.folder
        self._env = self._prepare_environment()
        self._held = contextlib.ExitStack()  # the processes that wait for dryrank
        self.done: list[Execution] = []
        self._last_roster = Roster(0, {})
        self._last_engine: LaunchedEngine | None = None

    def _prepare_environment(self) -> dict[str, str]:
        job, folder = self._job, self._folder
        # Every Python process loads this, and most have no use for the faults' modules.
        light = dataclasses.replace(job, faults=())
        Path(job_path(folder)).write_bytes(pickle.dumps(light))
        origin = {"inbox": inbox_of(job), "rank": PARENT, "time": 0, "started_at": []}
        origin |= {"entry": _ENTRY, "folder": folder}
        env = hook.with_hook({**os.environ, **job.environment(0)}, json.dumps(origin))
        env["PYTHONHASHSEED"] = fixed_hash_seed() or str(job.hash_seed(0))
        if job.gpus:
            nvidia_smi.install(programs := Path(folder, "bin"), job.gpus, job.gpu)
            env["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
        return env

    def run_once(self) -> int | None:
        """Returns the command's status, or None if dryrank has ended it."""
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._held)  # last, or the launcher would see its ranks end
            guard = Guard(self._argv, self._env, is_quiet=self._echo is None)
            stack.callback(guard.close)
            gathering = Gathering(self._listener, guard, self._job.options)
            self._held.callback(gathering.close)
            while roster := _next_job(gathering):
                if not self._run_job(roster, gathering):
                    return None
            self._settle_leftovers(guard)
            return guard.status()

    def _run_job(self, roster: Roster, gathering: Gathering) -> bool:
        """Returns whether the command may go on."""
        earlier = [execution.trace for execution in self.done]
        is_restart = bool(earlier) and jobs.is_restart(roster, self._last_roster, earlier[-1])
        job = jobs.job_of(self._job, roster, earlier[-1].attempt + 1 if is_restart else 0, earlier)
        self._last_roster = roster
        for caller in roster.ranks.values():
            self._held.callback(caller.close)
        if roster.is_overdue or roster.missing or roster.may_be_steps:
            self.done.append(_unfinished_start(job, roster))
            return False
        os.mkdir(folder := os.path.join(self._folder, str(len(self.done))))
        hosts = self._admit(job := job.with_resources(folder=folder), roster)
        pids = {host.process.pid: rank for rank, host in enumerate(hosts)}
        engine = LaunchedEngine(job, hosts, self._choices, self._listener.stores, pids)
        if is_restart and self._last_engine is not None:
            engine.inherit(self._last_engine)
        ancestors = {process for caller in roster.ranks.values() for process in caller.ancestors}
        for rank in (rank for rank, host in enumerate(hosts) if host.process in ancestors):
            engine.note_parent(rank)
        with admitting_helpers(engine, job, hosts):
            self._last_engine, trace = engine, run_engine(engine)
        trace.assumptions += _assumptions(job, roster)
        if not _have_finished(trace) and gathering.has_ranks_waiting():
            hazard = Hazard("unsupported", _TWO_JOBS, CallSite())
            trace.events += (TimedEvent(rank, job.start, hazard) for rank in range(job.world))
        self.done.append(Execution(trace, [None] * job.world, [host.output for host in hosts]))
        if _cannot_go_on(trace):
            if [host for host in hosts if host.finish_output()]:
                sleep(_TIME_TO_LOG)
            return False
        _release(hosts, trace)
        return True

    def _admit(self, job: Job, roster: Roster) -> list[AttachedHost]:
        writers: Writers = {}
        callers = [roster.ranks[rank] for rank in range(job.world)]
        hosts, processes = [], {caller.process for caller in callers}
        for rank, caller in enumerate(callers):
            hosts.append(host := AttachedHost(job, rank, caller, self._echo, writers))
            self._held.callback(host.release)
            # A rank that has started the others may wait for them to exit.
            host.is_held = processes.isdisjoint(caller.ancestors)
        return hosts

    def _settle_leftovers(self, guard: Guard) -> None:
        """As under `dryrank run`, what a successful job leaves running may live on."""
        if not (self.done and (left := guard.processes())):
            return
        traces = [execution.trace for execution in self.done]
        if self._job.resources.leaves_children and not guard.status() and jobs.have_passed(traces):
            guard.release()
        else:
            traces[-1].notices.append(f"{NOTICE}: {len(left)} of the command's processes.")

    def execution(self, status: int | None) -> Execution:
        if self.done:
            last = self.done[-1]
            read_inbox(self._job, last.trace)
        else:
            last = _unfinished_start(self._job, Roster(0, {}))
            read_inbox(dataclasses.replace(self._job, world=1), last.trace)
            if not last.trace.events:
                raise InputError(_no_ranks(self._argv[0], status or 0))
        error = error_of_exit_code(status or 0, ())
        ended = Status.KILLED if status is None else Status.FAILED if error else Status.FINISHED
        last.trace.parent = RankEnd(ended, last.trace.duration, error)
        return last._replace(earlier=tuple(self.done[:-1]))


def _next_job(gathering: Gathering) -> Roster | None:
    try:
        return gathering.next_job()
    except KeyboardInterrupt:
        if locations := gathering.rank_locations():
            raise Interrupted(locations) from None
        raise


def _cannot_go_on(trace: Trace) -> bool:
    """A real launcher would hang with its ranks, or would have died with its store."""
    is_stuck = any(end.status is Status.STUCK for end in trace.ends.values())
    has_lost_store = any(each.fault.kind is FaultKind.STORE_CRASH for each in trace.injections)
    is_undecided = any(is_emulator_limit(each.event) for each in trace.events)
    return is_stuck or ((has_lost_store or is_undecided) and not _have_finished(trace))


def _have_finished(trace: Trace) -> bool:
    return all(end.status is Status.FINISHED for end in trace.ends.values())


def _release(hosts: list[AttachedHost], trace: Trace) -> None:
    """The launcher sees the ranks end in the order in which they did."""
    for rank, end in sorted(trace.ends.items(), key=lambda item: (item[1].time, item[0])):
        # A rank that outlasted the teardown's SIGTERM has a handler, which a real one would run.
        error = trace.ends_after_sigterm.get(rank, end).error
        is_torn_down = end.status is Status.KILLED and error is None
        is_terminated = is_torn_down or exit_code_of(error) == -signal.SIGTERM
        hosts[rank].release(signal.SIGTERM if is_terminated else signal.SIGKILL)


def _assumptions(job: Job, roster: Roster) -> list[str]:
    exits = {rank: caller.message for rank, caller in sorted(roster.ranks.items())}
    ranks = (r for r, exit in exits.items() if isinstance(exit, EarlyExit) and not exit.error)
    return [_EXITED.format(rank, job.options.outside_wait) for rank in ranks]


def _unfinished_start(job: Job, roster: Roster) -> Execution:
    """Returns the record of a job that could not begin, since not all of its ranks came."""
    now = job.start
    trace = Trace(roster.world, faults=job.faults, attempt=job.attempt, start=now, duration=now)
    trace.ends = dict.fromkeys(range(roster.world), RankEnd(Status.KILLED, now))
    for rank, caller in roster.ranks.items():
        if isinstance(exit := caller.message, EarlyExit):
            status = Status.FAILED if exit.error else Status.FINISHED
            trace.ends[rank] = RankEnd(status, now, exit.error)
    if roster.is_overdue:
        late = roster.missing or [PARENT]
        trace.overdue = [RankWait(rank, NoProgress.OUTSIDE, CallSite(), now) for rank in late]
    elif roster.may_be_steps:
        trace.events += (TimedEvent(rank, now, _PERHAPS_STEPS) for rank in trace.ends)
    elif not jobs.has_failed(trace):
        trace.absent = tuple(roster.missing)
    return Execution(trace, [None] * roster.world, [Output(None) for _ in range(roster.world)])


def _no_ranks(name: str, status: int) -> str:
    error = error_of_exit_code(status, ())
    ending = f"ended with {error.message if status > 0 else error.type}" if error else "ended"
    return (
        f"{name} {ending}, and started no rank. A rank is a Python process on this machine that "
        "calls init_process_group"
    )
