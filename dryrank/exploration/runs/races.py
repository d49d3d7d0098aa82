"""Detecting results that depend on the schedule, as opposed to a clock or random numbers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.harness import ExploredRun, Harness
from dryrank.exploration.runs.outputs import OutputPart
from dryrank.report.findings import public_finding
from dryrank.report.sentences import unmet_unless_ok
from dryrank.result import Result
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row
from emulator.errors import InputError
from emulator.model.job import Instrumentation
from emulator.model.trace.waits import PARENT

CODE = "depends-on-schedule"

_REPEATS = 4  # runs of each schedule that must agree before a difference counts as a race
_MAX_PARTS = 10_000
_RANKS_SHOWN = 2
_WHOLE_RESULT = OutputPart(0, "the whole")  # the user's `compare` does not say which part differs


class Race(NamedTuple):
    run: ExploredRun
    compared: ExploredRun  # the same schedule, with the plain run's clock readings
    parts: list[OutputPart]


class RaceDetector:
    """Compares the outputs of runs with those of one run of the plain schedule."""

    def __init__(self, harness: Harness, plain: ExploredRun) -> None:
        self.harness = harness
        self.plain = plain
        self.noise: set[OutputPart] = set()  # parts that differ between runs of one schedule

    @property
    def is_on(self) -> bool:
        return CODE not in self.harness.trial.silenced and self.plain.result.outcome == "ok"

    @property
    def has_given_up(self) -> bool:
        """Whether the user's `compare` fails even between two runs of one schedule."""
        return _WHOLE_RESULT in self.noise

    def _differences(self, one: ExploredRun, other: ExploredRun) -> list[OutputPart]:
        if not (self.is_on and one.result.outcome == other.result.outcome == "ok"):
            return []
        if (compare := self.harness.compare) is None:
            parts = (part for part in self._parts_that_differ(one, other) if part not in self.noise)
            return list(itertools.islice(parts, _MAX_PARTS))
        try:
            answer = self.has_given_up or compare(one.result, other.result)
            return [] if answer is None or answer else [_WHOLE_RESULT]
        except AssertionError:
            return [_WHOLE_RESULT]
        except Exception as error:
            raise InputError(f"the comparison raised {type(error).__name__}: {error}") from error
        except KeyboardInterrupt:
            raise
        except BaseException:  # pytest.fail raises a BaseException
            return [_WHOLE_RESULT]

    def _parts_that_differ(self, one: ExploredRun, other: ExploredRun) -> Iterator[OutputPart]:
        return one.outputs.differences(other.outputs)

    def learn_noise(self, one: ExploredRun, again: ExploredRun) -> None:
        self.noise.update(self._differences(one, again))

    def suspect(self, run: ExploredRun) -> Race | None:
        """Returns the parts that differ even when the ranks get the plain run's clock readings."""
        compared, parts = run, self._differences(self.plain, run)
        if parts and self.plain.clock_replay.readings:
            compared = self.harness.run(run.case, self.plain.clock_replay)
            parts = self._differences(self.plain, compared)
        return Race(run, compared, parts) if parts else None

    def confirm(self, race: Race) -> Race | None:
        """Repeats both schedules, and keeps the parts that each gives the same every time."""
        self.noise.update(self._parts_due_to_polling(race))
        for _, first in itertools.product(range(_REPEATS), (self.plain, race.compared)):
            again = self.harness.run(first.case, self.plain.clock_replay)
            self.learn_noise(first, again)
            if self.noise.issuperset(race.parts) or again.result.outcome != "ok":
                return None
        return race._replace(parts=[part for part in race.parts if part not in self.noise])

    def detect(self, run: ExploredRun) -> Race | None:
        race = self.suspect(run)
        return race and self.confirm(race)

    def _parts_due_to_polling(self, race: Race) -> set[OutputPart]:
        """Returns the parts that stop differing once the clocks of polling loops are frozen.

        A loop that polls more often on one schedule reads other times, which is not a race.
        """
        if not (ours := self.plain.clock_replay.readings):
            return set()
        theirs = self.harness.run_recording_clocks(race.run.case).clock_replay.readings
        stopped = {
            place: [(one or other)[0]] * max(len(one), len(other))
            for place in ours.keys() | theirs.keys()
            if len(one := ours.get(place, ())) != len(other := theirs.get(place, ()))
        }
        if not stopped:
            return set()
        instrumentation = Instrumentation(readings={**ours, **stopped})
        runs = [self.harness.run(run.case, instrumentation) for run in (self.plain, race.run)]
        if any(run.result.outcome != "ok" for run in runs):
            return set()
        return set(race.parts).difference(self._differences(*runs))

    def result(self, race: Race) -> Result:
        """Returns the racing run's result, with the race as its first finding."""
        finding, result = self._finding(race), race.run.result
        return dataclasses.replace(
            result,
            outcome="race",
            culprits=list(finding.culprits),
            findings=[public_finding(finding), *result.findings],
            unmet=unmet_unless_ok("race"),
        )

    def _finding(self, race: Race) -> Finding:
        first_parts = {part.rank: part for part in reversed(race.parts) if part != _WHOLE_RESULT}
        if not first_parts:  # the user's `compare` found the difference
            parts = self.plain.outputs.differences(race.compared.outputs)
            first_parts = {part.rank: part for part in reversed(list(parts))}
        ranks = sorted(first_parts.keys() - {PARENT} or first_parts)
        rows: list[Row] = []
        for rank in ranks[:_RANKS_SHOWN]:
            part = first_parts[rank]
            plain, other = self.plain.outputs.describe_difference(race.compared.outputs, part)
            rows.append(Row((rank,), f"{plain} on the plain schedule"))
            rows.append(Row((rank,), f"{other} on this one"))
        rows += schedule_diff.first_divergence(self.plain, race.run)
        rows += schedule_diff.departure_rows(race.run)
        return Finding(
            CODE,
            f"{result_of(ranks)} depends on the schedule",
            tuple(rows),
            "Both schedules can happen for real. Make the ranks agree on an order; or, if any "
            "order will do, say so with `varies`.",
            tuple(rank for rank in ranks if rank != PARENT),
            0,
        )


def result_of(ranks: list[int]) -> str:
    return f"the result of {wording.ranks(ranks)}" if ranks else "the result"
