"""The public result of an exploration."""

from __future__ import annotations

import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dryrank.files.kinds import FileKind
from dryrank.files.outputs import OutputFile, check_outputs, files_read_by
from dryrank.report.json_output import as_dict
from dryrank.report.records import Finding, Location, SweepPoint
from dryrank.report.text import relative_path
from dryrank.result import Result, result_file
from emulator.errors import InputError

if TYPE_CHECKING:  # `import dryrank` should not load the search, so its uses below are late too
    from dryrank.exploration.search.state import SearchState, SweepOutcome
    from dryrank.report.schema import ResultFile


@dataclass(frozen=True, repr=False)
class Exploration:
    passed: bool
    result: Result  # of the shrunk failing run if there is one, and else of the plain schedule
    plain: Result
    runs: int
    complete: bool
    faults: list[str]  # those that were drawn for the failing run
    departures: list[str]  # of its schedule from the plain one, in words
    points: list[SweepPoint]
    notices: list[str]
    _state: SearchState = field(compare=False)

    @property
    def outcome(self) -> str:
        return self.result.outcome

    @property
    def culprits(self) -> list[int]:
        return self.result.culprits

    @property
    def findings(self) -> list[Finding]:
        return self.result.findings

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "failed"
        return f"<Exploration {verdict}, runs={self.runs}, {self.result!r}>"

    def __str__(self) -> str:
        """The report, as the command line prints it."""
        from dryrank.exploration.summary import render

        return render(self._state)

    def to_dict(self) -> dict[str, Any]:
        """The result's fields, with the rest under `exploration`."""
        return as_dict(exploration_file(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the failing run as a replay file. If that holds arguments, it warns."""
        for notice in write_replay_file(self._state, path):
            self.notices.append(notice)
            warnings.warn(notice, stacklevel=2)


def exploration_of(state: SearchState) -> Exploration:
    from dryrank.exploration.runs.schedule_diff import departure_sentences

    found, plain = state.found, state.plain.result
    no_fault_fired = bool(state.swept) and not any(outcome.fired for outcome in state.swept)
    return Exploration(
        passed=found is None and not no_fault_fired,
        result=found.result if found else dataclasses.replace(plain, unmet=[]),
        plain=plain,
        runs=state.runs,
        complete=state.is_complete,
        faults=list(found.run.case.faults) if found else [],
        departures=departure_sentences(found.run) if found else [],
        points=[_sweep_point(outcome) for outcome in state.swept],
        notices=state.notices,
        _state=state,
    )


def _sweep_point(outcome: SweepOutcome) -> SweepPoint:
    point = outcome.point
    lines = (
        Location(point.rank, relative_path(frame.file), frame.line) for frame in point.site.frames
    )
    survived = outcome.fired and outcome.failure is None
    return SweepPoint(point.fault, next(lines, None), outcome.fired, survived, outcome.failure)


def exploration_file(exploration: Exploration) -> ResultFile:
    from dryrank.exploration.summary import remarks_of
    from dryrank.report.schema import ExplorationRecord

    file, remarks = result_file(exploration.result), remarks_of(exploration._state)
    if exploration._state.found:  # a sweep in which no fault fired fails, but has no failing run
        summary, remarks = file.summary, [*(file.remarks or ()), *remarks]
    else:
        summary = remarks.pop()
    return dataclasses.replace(
        file,
        passed=exploration.passed,
        text=str(exploration),
        summary=summary,
        remarks=remarks,
        exploration=ExplorationRecord(
            runs=exploration.runs,
            complete=exploration.complete,
            faults=exploration.faults,
            departures=exploration.departures,
            notices=exploration.notices,
            points=exploration.points,
        ),
    )


def write_replay_file(state: SearchState, path: str | os.PathLike[str]) -> list[str]:
    """Returns notices about what the file holds."""
    from dryrank.exploration.replay_files.recording import save

    if (found := state.found) is None:
        raise InputError("no run failed, so there is nothing to save")
    check_outputs([OutputFile("`save`", path, FileKind.REPLAY)], files_read_by(state.harness.trial))
    return save(path, state.harness, state.runs_to_save(), found.result)
