"""Carrying out a plan: from the call to the Work that stands for it."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends.gloo import rules as gloo
from emulator.c10d.invocations import BLOCKING_APIS, OBJECT_APIS, Invocation
from emulator.c10d.pending_ops import GroupState, PendingOp
from emulator.c10d.plans import Plan, Transfer
from emulator.c10d.races import Races
from emulator.c10d.work import Work, Works
from emulator.comm.protocol import Post, StreamLaunch
from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.model.source import Site
from emulator.model.trace.records import Hazard
from emulator.model.units import MILLISECOND
from emulator.runtime.rank import Rank


def post(rank: Rank, group: GroupState, plan: Plan, call: Invocation) -> Work:
    look_for_hazards(rank, plan, call.site)
    timeout = group.timeout if plan.timeout < 0 else plan.timeout * MILLISECOND
    flights = [
        launch(rank, group, transfer, call.site, timeout, continues=part > 0)
        for part, transfer in enumerate(plan.transfers)
    ]
    work = Work(rank, plan, flights, call.site)
    hand_over(rank, work, plan, flights, call)
    return work


def look_for_hazards(rank: Rank, plan: Plan, site: Site) -> None:
    if plan.garbage and not any(transfer.rejected for transfer in plan.transfers):
        code, what = plan.garbage
        rank.tell(Hazard(code, f"{plan.kind.value} {what}", site))
    if (races := rank.part(Races)).watches:
        races.check_operation(plan, site)


def hand_over(
    rank: Rank, work: Work, plan: Plan, flights: Sequence[PendingOp], call: Invocation
) -> None:
    """Watches its tensors, and keeps it alive for as long as C++ may need it."""
    works, site = rank.part(Works), call.site
    if works.kept_with_tensors:
        works.tidy()
    outlives_call = plan.is_async and site.api not in BLOCKING_APIS
    if outlives_call and site.via is None and not call.is_forged:
        # torch's own callers are trusted: they reuse memory in ways that only they can judge.
        work.watch = rank.part(Races).watch(plan, flights, site)
    if site.api is None or (outlives_call and site.via is not None):
        works.keep(work)
    else:
        rank.in_hand = work


def launch(
    rank: Rank,
    group: GroupState,
    transfer: Transfer,
    site: Site,
    timeout: int,
    continues: bool = False,
    on: StreamLaunch | None = None,
    is_verdict: bool = False,
) -> PendingOp:
    signature, payload, _, rejected, _, loan = transfer
    if site.api in OBJECT_APIS:
        signature = signature._replace(pickled=True)
    seq = group.next_seq(signature.kind in POINT_TO_POINT)
    flight = PendingOp(rank, group, seq, transfer)
    extras = continues, rank.mark(signature, continues) if rank.marks else (), on, is_verdict
    rank.tell(
        Post(flight.op, group.id, seq, signature, site, timeout, loan or payload, rejected, *extras)
    )
    return flight


def monitored_barrier(
    rank: Rank, group: GroupState, site: Site, ms: int, name_all: bool, continues: bool = False
) -> None:
    position = group.seat.position
    timeout = ms * MILLISECOND if position == 0 and ms > 0 else group.timeout
    has_no_time = position == 0 and ms == 0 and group.seat.size > 1 and not name_all
    rejected = gloo.NO_TIME_TO_MONITOR if has_no_time else None
    transfer = Transfer(Signature(Kind.MONITORED_BARRIER), rejected=rejected)
    flight = launch(rank, group, transfer, site, timeout, continues)
    flight.wait(site)
    if flight.error is not None:
        flight.heed()
        missing = flight.missing or range(1, group.seat.size)
        given = timeout if ms else 0
        message = gloo.monitored_barrier_failed(position, missing, given, name_all, flight.error)
        raise _caused_by(flight.error, RuntimeError(message))


def _caused_by(cause: str, error: RuntimeError) -> RuntimeError:
    error.dryrank_cause = cause  # type: ignore[attr-defined]
    return error
