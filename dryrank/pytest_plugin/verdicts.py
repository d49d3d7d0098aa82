"""Deciding how pytest reports a run: which rank's exception it shows, and with what diagnosis."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin.rank import remote_exception
from dryrank.pytest_plugin.rank.rank_events import ExceptionRaised
from dryrank.report.layout import join_paragraphs
from dryrank.report.rows import render_rows
from dryrank.report.sentences import render_injections
from dryrank.report.text import printable
from dryrank.result import Result, trace_of, traces_of
from dryrank.running.expectations import expected_of_ranks
from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import summary
from emulator.diagnosis.findings import REMOVALS, fold
from emulator.diagnosis.history import History
from emulator.kernel.choices import Choices
from emulator.model.faults.fault import RAISING
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.rank_events import CallerMessage
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status
from emulator.runtime.call_sites import describe

_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_ASSERTIONS = (AssertionError, pytest.fail.Exception)
_NO_GROUP = "Default process group has not been initialized"


class RankException(NamedTuple):
    """An exception that escaped from the test or one of its fixtures, on one rank."""

    rank: int
    time: int
    error: BaseException
    described: ErrorInfo


@dataclass(frozen=True)
class PytestVerdict:
    """With neither an error nor a diagnosis, the test has passed."""

    trial: Trial
    result: Result
    error: BaseException | None = None  # a rank's exception or skip, for pytest to show
    diagnosis: str = ""  # shown beneath that error, or alone
    exceptions: list[RankException] = field(default_factory=list)  # --pdb opens the first
    reproduce_options: tuple[str, ...] = ()  # that pytest needs beside the seed to repeat the run
    make_scheduler: Callable[[], Choices | None] = lambda: None  # None where the seed suffices

    @property
    def has_failed(self) -> bool:
        return bool(self.diagnosis)

    @property
    def has_passed(self) -> bool:
        return self.error is None and not self.diagnosis


def judge(trial: Trial, result: Result) -> PytestVerdict:
    for trace in traces_of(result)[:-1]:
        if verdict := _AttemptJudge(trial, result, trace).judge_restarted():
            return verdict
    return _AttemptJudge(trial, result, trace_of(result)).judge_last()


class _AttemptJudge:
    def __init__(self, trial: Trial, result: Result, trace: Trace) -> None:
        self._trial, self._result, self._history = trial, result, History(trace)
        self._exceptions = list(_exceptions(self._history))
        self._expected_outcome = trial.expect.outcome if trial.expect else None

    def judge_restarted(self) -> PytestVerdict | None:
        """A restart excuses any exception of an earlier attempt, except a failed assertion."""
        primary = [exc for exc in self._exceptions if _is_primary(self._history, exc, [])]
        assertions = [exc for exc in primary if isinstance(exc.error, _ASSERTIONS)]
        assertions = [exc for exc in assertions if not isinstance(exc.error, _SKIPS)]
        failed = [exc for exc in assertions if not self._is_in_expect(exc)]
        return self._failure(failed, primary) if failed else None

    def judge_last(self) -> PytestVerdict:
        trial, result, history = self._trial, self._result, self._history
        for raised in self._exceptions:
            if isinstance(raised.error, pytest.exit.Exception | KeyboardInterrupt):
                return PytestVerdict(trial, result, raised.error)
        skips = [exc for exc in self._exceptions if isinstance(exc.error, _SKIPS)]
        primary = [e for e in self._exceptions if e not in skips and _is_primary(history, e, skips)]
        if unexpected := [exc for exc in primary if not self._is_expected(exc)]:
            is_symptom = result.outcome not in ("crash", self._expected_outcome)
            if not is_symptom or skips or _saw_wait_fail(history, unexpected[0]):
                return self._failure(unexpected, primary)
        elif skips and not self._is_otherwise_broken(skips):
            return PytestVerdict(trial, result, skips[0].error)
        elif result.passed and not skips:
            return PytestVerdict(trial, result)
        return PytestVerdict(trial, result, None, str(result), unexpected or self._exceptions)

    def _is_in_expect(self, raised: RankException) -> bool:
        return any(
            raised.rank in ranks and expected.error and expected.error.search(str(raised.described))
            for _, ranks, expected in expected_of_ranks(self._trial)
        )

    def _is_expected(self, raised: RankException) -> bool:
        """An expected crash excuses no assertion, and no exception beside an injected crash."""
        if self._is_in_expect(raised):
            return True
        expect = self._trial.expect
        if expect is None or self._history.removed or isinstance(raised.error, _ASSERTIONS):
            return False
        allows_any_failure = expect.outcome is None and expect.describes_a_failure()
        return self._result.outcome == "crash" and (expect.outcome == "crash" or allows_any_failure)

    def _is_otherwise_broken(self, skips: list[RankException]) -> bool:
        """Whether a run with a skip has another fault. The diagnosis sees the skip as a crash."""
        harmless, crashed = ("warning", "crash", self._expected_outcome), self._history.crashed
        dead = {rank for rank, end in crashed.items() if end.error and not end.error.traceback}
        has_died = dead - self._history.removed - {exc.rank for exc in skips}
        return bool(has_died) or any(f.kind not in harmless for f in self._result.findings)

    def _failure(self, failed: list[RankException], primary: list[RankException]) -> PytestVerdict:
        """Shows the first exception, what became of the other ranks, and the other findings."""
        trial, result, first = self._trial, self._result, failed[0]
        others = [rank for rank in range(self._history.trace.world) if rank != first.rank]
        rows = fold(_describe_rank(self._history, rank, first, primary) for rank in others)
        parts = [
            render_injections(traces_of(result)),
            "\n".join([f"rank {first.rank} failed first, as shown above", *render_rows(rows)]),
            *(str(f) for f in result.findings if f.code not in REMOVALS or f.kind == "hang"),
            *(f"note: {notice}" for notice in result.notices),
        ]
        if _NO_GROUP in first.described.message and trial.job.backend is None:
            parts.append('note: for a default group, name a backend: ranks(N, backend="gloo")')
        return PytestVerdict(trial, result, first.error, printable(join_paragraphs(*parts)), failed)


def _exceptions(history: History) -> Iterator[RankException]:
    for rank, time, (event,) in history.events(CallerMessage):
        if isinstance(event, ExceptionRaised) and time <= history.trace.duration:
            error = event.error
            if isinstance(error, remote_exception.RemoteException):
                error = remote_exception.unpack(error)
            yield RankException(rank, time, error, describe(error))


def _saw_wait_fail(history: History, raised: RankException, since: int = 0) -> bool:
    failures = history.failures[raised.rank]
    return any(f.message and since <= f.snapshot.time <= raised.time for f in failures)


def _is_primary(history: History, raised: RankException, skips: list[RankException]) -> bool:
    """False for an exception that only follows from a backend's error or an injected fault."""
    if skips and _saw_wait_fail(history, raised, since=skips[0].time):
        return False
    faults = history.injections(*RAISING)
    injected = [injection.fault.message for injection in faults if raised.rank in injection.victims]
    chain = raised.described.causes  # the messages of the exception and its causes
    if isinstance(raised.error, _ASSERTIONS):  # an assertion may quote an error that it caught
        return not any(text in injected for text in chain[:1])
    messages = [f.message for f in history.failures[raised.rank] if f.message] + injected
    is_plain_bug = isinstance(raised.error, NameError | AttributeError | TypeError | LookupError)
    texts = chain[:1] if is_plain_bug else chain
    if any(message in text for message in messages for text in texts):
        return False
    has_given_up = history.fatal_failure(raised.rank) and _saw_wait_fail(history, raised)
    return is_plain_bug or not has_given_up


def _describe_rank(
    history: History, rank: int, first: RankException, primary: list[RankException]
) -> tuple[int, str, CallSite]:
    end = history.trace.ends[rank]
    if error := next((exc.described for exc in primary if exc.rank == rank), None):
        if error.frames[:1] == first.described.frames[:1] and error.type == first.described.type:
            return rank, "failed at the same line", CallSite()
        return rank, f"also raised {summary(error)}", CallSite(error.frames[:1])
    if rank in history.removed:
        return rank, "[was|were] taken out by a fault", CallSite()
    if end.status is Status.FINISHED:
        return rank, "finished", CallSite()
    if failure := history.fatal_failure(rank):
        failure = next(
            (f for f in history.failures[rank] if f.snapshot.time >= first.time), failure
        )
        site = CallSite(failure.wait.site.frames[:1])
        return rank, f"[was|were] left waiting {wording.awaited(failure.wait)}", site
    if end.error is None:
        return rank, "[was|were] then ended", CallSite()
    return rank, f"ended with {summary(end.error)}", CallSite(end.error.frames[:1])
