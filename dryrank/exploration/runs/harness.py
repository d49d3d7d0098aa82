"""The program under test, with everything that decides whether a run of it passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dryrank.exploration.runs.outputs import ASPECTS
from dryrank.exploration.schedules.departures import DEFAULT_LAG
from dryrank.inputs import options, trials
from dryrank.inputs.trials import Trial
from dryrank.report import sentences
from dryrank.result import Result
from emulator.errors import InputError
from emulator.kernel.choices import Choices
from emulator.model.units import from_seconds
from emulator.scenario import limits


@dataclass(frozen=True)
class Harness:
    trial: Trial
    expect: object = None  # as the user wrote it, if it replaces the scenario's
    check: Callable[[Result], object] | None = None
    compare: Callable[[Result, Result], object] | None = None
    varies: frozenset[str] = frozenset()
    lag: int = DEFAULT_LAG
    execute: Callable[[Trial, Choices], Result] | None = None  # replaces `run_trial`

    def __post_init__(self) -> None:
        job = self.trial.job.with_fixed_start_time()  # so that all runs see the same date
        object.__setattr__(self, "trial", dataclasses.replace(self.trial, job=job))

    def judge(self, result: Result, drawn: int) -> Result:
        """Returns the result with its final `unmet`. The last `drawn` faults were drawn."""
        # A drawn fault may keep a given one from firing.
        excused = {sentences.never_fired(f.fault) for f in result.faults if drawn and f.why_not}
        check_decides = self.check is not None and self.trial.expect is None
        if check_decides and result.faults and result.outcome != "undecided":
            excused.add(sentences.unexpected(result.outcome, "ok"))
        unmet = [reason for reason in result.unmet if reason not in excused]
        result = dataclasses.replace(result, unmet=unmet)
        if drawn and result.outcome == "ok" and not any(f.fired for f in result.faults[-drawn:]):
            return dataclasses.replace(result, unmet=[])  # there was no fault to survive
        complaint = None if unmet else self._run_check(result)
        return dataclasses.replace(result, unmet=[complaint]) if complaint else result

    def _run_check(self, result: Result) -> str | None:
        """Returns why the user's check failed. It may raise, or return a false value."""
        try:
            answer = self.check(result) if self.check else None
            return None if answer is None or answer else "the check did not hold"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.fail raises a BaseException
            detail = f": {error}" if str(error) else ""
            return f"the check raised {type(error).__name__}{detail}"


def make_harness(
    trial: Trial,
    expect: object = None,
    check: Callable[..., Any] | None = None,
    compare: Callable[..., Any] | None = None,
    varies: Iterable[str] | str = (),
    lag: float | None = None,
) -> Harness:
    """Validates the user's arguments. `lag` is in seconds."""
    for name, function in (("check", check), ("compare", compare)):
        if not (function is None or callable(function)):
            raise InputError(f"`{name}` must be a function, not {function!r}")
    if lag is not None and not (isinstance(lag, int | float) and 0 <= lag < limits.SECONDS):
        raise InputError(f"the lag must be a number of seconds from 0, not {lag!r}")
    listed = varies if isinstance(varies, Iterable) and not isinstance(varies, str) else [varies]
    return Harness(
        trial if expect is None else trials.with_expectation(trial, expect),
        expect,
        check,
        compare,
        frozenset(options.one_of("aspect", name, ASPECTS) for name in listed),
        DEFAULT_LAG if lag is None else from_seconds(lag),
    )
