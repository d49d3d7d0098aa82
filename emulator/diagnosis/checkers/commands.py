"""Finds what has gone wrong with the command that starts the ranks, and not with the ranks."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import ending
from emulator.diagnosis.findings import Finding
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status


def find_absent_ranks(trace: Trace) -> Iterator[Finding]:
    if trace.absent:
        yield Finding(
            "unseen-ranks",
            f"{wording.ranks(trace.absent)} of {trace.world} never came, so the job did not begin",
            (),
            "The command may start too few ranks, or have ended some. It may also start them where "
            "dryrank cannot see them, as over ssh or in a container. If they only start late, "
            "raise --outside-wait.",
            (),
            trace.duration,
        )


def find_failed_command(trace: Trace) -> Finding | None:
    """A launcher fails when one of its ranks has, which is then no news."""
    have_finished = all(end.status is Status.FINISHED for end in trace.ends.values())
    if not (have_finished and trace.parent and trace.parent.error):
        return None
    message = f"the command {ending(trace.parent.error)}, although its ranks had finished"
    return Finding("died", message, (), "Its own output may say why.", (), trace.duration)
