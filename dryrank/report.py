"""Findings as text, in the manner of a compiler's errors."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from emulator.diagnosis import words
from emulator.diagnosis.findings import REMOVALS, Finding, Row, fold
from emulator.trace.records import End, Status, Trace, Wait, Whereabouts
from emulator.trace.source import Site

FRAMES_SHOWN = 3
_ROWS_SHOWN = 10
_WIDTH = 100


def shorten(file: str) -> str:
    """Relative to the working folder, for a file within it."""
    path, here = Path(file), os.getcwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else file


def printable(text: str) -> str:
    """A program's own words must not be able to steer the terminal."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def _in_attempt(attempt: int | None) -> str:
    return "" if attempt is None else f"in attempt {attempt}, "


def headline(finding: Finding) -> str:
    message = _in_attempt(finding.attempt) + finding.message
    if finding.was_restarted:
        return f"{message} (the job was restarted)"
    if not finding.survived:
        return message
    if finding.code in REMOVALS:
        return f"{message} (the other ranks went on to finish)"
    return f"{message} (the program caught the error and went on)"


def render_finding(finding: Finding) -> str:
    parts = [
        f"{finding.verdict.value}: {headline(finding)} [{finding.code}]",
        "\n".join(table(finding.rows)),
        textwrap.indent(finding.traceback.rstrip(), "  "),
        textwrap.fill(finding.advice, _WIDTH, initial_indent="  ", subsequent_indent="  "),
    ]
    return printable("\n\n".join(filter(None, parts)))


def table(rows: Sequence[Row]) -> Iterator[str]:
    shown = rows[:_ROWS_SHOWN]
    width = max((len(words.ranks(row.ranks)) for row in shown), default=0)
    for row in shown:
        text = words.agree(row.text, len(row.ranks))
        yield f"  {words.ranks(row.ranks):{width}}  {text}"
        # A comprehension or a lambda has a frame of its own on its caller's line.
        for frame in {it[:2]: it for it in row.site.frames[:FRAMES_SHOWN]}.values():
            linecache.checkcache(frame.file)
            source = linecache.getline(frame.file, frame.line).strip()
            yield f"  {'':{width}}  {shorten(frame.file)}:{frame.line}   {source}".rstrip()
    if rest := {rank for row in rows[_ROWS_SHOWN:] for rank in row.ranks}:
        yield f"  and {len(rows) - _ROWS_SHOWN} more like these, for {words.ranks(rest)}"


def render_summary(outcome: str, trace: Trace) -> str:
    if trace.is_imported:
        shown = "no fault" if outcome == "ok" else "a fault"
        return f"{outcome}: the dumps show {shown} in a job of {words.count(trace.world, 'rank')}"
    finished = sum(end.status is Status.FINISHED for end in trace.ends.values())
    ranks = words.count(trace.world, "rank")
    if outcome == "ok" and finished < trace.world:
        ranks = f"{finished} of {ranks}"
    how, clock = "finished" if outcome == "ok" else "ran", "of virtual time"
    if trace.is_real:
        clock = "on hardware" + f", at a time scale of {trace.time_scale:g}" * (
            trace.time_scale != 1
        )
    restarts = f", after {words.count(trace.attempt, 'restart')}" * (trace.attempt > 0)
    return f"{outcome}: {ranks} {how} in {words.duration(trace.duration)} {clock}{restarts}"


def render_attempts(outcomes: Sequence[str]) -> str:
    """For a run that restarts did not save."""
    runs = [(outcome, len(list(alike))) for outcome, alike in itertools.groupby(outcomes)]
    told = ", then ".join(name + f" {times} times" * (times > 1) for name, times in runs)
    return f"{words.count(len(outcomes) - 1, 'restart')} did not help. The attempts: {told}."


def unexpected(outcome: str, expected: str) -> str:
    return f"the outcome is {outcome}, not {expected}"


def never_fired(fault: str) -> str:
    return f"the fault `{fault}` never fired"


def render_injections(traces: Sequence[Trace]) -> str:
    lines = []
    for trace, fault in ((each, fault) for each in traces for fault in each.faults):
        if fired := trace.firings(fault):
            first = fired[0]
            whom = f" on {words.ranks(first.victims)}" if first.victims else ""
            whom = f" on {fault.part.name}" if fault.part else whom
            occasion = first.occasion
            if fault.part or first.victims != (first.rank,):
                occasion = occasion.replace(" its ", f" rank {first.rank}'s ")
            when = ", ".join(filter(None, [occasion, f"at {words.duration(first.time)}"]))
            again = f" (and {words.count(len(fired) - 1, 'more time')})" * (len(fired) > 1)
            attempt = _in_attempt(trace.attempt if len(traces) > 1 else None)
            lines.append(f"injected: {attempt}{fault.kind.value}{whom} {when}{again}")
    return "\n".join(lines)


def render_interruption(whereabouts: Whereabouts) -> str:
    def entry(rank: int, where: End | Wait | Site | None) -> tuple[int, str, Site]:
        if isinstance(where, Wait):
            return rank, words.doing(where), where.site
        if isinstance(where, Site):
            return rank, "[is|are] ready to go on from", where
        return rank, where.shown_status.value if where else "[has|have] not started", Site()

    rows = fold(entry(rank, where) for rank, where in whereabouts.items())
    return printable("\n".join(["interrupted; this is where the ranks were", "", *table(rows)]))
