"""Leading a file to its bug although its departures count turns as an earlier release did.

With operators queued on streams, a rank on a GPU takes other turns than it did. The old numbers
cannot be converted, so schedules are tried until one fails as the recorded one did.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from dryrank.exploration.replay_files.schema import TURN_NUMBERING, SavedReplay
from dryrank.exploration.runs.harness import ExploredRun
from dryrank.exploration.schedules.departures import RecordingScheduler
from dryrank.exploration.schedules.strategies import PCT_DEPTHS, PctScheduler, RandomScheduler
from dryrank.result import Result, traces_of
from emulator.kernel.choices import Topic
from emulator.model.trace.rank_events import GpuWork

_MOST_RUNS = 200
FOUND = (
    "This file is from a release in which ranks on GPUs took other turns, so its schedule was "
    "searched for anew. To skip that, replay it once with --save."
)
NOT_FOUND = (
    f"This file is from a release in which ranks on GPUs took other turns. None of {_MOST_RUNS} "
    "schedules that were tried in place of its own fails as that did."
)


def is_outdated(content: SavedReplay, run: ExploredRun) -> bool:
    topics = {departure.topic for departure in content.runs[-1].departures}
    if content.turn_numbering == TURN_NUMBERING or Topic.TURN not in topics:
        return False
    return any(
        any(group.traits.uses_streams for group in trace.groups)
        or any(isinstance(each.event, GpuWork) for each in trace.events)
        for trace in traces_of(run.result)
    )


def schedulers(lag: int, run: ExploredRun) -> Iterator[RecordingScheduler]:
    turns, depths = max(run.scheduler.turns.total(), 1), itertools.cycle(PCT_DEPTHS)
    for number in range(_MOST_RUNS // 2):
        yield PctScheduler(lag, str(number), next(depths), turns)
        yield RandomScheduler(lag, str(number))


def fails_alike(content: SavedReplay, result: Result) -> bool:
    """A run that only missed an expectation has no kind of finding in the file."""
    is_alike = result.outcome == "ok" or content.finding.startswith(f"{result.outcome}: ")
    return is_alike and not result.passed
