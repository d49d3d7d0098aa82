"""The text of an exploration's report."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dryrank.exploration.runs import hash_seeds, schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.harness import Case
from dryrank.exploration.schedules.fault_points import FaultPoint
from dryrank.exploration.schedules.strategies import PCT_DEPTHS, pct_bound
from dryrank.exploration.search.state import SearchState, SweepOutcome
from dryrank.report import text as report
from dryrank.report.records import Finding
from emulator.diagnosis import wording
from emulator.diagnosis.findings import partition
from emulator.diagnosis.ranges import in_ranges
from emulator.model.faults.fault import START

_WIDTH = 100


def render(state: SearchState) -> str:
    head = [state.found.result] if state.found else state.plain.result.findings
    return report.printable("\n\n".join([*map(str, head), *remarks_of(state)]))


def remarks_of(state: SearchState) -> list[str]:
    """Returns the paragraphs after the run's own. With no failing run, the last is the verdict."""
    if found := state.found:
        parts = list(how_it_was_found(state, found))
        notices = [notice for notice in state.notices if notice not in found.result.notices]
    else:
        warnings = findings_of_all_runs(state)[len(state.plain.result.findings) :]
        parts = [str(warning) for warning in warnings]
        parts += (f"note: {notice}" for notice in state.plain.result.notices)
        notices = state.notices
    if state.swept:
        parts.append(_sweep_table(state.swept))
    parts += (f"note: {notice}" for notice in notices)
    if state.swept:
        parts.append(_sweep_totals(state))
    elif not found:
        parts.append(_nothing_found(state))
    return list(filter(None, parts))


def findings_of_all_runs(state: SearchState) -> list[Finding]:
    """Returns the plain run's findings, and the warnings that only other schedules gave."""
    plain = state.plain.result.findings
    known = {finding.code for finding in plain}
    return [*plain, *(finding for code, finding in state.warnings.items() if code not in known)]


def how_it_was_found(state: SearchState, found: FailingRun) -> Iterator[str]:
    if found.race is None:  # a race's finding already shows the schedule
        yield schedule_diff.describe_schedule(found.run)
    if not found.repeats:
        yield "It did not fail in another run of the same schedule, so it may not replay."
    elif found.is_plain:
        yield "The plain schedule fails, so there was nothing to explore."
    elif not state.swept:
        before, after = _size(found.original or found.run.case), _size(found.run.case)
        sizes = after if before == after else f"{before}, and shrunk to {after}"
        caveat = "" if found.is_minimal else " It may shrink further."
        yield f"Found in run {found.number:,}, with {sizes}.{caveat}"


def _size(case: Case) -> str:
    sizes = (
        (len(case.faults), "fault"),
        (len(case.schedule), "departure"),
        (len(set(case.hash_seeds)), "string-hash seed"),
    )
    return " and ".join(wording.count(count, noun) for count, noun in sizes if count)


def _why_cut_short(state: SearchState) -> str:
    if state.was_interrupted:
        return ", before the interruption"
    return ", in the time allowed" if state.is_out_of_time else ""


def _nothing_found(state: SearchState) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in state.run_counts.items())
    head = f"ok: nothing went wrong in {wording.count(state.runs, 'run')}{_why_cut_short(state)}"
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([f"{head} ({counts})", *map(wrapper.fill, _coverage(state))])


def _coverage(state: SearchState) -> Iterator[str]:
    job, frontier = state.harness.trial.job, state.frontier
    if state.points:
        text = f"Faults were drawn from {wording.count(len(state.points), 'point')}."
        if state.unfired_runs:
            text += f" In {wording.count(state.unfired_runs, 'run')} one never fired."
        yield text
    elif state.is_complete:
        yield (
            "The search was complete: it covered every order of store calls, group set-ups and "
            "messages to wildcard receives that could matter, and every send buffer, with no rank "
            f"more than {wording.duration(state.harness.lag)} behind. That leaves out the times at "
            "which operations end, and what ranks share in other ways, such as files."
        )
    elif frontier is not None:
        why = "there are too many" if frontier.is_too_large else frontier.gap
        yield f"Not every schedule was covered, as {why or 'the program is not deterministic'}."
    if state.hash_seeds:
        yield f"The ranks' string-hash seeds were varied among {len(state.hash_seeds)}."
    elif hash_seeds.can_vary(job):
        yield "The ranks' string-hash seeds were not varied."
    if state.run_counts["PCT"] and not state.points:
        chances = ", ".join(
            f"1 in {pct_bound(job.world, state.turns, depth):,} at depth {depth}"
            for depth in sorted(PCT_DEPTHS)
        )
        yield (
            f"With {wording.count(job.world, 'rank')} and {state.turns:,} turns, a PCT run finds a "
            f"given ordering bug of its depth with a chance of at least {chances}."
        )


def _sweep_totals(state: SearchState) -> str:
    fired = [outcome for outcome in state.swept if outcome.fired]
    has_failed = any(outcome.failure is not None for outcome in state.swept)
    survived = sum(outcome.failure is None for outcome in fired)
    verdict = "failed" if has_failed or not fired else "ok"
    text = f"{verdict}: the program survives {survived:,} of {wording.count(len(fired), 'point')}"
    if unfired := len(state.swept) - len(fired):
        text += f"; at {unfired:,} more the fault never fired"
    if untried := len(state.points) - len(state.swept):
        text += f"; {untried:,} of {len(state.points):,} were not tried{_why_cut_short(state)}"
    return text


def _sweep_table(outcomes: Sequence[SweepOutcome]) -> str:
    """Points with the same line and result share a row."""
    has_attempts = any(outcome.point.attempt for outcome in outcomes)
    rows = [["fault", "on", "when", "where", "result"]]
    for alike in partition(outcomes, _row_key):
        point, result = alike[0].point, _row_key(alike[0])[-1]
        for ranks, phases, calls in _fold(outcome.point for outcome in alike):
            when = "at the start"
            if point.operation != START:
                when = f"{'/'.join(phases)} {point.operation} {in_ranges(calls)}"
            if has_attempts:
                when += f" of attempt {point.attempt}"
            rows.append([point.kind, wording.ranks(ranks), when, _location(point), result])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row_key(outcome: SweepOutcome) -> tuple[str, int, str, str, str]:
    point, passed = outcome.point, "survived" if outcome.fired else "never fired"
    result = f"FAILED: {textwrap.shorten(outcome.failure, _WIDTH)}" if outcome.failure else passed
    return point.kind, point.attempt, point.operation, _location(point), result


def _location(point: FaultPoint) -> str:
    """Includes the calling line, since one helper function may be called from many places."""
    frames = point.site.frames[:2]
    return " from ".join(f"{os.path.basename(frame.file)}:{frame.line}" for frame in frames)


def _fold(
    points: Iterator[FaultPoint],
) -> Iterator[tuple[list[int], tuple[str, ...], tuple[int, ...]]]:
    """Merges points into products of ranks, phases and call numbers."""
    calls: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for point in points:
        calls[point.rank, point.phase.value].append(point.nth)
    phases: defaultdict[tuple[int, tuple[int, ...]], list[str]] = defaultdict(list)
    for (rank, phase), numbers in calls.items():
        phases[rank, tuple(numbers)].append(phase)
    ranks: defaultdict[tuple[tuple[str, ...], tuple[int, ...]], list[int]] = defaultdict(list)
    for (rank, nths), names in phases.items():
        ranks[tuple(names), nths].append(rank)
    return ((members, *key) for key, members in ranks.items())
