"""The public result of an exploration."""

from __future__ import annotations

import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dryrank.files.kinds import Kind
from dryrank.files.outputs import Output, check_outputs, files_read_by
from dryrank.result import Finding, Location, Result
from emulator.errors import InputError

if TYPE_CHECKING:  # `import dryrank` should not load the search, so its uses below are late too
    from dryrank.exploration.search.state import SearchState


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
        names = "runs", "complete", "faults", "departures", "notices"
        details = {name: getattr(self, name) for name in names}
        details["points"] = [dataclasses.asdict(point) for point in self.points]
        additions = {"passed": self.passed, "text": str(self), "exploration": details}
        return self.result.to_dict() | additions

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the failing run as a replay file. If that holds arguments, it warns."""
        for notice in write_replay_file(self, path):
            self.notices.append(notice)
            warnings.warn(notice, stacklevel=2)


def write_replay_file(exploration: Exploration, path: str | os.PathLike[str]) -> list[str]:
    """Returns notices about what the file holds."""
    from dryrank.exploration.replay_files.recording import save

    state = exploration._state
    if (found := state.found) is None:
        raise InputError("no run failed, so there is nothing to save")
    check_outputs([Output("`save`", path, Kind.REPLAY)], files_read_by(state.harness.trial))
    return save(path, state.harness, state.runs_to_save(), found.result)


def has_a_failing_run(exploration: Exploration) -> bool:
    """A sweep in which no fault fired fails, but has no failing run."""
    return exploration._state.found is not None
