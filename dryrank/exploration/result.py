"""What came of an exploration."""

from __future__ import annotations

import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dryrank.files.kinds import Kind
from dryrank.files.outputs import Output, check_outputs, files_read_by
from dryrank.report.text import shorten
from dryrank.result import Finding, Location, Result
from emulator.errors import InputError

if TYPE_CHECKING:
    from dryrank.exploration.search.driver import Search, Swept


@dataclass(frozen=True)
class SweepPoint:
    fault: str  # as `--fault` takes it
    location: Location | None
    fired: bool
    survived: bool
    failure: str | None


@dataclass(frozen=True, repr=False)
class Exploration:
    passed: bool
    result: Result  # of the failing run, shrunk; or else of the plain schedule
    plain: Result
    runs: int
    complete: bool
    faults: list[str]  # those that were drawn for the failing run
    departures: list[str]  # of its schedule from the plain one, in words
    points: list[SweepPoint]
    notices: list[str]
    _search: Search = field(compare=False)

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

        return render(self._search)

    def to_dict(self) -> dict[str, Any]:
        """The result's fields, with the rest under `exploration`."""
        names = "runs", "complete", "faults", "departures", "notices"
        own = {name: getattr(self, name) for name in names}
        own["points"] = [dataclasses.asdict(point) for point in self.points]
        whole = {"passed": self.passed, "text": str(self), "exploration": own}
        return self.result.to_dict() | whole

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the failing run as a replay file. If that holds arguments, it warns."""
        for notice in write_replay_file(self, path):
            self.notices.append(notice)
            warnings.warn(notice, stacklevel=2)


def write_replay_file(exploration: Exploration, path: str | os.PathLike[str]) -> list[str]:
    """Gives what the user should be told of it."""
    from dryrank.exploration.replay_files.recording import save

    if (found := (search := exploration._search).found) is None:
        raise InputError("no run failed, so there is nothing to save")
    check_outputs([Output("`save`", path, Kind.REPLAY)], files_read_by(search.subject.trial))
    return save(path, search.subject, search.runs_to_keep(), found.result)


def has_a_failing_run(exploration: Exploration) -> bool:
    """A sweep in which no fault fired fails without one."""
    return exploration._search.found is not None


def conclude(search: Search) -> Exploration:
    from dryrank.exploration import summary
    from dryrank.exploration.runs import schedule_diff

    assert search.plain is not None
    found, plain = search.found, search.plain.result
    is_untested = bool(search.swept) and not any(it.has_fired for it in search.swept)
    return Exploration(
        passed=found is None and not is_untested,
        result=found.result if found else dataclasses.replace(plain, unmet=[]),
        plain=plain,
        runs=search.runs,
        complete=summary.is_complete(search),
        faults=list(found.run.case.faults) if found else [],
        departures=schedule_diff.sentences(found.run) if found else [],
        points=[_point(swept) for swept in search.swept],
        notices=search.notices,
        _search=search,
    )


def _point(swept: Swept) -> SweepPoint:
    point = swept.point
    places = (Location(point.rank, shorten(it.file), it.line) for it in point.site.frames)
    survived = swept.has_fired and swept.failure is None
    return SweepPoint(point.fault, next(places, None), swept.has_fired, survived, swept.failure)
