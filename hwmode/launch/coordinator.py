"""The coordinator: it runs a job on real process groups, through the supervisors."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace

from emulator.errors import MachineError, Skipped
from emulator.hosts.process.preload.modules import Preloads
from emulator.hosts.process.return_values import unpack
from emulator.hosts.process.servers.pool import import_path
from emulator.launch.interrupts import Interrupted
from emulator.launch.restarts import Execution, run_attempts
from emulator.launch.server_ranks import pickled, preloads_of
from emulator.model.faults.fault import FaultKind
from emulator.model.job import ENVIRONMENT_DEFAULTS, Job
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.trace.waits import Status
from emulator.model.units import to_seconds
from emulator.runtime.output import Echo
from hwmode import protocol
from hwmode.launch.attempt import AttemptMonitor
from hwmode.launch.connections import CoordinatorServer
from hwmode.launch.placement import RankPlacement, place_ranks
from hwmode.launch.worker_pool import Worker, WorkerPool, launch_options, worker_pool_for
from hwmode.network.addresses import STORES, socket_variables
from hwmode.network.run_network import RunNetwork, check_network_faults, network_for
from hwmode.record.assembly import assemble, rank_locations
from hwmode.record.failures import note_stale_keys
from hwmode.settings import Hardware, torchrun_rank

_RESTART_TIMEOUT = 60.0


def check_that_faults_can_be_real(job: Job, time_scale: float = 1) -> None:
    check_network_faults(job, time_scale)
    if any(fault.kind is FaultKind.GPU_ERROR for fault in job.faults):
        raise Skipped("`gpu_error` is only for virtual GPUs")


def _check_that_restarts_can_be_real(job: Job) -> None:
    if torchrun_rank() is not None:
        raise Skipped(
            "restarts cannot be tested under your own torchrun, whose agent would restart dryrank "
            "itself; start dryrank directly, and it brings an agent for the run"
        )
    if any(fault.kind is FaultKind.STORE_CRASH for fault in job.faults):
        raise MachineError(
            "with restarts the store is in the elastic agent's process, and a real `store_crash` "
            "would end the agent too"
        )


def run_for_real(job: Job, hardware: Hardware, echo: Echo | None = None) -> Execution:
    check_that_faults_can_be_real(job, hardware.scale)
    if job.max_restarts:
        _check_that_restarts_can_be_real(job)
    pickled(job)  # fails now if it is going to, before any worker starts
    with (
        network_for(job, launch_options({})) as network,
        worker_pool_for(job.world, has_agent=job.max_restarts > 0) as pool,
    ):
        coordinator = _Coordinator(hardware, pool, network, echo)
        run = coordinator.run_under_agent if job.max_restarts else coordinator.run_on_pool
        execution = run(job)
    if coordinator.missing_requirement is not None:
        raise MachineError(coordinator.missing_requirement)
    return execution


class _Coordinator:
    def __init__(
        self, hardware: Hardware, pool: WorkerPool, network: RunNetwork | None, echo: Echo | None
    ) -> None:
        self._hardware, self._pool, self._network, self._echo = hardware, pool, network, echo
        self._store_address = STORES if network else pool.host
        self._store_port = 0
        self._earlier_joins: list[GroupJoin] = []
        self._current: tuple[Job, AttemptMonitor] | None = None
        self.missing_requirement: str | None = None  # as reported by a rank that then failed

    @contextlib.contextmanager
    def _cleaning_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._pool.shut_down(status=130)
            if self._current is None:
                raise
            job, monitor = self._current
            monitor.mark_terminated(Status.KILLED)
            raise Interrupted(rank_locations(job, monitor.logs, monitor.injections)) from None
        except BaseException:
            self._pool.abandon()
            raise

    def run_on_pool(self, job: Job) -> Execution:
        infos = [worker.info for worker in self._pool.workers]
        placements = place_ranks(job, infos, self._hardware.share_gpus)
        workers = [self._pool.workers[placement.worker.rank] for placement in placements]
        with self._cleaning_up_on_error():
            job = self._serve_store(job, workers[0])
            return run_attempts(job, lambda attempt: self._attempt(attempt, workers, placements))

    def run_under_agent(self, job: Job) -> Execution:
        host, listener = self._pool.workers[0], self._network.listener if self._network else None
        with self._cleaning_up_on_error():
            with contextlib.closing(CoordinatorServer(self._pool.host, listener)) as server:
                agent = protocol.AgentSpec(
                    job.world,
                    _most_restarts(job),
                    job.options.run_id,
                    _preloads(job),
                    server.address,
                )
                job = self._serve_store(job, host, agent)
                attempt = functools.partial(self._attempt_under_agent, server, job.world)
                execution = run_attempts(job, attempt)
            host.send(protocol.StopRun())
            host.receive()
        return execution

    def _attempt_under_agent(self, server: CoordinatorServer, size: int, job: Job) -> Execution:
        """The agent always starts `size` workers. Those of missing nodes leave at once."""
        workers: list[Worker] = []
        try:
            self._pool.accept_workers(server, workers, size, _RESTART_TIMEOUT)
            infos = [worker.info for worker in workers]
            if any(info.restarts != job.attempt for info in infos):
                raise MachineError(f"the elastic agent lost a worker before attempt {job.attempt}")
            for surplus in workers[job.world :]:
                surplus.send(protocol.Shutdown(0))
            placements = place_ranks(job, infos[: job.world], self._hardware.share_gpus)
            return self._attempt(job, workers[: job.world], placements)
        finally:
            for worker in workers:
                worker.connection.close()

    def _serve_store(self, job: Job, host: Worker, agent: protocol.AgentSpec | None = None) -> Job:
        """Starts the store, and returns the job with its real address and scratch folder."""
        requested_port, address = self._hardware.port, self._store_address
        is_shared = job.shares_launchers_store
        namespace = self._network.of_launcher if self._network else None
        host.send(
            protocol.ServeStore(address, requested_port if is_shared else 0, agent, namespace)
        )
        if isinstance(store := host.receive(after_imports=True), str):
            raise MachineError(store)
        self._store_port = store.port
        port = store.port if is_shared else requested_port or store.spare_port
        return job.with_options(master_addr=address, master_port=port).with_scratch(store.scratch)

    def _attempt(
        self, job: Job, workers: list[Worker], placements: list[RankPlacement]
    ) -> Execution:
        hardware = self._hardware
        monitor = AttemptMonitor(job, hardware, workers, self._network, self._echo)
        self._current = job, monitor
        monitor.run(self._start_commands(job, placements))
        monitor.stop()
        self._current = None
        reported = (log.missing_requirement for log in monitor.logs if log.has_failed)
        self.missing_requirement = next(filter(None, reported), None)
        trace, values = assemble(job, monitor.logs, monitor.injections, hardware.scale), []
        trace.machines = len({placement.worker.node for placement in placements})
        trace.ended_on_purpose = monitor.ended_for_a_join
        note_stale_keys(trace, self._earlier_joins)
        self._earlier_joins += trace.group_joins
        spent = to_seconds(trace.duration - job.start) * hardware.scale
        self._hardware = replace(hardware, deadline=hardware.deadline - spent)
        for log in monitor.logs:
            value, notice = unpack(log.exit.value if log.exit else None)
            values.append(value)
            if notice and notice.text not in trace.notices:
                trace.notices.append(notice.text)
        return Execution(trace, values, [log.output for log in monitor.logs])

    def _start_commands(self, job: Job, places: list[RankPlacement]) -> list[protocol.StartRank]:
        preloads, data, scale = _preloads(job), pickled(job), self._hardware.scale
        return [
            protocol.StartRank(
                rank,
                data,
                preloads,
                None if self._pool.under_torchrun else dict(os.environ),
                job.environment(rank)
                | placement.variables
                | self._network_variables(placement, rank),
                ENVIRONMENT_DEFAULTS | placement.defaults | _watchdog_variables(scale),
                os.getcwd(),
                import_path(),
                placement.gpu,
                (self._store_address, self._store_port),
                scale,
                self._network.of_ranks[rank] if self._network else None,
            )
            for rank, placement in enumerate(places)
        ]

    def _network_variables(self, place: RankPlacement, rank: int) -> dict[str, str]:
        return socket_variables(rank, bool(place.worker.gpus)) if self._network else {}


def _most_restarts(job: Job) -> int:
    """After each failure, every node may be lost and come back, which is a restart to the agent."""
    can_grow = any(fault.away_for is not None for fault in job.faults)
    return job.max_restarts * (1 + job.nodes * can_grow)


def _watchdog_variables(scale: float) -> dict[str, str]:
    """NCCL's watchdog sleeps four times this long before it ends a rank."""
    if scale >= 1:
        return {}
    return {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": str(round(max(15_000 * scale, 500)))}


def _preloads(job: Job) -> Preloads:
    """Imports happen before the clock starts, since they take a different time on each rank."""
    if job.runs_steps:
        return Preloads(("emulator.steps.with_data.interpreter",))
    return preloads_of(job.program)
