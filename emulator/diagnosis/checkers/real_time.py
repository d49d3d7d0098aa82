"""Finds the cases in which real time leaves a run undecided."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row
from emulator.model.trace.trace import Trace


def find_overdue_ranks(trace: Trace) -> Iterator[Finding]:
    if not trace.overdue:
        return
    ranks = [wait.rank for wait in trace.overdue]
    others = (end.wait for rank, end in sorted(trace.ends.items()) if rank not in ranks)
    yield Finding(
        "wall-limit",
        wording.with_subject(ranks, "went past the wall-clock limit without communicating"),
        wording.rows(trace.overdue) + wording.rows(filter(None, others)),
        "dryrank can't tell long work from a hang. If it is work, raise --wall-limit.",
        (),
        trace.duration,
    )


def find_uneven_work(trace: Trace) -> Iterator[Finding]:
    if (work := trace.uneven_work) is None:
        return
    used, less, timeout = map(wording.duration, (work.used, work.waiter_used, work.timeout))
    yield Finding(
        "uneven-work",
        f"rank {work.rank} used {used} of processor time since it last met rank {work.waiter}, "
        f"which used {less} and waits for it with a timeout of {timeout}",
        (
            Row((work.rank,), f"computed for {used} before it got to", work.site),
            Row((work.waiter,), "would have been waiting at", work.waiter_site),
        ),
        "The host's work takes no virtual time, so nothing timed out here. If it takes as long "
        "on the real machine, it will. Spread the work, or wait for it in a group with a longer "
        "timeout.",
        (),
        trace.duration,
    )
