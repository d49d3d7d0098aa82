"""What an exploration has to say."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dryrank.exploration.runs import hash_seeds, schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.schedules.fault_points import FaultPoint
from dryrank.exploration.schedules.shrinking import Case
from dryrank.exploration.schedules.strategies import PCT_DEPTHS, pct_bound
from dryrank.exploration.search.driver import Search, Swept
from dryrank.report import text as report
from dryrank.result import Finding
from emulator.diagnosis import wording
from emulator.diagnosis.findings import partition
from emulator.model.faults.fault import START

_WIDTH = 100


def is_complete(search: Search) -> bool:
    if search.effort.sweep:
        return 0 < len(search.swept) == len(search.points)
    tree = search.tree
    is_spent = tree is not None and not (tree.waiting or tree.is_too_large or tree.gap)
    return is_spent and search.is_deterministic


def render(search: Search) -> str:
    assert search.plain is not None
    if found := search.found:
        head = [str(found.result), *how_it_was_found(search, found)]
    else:
        notes = (f"note: {notice}" for notice in search.plain.result.notices)
        head = [*map(str, findings_of_all_runs(search)), *notes]
    parts = [
        *head,
        sweep_table(search.swept),
        *(f"note: {it}" for it in search.notices if not (found and it in found.result.notices)),
        _sweep_totals(search) if search.swept else "" if found else _nothing_found(search),
    ]
    return report.printable("\n\n".join(filter(None, parts)))


def findings_of_all_runs(search: Search) -> list[Finding]:
    """The plain run's, and the warnings that only other schedules gave."""
    plain = search.plain.result.findings if search.plain else []
    known = {finding.code for finding in plain}
    return [*plain, *(finding for code, finding in search.warnings.items() if code not in known)]


def how_it_was_found(search: Search, found: FailingRun) -> Iterator[str]:
    if found.race is None:
        yield schedule_diff.schedule(found.run)
    if not found.repeats:
        yield "It did not fail in another run of the same schedule, so it may not replay."
    elif found.is_plain:
        yield "The plain schedule fails, so there was nothing to explore."
    elif not search.swept:
        was, now = _size(found.original or found.run.case), _size(found.run.case)
        how = f"with {now}" if was == now else f"with {was}, and shrunk to {now}"
        yield f"Found in run {found.number:,}, {how}." + " It may shrink further." * (
            not found.is_minimal
        )


def _size(case: Case) -> str:
    sizes = (
        (len(case.faults), "fault"),
        (len(case.schedule), "departure"),
        (len(set(case.hash_seeds)), "string-hash seed"),
    )
    return " and ".join(wording.count(*size) for size in sizes if size[0])


def _cut_short(search: Search) -> str:
    if search.was_interrupted:
        return ", before the interruption"
    return ", in the time allowed" * search.is_out_of_time


def _nothing_found(search: Search) -> str:
    tally = ", ".join(f"{count:,} {name}" for name, count in search.tally.items())
    head = f"ok: nothing went wrong in {wording.count(search.runs, 'run')}{_cut_short(search)}"
    indent = "  "
    return "\n".join(
        [f"{head} ({tally})"]
        + [
            textwrap.fill(line, _WIDTH, initial_indent=indent, subsequent_indent=indent)
            for line in _coverage(search)
        ]
    )


def _coverage(search: Search) -> Iterator[str]:
    tree, lag = search.tree, wording.duration(search.subject.lag)
    if search.points:
        idle = f" In {wording.count(search.idle, 'run')} one never fired." * bool(search.idle)
        yield f"Faults were drawn from {wording.count(len(search.points), 'point')}.{idle}"
    elif is_complete(search):
        yield (
            "The search was complete: it covered every order of store calls, group set-ups and "
            "messages to wildcard receives that could matter, and every send buffer, with no rank "
            f"more than {lag} behind. That leaves out the times at which operations end, and what "
            "ranks share in other ways, such as files."
        )
    elif tree is not None:
        why = "there are too many" if tree.is_too_large else tree.gap
        yield f"Not every schedule was covered, as {why or 'the program is not deterministic'}."
    if search.hash_seeds:
        yield f"The ranks' string-hash seeds were varied among {len(search.hash_seeds)}."
    elif hash_seeds.can_vary(search.subject.trial.job):
        yield "The ranks' string-hash seeds were not varied."
    if search.tally["PCT"] and not search.points:
        world = search.subject.trial.job.world
        chances = ", ".join(
            f"1 in {pct_bound(world, search.turns, depth):,} at depth {depth}"
            for depth in sorted(PCT_DEPTHS)
        )
        yield (
            f"With {wording.count(world, 'rank')} and {search.turns:,} turns, a PCT run finds a "
            f"given ordering bug of its depth with a chance of at least {chances}."
        )


def _sweep_totals(search: Search) -> str:
    fired = [it for it in search.swept if it.has_fired]
    failed = sum(it.failure is not None for it in search.swept)
    survived = sum(it.failure is None for it in fired)
    verdict = "failed" if failed or not fired else "ok"
    text = f"{verdict}: the program survives {survived:,} of {wording.count(len(fired), 'point')}"
    if idle := len(search.swept) - len(fired):
        text += f"; at {idle:,} more the fault never fired"
    if left := len(search.points) - len(search.swept):
        text += f"; {left:,} of {len(search.points):,} were not tried{_cut_short(search)}"
    return text


def sweep_table(swept: Sequence[Swept]) -> str:
    """Points that went alike share a row."""
    if not swept:
        return ""
    has_attempts = any(it.point.attempt for it in swept)
    rows = [["fault", "on", "when", "where", "result"]]
    for alike in partition(swept, _line_and_result):
        point, result = alike[0].point, _line_and_result(alike[0])[-1]
        for ranks, phases, calls in _folded(alike):
            when = (
                "at the start"
                if point.operation == START
                else (f"{'/'.join(phases)} {point.operation} {wording.numbers(calls)}")
            )
            when += f" of attempt {point.attempt}" * has_attempts
            rows.append([point.kind, wording.ranks(ranks), when, _place(point), result])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _line_and_result(swept: Swept) -> tuple[str, int, str, str, str]:
    point, passed = swept.point, "survived" if swept.has_fired else "never fired"
    result = f"FAILED: {textwrap.shorten(swept.failure, _WIDTH)}" if swept.failure else passed
    return point.kind, point.attempt, point.operation, _place(point), result


def _place(point: FaultPoint) -> str:
    """With the line that called it, since one helper may serve in many places."""
    return " from ".join(f"{os.path.basename(it.file)}:{it.line}" for it in point.site.frames[:2])


def _folded(alike: list[Swept]) -> Iterator[tuple[list[int], tuple[str, ...], tuple[int, ...]]]:
    calls: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for point in (it.point for it in alike):
        calls[point.rank, point.phase.value].append(point.nth)
    phases: defaultdict[tuple[int, tuple[int, ...]], list[str]] = defaultdict(list)
    for (rank, phase), numbers in calls.items():
        phases[rank, tuple(numbers)].append(phase)
    ranks: defaultdict[tuple[tuple[str, ...], tuple[int, ...]], list[int]] = defaultdict(list)
    for (rank, nths), names in phases.items():
        ranks[tuple(names), nths].append(rank)
    return ((members, *key) for key, members in ranks.items())
