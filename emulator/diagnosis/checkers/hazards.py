"""Turns the hazards that single ranks have reported into findings."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard, is_emulator_limit

SHARED_GROUP_ADVICE = (
    "Collectives match in the order of their calls, which may differ between ranks when threads "
    "share a group. Give each thread a group of its own, or wait for one thread before the other "
    "goes on."
)
_WAIT_FIRST = "Call wait() on the operation's Work first, or give it a copy of the tensor."

# For each code: the words that follow the ranks, and the advice.
_WORDS = {
    "input-written": ("{what} while it is in flight", _WAIT_FIRST),
    "output-touched": ("{what} while it is in flight", _WAIT_FIRST),
    "missing-wait": (
        "{what} without having waited for it",
        "It happened to be over by then. Call wait() on its Work first.",
    ),
    "strided-tensor": (
        "give[s] {what}",
        "The backend ignores strides and works on the wrong elements, with no error. Pass a "
        "contiguous copy, and copy the result back.",
    ),
    "uneven-split": (
        "give[s] {what}",
        "Gloo cuts it by bytes, through the middle of rows. Pass split sizes, or pad it.",
    ),
    "not-reduced": (
        "give[s] {what}",
        "The library logs an error and reports success, with the tensor unreduced. Use another "
        "dtype, such as float32.",
    ),
    "waited-twice": (
        "{what}",
        "On Gloo that waits for a second message, which never comes. Wait once for each Work.",
    ),
    "unordered-threads": (
        "make[s] collectives on one group from two threads, with nothing to order them",
        SHARED_GROUP_ADVICE,
    ),
    "no-data": (
        "give[s] meta or fake tensors to {what}",
        "torch answers such a call without any backend, so dryrank could not check it. Use real "
        "tensors: with `--no-data`, large ones take no memory.",
    ),
    "unseen-ranks": (
        "[has|have] ranks that dryrank cannot see, in {what}",
        "Real processes are not emulated. Give dryrank the script that they run, as in `dryrank "
        "run -n 2 worker.py`; or put `dryrank exec --` in front of the command that starts them.",
    ),
    "unsupported": (
        "need[s] what dryrank cannot emulate: {what}",
        "This is a limit of the emulator, and need not be a fault in the program.",
    ),
}


def find_hazards(history: History) -> Iterator[Finding]:
    reports = [report for report in history.events(Hazard) if report[1] <= history.trace.duration]
    # One finding for each faulty operation, at the first line on which each rank goes wrong.
    for of_operation in partition(reports, lambda report: _operation_key(report[2])):
        firsts = {rank: hazard for rank, _, hazard in reversed(of_operation)}
        _, time, first = of_operation[0]
        sentence, advice = _WORDS[first.code]
        yield Finding(
            first.code,
            wording.with_subject(firsts, sentence.format(what=first.what)),
            fold((rank, *step) for rank in sorted(firsts) for step in _steps(firsts[rank])),
            advice,
            tuple(sorted(firsts)),
            time,
        )


def _operation_key(hazard: Hazard) -> Hashable:
    return hazard.code, (hazard.site if hazard.other is None else hazard.other[1]).frames[:1]


def _steps(hazard: Hazard) -> Iterator[tuple[str, CallSite]]:
    """Yields what the rank did, and where."""
    if hazard.other is None:
        yield "make[s] the call", hazard.site
        return
    operation, started_at = hazard.other
    yield f"start[s] {operation}", started_at
    if hazard.code == "unordered-threads":
        yield f"start[s] {hazard.what}", hazard.site
    elif is_emulator_limit(hazard):
        yield "[has|have] it call", hazard.site
    elif hazard.site.frames:
        yield hazard.what, hazard.site
    else:
        yield f"{hazard.what}, by a way that shows no line", hazard.site
