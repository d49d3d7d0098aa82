"""Results that depend on the schedule, told from those that differ for other reasons."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.outputs import Part
from dryrank.exploration.runs.run import Harness, Run, follow
from dryrank.exploration.schedules.shrinking import Case
from dryrank.report import text
from dryrank.result import Result, publish
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row
from emulator.errors import InputError
from emulator.model.job import Instrumentation
from emulator.model.trace.records import PARENT

CODE = "depends-on-schedule"

_REPEATS = 4  # of each schedule, all of which must agree, before a difference is believed
_MOST_PARTS = 10_000
_RANKS_SHOWN = 2
_WHOLE = Part(0, "the whole")  # what a user's comparison speaks of


class Race(NamedTuple):
    run: Run
    compared: Run  # the same schedule, with the clock readings of the first
    parts: list[Part]


class Comparer:
    """Holds runs against one run of the plain schedule."""

    def __init__(self, subject: Harness, plain: Run) -> None:
        self.subject = subject
        self.plain = plain
        self.noise: set[Part] = set()  # seen to differ between runs of one schedule

    @property
    def is_on(self) -> bool:
        return CODE not in self.subject.trial.silenced and self.plain.result.outcome == "ok"

    @property
    def has_given_up(self) -> bool:
        return _WHOLE in self.noise

    def _differences(self, one: Run, other: Run) -> list[Part]:
        if not (self.is_on and one.result.outcome == other.result.outcome == "ok"):
            return []
        if (compare := self.subject.compare) is None:
            parts = (it for it in self._parts_that_differ(one, other) if it not in self.noise)
            return list(itertools.islice(parts, _MOST_PARTS))
        try:
            answer = self.has_given_up or compare(one.result, other.result)
            return [] if answer is None or answer else [_WHOLE]
        except AssertionError:
            return [_WHOLE]
        except Exception as error:
            raise InputError(f"the comparison raised {type(error).__name__}: {error}") from error
        except KeyboardInterrupt:
            raise
        except BaseException:  # pytest's failures are no Exception
            return [_WHOLE]

    def _parts_that_differ(self, one: Run, other: Run) -> Iterator[Part]:
        return one.outputs.differences(other.outputs)

    def learn_noise(self, one: Run, again: Run) -> None:
        self.noise.update(self._differences(one, again))

    def suspect(self, run: Run) -> Race | None:
        """What differs even when the ranks read the clock as they did on the plain schedule."""
        compared, parts = run, self._differences(self.plain, run)
        if parts and self.plain.readings.readings:
            compared = follow(self.subject, run.case, self.plain.readings)
            parts = self._differences(self.plain, compared)
        return Race(run, compared, parts) if parts else None

    def confirm(self, race: Race) -> Race | None:
        """Only what each schedule gives every time is the schedule's doing."""
        self.noise.update(self._what_follows_from_polled_clocks(race))
        for _, first in itertools.product(range(_REPEATS), (self.plain, race.compared)):
            again = follow(self.subject, first.case, self.plain.readings)
            self.learn_noise(first, again)
            if self.noise.issuperset(race.parts) or again.result.outcome != "ok":
                return None
        return race._replace(parts=[part for part in race.parts if part not in self.noise])

    def _what_follows_from_polled_clocks(self, race: Race) -> set[Part]:
        """A loop that goes round more often gets to other readings. So its clock is stopped."""
        if not (ours := self.plain.readings.readings):
            return set()
        theirs = plain_run(self.subject, race.run.case).readings.readings
        stopped = {
            place: [(one or other)[0]] * max(len(one), len(other))
            for place in ours.keys() | theirs.keys()
            if len(one := ours.get(place, ())) != len(other := theirs.get(place, ()))
        }
        if not stopped:
            return set()
        survey = Instrumentation(readings={**ours, **stopped})
        runs = [follow(self.subject, it.case, survey) for it in (self.plain, race.run)]
        if any(run.result.outcome != "ok" for run in runs):
            return set()
        return set(race.parts).difference(self._differences(*runs))

    def result(self, race: Race) -> Result:
        """That of the other schedule, with the race as its finding."""
        finding, result = self._finding(race), race.run.result
        return dataclasses.replace(
            result,
            outcome="race",
            culprits=list(finding.culprits),
            findings=[publish(finding), *result.findings],
            unmet=[text.unexpected("race", "ok")],
        )

    def _finding(self, race: Race) -> Finding:
        firsts = {part.rank: part for part in reversed(race.parts) if part != _WHOLE}
        if not firsts:  # the user's comparison does not say where
            parts = self.plain.outputs.differences(race.compared.outputs)
            firsts = {part.rank: part for part in reversed(list(parts))}
        ranks = sorted(firsts.keys() - {PARENT} or firsts)
        rows = [
            *(row for rank in ranks[:_RANKS_SHOWN] for row in self._contrast(race, firsts[rank])),
            *schedule_diff.what_differed_first(self.plain, race.run),
            *schedule_diff.departures(race.run),
        ]
        return Finding(
            CODE,
            f"the result{f' of {wording.ranks(ranks)}' * bool(ranks)} depends on the schedule",
            tuple(rows),
            "Both schedules can happen for real. Make the ranks agree on an order; or, if any "
            "order will do, say so with `varies`.",
            tuple(rank for rank in ranks if rank != PARENT),
            0,
        )

    def _contrast(self, race: Race, part: Part) -> Iterator[Row]:
        plain, other = self.plain.outputs.contrast(race.compared.outputs, part)
        yield Row((part.rank,), f"{plain} on the plain schedule")
        yield Row((part.rank,), f"{other} on this one")


def plain_run(subject: Harness, case: Case | None = None) -> Run:
    return follow(subject, case or Case(), Instrumentation())
