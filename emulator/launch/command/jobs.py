"""Fitting the user's options to each set of ranks that a command starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import pairwise
from time import monotonic_ns

from emulator.diagnosis.diagnose import diagnose
from emulator.errors import InputError
from emulator.launch.command.gathering import Roster
from emulator.model.dates import Clocks
from emulator.model.faults.fault import ANY, Fault, Trigger
from emulator.model.job import RESTART_TIME, Job
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status
from emulator.model.units import SECOND


def has_failed(trace: Trace) -> bool:
    return any(end.status is Status.FAILED for end in trace.ends.values())


def have_passed(traces: Sequence[Trace]) -> bool:
    """Judges the last attempt of each job. Its ranks may all have finished, with wrong values."""
    last_attempts = [trace for trace, after in pairwise(traces) if not after.attempt] + [traces[-1]]
    return all(diagnose(trace, ()).outcome == "ok" for trace in last_attempts)


def is_restart(roster: Roster, before: Roster, trace: Trace) -> bool:
    """After a fault the same program counts, which may be told to resume. A bug gets no such leave.

    Otherwise a script's next job, or its next settings, would make up for a failed one.
    """
    if not (has_failed(trace) and roster.ranks and before.ranks):
        return False
    new, old = roster.arrivals[0], before.arrivals[0]
    if trace.injections:
        return new.argv[:1] == old.argv[:1]
    return (new.argv, new.environment) == (old.argv, old.environment)


def job_of(template: Job, roster: Roster, attempt: int, earlier: Sequence[Trace]) -> Job:
    world = max(roster.world, 1)
    nodes = _node_count(template, roster, world)
    cluster = template.cluster
    if cluster is not None and (world, nodes) != (template.world, template.nodes):
        from emulator.scenario.cluster import build  # late, as it brings pydantic along

        cluster = build(dict(cluster.written or {}), world, nodes)
    is_supervised = any(arrival.is_supervised for arrival in roster.arrivals)
    job = dataclasses.replace(
        template,
        world=world,
        nodes=nodes,
        cluster=cluster,
        teardown=is_supervised if template.teardown is None else template.teardown,
        attempt=attempt,
        start=earlier[-1].duration + RESTART_TIME if earlier else 0,
    )
    faults = tuple(_fault_in(job, fault, earlier) for fault in template.faults)
    # The processes have read the real clocks until now, which must not seem to go back.
    uptime = (monotonic_ns() // SECOND + 1) * SECOND
    clocks = dataclasses.replace(Clocks.starting(job.options.start_time), monotonic=uptime)
    return dataclasses.replace(job, faults=faults).with_resources(clocks=clocks)


def _node_count(template: Job, roster: Roster, world: int) -> int:
    """A job's nodes are alike, so where the launcher's are not, each rank gets a node."""
    if template.nodes > 1 and world % template.nodes == 0:
        return template.nodes
    sizes = {arrival.placement.ranks_on_node or world for arrival in roster.arrivals} or {world}
    size = sizes.pop()
    return world // size if not sizes and world % size == 0 else world


def _fault_in(job: Job, fault: Fault, earlier: Sequence[Trace]) -> Fault:
    """Reads the fault again, now that the ranks and the nodes that it may name are known."""
    from emulator.scenario.base import Scope  # late, as it brings pydantic along
    from emulator.scenario.loading import read_fault

    try:
        (read,) = read_fault(fault.text, Scope(job.world, job.nodes, job.cluster), "")
    except InputError:  # it names a rank or a node that the command has not started
        return Fault(fault.index, fault.kind, fault.text, Trigger(operation=ANY), (job.world,))
    fired_on = [firing.rank for trace in earlier for firing in trace.firings(fault)]
    read = dataclasses.replace(read, index=fault.index)
    return read.for_attempt(job.attempt, job.start, fired_on)
