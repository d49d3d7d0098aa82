"""What a report says about a run as a whole: its outcome, its faults and where its ranks are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dryrank.report import layout
from dryrank.report.rows import render_rows
from dryrank.report.text import printable
from emulator.diagnosis import wording
from emulator.diagnosis.findings import fold
from emulator.model.source import CallSite
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import RankEnd, RankLocations, RankWait, Status

_MAX_INJECTIONS = _MAX_SHRUNK_ATTEMPTS = 4


def render_summary(outcome: str, trace: Trace) -> str:
    ranks = wording.count(trace.world, "rank")
    if trace.is_imported:
        shown = {"ok": "no fault", "undecided": "no cause"}.get(outcome, "a fault")
        source = "the dumps show" if trace.groups or outcome == "ok" else "the log shows"
        return f"{outcome}: {source} {shown} in a job of {ranks}"
    finished = sum(end.status is Status.FINISHED for end in trace.ends.values())
    if outcome == "ok" and finished < trace.world:
        ranks = f"{finished} of {ranks}"
    verb = "finished" if outcome == "ok" else "ran"
    clock = "on hardware" if trace.is_real else "of virtual time"
    summary = f"{outcome}: {ranks} {verb} in {wording.duration(trace.duration)} {clock}"
    if trace.is_real and trace.time_scale != 1:
        summary += f", at a time scale of {trace.time_scale:g}"
    if trace.attempt:
        summary += f", after {wording.count(trace.attempt, 'restart')}"
    return summary


def render_failed_restarts(outcomes: Sequence[str]) -> str:
    streaks = [(outcome, len(list(same))) for outcome, same in itertools.groupby(outcomes)]
    listed = ", then ".join(name if n == 1 else f"{name} {n} times" for name, n in streaks)
    return f"{wording.count(len(outcomes) - 1, 'restart')} did not help. The attempts: {listed}."


def render_missing_nodes(traces: Sequence[Trace]) -> str:
    lines = [
        f"attempt {trace.attempt} had {wording.count(trace.world, 'rank')}, without "
        + wording.ranks(trace.missing_nodes).replace("rank", "node")
        for trace in traces
        if trace.missing_nodes
    ]
    return layout.first_few(lines, _MAX_SHRUNK_ATTEMPTS, "shrunk")


def unexpected(outcome: str, expected: str) -> str:
    return f"the outcome is {outcome}, not {expected}"


def unmet_unless_ok(outcome: str) -> list[str]:
    """Returns the unmet expectations of a run that was only expected to end well."""
    return [] if outcome == "ok" else [unexpected(outcome, "ok")]


def never_fired(fault: str) -> str:
    return f"the fault `{fault}` never fired"


def describe_firings(
    firings: Sequence[tuple[Sequence[int], str]], time: int, part: str | None = None
) -> str:
    """Takes one fault's victims and occasions. Ranks that were hit alike are named together."""
    (first_victims, occasion), others = firings[0], 0
    hit = set(first_victims)
    for victims, their_occasion in firings[1:]:
        if their_occasion == occasion and victims and hit.isdisjoint(victims):
            hit.update(victims)
        else:
            others += 1
    if len(hit) > len(first_victims):
        occasion = occasion.replace(" its ", " their ")
    whom = f" on {part or wording.ranks(hit)}" if part or hit else ""
    when = ", ".join(filter(None, [occasion, f"at {wording.duration(time)}"]))
    again = f" (and {wording.count(others, 'more time')})" if others else ""
    return f"{whom} {when}{again}"


def render_injections(traces: Sequence[Trace]) -> str:
    lines = []
    for trace in traces:
        attempt = f"in attempt {trace.attempt}, " if len(traces) > 1 else ""
        for fault in trace.faults:
            if not (injections := trace.firings(fault)):
                continue
            first = injections[0]
            firings = [(injection.victims, injection.trigger_text) for injection in injections]
            if fault.part or first.victims != (first.rank,):
                occasion = first.trigger_text.replace(" its ", f" rank {first.rank}'s ")
                firings[0] = first.victims, occasion
            described = describe_firings(firings, first.time, fault.part and fault.part.name)
            lines.append(f"{attempt}{fault.kind.value}{described}")
    return layout.first_few(lines, _MAX_INJECTIONS, "injected")


def render_rank_locations(heading: str, locations: RankLocations) -> str:
    def describe(rank: int, where: RankEnd | CallSite | None) -> tuple[int, str, CallSite]:
        if isinstance(where, CallSite):
            call = f"in {where.api}, " if where.api else ""
            return rank, f"[is|are] {call}ready to go on", where
        return rank, where.shown_status.value if where else "[has|have] not started", CallSite()

    others = fold(describe(r, at) for r, at in locations.items() if not isinstance(at, RankWait))
    waiting = wording.rows(where for where in locations.values() if isinstance(where, RankWait))
    rows = sorted(others + waiting, key=lambda row: row.ranks[0])
    return printable("\n".join([heading, "", *render_rows(rows)]))
