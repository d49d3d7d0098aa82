"""Findings as text, in the manner of a compiler's errors."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dryrank.report import layout, tracebacks
from emulator.diagnosis import wording
from emulator.diagnosis.findings import REMOVALS, Finding, Row, fold, partition
from emulator.model.source import Frame, Site
from emulator.model.trace.records import End, RankLocations, Status, Trace, Wait

if TYPE_CHECKING:
    from dryrank.result import Finding as Published

FRAMES_SHOWN = 3
_ROWS_SHOWN = 10
_LINES_OF_ROWS = 20
_WIDEST_LABEL = 28
_MOST_INJECTIONS = 4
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


def render_headline(kind: str, message: str, code: str) -> str:
    return "\n".join(layout.wrap(f"{kind}: {message} [{code}]", " " * len(f"{kind}: ")))


def render_finding(finding: Finding) -> str:
    parts = [
        render_headline(finding.verdict.value, headline(finding), finding.code),
        "\n".join(table(finding.rows, finding.culprits)),
        textwrap.indent(tracebacks.abridged(finding.traceback), "  ") if finding.traceback else "",
        textwrap.fill(finding.advice, _WIDTH, initial_indent="  ", subsequent_indent="  "),
    ]
    return printable("\n\n".join(filter(None, parts)))


def table(rows: Sequence[Row], culprits: Collection[int] = ()) -> Iterator[str]:
    chosen = _by_importance(rows, set(culprits))[:_ROWS_SHOWN]
    labels = {at: wording.ranks(rows[at].ranks) for at in chosen}
    lengths = [len(label) for label in labels.values() if len(label) <= _WIDEST_LABEL]
    lines = {at: _lines(rows[at], labels[at], max(lengths, default=2)) for at in chosen}
    while len(lines) > 2 and sum(map(len, lines.values())) > _LINES_OF_ROWS:
        lines.popitem()
    for at in sorted(lines):
        yield from lines[at]
    if rest := {rank for at, row in enumerate(rows) if at not in lines for rank in row.ranks}:
        yield f"  and {len(rows) - len(lines)} more like these, for {wording.ranks(rest)}"


def _by_importance(rows: Sequence[Row], culprits: set[int]) -> list[int]:
    """The culprits' rows and the others' take turns, so that neither can crowd the other out."""
    sides = partition(range(len(rows)), lambda at: culprits.issuperset(rows[at].ranks))
    return [at for both in itertools.zip_longest(*sides) for at in both if at is not None]


def _lines(row: Row, label: str, width: int) -> list[str]:
    text, indent = wording.agree(row.text, len(row.ranks)), " " * (width + 4)
    lines = layout.wrap(f"  {label:{width}}  {text}", indent)
    # A comprehension or a lambda has a frame of its own on its caller's line.
    for frame in {it[:2]: it for it in row.site.frames[:FRAMES_SHOWN]}.values():
        lines += _source(frame, indent)
    return lines


def _source(frame: Frame, indent: str) -> list[str]:
    linecache.checkcache(frame.file)
    source = linecache.getline(frame.file, frame.line).strip()
    place = f"{indent}{shorten(frame.file)}:{frame.line}"
    if not source or len(line := f"{place}   {source}") <= layout.COLUMNS:
        return [f"{place}   {source}".rstrip()]
    return (
        [layout.cut(line)]
        if len(place) < layout.COLUMNS / 2
        else [place, layout.cut(f"{indent}  {source}")]
    )


def render_findings(findings: Sequence[Published], room: int) -> list[str]:
    """The first whole, and the others as far as there are lines for them."""
    parts: list[str] = []
    left = list(findings)
    while left and (not parts or layout.height(*parts, left[0].text) + len(left) - 1 <= room):
        parts.append(left.pop(0).text)
    heads = [printable(render_headline(it.kind, it.message, it.code)) for it in left[:room]]
    while len(heads) > 1 and layout.height(*parts, "\n".join(heads)) >= room:
        heads.pop()
    if left:
        more = wording.count(len(left) - len(heads), "more finding")
        rest = f"and {more}; " * (len(heads) < len(left))
        parts.append(
            "\n".join([*heads, f"({rest}the result holds each in full, as does --json FILE)"])
        )
    return parts


def render_summary(outcome: str, trace: Trace) -> str:
    if trace.is_imported:
        shown = "no fault" if outcome == "ok" else "a fault"
        return f"{outcome}: the dumps show {shown} in a job of {wording.count(trace.world, 'rank')}"
    finished = sum(end.status is Status.FINISHED for end in trace.ends.values())
    ranks = wording.count(trace.world, "rank")
    if outcome == "ok" and finished < trace.world:
        ranks = f"{finished} of {ranks}"
    how, clock = "finished" if outcome == "ok" else "ran", "of virtual time"
    if trace.is_real:
        clock = "on hardware" + f", at a time scale of {trace.time_scale:g}" * (
            trace.time_scale != 1
        )
    restarts = f", after {wording.count(trace.attempt, 'restart')}" * (trace.attempt > 0)
    return f"{outcome}: {ranks} {how} in {wording.duration(trace.duration)} {clock}{restarts}"


def render_attempts(outcomes: Sequence[str]) -> str:
    """For a run that restarts did not save."""
    runs = [(outcome, len(list(alike))) for outcome, alike in itertools.groupby(outcomes)]
    told = ", then ".join(name + f" {times} times" * (times > 1) for name, times in runs)
    return f"{wording.count(len(outcomes) - 1, 'restart')} did not help. The attempts: {told}."


def unexpected(outcome: str, expected: str) -> str:
    return f"the outcome is {outcome}, not {expected}"


def never_fired(fault: str) -> str:
    return f"the fault `{fault}` never fired"


def firings(fired: Sequence[tuple[Sequence[int], str]], time: int, part: str | None = None) -> str:
    """Of one fault, each as its victims and occasion. Ranks that were hit alike are told as one."""
    (victims, occasion), more = fired[0], 0
    hit = set(victims)
    for others, theirs in fired[1:]:
        if theirs == occasion and others and hit.isdisjoint(others):
            hit.update(others)
        else:
            more += 1
    whom = f" on {part or wording.ranks(hit)}" if part or hit else ""
    occasion = occasion.replace(" its ", " their ") if len(hit) > len(victims) else occasion
    when = ", ".join(filter(None, [occasion, f"at {wording.duration(time)}"]))
    return f"{whom} {when}" + f" (and {wording.count(more, 'more time')})" * (more > 0)


def render_injections(traces: Sequence[Trace]) -> str:
    lines = []
    for trace, fault in ((each, fault) for each in traces for fault in each.faults):
        if fired := trace.firings(fault):
            first, occasions = fired[0], [(it.victims, it.occasion) for it in fired]
            if fault.part or first.victims != (first.rank,):
                occasion = first.occasion.replace(" its ", f" rank {first.rank}'s ")
                occasions[0] = first.victims, occasion
            told = firings(occasions, first.time, fault.part and fault.part.name)
            attempt = _in_attempt(trace.attempt if len(traces) > 1 else None)
            lines.append(f"{attempt}{fault.kind.value}{told}")
    return layout.first_few(lines, _MOST_INJECTIONS, "injected")


def render_whereabouts(head: str, whereabouts: RankLocations) -> str:
    def entry(rank: int, where: End | Site | None) -> tuple[int, str, Site]:
        if isinstance(where, Site):
            return rank, f"[is|are] {f'in {where.api}, ' * bool(where.api)}ready to go on", where
        return rank, where.shown_status.value if where else "[has|have] not started", Site()

    others = fold(
        entry(r, where) for r, where in whereabouts.items() if not isinstance(where, Wait)
    )
    waiting = wording.rows(where for where in whereabouts.values() if isinstance(where, Wait))
    rows = sorted(others + waiting, key=lambda row: row.ranks[0])
    return printable("\n".join([head, "", *table(rows)]))
