"""Finds ranks that raised or died, and lists what then happened to the others."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

from emulator.backends.registry import BACKENDS
from emulator.diagnosis import wording
from emulator.diagnosis.checkers import gpu_memory
from emulator.diagnosis.findings import Finding, fold
from emulator.diagnosis.gradients import explain_ddps_error
from emulator.diagnosis.history import History
from emulator.model.source import CallSite, ErrorInfo, Frame
from emulator.model.trace.rank_events import Hazard
from emulator.model.trace.waits import Status
from emulator.model.tracebacks import Traceback

_LONGEST_SUMMARY = 160
_NCCL_CAUSE = "\nLast error:\n"  # what comes before this is the same for many causes


def summary(error: ErrorInfo) -> str:
    """Returns the error's first sentence or line, without Gloo's source locations and ports."""
    message = error.message.strip().partition("\n")[0]
    if message.startswith("NCCL error") and (cause := error.message.partition(_NCCL_CAUSE)[2]):
        message = cause.strip().partition("\n")[0] or message
    if message.startswith("[/"):
        message = re.sub(r"^\[.*?\] | \[[\d.]+\]:\d+|\. This is typically.*", "", message)
    if len(message) > _LONGEST_SUMMARY:
        message = message[:_LONGEST_SUMMARY] + "..."
    return str(ErrorInfo(error.type, message))


def ending(error: ErrorInfo) -> str:
    """Completes the sentence "rank 0 ..." for a rank that ended with this error."""
    if gpu_memory.is_out_of_memory(error):
        return "ran out of GPU memory"
    if error.traceback:
        return f"raised {summary(error)}"
    if error.is_signal:
        return f"died of {error.type}"
    if error.type == "Exit":
        return f"ended with {error.message}"
    return f"called sys.exit({error.message if error.message.isdecimal() else repr(error.message)})"


def code_of(error: ErrorInfo) -> str:
    if gpu_memory.is_out_of_memory(error):
        return "out-of-memory"
    return "exception" if error.traceback or error.type == "SystemExit" else "died"


class CleanUpHang(NamedTuple):
    error: ErrorInfo
    site: CallSite
    since: int


def hung_in_clean_up(history: History) -> dict[int, CleanUpHang]:
    """Returns the ranks that raised, and then hung in a clean-up before the exception got out."""
    found, recovers = {}, functools.cache(_recovers)
    for rank, failure in history.fatal_failures.items():
        site = failure.wait.site
        if (error := site.handling) is None:
            continue
        is_own = not any(f.message and f.message in error.message for f in history.failures[rank])
        is_failure = str(error) not in ("SystemExit", "SystemExit: 0")
        if is_own and is_failure and not any(map(recovers, site.frames)):
            found[rank] = CleanUpHang(error, site, failure.wait.since)
    return found


def _recovers(frame: Frame) -> bool:
    """Whether this line is in an `except` block that does not end by raising."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.file)))
    except (SyntaxError, ValueError):
        return True
    return any(
        isinstance(node, ast.ExceptHandler)
        and node.lineno <= frame.line <= (node.end_lineno or 0)
        and not isinstance(node.body[-1], ast.Raise)
        for node in ast.walk(tree)
    )


def _advice_on(error: ErrorInfo) -> str:
    known = (entry for backend in BACKENDS for entry in backend.traits.advice)
    return next((advice for words, advice in known if words in error.message), "")


def find_crashes(history: History) -> Iterator[Finding]:
    # An operation that dryrank refused as unsupported has a finding of its own.
    refused_at = {
        (rank, hazard.site.frames)
        for rank, _, hazard in history.events(Hazard)
        if hazard.code == "unsupported"
    }
    crashes = {
        rank: (end.error, end.time)
        for rank, end in history.crashed.items()
        if end.error and (rank, end.error.frames) not in refused_at
        if not (refused_at and end.error.type == "UnsupportedError")
    }
    in_clean_up = hung_in_clean_up(history)
    for rank, (error, _, time) in in_clean_up.items():
        crashes[rank] = error._replace(traceback=Traceback.without_frames(f"{error}\n")), time
    if not crashes:
        return
    first, time = min(crashes.values(), key=lambda crash: crash[1])
    # Cached, because thousands of ranks may end with the same error.
    describe, site_at = functools.cache(ending), functools.cache(CallSite)
    alike = [rank for rank, (error, _) in crashes.items() if describe(error) == describe(first)]
    # A later crash with a different error may well follow from the first.
    culprits = {*alike, *(rank for rank, (_, when) in crashes.items() if when == time)}
    entries = [
        (rank, describe(error), site_at(error.frames, thread=error.thread))
        for rank, (error, _) in sorted(crashes.items())
    ]
    entries += gpu_memory.holders_of({rank: crashes[rank][0] for rank in alike})
    for rank, (_, site, _) in in_clean_up.items():
        entries.append((rank, f"then hung in {site.api or 'a wait'} while cleaning up", site))
    for rank, end in sorted(history.unfinished.items()):
        if rank in crashes or rank in history.crashed:
            continue
        if end.error is not None:
            text = describe(end.error).replace("raised ", "got ", 1)
            entries.append((rank, f"then {text}", site_at(end.error.frames)))
        else:
            text = "[was|were] then ended by the launcher"
            site = end.wait.site if end.wait else CallSite()
            stuck = "had not ended at the wall limit" if history.trace.overdue else "then hung"
            entries.append((rank, text if end.status is Status.KILLED else stuck, site))
    has_bystanders = len(crashes) < len({rank for rank, _, _ in entries})
    code, message = code_of(first), f"{wording.ranks(alike)} {ending(first)}"
    advice = ["What the other ranks report follows from this."] if has_bystanders else []
    if code == "out-of-memory" and history.killed_by_faults.issuperset(alike):
        code = "exception"  # a `raise` fault has imitated the error
    elif first.shortage is not None:
        message += f": {gpu_memory.describe_shortage(first.shortage)}"
        advice.insert(0, gpu_memory.OUT_OF_MEMORY_ADVICE)
    rows = fold(entries)
    if explanation := explain_ddps_error(history, alike, first.message):
        rows = explanation.rows + rows
        advice.insert(0, explanation.advice)
    yield Finding(
        code,
        message,
        rows,
        " ".join([_advice_on(first), *advice]).strip(),
        tuple(sorted(culprits)),
        time,
        traceback=None if in_clean_up else first.traceback,
    )
