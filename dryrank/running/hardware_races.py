"""The races by which two hardware runs can differ from each other, and so from an emulated one.

Each is a function that says whether it explains a difference.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from dryrank.report.schema import DifferenceRecord
from dryrank.result import Result, trace_of
from emulator.backends.ucc.errors import TRUNCATED
from emulator.diagnosis.findings import partition
from emulator.model.faults.fault import DEADLY, FaultKind
from emulator.model.job import Job
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.calls import Call
from emulator.model.trace.matching import differences, operation_key
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status
from emulator.model.units import MILLISECOND
from hwmode.record.errors import ErrorCause, cause_of

_OVERLAP_CODES = {"input-written", "output-touched", "missing-wait"}
_STOPPING_FAULTS = (*DEADLY, FaultKind.STALL, FaultKind.RAISE)
_OUTAGES = FaultKind.PARTITION, FaultKind.FLAP, FaultKind.CUT
_A_MOMENT = 100 * MILLISECOND  # of real time, by which the ranks of a busy machine drift apart


@dataclass
class RunPair:
    """The same attempt, emulated and on hardware."""

    job: Job
    emulated: Result
    real: Result
    earlier: tuple[RunPair, ...] = ()  # the attempts that led up to this

    @property
    def traces(self) -> tuple[Trace, Trace]:
        return trace_of(self.emulated), trace_of(self.real)

    @property
    def ranks(self) -> range:
        """Those that both runs had. An elastic job may have gone on with fewer."""
        return range(min(trace.world for trace in self.traces))

    @property
    def time_scale(self) -> float:
        return self.traces[1].time_scale

    @functools.cached_property
    def _calls(self) -> defaultdict[int, tuple[list[Call], list[Call]]]:
        by_rank: defaultdict[int, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
        for side, trace in enumerate(self.traces):
            for call in trace.calls:
                if call.posted <= trace.duration:
                    by_rank[call.rank][side].append(call)
        return by_rank

    def sequences(self, rank: int) -> list[tuple[list[Call], list[Call]]]:
        """Returns the rank's calls of both runs, in sequences whose order is fixed.

        Threads interleave by chance, so they leave only the order in which calls are matched.
        """
        both = self._calls[rank]
        if all(call.site.thread is None for calls in both for call in calls):
            return [both]
        found: defaultdict[str, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
        for side, calls in enumerate(both):
            for call in calls:
                found[_channel(call)][side].append(call)
        return [found[channel] for channel in sorted(found)]

    def calls(self, rank: int) -> tuple[list[Call], list[Call]]:
        ours, theirs = zip(*self.sequences(rank), strict=True)
        return list(itertools.chain(*ours)), list(itertools.chain(*theirs))

    def counterparts(self, rank: int) -> list[tuple[Call, Call]]:
        """Returns the calls that the rank made in both runs."""
        return [pair for both in self.sequences(rank) for pair in zip(*both, strict=False)]

    def both_found(self, codes: set[str]) -> bool:
        results = self.emulated, self.real
        return all(any(f.code in codes for f in result.findings) for result in results)

    def causes(self, rank: int) -> set[ErrorCause | None]:
        errors = (result.ranks[rank].error for result in (self.emulated, self.real))
        return {cause_of(error.message if error else None) for error in errors}

    def extra_calls(self, rank: int) -> int | None:
        """Returns how many more calls the rank made in one run, or None if the calls differ."""
        are_alike = all(
            a.signature.pickled or a.signature == b.signature for a, b in self.counterparts(rank)
        )
        extra = sum(abs(len(one) - len(other)) for one, other in self.sequences(rank))
        return extra if are_alike else None


def _channel(call: Call) -> str:
    """Names the calls that are matched in order: a group's collectives, or messages one way."""
    signature = call.signature
    way = (
        (signature.kind, signature.peer, signature.tag) if signature.kind in POINT_TO_POINT else ()
    )
    return f"{call.group.name} {way}"


def _closed_or_reset(pair: RunPair, diff: DifferenceRecord) -> bool:
    """How a lost connection is reported depends on what was unread or unsent at that moment."""
    return (
        diff.aspect == "error"
        and _is_same_type(diff)
        and pair.causes(diff.rank or 0) == {ErrorCause.LOST_PEER}
    )


def _timeout_or_closed(pair: RunPair, diff: DifferenceRecord) -> bool:
    """The first rank to time out closes its connections, which may beat another's own timeout."""
    causes = pair.causes(diff.rank or 0)
    return (
        diff.aspect == "error" and _is_same_type(diff) and None not in causes and len(causes) == 2
    )


def _send_or_receive(pair: RunPair, diff: DifferenceRecord) -> bool:
    """A rank that another rank's fault stops may have posted its receive, or not yet."""
    was_stopped = any(
        each.fault.kind in _STOPPING_FAULTS and set(each.victims) != {each.rank}
        for each in pair.traces[0].injections
    )
    return was_stopped and _differs_in_direction(pair, diff)


def _differs_in_direction(pair: RunPair, diff: DifferenceRecord) -> bool:
    texts = {re.sub("send|recv", "", text) for text in (diff.emulated, diff.hardware)}
    is_timeout = diff.aspect == "error" and pair.causes(diff.rank or 0) == {ErrorCause.TIMEOUT}
    return is_timeout and len(texts) == 1


def _is_same_type(diff: DifferenceRecord) -> bool:
    return diff.emulated.partition(":")[0] == diff.hardware.partition(":")[0]


def _teardown(pair: RunPair, diff: DifferenceRecord) -> bool:
    """The launcher may kill a rank just before or just after the rank ends by itself."""
    if diff.rank is None or pair.extra_calls(diff.rank) is None:
        return False
    if all(trace.ends[diff.rank].status is not Status.KILLED for trace in pair.traces):
        return False
    shorter, longer = sorted(
        result.ranks[diff.rank].stdout for result in (pair.emulated, pair.real)
    )
    return diff.aspect != "stdout" or longer.startswith(shorter)


def _partial_completion(pair: RunPair, diff: DifferenceRecord) -> bool:
    """When a fault stops a rank in an operation, or just after, some peers still finish it."""
    stops = [each for each in pair.traces[0].injections if each.fault.kind in _STOPPING_FAULTS]
    if not stops or (diff.rank is not None and diff.rank in {each.rank for each in stops}):
        return False
    results_differ = any(
        _succeeded(one) != _succeeded(other)
        for rank in pair.ranks
        for one, other in pair.counterparts(rank)
    )
    if diff.rank is None:
        return results_differ and "ok" in (pair.emulated.outcome, pair.real.outcome)
    if _has_own_error(pair, diff.rank):
        return False
    is_hit_too = any(diff.rank in injection.victims for injection in stops)
    is_a_call_apart = diff.aspect == "operations" and pair.extra_calls(diff.rank) == 1
    return is_a_call_apart if is_hit_too else results_differ


def _packets_in_flight(pair: RunPair, diff: DifferenceRecord) -> bool:
    """A link that goes down just as ranks make their calls lets some packets through, or none."""
    is_a_call_apart = _went_down_amid_calls(pair) and _most_extra_successes(pair) <= 1
    if not (is_a_call_apart or _timer_overtook_a_call(pair)):
        return False
    if _differs_in_direction(pair, diff):
        return True
    counterparts = (both for rank in pair.ranks for both in pair.counterparts(rank))
    if all(_succeeded(one) == _succeeded(other) for one, other in counterparts):
        return False
    if diff.rank is None:
        has_passed = "ok" in (pair.emulated.outcome, pair.real.outcome)
        return has_passed or pair.both_found({"link-down", "slow-link"})
    return not _has_own_error(pair, diff.rank)


def _went_down_amid_calls(pair: RunPair) -> bool:
    """The calls that the triggering rank makes after its fault are known to come too late."""
    emulated, real = pair.traces
    # A delay that outlasts the timeout is as good as an outage.
    outages = (*_OUTAGES, FaultKind.DELAY) if any(c.error for c in emulated.calls) else _OUTAGES
    return any(
        abs(call.posted - each.time) * real.time_scale < _A_MOMENT
        for each in real.injections
        if each.fault.kind in outages and each.time > real.start
        for call in real.calls
        if call.rank != each.rank or call.posted < each.time
    )


def _most_extra_successes(pair: RunPair) -> int:
    """Returns by how many successful calls of one kind a rank got further in one run."""
    ours, theirs = (
        Counter((call.rank, _channel(call)) for call in trace.calls if _succeeded(call))
        for trace in pair.traces
    )
    return max(((ours - theirs) + (theirs - ours)).values(), default=0)


def _timer_overtook_a_call(pair: RunPair) -> bool:
    """A real rank may be late for a call that the emulated one made before the fault's time."""
    return any(
        one.posted < each.time < other.posted
        for each in pair.traces[1].injections
        if each.fault.kind in _OUTAGES and each.fault.has_timer
        for rank in pair.ranks
        for one, other in pair.counterparts(rank)
    )


def _has_own_error(pair: RunPair, rank: int) -> bool:
    """An error of the program's own is no race."""
    errors = (result.ranks[rank].error for result in (pair.emulated, pair.real))
    return any(each and each.type != "SIGKILL" and not cause_of(each.message) for each in errors)


def _succeeded(call: Call) -> bool:
    return call.ended is not None and call.error is None


def _fault_timing(pair: RunPair, diff: DifferenceRecord) -> bool:
    """Real operations take their own time, so a fault set for a time hits another one."""
    if diff.rank is None or not any(fault.trigger.at for fault in pair.job.faults):
        return False
    ours, theirs = ([each.trigger_text for each in trace.injections] for trace in pair.traces)
    if sorted(ours) != sorted(theirs):
        return diff.aspect in ("operations", "stdout", "values")
    return bool(pair.extra_calls(diff.rank)) and diff.aspect in ("operations", "stdout", "error")


def _shared_group_name(pair: RunPair, diff: DifferenceRecord) -> bool:
    """Groups that torch gave one name overwrite each other's keys, in any order."""
    return diff.rank is not None and pair.both_found({"group-mismatch"})


def _any_source(pair: RunPair, diff: DifferenceRecord) -> bool:
    """A receive from any source takes whichever message comes first."""

    def sources(calls: list[Call]) -> list[int | None]:
        wildcards = (
            c for c in calls if c.signature.kind is OpKind.RECV and c.signature.peer is None
        )
        return [call.peer for call in wildcards if call.partner]

    by_rank = (map(sources, pair.calls(rank)) for rank in pair.ranks)
    took_others = any(
        a != b for ours, theirs in by_rank for a, b in zip(ours, theirs, strict=False)
    )
    return took_others and diff.aspect in ("operations", "values", "stdout")


def _first_to_abort(pair: RunPair, diff: DifferenceRecord) -> bool:
    """Where sizes differ, several ranks may be sent too much, and the first to die saves others."""
    errors = [[rank.error for rank in result.ranks] for result in (pair.emulated, pair.real)]
    both_aborted = all(any(e and e.type == "SIGABRT" for e in side) for side in errors)
    if diff.rank is None or not both_aborted:
        return False
    if diff.aspect == "operations":
        return pair.extra_calls(diff.rank) == 1
    own = [side[diff.rank] for side in errors]
    return diff.aspect == "error" and all(
        e and (e.type == "SIGABRT" or cause_of(e.message)) for e in own
    )


def _truncation(pair: RunPair, diff: DifferenceRecord) -> bool:
    """A UCC rank that is sent too much raises, gives up silently or goes on with garbage."""
    results = pair.emulated, pair.real
    both_logged = all(any(TRUNCATED in rank.stderr for rank in each.ranks) for each in results)
    if not both_logged or diff.rank is None or _has_own_error(pair, diff.rank):
        return False
    return diff.rank in _reached_by_a_mismatch(pair.traces[0])


def _reached_by_a_mismatch(trace: Trace) -> set[int]:
    """Returns the ranks in calls that disagree, and those that communicate with them later."""
    by_operation = partition(trace.calls, operation_key)
    reached: set[int] = set()
    for calls in sorted(by_operation, key=lambda calls: calls[-1].posted):
        ranks = {call.rank for call in calls}
        is_a_message = calls[0].signature.kind in POINT_TO_POINT
        sizes = {call.signature.nbytes for call in calls}
        if ranks & reached or (len(sizes) > 1 if is_a_message else differences(calls)):
            reached |= ranks
    return reached


def _overlap(pair: RunPair, diff: DifferenceRecord) -> bool:
    """A tensor that is used without a wait holds whatever has arrived by then."""
    return pair.both_found(_OVERLAP_CODES) and diff.aspect in ("outcome", "values", "stdout")


def _restart_point(pair: RunPair, diff: DifferenceRecord) -> bool:
    """A rank that got further before a restart may have left a later checkpoint."""
    got_further = any(each.extra_calls(rank) for each in pair.earlier for rank in each.ranks)
    return got_further and diff.aspect in ("operations", "stdout")


def _stale_key(pair: RunPair, diff: DifferenceRecord) -> bool:
    """Whether a rank reads an old address, and what comes of it, is chance."""
    results = (result for each in (*pair.earlier, pair) for result in (each.emulated, each.real))
    return any(found.code == "stale-key" for result in results for found in result.findings)


RACES: dict[str, Callable[[RunPair, DifferenceRecord], bool]] = {
    "closed-or-reset": _closed_or_reset,
    "timeout-or-closed": _timeout_or_closed,
    "send-or-receive": _send_or_receive,
    "teardown": _teardown,
    "partial-completion": _partial_completion,
    "fault-timing": _fault_timing,
    "packets-in-flight": _packets_in_flight,
    "any-source": _any_source,
    "first-to-abort": _first_to_abort,
    "truncation": _truncation,
    "shared-group-name": _shared_group_name,
    "overlap": _overlap,
    "restart-point": _restart_point,
    "stale-key": _stale_key,
}


def explaining_race(pair: RunPair, difference: DifferenceRecord) -> str | None:
    return next((name for name, explains in RACES.items() if explains(pair, difference)), None)
