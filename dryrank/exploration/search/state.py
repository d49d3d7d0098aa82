"""What a search has done and found so far. Its report is written from this."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from time import monotonic

from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.harness import ExploredRun, Harness
from dryrank.exploration.runs.races import RaceDetector
from dryrank.exploration.schedules.dpor import BacktrackSet, DporFrontier
from dryrank.exploration.schedules.fault_points import FaultPoint
from dryrank.exploration.search.config import Progress, SearchConfig
from dryrank.report.records import Finding

WITH_HASH_SEEDS = "with chosen hash seeds"


@dataclass(frozen=True)
class SweepOutcome:
    point: FaultPoint
    fired: bool
    failure: str | None


class StopSearch(Exception):
    """A failure has been found, or the time budget is spent."""


class SearchState:
    plain: ExploredRun  # the first run of the plain schedule
    plain_backtracks: BacktrackSet  # where DPOR starts
    seconds_per_run: float  # of real time, as the plain schedule took
    detector: RaceDetector  # set once the plain schedule has passed

    def __init__(self, harness: Harness, config: SearchConfig, progress: Progress | None) -> None:
        self.harness, self.config = harness, config
        self.deadline = monotonic() + (config.budget or math.inf)
        self.found: FailingRun | None = None
        self.notices: list[str] = []
        self.points: list[FaultPoint] = []
        self.hash_seeds: set[int] = set()  # those that runs were given
        self.is_out_of_time = self.was_interrupted = False
        self.is_deterministic = True
        self.changed_path: str | None = None  # a file or folder that the program changes as it runs
        self.is_serial = False  # whether runs must be made one at a time
        self.run_counts: Counter[str] = Counter()  # by strategy
        self._progress = progress
        self.forget_worker_runs()

    def forget_worker_runs(self) -> None:
        self.run_counts = +Counter({"plain": 1, WITH_HASH_SEEDS: self.run_counts[WITH_HASH_SEEDS]})
        self.swept: list[SweepOutcome] = []
        self.warnings: dict[str, Finding] = {}  # by code
        self.frontier: DporFrontier | None = None  # set when enumeration has ended
        self.unfired_runs = 0  # runs whose drawn fault never fired

    @property
    def runs(self) -> int:
        return self.run_counts.total()

    @property
    def planned_runs(self) -> float:
        return min(self.config.runs, len(self.points) + 1 if self.config.sweep else math.inf)

    @property
    def turns(self) -> int:
        return self.plain.scheduler.turns.total()

    @property
    def is_complete(self) -> bool:
        """Whether every fault point was swept, or every schedule that matters was run."""
        if self.config.sweep:
            return 0 < len(self.swept) == len(self.points)
        if (frontier := self.frontier) is None or not self.is_deterministic:
            return False
        return not (frontier.waiting or frontier.is_too_large or frontier.gap)

    def runs_to_save(self) -> list[ExploredRun]:
        """Returns the failing run, after the run that it was compared with if it is a race."""
        assert self.found is not None
        return [self.detector.plain, self.found.run] if self.found.race else [self.found.run]

    def show_progress(self, stage: str) -> None:
        if self._progress is not None:
            self._progress(self.runs, self.planned_runs, stage)

    def check_deadline(self) -> None:
        if monotonic() > self.deadline:
            self.is_out_of_time = True
            raise StopSearch
