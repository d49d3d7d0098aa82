"""The rows of a finding from logs. Each shows a line of the log that it relies on."""

from __future__ import annotations

import re
import signal
from collections.abc import Collection, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, group_by
from emulator.incidents.logs.ranks import JobLog, RankLog
from emulator.incidents.logs.records import Cause, Error, Exit, Record, Remark, Timeout
from emulator.incidents.vocabulary import KINDS
from emulator.model.operations import OpKind
from emulator.model.recorder_entries import NO_DESCRIPTION
from emulator.model.source import CallSite, Frame, user_frames
from emulator.model.trace.callers import API_FILE
from emulator.model.units import MILLISECOND

_KINDS = {name.replace("_", ""): kind for name, kind in KINDS.items()}
_KINDS |= {"alltoallbase": OpKind.ALL_TO_ALL, "reducescatterbase": OpKind.REDUCE_SCATTER}
_STDLIB = re.compile(r"/lib/python[\d.]+/(?!(site|dist)-packages/)")
_LONGEST_MESSAGE = 160
# What an error from peers means, by its words.
_WAITS = {
    re.compile(r"ncclUniqueId"): "got no NCCL id from the first rank of a group",
    re.compile(r"preamble\.length|EnforceNotMet"): "[was|were] sent more data than expected",
    re.compile(r"mismatch between collectives"): "found a peer in another collective",
    re.compile(r"wait timeout|Socket Timeout|clients joined|store based"): "timed out in the store",
    re.compile(r"by peer|Broken pipe|got 0 bytes|remote process"): "lost a peer",
    re.compile(r"time[d ]*out", re.IGNORECASE): "timed out",
}


def kind_of(timeout: Timeout) -> OpKind | None:
    return _KINDS.get(timeout.operation.lower().replace("_", ""))


def operation_of(timeout: Timeout) -> str:
    kind, group = kind_of(timeout), timeout.group
    text = f"{kind.value if kind else timeout.operation.lower()} #{timeout.seq}"
    if group is None:
        return text
    name = group.description if group.description not in ("", NO_DESCRIPTION) else group.name
    return (
        f"{text} on {'the default group' if group.is_default else f'group {name or group.number}'}"
    )


def function_of(error: Error) -> str:
    """Returns the function of `torch.distributed` in which it was raised, or else `backward`."""
    for frame in reversed(error.frames):
        if frame.file.endswith(f"torch/{API_FILE}") and not frame.function.startswith("_"):
            return frame.function
    return next((it.function for it in error.frames if it.function == "backward"), "")


def programs_frames(frames: list[Frame]) -> tuple[Frame, ...]:
    return user_frames(frame for frame in frames if not _STDLIB.search(frame.file))


def error_text(error: Error) -> str:
    message = error.message[:_LONGEST_MESSAGE] + "..." * (len(error.message) > _LONGEST_MESSAGE)
    return ": ".join(filter(None, [error.kind, message]))


def exit_text(ended: Exit) -> str:
    names = {-each.value: each.name for each in signal.Signals}
    if ended.code in names:
        return f"died of {names[ended.code]}"
    return f"ended with exit status {ended.code}"


def describe(record: Record) -> str:
    match record:
        case Timeout():
            size = f", with {wording.count(record.sizes[0], 'element')}" if record.sizes else ""
            waited = wording.duration(record.milliseconds * MILLISECOND)
            return f"timed out after {waited} in {operation_of(record)}{size}"
        case Error(cause=Cause.PEERS):
            what = next((it for words, it in _WAITS.items() if words.search(record.message)), None)
            where = f" in {name}" if (name := function_of(record)) else ""
            return f"{what}{where}" if what else f"raised {error_text(record)}"
        case Error():
            return f"raised {error_text(record)}"
        case Exit():
            return exit_text(record)
    assert isinstance(record, Remark)
    return record.meaning


def _statement(log: RankLog) -> tuple[str, Record] | None:
    """Returns what says most about a rank."""
    if record := log.wait or log.errors.get(Cause.OWN):
        return describe(record), record
    if (progress := log.progress) is not None:
        done = f"had made {wording.count(progress.enqueued, 'collective')} on the default group"
        return f"{done}, and completed {progress.completed}", progress
    if log.exit is not None and log.exit.code != -signal.SIGTERM:
        return describe(log.exit), log.exit
    return None


def _site(record: Record) -> CallSite:
    frames = programs_frames(record.frames)[:1] if isinstance(record, Timeout | Error) else ()
    return CallSite((*frames, record.quotation))


def rows_of(job: JobLog, first: Collection[int] = ()) -> tuple[Row, ...]:
    """Ranks that say the same are folded, and the line is the first one's."""
    stated = [(rank, *it) for rank, log in job.ranks.items() if (it := _statement(log))]
    stated += [(rank, it.meaning, it) for rank, log in job.ranks.items() for it in log.remarks]
    alike = group_by(stated, lambda it: (it[0] in first, it[1], _site(it[2]).frames[:-1]))
    rows = [
        Row(tuple(it[0] for it in same), same[0][1], _site(same[0][2])) for same in alike.values()
    ]
    if silent := sorted(set(range(job.world)) - {rank for rank, _, _ in stated}):
        rows.append(Row(tuple(silent), "logged nothing of the failure"))
    return tuple(sorted(rows, key=lambda row: row.ranks[0] not in first))


def notes_of(job: JobLog) -> Iterator[str]:
    """The statements that are of no rank."""
    for same in group_by(job.unplaced, describe).values():
        text, line = wording.conjugate(describe(same[0]), 1), same[0].quotation
        subject = "" if isinstance(same[0], Remark) and not same[0].is_of_a_rank else "a rank "
        yield f"{subject}{text}: {line.file}:{line.line}   {line.text[:_LONGEST_MESSAGE]}"
