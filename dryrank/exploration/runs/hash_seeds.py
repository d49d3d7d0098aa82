"""Detecting results that depend on ranks hashing strings alike, as when they iterate over a set.

The order of a set may show in what a correct program does. A run in which the ranks have different
seeds is therefore compared only on the parts that are equal in all control runs, in each of which
all ranks share one seed.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.harness import Case, ExploredRun, Harness
from dryrank.exploration.runs.outputs import OutputPart
from dryrank.exploration.runs.races import CODE, Race, RaceDetector, result_of
from dryrank.exploration.schedules.received_values import Array, ReceiveSite
from dryrank.running.values import brief
from emulator.diagnosis.findings import Finding, Row
from emulator.launch import server_ranks
from emulator.model.job import Isolation, Job

# Each seed costs an interpreter. With 7, a set of two strings comes in both orders 49 times in 50.
_SEEDS = 7
_REPEATS = 2
_RECEIVED = "received"  # an aspect beside values, stdout and stderr
_RELATIVE_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_DEFAULT_TOLERANCE = 1e-4


def can_vary(job: Job) -> bool:
    """Steps use no strings, and the ranks that a script spawns are forks with its seed."""
    if job.isolation is not Isolation.PROCESS or job.runs_steps or job.spawning:
        return False
    return job.world > 1 and job.options.hash_seeds > 1 and not server_ranks.fixed_hash_seed()


def _seeds(job: Job) -> list[int]:
    return [job.hash_seed(number) for number in range(max(_SEEDS, job.options.hash_seeds))]


def cases_of(job: Job) -> list[Case]:
    """Returns a control case, then cases that give any two ranks each pair of adjacent seeds."""
    count = len(seeds := _seeds(job))
    rotations = (
        tuple(seeds[(rank + shift * (1 + rank // count)) % count] for rank in range(job.world))
        for shift in range(count - 1)
    )
    return [Case(hash_seeds=chosen) for chosen in ((seeds[0],) * job.world, *rotations)]


class HashSeedDetector(RaceDetector):
    """Compares runs with a control run, which takes the place of the plain run."""

    def __init__(self, harness: Harness, control: ExploredRun) -> None:
        super().__init__(harness, control)
        self._control_runs = {control.case: control}

    def _controls(self) -> Iterator[ExploredRun]:
        """Makes each control run only when it is first needed."""
        job = self.harness.trial.job
        for case in (Case(hash_seeds=(seed,) * job.world) for seed in _seeds(job)):
            if case not in self._control_runs:
                self._control_runs[case] = self.harness.run(case)
            yield self._control_runs[case]

    def why_any_seed_fails(self, run: ExploredRun, usual: ExploredRun) -> str | None:
        """A function may need something that only its caller has, such as an open connection."""
        if _has_another_outcome(run, usual) and all(other.failure for other in self._controls()):
            headline = " ".join(str(self.plain.result).partition("\n\n")[0].split())
            return f"the program fails in a new interpreter with any seed ({headline})"
        return None

    def judge(self, run: ExploredRun, usual: ExploredRun, number: int) -> FailingRun | None:
        """`usual` is the passing run with the plain schedule and the default seeds."""
        if run.failure is None:
            race = self.detect(run)
            return race and FailingRun(run, self.result(race), number, race)
        # A check or an expectation may fail only because of the order of what is printed.
        if not _has_another_outcome(run, usual) and any(c.failure for c in self._controls()):
            return None
        repeats = self.harness.run(run.case).failure is not None
        return FailingRun(run, run.result, number, repeats=repeats)

    def _parts_that_differ(self, one: ExploredRun, other: ExploredRun) -> Iterator[OutputPart]:
        ours, theirs = _numbers(one), _numbers(other)
        for part in ours | theirs:
            if _first_difference(part, ours.get(part), theirs.get(part)) is not None:
                yield part

    def suspect(self, run: ExploredRun) -> Race | None:
        parts, controls = self._differences(self.plain, run), self._controls()
        while not self.noise.issuperset(parts) and (control := next(controls, None)):
            self.learn_noise(self.plain, control)
        parts = [part for part in parts if part not in self.noise]
        if self._are_values_assigned_in_set_order():
            parts = list(filter(_is_keyed, parts))
        return Race(run, run, parts) if parts else None

    def _are_values_assigned_in_set_order(self) -> bool:
        """Whether a line receives the same numbers in all control runs, but under other keys.

        Ranks may each draw random numbers as they iterate over a set. Where their seeds differ, the
        sum for one key then adds up other draws, though the ranks agree on the key.
        """
        sites = (part.path[0] for part in self.noise if _is_keyed(part))
        unkeyed = (OutputPart(site.rank, _RECEIVED, (site.without_keys(),)) for site in sites)
        return not self.noise.issuperset(unkeyed)

    def confirm(self, race: Race) -> Race | None:
        for _ in range(_REPEATS):
            self.learn_noise(race.run, self.harness.run(race.run.case))
        parts = [part for part in race.parts if part not in self.noise]
        return race._replace(parts=parts) if parts else None

    def _finding(self, race: Race) -> Finding:
        seeds = race.run.case.hash_seeds
        rows, ranks = [], []
        if self.harness.compare is None and race.parts:
            first = race.parts[0]
            rows = _rows(first, _numbers(self.plain).get(first), _numbers(race.run).get(first))
            ranks = sorted({part.rank for part in race.parts})
        return Finding(
            CODE,
            f"{result_of(ranks)} depends on the ranks' string-hash seeds",
            (*rows, *schedule_diff.departure_rows(race.run)),
            schedule_diff.SET_ORDER_ADVICE,
            tuple(rank for rank, seed in enumerate(seeds) if seed != seeds[0]),
            0,
        )


def _is_keyed(part: OutputPart) -> bool:
    return part.aspect == _RECEIVED and bool(part.path[0].tensor_keys.keys)


def _has_another_outcome(run: ExploredRun, usual: ExploredRun) -> bool:
    return run.failure is not None and run.result.outcome != usual.result.outcome


def _numbers(run: ExploredRun) -> dict[OutputPart, Array]:
    """Returns the numbers that the ranks received and returned."""
    received = {} if "values" in run.outputs.varies else run.received
    parts = {OutputPart(site.rank, _RECEIVED, (site,)): array for site, array in received.items()}
    return parts | run.outputs.numbers()


def _first_difference(part: OutputPart, one: Array | None, other: Array | None) -> int | None:
    """Returns the index of the first element that differs, or -1 if the shapes differ."""
    if one is None or other is None or one.shape != other.shape:
        return -1
    dtype = part.path[0].dtype if part.aspect == _RECEIVED else one.dtype.name
    is_inexact = "float" in dtype or "complex" in dtype  # a sum in another order rounds differently
    tolerance = _RELATIVE_TOLERANCES.get(dtype, _DEFAULT_TOLERANCE)
    agree = np.isclose(one, other, tolerance, 0, equal_nan=True) if is_inexact else one == other
    return None if agree.all() else int(np.argmin(agree))


def _rows(part: OutputPart, control: Array | None, here: Array | None) -> list[Row]:
    start = max(_first_difference(part, control, here) or 0, 0)
    endings = (
        f"{_excerpt(control, start)} where all ranks have one seed",
        f"{_excerpt(here, start)} in this run",
    )
    if part.aspect != _RECEIVED:
        path = f"value{''.join(part.path)} = " if part.path else ""
        return [Row((part.rank,), f"return[s] {path}{ending}") for ending in endings]
    where: ReceiveSite = part.path[0]
    entry = "".join(f", for {key!r}," for key in where.tensor_keys.keys[:1])
    first, second = (f"receive[s] in {where.kind}{entry} {ending}" for ending in endings)
    return [Row((part.rank,), first), Row((part.rank,), second, where.site)]


def _excerpt(numbers: Array | None, start: int) -> str:
    if numbers is None:
        return "nothing"
    return brief(numbers.item() if numbers.size == 1 else numbers.ravel()[start:][:4].tolist())
