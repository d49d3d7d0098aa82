"""What pytest is to make of a run: whose exception it shows, if anyone's, and what beside it."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin.rank import remote_exception
from dryrank.pytest_plugin.rank.rank_events import Raised
from dryrank.report import text as report
from dryrank.report.sentences import render_injections
from dryrank.result import Result, trace_of, traces_of
from dryrank.running.expectations import expected_of_ranks
from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import summary
from emulator.diagnosis.findings import REMOVALS, fold
from emulator.diagnosis.history import History
from emulator.kernel.choices import Choices
from emulator.model.faults.fault import FaultKind
from emulator.model.source import Error, Site
from emulator.model.trace.records import CallerMessage, Status
from emulator.runtime.call_sites import describe

_LEAVING = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_ASSERTIONS = (AssertionError, pytest.fail.Exception)
_NO_GROUP = "Default process group has not been initialized"


class Mishap(NamedTuple):
    """An exception that got out of a test's body, or out of one of its fixtures."""

    rank: int
    time: int
    error: BaseException
    described: Error


@dataclass(frozen=True)
class Verdict:
    """With neither an error nor a diagnosis, the test has passed."""

    trial: Trial
    result: Result
    error: BaseException | None = None  # a rank's own, for pytest to show; or its skip
    diagnosis: str = ""  # beside that error, or in place of one
    mishaps: list[Mishap] = field(default_factory=list)  # the one to look into comes first
    options: tuple[str, ...] = ()  # that pytest needs beside the seed, to come to this run again
    schedule: Callable[[], Choices | None] = lambda: None  # makes its choices, if the seed does not

    @property
    def has_failed(self) -> bool:
        return bool(self.diagnosis)

    @property
    def has_passed(self) -> bool:
        return self.error is None and not self.diagnosis


def judge(trial: Trial, result: Result) -> Verdict:
    for earlier in map(History, traces_of(result)[:-1]):  # a restart excuses all but an assertion
        own = [it for it in _mishaps(earlier) if _is_own(earlier, it, [])]
        failed = [
            it for it in own if isinstance(it.error, _ASSERTIONS) and not _is_named(trial, it)
        ]
        if failed := [it for it in failed if not isinstance(it.error, _LEAVING)]:
            beside = _beside(trial, result, earlier, failed[0], own)
            return Verdict(trial, result, failed[0].error, beside, failed)
    return _judge_the_last_attempt(trial, result)


def _judge_the_last_attempt(trial: Trial, result: Result) -> Verdict:
    history = History(trace_of(result))
    mishaps = list(_mishaps(history))
    for mishap in mishaps:
        if isinstance(mishap.error, pytest.exit.Exception | KeyboardInterrupt):
            return Verdict(trial, result, mishap.error)
    leavers = [it for it in mishaps if isinstance(it.error, _LEAVING)]
    own = [it for it in mishaps if it not in leavers and _is_own(history, it, leavers)]
    if faulty := [it for it in own if not _is_expected(trial, result, history, it)]:
        first = faulty[0]
        is_a_symptom = result.outcome not in ("crash", _expected_outcome(trial))
        if not is_a_symptom or leavers or _saw_a_wait_fail(history, first):
            beside = _beside(trial, result, history, first, own)
            return Verdict(trial, result, first.error, beside, faulty)
    elif leavers and not _is_otherwise_broken(trial, result, history, leavers):
        return Verdict(trial, result, leavers[0].error)
    elif result.passed and not leavers:
        return Verdict(trial, result)
    return Verdict(trial, result, None, str(result), faulty or mishaps)


def _mishaps(history: History) -> Iterator[Mishap]:
    for rank, time, (letter,) in history.remarks(CallerMessage):
        if isinstance(letter, Raised) and time <= history.trace.duration:
            error = letter.error
            error = (
                remote_exception.unpack(error)
                if isinstance(error, remote_exception.Parcel)
                else error
            )
            yield Mishap(rank, time, error, describe(error))


def _expected_outcome(trial: Trial) -> str | None:
    return trial.expect.outcome if trial.expect else None


def _saw_a_wait_fail(history: History, mishap: Mishap, since: int = 0) -> bool:
    failures = history.failures[mishap.rank]
    return any(it.message and since <= it.impasse.time <= mishap.time for it in failures)


def _is_own(history: History, mishap: Mishap, leavers: list[Mishap]) -> bool:
    """Or else it only passes on what the backend or an injected fault raised."""
    if leavers and _saw_a_wait_fail(history, mishap, since=leavers[0].time):
        return False
    if isinstance(mishap.error, _ASSERTIONS):
        return not _carries(mishap, _injected(history, mishap.rank), mishap.described.causes[:1])
    told = [it.message for it in history.failures[mishap.rank] if it.message]
    is_a_slip = isinstance(mishap.error, NameError | AttributeError | TypeError | LookupError)
    texts = mishap.described.causes[: 1 if is_a_slip else None]
    if _carries(mishap, told + _injected(history, mishap.rank), texts):
        return False
    has_given_up = history.undoing(mishap.rank) and _saw_a_wait_fail(history, mishap)
    return is_a_slip or not has_given_up


def _injected(history: History, rank: int) -> list[str]:
    raised = history.injections(FaultKind.RAISE)
    return [it.fault.message for it in raised if rank in it.victims]


def _carries(mishap: Mishap, messages: list[str], texts: tuple[str, ...]) -> bool:
    if isinstance(mishap.error, _ASSERTIONS):  # which may well quote what was caught
        return any(text in messages for text in texts)
    return any(message in text for message in messages for text in texts)


def _is_named(trial: Trial, mishap: Mishap) -> bool:
    return any(
        mishap.rank in ranks and of_rank.error and of_rank.error.search(str(mishap.described))
        for _, ranks, of_rank in expected_of_ranks(trial)
    )


def _is_expected(trial: Trial, result: Result, history: History, mishap: Mishap) -> bool:
    """Expecting a crash excuses no assertion, nor anything beside the crash that was injected."""
    if _is_named(trial, mishap):
        return True
    expect = trial.expect
    if expect is None or history.removed or isinstance(mishap.error, _ASSERTIONS):
        return False
    is_open = expect.outcome is None and expect.describes_a_failure()
    return result.outcome == "crash" and (expect.outcome == "crash" or is_open)


def _is_otherwise_broken(
    trial: Trial, result: Result, history: History, leavers: list[Mishap]
) -> bool:
    """To the diagnosis a rank that skips has crashed, which explains the waits for it."""
    harmless = "warning", "crash", _expected_outcome(trial)
    dead = [rank for rank, end in history.crashed.items() if end.error and not end.error.traceback]
    has_died = set(dead) - history.removed - {it.rank for it in leavers}
    return bool(has_died) or any(finding.kind not in harmless for finding in result.findings)


def _beside(
    trial: Trial, result: Result, history: History, first: Mishap, own: list[Mishap]
) -> str:
    """What became of the other ranks, and all else that the run has to say."""
    others = [rank for rank in range(trial.job.world) if rank != first.rank]
    rows = fold(_fate(history, rank, first, own) for rank in others)
    parts = [
        render_injections(traces_of(result)),
        "\n".join([f"rank {first.rank} failed first, as shown above", *report.table(rows)]),
        *(str(it) for it in result.findings if it.code not in REMOVALS or it.kind == "hang"),
        *(f"note: {notice}" for notice in result.notices),
    ]
    if _NO_GROUP in first.described.message and trial.job.backend is None:
        parts.append('note: for a default group, name a backend: ranks(N, backend="gloo")')
    return report.printable("\n\n".join(filter(None, parts)))


def _fate(history: History, rank: int, first: Mishap, own: list[Mishap]) -> tuple[int, str, Site]:
    end = history.trace.ends[rank]
    if error := next((it.described for it in own if it.rank == rank), None):
        if error.frames[:1] == first.described.frames[:1] and error.type == first.described.type:
            return rank, "failed at the same line", Site()
        return rank, f"also raised {summary(error)}", Site(error.frames[:1])
    if rank in history.removed:
        return rank, "[was|were] taken out by a fault", Site()
    if end.status is Status.FINISHED:
        return rank, "finished", Site()
    if failure := history.undoing(rank):
        failure = next((f for f in history.failures[rank] if f.impasse.time >= first.time), failure)
        site = Site(failure.wait.site.frames[:1])
        return rank, f"[was|were] left waiting {wording.awaited(failure.wait)}", site
    if end.error is None:
        return rank, "[was|were] then ended", Site()
    return rank, f"ended with {summary(end.error)}", Site(end.error.frames[:1])
