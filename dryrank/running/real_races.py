"""The ways in which two real runs can differ from each other, and so from an emulated one."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dryrank.result import Result, trace_of
from emulator.model.faults.fault import DEADLY, FaultKind
from emulator.model.job import Job
from emulator.model.operations import Kind
from emulator.model.trace.records import Call, Status, Trace
from hwmode.record.errors import ErrorCause, cause_of

_OVERLAP_CODES = {"input-written", "output-touched", "missing-wait"}
_STRIKES = (*DEADLY, FaultKind.STALL, FaultKind.RAISE)


class Difference(NamedTuple):
    rank: int | None  # None for the run as a whole
    aspect: str
    emulated: str
    hardware: str


@dataclass
class Pair:
    job: Job
    emulated: Result
    real: Result
    earlier: tuple[Pair, ...] = ()  # the attempts that led up to this

    @property
    def traces(self) -> tuple[Trace, Trace]:
        return trace_of(self.emulated), trace_of(self.real)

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

    def calls(self, rank: int) -> tuple[list[Call], list[Call]]:
        return self._calls[rank]

    def both_found(self, codes: set[str]) -> bool:
        results = self.emulated, self.real
        return all(any(it.code in codes for it in result.findings) for result in results)

    def causes(self, rank: int) -> set[ErrorCause | None]:
        errors = (result.ranks[rank].error for result in (self.emulated, self.real))
        return {cause_of(error.message if error else None) for error in errors}

    def extra_calls(self, rank: int) -> int | None:
        """How many more the rank made in one run. None if they differ in any other way."""
        one, other = self.calls(rank)
        are_alike = all(
            a.signature.pickled or a.signature == b.signature
            for a, b in zip(one, other, strict=False)
        )
        return abs(len(one) - len(other)) if are_alike else None


def _closed_or_reset(pair: Pair, it: Difference) -> bool:
    """How a lost connection is reported depends on what was unread or unsent at that moment."""
    return (
        it.aspect == "error"
        and _is_same_type(it)
        and pair.causes(it.rank or 0) == {ErrorCause.LOST_PEER}
    )


def _timeout_or_closed(pair: Pair, it: Difference) -> bool:
    """The first rank to time out closes its connections, which may beat another's own timeout."""
    causes = pair.causes(it.rank or 0)
    return it.aspect == "error" and _is_same_type(it) and None not in causes and len(causes) == 2


def _send_or_receive(pair: Pair, it: Difference) -> bool:
    """A rank that is lost at a moment not of its own may have posted its receive, or not yet."""
    was_struck = any(
        each.fault.kind in _STRIKES and set(each.victims) != {each.rank}
        for each in pair.traces[0].injections
    )
    texts = {re.sub("send|recv", "", text) for text in (it.emulated, it.hardware)}
    is_timeout = it.aspect == "error" and pair.causes(it.rank or 0) == {ErrorCause.TIMEOUT}
    return was_struck and is_timeout and len(texts) == 1


def _is_same_type(it: Difference) -> bool:
    return it.emulated.partition(":")[0] == it.hardware.partition(":")[0]


def _teardown(pair: Pair, it: Difference) -> bool:
    """The launcher ends a rank sooner or later than that fails or finishes by itself."""
    if it.rank is None or pair.extra_calls(it.rank) is None:
        return False
    if all(trace.ends[it.rank].status is not Status.KILLED for trace in pair.traces):
        return False
    shorter, longer = sorted(result.ranks[it.rank].stdout for result in (pair.emulated, pair.real))
    return it.aspect != "stdout" or longer.startswith(shorter)


def _partial_completion(pair: Pair, it: Difference) -> bool:
    """When a rank is struck down in an operation, or just after, some peers still finish it."""
    struck = [each for each in pair.traces[0].injections if each.fault.kind in _STRIKES]
    if not struck or any(it.rank == injection.rank is not None for injection in struck):
        return False
    fared_otherwise = any(
        _succeeded(one) != _succeeded(other)
        for rank in range(pair.job.world)
        for one, other in zip(*pair.calls(rank), strict=False)
    )
    if it.rank is None:
        return fared_otherwise and "ok" in (pair.emulated.outcome, pair.real.outcome)
    errors = (result.ranks[it.rank].error for result in (pair.emulated, pair.real))
    if any(error and error.type != "SIGKILL" and not cause_of(error.message) for error in errors):
        return False  # one of its own is no race
    is_hit_too = any(it.rank in injection.victims for injection in struck)
    is_a_call_apart = it.aspect == "operations" and pair.extra_calls(it.rank) == 1
    return is_a_call_apart if is_hit_too else fared_otherwise


def _succeeded(call: Call) -> bool:
    return call.ended is not None and call.error is None


def _fault_timing(pair: Pair, it: Difference) -> bool:
    """Real operations take their own time, so a fault set for a time hits another one."""
    if it.rank is None or not any(fault.trigger.at for fault in pair.job.faults):
        return False
    ours, theirs = ([each.occasion for each in trace.injections] for trace in pair.traces)
    if sorted(ours) != sorted(theirs):
        return it.aspect in ("operations", "stdout", "values")
    return bool(pair.extra_calls(it.rank)) and it.aspect in ("operations", "stdout", "error")


def _shared_group_name(pair: Pair, it: Difference) -> bool:
    """Groups that torch gave one name overwrite each other's keys, in any order."""
    return it.rank is not None and pair.both_found({"group-mismatch"})


def _any_source(pair: Pair, it: Difference) -> bool:
    """A receive from any source takes whichever message comes first."""

    def sources(calls: list[Call]) -> list[int | None]:
        wildcards = (c for c in calls if c.signature.kind is Kind.RECV and c.signature.peer is None)
        return [call.peer for call in wildcards if call.partner]

    by_rank = (map(sources, pair.calls(rank)) for rank in range(pair.job.world))
    took_others = any(
        a != b for ours, theirs in by_rank for a, b in zip(ours, theirs, strict=False)
    )
    return took_others and it.aspect in ("operations", "values", "stdout")


def _first_to_abort(pair: Pair, it: Difference) -> bool:
    """Where sizes differ, several ranks may be sent too much, and the first to die saves others."""
    errors = [[rank.error for rank in result.ranks] for result in (pair.emulated, pair.real)]
    if it.rank is None or not all(any(e and e.type == "SIGABRT" for e in side) for side in errors):
        return False
    if it.aspect == "operations":
        return pair.extra_calls(it.rank) == 1
    own = [side[it.rank] for side in errors]
    return it.aspect == "error" and all(
        e and (e.type == "SIGABRT" or cause_of(e.message)) for e in own
    )


def _overlap(pair: Pair, it: Difference) -> bool:
    """A tensor that is used without a wait holds whatever has arrived by then."""
    return pair.both_found(_OVERLAP_CODES) and it.aspect in ("outcome", "values", "stdout")


def _restart_point(pair: Pair, it: Difference) -> bool:
    """A rank that got further before a restart may have left a later checkpoint."""
    ranks = range(pair.job.world)
    got_further = any(each.extra_calls(rank) for each in pair.earlier for rank in ranks)
    return got_further and it.aspect in ("operations", "stdout")


def _stale_key(pair: Pair, it: Difference) -> bool:
    """Whether a rank reads an old address, and what comes of it, is chance."""
    results = (result for each in (*pair.earlier, pair) for result in (each.emulated, each.real))
    return any(found.code == "stale-key" for result in results for found in result.findings)


RACES: dict[str, Callable[[Pair, Difference], bool]] = {
    "closed-or-reset": _closed_or_reset,
    "timeout-or-closed": _timeout_or_closed,
    "send-or-receive": _send_or_receive,
    "teardown": _teardown,
    "partial-completion": _partial_completion,
    "fault-timing": _fault_timing,
    "any-source": _any_source,
    "first-to-abort": _first_to_abort,
    "shared-group-name": _shared_group_name,
    "overlap": _overlap,
    "restart-point": _restart_point,
    "stale-key": _stale_key,
}


def excuse(pair: Pair, difference: Difference) -> str | None:
    return next((name for name, accounts in RACES.items() if accounts(pair, difference)), None)
