"""Findings about a rank's own GPU: races between its streams, and kernels that take too long."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.rank_events import MemoryAccess, StreamRace


def find_stream_races(history: History) -> Iterator[Finding]:
    """Gives one finding for each pair of lines, whichever of the two came first."""
    reports = [each for each in history.events(StreamRace) if each[1] <= history.trace.duration]
    for same in partition(reports, lambda report: _lines_of(report[2])):
        firsts = {rank: race for rank, _, race in reversed(same)}
        _, time, race = same[0]
        yield Finding(
            "stream-race",
            wording.with_subject(firsts, _sentence(race)),
            fold((rank, *step) for rank in sorted(firsts) for step in _steps(firsts[rank])),
            _advice(race),
            tuple(sorted(firsts)),
            time,
        )


def _lines_of(race: StreamRace) -> Hashable:
    return frozenset((race.first.site.frames[:1], race.second.site.frames[:1]))


def _verb(access: MemoryAccess) -> str:
    return "write" if access.is_write else "read"


def _where(access: MemoryAccess) -> str:
    if access.has_work:
        return "asynchronously"
    return f"on {access.stream or 'the host'}"


def _sentence(race: StreamRace) -> str:
    first, second = race.first, race.second
    still = f"may still be {'writing' if first.is_write else 'reading'} it"
    if race.freed_to is not None:
        return f"reuse[s] the memory of a freed tensor while {first.name} {still}"
    return f"{_verb(second)}[s] a tensor {_where(second)} while {first.name} {still}"


def _steps(race: StreamRace) -> Iterator[tuple[str, CallSite]]:
    first, second = race.first, race.second
    what = "it" if race.freed_to is None else "a new tensor in the same memory"
    for access, subject in ((first, "the tensor"), (second, what)):
        text = f"{_verb(access)}[s] {subject} in {access.name}, {_where(access)}"
        yield text + wording.called_by(access.site), access.site


def _advice(race: StreamRace) -> str:
    first, second = race.first, race.second
    if race.freed_to is not None:
        return (
            f"Freed memory goes straight back to {race.freed_to}, which allocated it. Call "
            f"record_stream() on the tensor with {first.stream}, or make {race.freed_to} wait for "
            "that one before the tensor is freed."
        )
    if first.has_work:
        which = f", with {second.stream} current" if second.stream else ", and then synchronize"
        return f"Call wait() on the Work of {first.name} first{which}."
    if second.stream is None:
        return (
            f"Call synchronize() on {first.stream}, or on an event recorded after the copy, first."
        )
    return (
        f"Make {second.stream} wait for {first.stream} between the two, with wait_stream() or with "
        "wait_event() on an event recorded after the first."
    )


def explain_by_kernels(graph: WaitGraph) -> Finding | None:
    """The host had made its call in time, but the call was queued behind the rank's own kernels."""
    waits = graph.involved_waits
    busy = {
        wait.rank: wait.subject
        for wait in waits
        if isinstance(wait.subject, Call) and wait.subject.computes_until > graph.time
    }
    if not busy or not set(graph.sinks()) <= busy.keys():
        return None
    first = min(graph.failed.values(), key=lambda wait: wait.since)
    since = first.subject.posted if isinstance(first.subject, Call) else first.since
    needed = max(call.computes_until for call in busy.values()) - since
    message = wording.with_subject(busy, "[was|were] still computing on the GPU when ") + (
        f"{wording.place(next(iter(busy.values())))} timed out; it would have had to wait "
        f"{wording.duration(needed)}"
    )
    rows = wording.calls(busy.values(), "[has|have] queued, behind that work,")
    rows += wording.rows(wait for wait in waits if wait.rank not in busy)
    advice = (
        "A timeout runs from the call, not from when the GPU gets to it. Do the slow work on every "
        "rank, or wait for it in a group with a longer timeout."
    )
    return Finding("slow-rank", message, rows, advice, tuple(sorted(busy)), graph.time)
