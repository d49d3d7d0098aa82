"""Findings about a rank's own GPU: races between its streams, and kernels that take too long."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.rank_events import MemoryAccess, StreamName, StreamRace


def find_stream_races(history: History) -> Iterator[Finding]:
    """One missing wait makes many races. Those of two streams that share a line count as one."""
    reports = [each for each in history.events(StreamRace) if each[1] <= history.trace.duration]
    shown: set[Hashable] = set()
    for same in partition(reports, lambda report: _keys_of(report[2])):
        firsts = {rank: race for rank, _, race in reversed(same)}
        _, time, race = same[0]
        if shown.isdisjoint(keys := _keys_of(race)):
            yield Finding(
                "stream-race",
                wording.with_subject(firsts, _sentence(race)),
                fold((rank, *step) for rank in sorted(firsts) for step in _steps(firsts[rank])),
                _advice(race),
                tuple(sorted(firsts)),
                time,
            )
        shown |= keys


def _keys_of(race: StreamRace) -> frozenset[Hashable]:
    accesses = race.first, race.second
    streams = frozenset(access.stream and access.stream.text for access in accesses)
    return frozenset((streams, access.site.frames[:1]) for access in accesses)


def _name(stream: StreamName | None) -> str:
    return "the host" if stream is None else stream.text


def _verb(access: MemoryAccess) -> str:
    return "write" if access.is_write else "read"


def _where(access: MemoryAccess) -> str:
    if access.has_work:
        return "asynchronously"
    return f"on {_name(access.stream)}"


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
    for stream in dict.fromkeys((first.stream, second.stream, race.freed_to)):
        if stream is not None and stream.made_at.frames:
            yield f"made {stream.text} at", stream.made_at


def _advice(race: StreamRace) -> str:
    earlier, later = _name(race.first.stream), _name(race.second.stream)
    if race.freed_to is not None:
        return (
            f"Freed memory goes straight back to {race.freed_to.text}, which allocated it. Give "
            f"the tensor's record_stream() {earlier}, or make {race.freed_to.text} wait for that "
            "one before the tensor is freed."
        )
    if race.first.has_work:
        which = f"with {later} current" if race.second.stream else "and then synchronize()"
        return f"Call wait() on the Work of {race.first.name} first, {which}."
    if race.second.stream is None:
        return f"First call synchronize() on {earlier}, or on an event recorded after the copy."
    return (
        f"Between the two, make {later} wait for {earlier}: with wait_stream(), or with "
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
