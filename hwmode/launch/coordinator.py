"""Running a job on real process groups."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace

from emulator.errors import MachineError
from emulator.hosts.process.preload.modules import Preloads
from emulator.hosts.process.return_values import unpack
from emulator.hosts.process.servers.pool import import_path
from emulator.launch.launcher import Interrupted
from emulator.launch.restarts import Execution, run_attempts
from emulator.launch.server_ranks import pickled, preloads_of
from emulator.model.faults.fault import ON_THE_NETWORK, FaultKind
from emulator.model.job import ENVIRONMENT_DEFAULTS, Job
from emulator.model.trace.records import GroupJoin, Status
from emulator.model.units import to_seconds
from emulator.runtime.output import Echo
from hwmode import protocol
from hwmode.launch import connections
from hwmode.launch.attempt import Session
from hwmode.launch.placement import Place, place
from hwmode.launch.worker_pool import Worker, WorkerPool, worker_pool_for
from hwmode.record.assembly import assemble, whereabouts
from hwmode.record.stale_keys import note_stale_keys
from hwmode.settings import Hardware, NeedsPrivileges, torchrun_rank

_TIME_TO_RESTART = 60.0


def check_that_faults_can_be_real(job: Job) -> None:
    for fault in job.faults:
        if fault.kind in ON_THE_NETWORK:
            raise NeedsPrivileges(
                f"a real `{fault.kind.value}` needs root, to filter or shape the ranks' traffic"
            )


def _check_that_restarts_can_be_real(job: Job) -> None:
    if torchrun_rank() is not None:
        raise MachineError(
            "restarts cannot be tested under your own torchrun, whose agent would restart dryrank "
            "itself; start dryrank directly, and it brings an agent for the run"
        )
    if any(fault.kind is FaultKind.STORE_CRASH for fault in job.faults):
        raise MachineError(
            "with restarts the store is in the elastic agent's process, and a real `store_crash` "
            "would end the agent too"
        )


def run_for_real(job: Job, hardware: Hardware, echo: Echo | None = None) -> Execution:
    check_that_faults_can_be_real(job)
    if job.max_restarts:
        _check_that_restarts_can_be_real(job)
    pickled(job)  # refused now, if at all, and not after the workers have started
    with worker_pool_for(job.world, has_an_agent=job.max_restarts > 0) as crew:
        run = _Run(hardware, crew, echo)
        if job.max_restarts:
            with run.minding_the_crew():
                execution = run.under_an_agent(job)
        else:
            places = place(job, [hand.seat for hand in crew.hands], hardware.share_gpus)
            with run.minding_the_crew():
                execution = run.on_the_crew(job, places)
    if run.lack is not None:
        raise MachineError(run.lack)
    return execution


class _Run:
    def __init__(self, hardware: Hardware, crew: WorkerPool, echo: Echo | None) -> None:
        self._hardware, self._crew, self._echo = hardware, crew, echo
        self._store_port = 0
        self._joinings: list[GroupJoin] = []  # of earlier attempts
        self._under_way: tuple[Job, Session] | None = None
        self.lack: str | None = None  # what a rank that failed found missing

    @contextlib.contextmanager
    def minding_the_crew(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._crew.dismiss(status=130)
            if self._under_way is None:
                raise
            job, session = self._under_way
            session.pass_sentence(Status.KILLED)
            raise Interrupted(whereabouts(job, session.logs, session.injections)) from None
        except BaseException:
            self._crew.give_up()
            raise

    def on_the_crew(self, job: Job, places: list[Place]) -> Execution:
        hands = [self._crew.hands[each.seat.rank] for each in places]
        job = self._serve_store(job, hands[0])
        return run_attempts(job, lambda attempt: self._attempt(attempt, hands, places))

    def under_an_agent(self, job: Job) -> Execution:
        host = self._crew.hands[0]
        with contextlib.closing(connections.Door(self._crew.host)) as door:
            preloads, address = _preloads(job).torch, str(door.address)
            agency = protocol.AgentSpec(job.world, job.max_restarts, job.run_id, preloads, address)
            job = self._serve_store(job, host, agency)
            execution = run_attempts(job, functools.partial(self._on_the_agents_workers, door))
        host.send(protocol.StopRun())
        host.receive()
        return execution

    def _on_the_agents_workers(self, door: connections.Door, job: Job) -> Execution:
        hands: list[Worker] = []
        try:
            self._crew.admit(door, hands, job.world, _TIME_TO_RESTART)
            seats = [hand.seat for hand in hands]
            if any(seat.restarts != job.attempt for seat in seats):
                raise MachineError(f"the elastic agent lost a worker before attempt {job.attempt}")
            return self._attempt(job, hands, place(job, seats, self._hardware.share_gpus))
        finally:
            for hand in hands:
                hand.link.close()

    def _serve_store(self, job: Job, host: Worker, agency: protocol.AgentSpec | None = None) -> Job:
        """The job with its real address and its folder."""
        wanted, address = self._hardware.port, self._crew.host
        host.send(protocol.ServeStore(address, wanted if job.has_launcher else 0, agency))
        if isinstance(serving := host.receive(), str):
            raise MachineError(serving)
        self._store_port = serving.port
        # Without a launcher, it is for rank 0 to serve MASTER_PORT.
        port = serving.port if job.has_launcher else wanted or serving.spare_port
        return replace(job, master_addr=address, master_port=port).with_scratch(serving.scratch)

    def _attempt(self, job: Job, hands: list[Worker], places: list[Place]) -> Execution:
        hardware = self._hardware
        session = Session(job, hardware, hands, self._echo)
        self._under_way = job, session
        session.run(_starts(job, hardware, self._crew, self._store_port, places))
        session.stop()
        self._under_way = None
        self.lack = next((log.lack for log in session.logs if log.lack and log.has_failed), None)
        trace, values = assemble(job, session.logs, session.injections, hardware.scale), []
        trace.machines = len({each.seat.node for each in places})
        note_stale_keys(trace, self._joinings)
        self._joinings += trace.joinings
        spent = to_seconds(trace.duration - job.start) * hardware.scale
        self._hardware = replace(hardware, deadline=hardware.deadline - spent)
        for log in session.logs:
            value, notice = unpack(log.exit.value if log.exit else None)
            values.append(value)
            trace.notices += [notice.text] if notice and notice.text not in trace.notices else []
        return Execution(trace, values, [log.output for log in session.logs])


def _starts(
    job: Job, hardware: Hardware, crew: WorkerPool, store_port: int, places: list[Place]
) -> list[protocol.StartRank]:
    preloads, data = _preloads(job), pickled(job)
    return [
        protocol.StartRank(
            rank,
            data,
            preloads.torch,
            preloads.libraries,
            None if crew.is_guest else dict(os.environ),
            job.environment(rank) | own.variables,
            ENVIRONMENT_DEFAULTS | own.defaults | _dump_wait(hardware.scale),
            os.getcwd(),
            import_path(),
            own.gpu,
            (crew.host, store_port),
            hardware.scale,
        )
        for rank, own in enumerate(places)
    ]


def _dump_wait(scale: float) -> dict[str, str]:
    """NCCL's watchdog sleeps four times this long before it ends a rank."""
    return (
        {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": str(round(max(15_000 * scale, 500)))}
        if scale < 1
        else {}
    )


def _preloads(job: Job) -> Preloads:
    """Imports take seconds, and differently long on each rank. They must not count as lateness."""
    return Preloads(("emulator.steps.interpreter",)) if job.runs_steps else preloads_of(job.program)
