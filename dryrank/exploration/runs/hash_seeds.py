"""Results that depend on ranks hashing strings alike, as when they go through a set in step.

The order of a set may show in what a correct program does. So a run in which the ranks have
different seeds is held only to what comes out the same whichever single seed they all have.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.outputs import Part
from dryrank.exploration.runs.races import CODE, Comparer, Race
from dryrank.exploration.runs.run import Harness, Run, follow
from dryrank.exploration.schedules.received_values import Array, ReceiveSite
from dryrank.exploration.schedules.shrinking import Case
from dryrank.running.values import brief
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row
from emulator.errors import InputError
from emulator.launch import launcher
from emulator.model.job import Isolation, Job

# Each costs an interpreter. With so many, a set of two comes in both orders 49 times in 50.
_SEEDS = 7
_REPEATS = 2
_RECEIVED = "received"
_ROUNDING = {"float16": 1e-2, "bfloat16": 5e-2}  # relative
_USUAL_ROUNDING = 1e-4


def can_vary(job: Job) -> bool:
    """Steps have no strings, and the ranks that a script spawns are forks of it."""
    has_interpreters = job.isolation is Isolation.PROCESS and not (job.runs_steps or job.spawning)
    return (
        has_interpreters and min(job.world, job.hash_seeds) > 1 and not launcher.fixed_hash_seed()
    )


def why_it_cannot_be_sent(job: Job) -> str | None:
    """What keeps a function from running in a new interpreter."""
    try:
        launcher.pickled(job)
    except InputError as error:
        return str(error)
    return None


def not_varied(reason: str) -> str:
    return f"The ranks' string-hash seeds were not varied, as {reason.rstrip('.')}."


def seeds_of(job: Job) -> list[int]:
    return [job.hash_seed(number) for number in range(max(_SEEDS, job.hash_seeds))]


def cases_of(job: Job) -> list[Case]:
    """One seed for all, and then each seed beside the next, for any two ranks."""
    count = len(seeds := seeds_of(job))
    shifted = (
        tuple(seeds[(rank + shift * (1 + rank // count)) % count] for rank in range(job.world))
        for shift in range(count - 1)
    )
    return [Case(hash_seeds=it) for it in ((seeds[0],) * job.world, *shifted)]


class Controls:
    """The runs in which all ranks have the same seed. Each is made once it is needed."""

    def __init__(self, subject: Harness, first: Run) -> None:
        self._subject = subject
        self._runs = {first.case: first}

    def __iter__(self) -> Iterator[Run]:
        job = self._subject.trial.job
        for case in (Case(hash_seeds=(seed,) * job.world) for seed in seeds_of(job)):
            if case not in self._runs:
                self._runs[case] = follow(self._subject, case)
            yield self._runs[case]


class HashComparer(Comparer):
    """Its `plain` is a run in which all ranks have one seed."""

    @functools.cached_property
    def controls(self) -> Controls:
        return Controls(self.subject, self.plain)

    def why_it_fails_anyway(self, run: Run, usual: Run) -> str | None:
        """A function may need what only its caller has, such as an open connection."""
        if _has_another_outcome(run, usual) and all(it.flaw for it in self.controls):
            headline = " ".join(str(self.plain.result).partition("\n\n")[0].split())
            return f"the program fails in a new interpreter with any seed ({headline})"
        return None

    def judge(self, run: Run, usual: Run, number: int) -> FailingRun | None:
        """`usual` had the plain schedule and the usual seeds, and passed."""
        if run.flaw is None:
            race = (race := self.suspect(run)) and self.confirm(race)
            return race and FailingRun(run, self.result(race), number, race)
        # A check or an expectation may only be about the order of what is printed.
        if not _has_another_outcome(run, usual) and any(it.flaw for it in self.controls):
            return None
        return FailingRun(
            run, run.result, number, repeats=bool(follow(self.subject, run.case).flaw)
        )

    def _parts_that_differ(self, one: Run, other: Run) -> Iterator[Part]:
        ours, theirs = _numbers(one), _numbers(other)
        for part in ours | theirs:
            if _first_difference(part, ours.get(part), theirs.get(part)) is not None:
                yield part

    def suspect(self, run: Run) -> Race | None:
        parts, controls = self._differences(self.plain, run), iter(self.controls)
        while not self.noise.issuperset(parts) and (control := next(controls, None)):
            self.learn_noise(self.plain, control)
        parts = [part for part in parts if part not in self.noise]
        if self._are_values_dealt_in_set_order():
            parts = list(filter(_is_keyed, parts))
        return Race(run, run, parts) if parts else None

    def _are_values_dealt_in_set_order(self) -> bool:
        """Whether a line gets the same numbers with any one seed, but under other keys.

        Ranks may each draw random numbers as they go through a set. A sum for one key then pairs
        other draws where their seeds differ, though the ranks agree on the key.
        """
        places = (part.path[0] for part in self.noise if _is_keyed(part))
        return any(Part(it.rank, _RECEIVED, (it.unnamed(),)) not in self.noise for it in places)

    def confirm(self, race: Race) -> Race | None:
        for _ in range(_REPEATS):
            self.learn_noise(race.run, follow(self.subject, race.run.case))
        parts = [part for part in race.parts if part not in self.noise]
        return race._replace(parts=parts) if parts else None

    def _finding(self, race: Race) -> Finding:
        seeds, alike = race.run.case.hash_seeds, _numbers(self.plain)
        shown = next(iter(race.parts[:1] if self.subject.compare is None else ()), None)
        rows = _contrast(shown, alike.get(shown), _numbers(race.run).get(shown)) if shown else []
        ranks = sorted({part.rank for part in race.parts}) if shown else []
        return Finding(
            CODE,
            f"the result{f' of {wording.ranks(ranks)}' * bool(ranks)} depends on the ranks' "
            "string-hash seeds",
            (*rows, *schedule_diff.departures(race.run)),
            schedule_diff.ORDER_OF_A_SET,
            tuple(rank for rank, seed in enumerate(seeds) if seed != seeds[0]),
            0,
        )


def _is_keyed(part: Part) -> bool:
    return part.aspect == _RECEIVED and bool(part.path[0].name.keys)


def _has_another_outcome(run: Run, usual: Run) -> bool:
    return run.flaw is not None and run.result.outcome != usual.result.outcome


def _numbers(run: Run) -> dict[Part, Array]:
    received = {} if "values" in run.outputs.varies else run.received
    parts = {Part(place.rank, _RECEIVED, (place,)): numbers for place, numbers in received.items()}
    return parts | run.outputs.numbers()


def _first_difference(part: Part, one: Array | None, other: Array | None) -> int | None:
    """Its index; or -1 if they differ in size. A sum in another order may round differently."""
    if one is None or other is None or one.shape != other.shape:
        return -1
    dtype = part.path[0].dtype if part.aspect == _RECEIVED else one.dtype.name
    is_inexact = "float" in dtype or "complex" in dtype
    rounding = _ROUNDING.get(dtype, _USUAL_ROUNDING)
    agree = np.isclose(one, other, rounding, 0, equal_nan=True) if is_inexact else one == other
    return None if agree.all() else int(np.argmin(agree))


def _contrast(part: Part, alike: Array | None, here: Array | None) -> list[Row]:
    start = max(_first_difference(part, alike, here) or 0, 0)
    usual, other = _shown(alike, start), _shown(here, start)
    endings = f"{usual} where all ranks have one seed", f"{other} in this run"
    if part.aspect != _RECEIVED:
        path = f"value{''.join(part.path)} = " * bool(part.path)
        return [Row((part.rank,), f"return[s] {path}{ending}") for ending in endings]
    place: ReceiveSite = part.path[0]
    entry = "".join(f", for {key!r}," for key in place.name.keys[:1])
    first, second = (f"receive[s] in {place.kind}{entry} {ending}" for ending in endings)
    return [Row((part.rank,), first), Row((part.rank,), second, place.site)]


def _shown(numbers: Array | None, start: int) -> str:
    if numbers is None:
        return "nothing"
    return brief(numbers.item() if numbers.size == 1 else numbers.ravel()[start:][:4].tolist())
