"""Running a job on real process groups."""

from __future__ import annotations

import dataclasses
import os

from emulator.errors import MachineError
from emulator.faults.model import ON_THE_NETWORK
from emulator.hosts.output import Echo
from emulator.hosts.preload import Preloads, find_preloads
from emulator.hosts.processes import unpack
from emulator.hosts.servers import import_path
from emulator.job import ENVIRONMENT_DEFAULTS, Entry, Job, Script
from emulator.launch import Execution, Interrupted, pickled
from emulator.trace.records import Status
from hwmode import orders
from hwmode.crew import Crew, Hand, crew_for
from hwmode.placement import Place, place
from hwmode.record.assembly import assemble, whereabouts
from hwmode.session import Session
from hwmode.settings import Hardware, NeedsPrivileges


def check_that_faults_can_be_real(job: Job) -> None:
    for fault in job.faults:
        if fault.kind in ON_THE_NETWORK:
            raise NeedsPrivileges(
                f"a real `{fault.kind.value}` needs root, to filter or shape the ranks' traffic"
            )


def run_for_real(job: Job, hardware: Hardware, echo: Echo | None = None) -> Execution:
    check_that_faults_can_be_real(job)
    pickled(job)  # refused now, if at all, and not after the workers have started
    with crew_for(job.world) as crew:
        places = place(job, [hand.seat for hand in crew.hands], hardware.share_gpus)
        hands = [crew.hands[each.seat.rank] for each in places]
        session = None
        try:
            session = Session(job, hardware, hands, echo)
            job, store_port = _serve_store(job, hardware, crew.host, hands[0])
            session.run(_starts(job, hardware, crew, store_port, places))
            session.stop()
        except KeyboardInterrupt:
            crew.dismiss(status=130)
            if session is None:
                raise
            session.pass_sentence(Status.KILLED)
            raise Interrupted(whereabouts(job, session.logs, session.injections)) from None
        except BaseException:
            crew.give_up()
            raise
    for log in session.logs:
        if log.lack is not None and log.has_failed:
            raise MachineError(log.lack)
    trace, values = assemble(job, session.logs, session.injections, hardware.scale), []
    for log in session.logs:
        value, notice = unpack(log.exit.value if log.exit else None)
        values.append(value)
        trace.notices += [notice.text] if notice and notice.text not in trace.notices else []
    return Execution(trace, values, [log.output for log in session.logs])


def _serve_store(job: Job, hardware: Hardware, host: str, first: Hand) -> tuple[Job, int]:
    """The job with its real address, and the port of the store."""
    first.send(orders.ServeStore(host, hardware.port if job.has_launcher else 0))
    if isinstance(serving := first.receive(), str):
        raise MachineError(serving)
    # Without a launcher, it is for rank 0 to serve MASTER_PORT.
    port = serving.port if job.has_launcher else hardware.port or serving.spare_port
    return dataclasses.replace(job, master_addr=host, master_port=port), serving.port


def _starts(
    job: Job, hardware: Hardware, crew: Crew, store_port: int, places: list[Place]
) -> list[orders.Start]:
    preloads, data = _preloads(job), pickled(job)
    return [
        orders.Start(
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
    program = job.program
    if isinstance(program, Script):
        return find_preloads(program)
    if isinstance(program.call, Entry):
        return find_preloads(Script(program.call.file))
    return Preloads(("emulator.steps.interpreter",) if program.takes_store else program.preloads)
