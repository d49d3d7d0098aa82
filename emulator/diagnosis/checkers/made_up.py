"""Lists the lines that used made-up values, and doubts each error that may follow from one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from emulator.diagnosis import wording
from emulator.diagnosis.findings import REMOVALS, Finding, Row, Verdict, fold
from emulator.diagnosis.history import History
from emulator.model.made_up import MadeUpUse, Use

_Report = tuple[int, int, MadeUpUse]  # with its rank and time

_WORDS = {
    Use.DECIDES: "decide[s] on a made-up value",
    Use.ASSUMES_FINITE: "[is|are] told that there is no NaN or infinity",
    Use.UNFOLLOWED: "read[s] a made-up value, whose later uses dryrank cannot see",
    Use.CHANGES_FILES: "use[s] files from native code or a command",
    Use.COMMAND_FAILS: "run[s] a command that fails, perhaps as it may change no file",
}
_ONLY_IN_FAILURES = Use.UNFOLLOWED, Use.CHANGES_FILES
_OF_FILES = Use.CHANGES_FILES, Use.COMMAND_FAILS


def weigh_made_up_values(history: History, found: list[Finding]) -> list[Finding]:
    if not (reports := history.events(MadeUpUse)):
        return found
    weighed, causes = [], list[_Report]()
    for finding in found:
        own = _possible_causes(history, finding, reports)
        weighed.append(dataclasses.replace(finding, is_doubtful=True) if own else finding)
        causes += own
    if files := [it for it in causes if it[2].use in _OF_FILES]:
        message = "the failure below may follow from dryrank's keeping files as they were"
        advice = (
            "Without data, only Python sees the run's changes to files, and other code may make "
            "none. Turn that part off, or point it to $DRYRANK_SCRATCH."
        )
        weighed.append(Finding("read-only-files", message, _rows(files), advice, (), files[0][1]))
    if values := [it for it in causes if it[2].use not in _OF_FILES]:
        message = "the failure below may follow from a value that dryrank made up"
        advice = "With real values the program may go another way. Try it with data, made small."
        weighed.append(Finding("made-up-value", message, _rows(values), advice, (), values[0][1]))
    doubted = set(causes)
    if rest := [it for it in reports if it not in doubted and it[2].use not in _ONLY_IN_FAILURES]:
        lines = wording.count(len({use.site.lines[:1] for _, _, use in rest}), "line")
        message = f"{lines} may go another way with data"
        advice = (
            "dryrank went on with plausible values, so other branches and shapes are unchecked."
        )
        weighed.append(Finding("not-checked", message, _rows(rest), advice, (), rest[0][1]))
    return weighed


def _rows(reports: Sequence[_Report]) -> tuple[Row, ...]:
    return fold((rank, _WORDS[use.use], use.site) for rank, _, use in reports)


def _possible_causes(history: History, error: Finding, reports: list[_Report]) -> list[_Report]:
    if error.verdict in (Verdict.WARNING, Verdict.UNDECIDED) or _is_injected(history, error):
        return []
    until, raisers = (
        _latest_call(history, error),
        error.culprits if error.code == "exception" else (),
    )
    return [
        (rank, time, use)
        for rank, time, use in reports
        if (use.use in (Use.DECIDES, Use.COMMAND_FAILS) and time <= until)
        or (use.use in _ONLY_IN_FAILURES and rank in raisers)
    ]


def _is_injected(history: History, error: Finding) -> bool:
    return error.code in REMOVALS and history.removed.issuperset(error.culprits)


def _latest_call(history: History, error: Finding) -> int:
    """A mismatch has the time of its first call, and a peer may have decided after that."""
    if error.verdict is not Verdict.MISMATCH:
        return error.time
    waiting = {(rank, row.site.frames) for row in error.rows for rank in row.ranks}
    latest = error.time
    for call in history.trace.calls:
        if call.posted >= error.time and (key := (call.rank, call.site.frames)) in waiting:
            waiting.remove(key)
            latest = call.posted
    return latest
