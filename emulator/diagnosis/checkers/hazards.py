"""Findings that one rank could see by itself."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.model.trace.records import Hazard
from emulator.model.trace.unseen import is_unseen

_WAIT_FIRST = "Call wait() on the operation's Work first, or give it a copy of the tensor."

# The sentence that follows the ranks, and the advice.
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
    "waited-twice": (
        "{what}",
        "On Gloo that waits for a second message, which never comes. Wait once for each Work.",
    ),
    "no-data": (
        "give[s] meta or fake tensors to {what}",
        "torch answers such a call without any backend, so dryrank could not check it. Use real "
        "tensors of a smaller size, or a scenario with `data: false`.",
    ),
    "unseen-ranks": (
        "[has|have] ranks that dryrank cannot see, in {what}",
        "Real processes are not emulated. Give dryrank the script that they run, as in `dryrank "
        "run -n 2 worker.py`; or start them with multiprocessing.Process, under --spawns.",
    ),
    "unsupported": (
        "need[s] what dryrank cannot emulate: {what}",
        "This is a limit of the emulator, and need not be a fault in the program.",
    ),
}


def find_hazards(history: History) -> Iterator[Finding]:
    seen = [
        (rank, time, hazard)
        for rank, time, hazard in history.remarks(Hazard)
        if time <= history.trace.duration
    ]
    # One finding for each faulty operation, at the first line on which each rank goes wrong.
    for alike in partition(seen, lambda entry: (entry[2].code, _operation(entry[2]))):
        firsts = {rank: hazard for rank, _, hazard in reversed(alike)}
        _, time, first = alike[0]
        sentence, advice = _WORDS[first.code]
        entries = []
        for rank, hazard in sorted(firsts.items()):
            if is_unseen(hazard) and hazard.other is not None:
                entries.append((rank, f"start[s] {hazard.other[0]}", hazard.other[1]))
                entries.append((rank, "[has|have] it call", hazard.site))
            elif hazard.other is None:
                entries.append((rank, "make[s] the call", hazard.site))
            else:
                entries.append((rank, f"start[s] {hazard.other[0]}", hazard.other[1]))
                unseen = "" if hazard.site.frames else ", by a way that shows no line"
                entries.append((rank, hazard.what + unseen, hazard.site))
        yield Finding(
            first.code,
            wording.they(firsts, sentence.format(what=first.what)),
            fold(entries),
            advice,
            tuple(sorted(firsts)),
            time,
        )


def _operation(hazard: Hazard) -> object:
    return (hazard.site if hazard.other is None else hazard.other[1]).frames[:1]
