"""Checking a result against its scenario's `expect`, for emulated and hardware runs alike."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dryrank.inputs.trials import Trial
from dryrank.report.sentences import never_fired, unexpected
from dryrank.result import Result, traces_of
from dryrank.running.values import as_plain, brief, first_mismatch
from emulator.diagnosis import wording
from emulator.diagnosis.ranges import in_ranges
from emulator.model.gpu_memory import size_text
from emulator.model.trace.marks import kinds_named
from emulator.model.trace.totals import Total
from emulator.model.trace.trace import Trace
from emulator.model.units import SECOND

if TYPE_CHECKING:
    from emulator.scenario.expectations import Expect, OfRank, Time

# Starting, connecting and noticing a death take real time that the emulator does not charge.
_HARDWARE_SLACK = SECOND
_HARDWARE_MIN_FRACTION = 0.99  # real timers can fire a little early
_MAX_FAILURES_LISTED = 8

ExpectKeys = tuple[str, ...]  # the path to a key under `expect`


def unmet_expectations(trial: Trial, result: Result, trace: Trace) -> list[str]:
    unfired = [never_fired(fault.fault) for fault in result.faults if fault.why_not]
    # Whatever else is expected of it, a run that could not be judged does not pass.
    if (expect := trial.expect) is None or result.outcome == "undecided":
        wanted = (expect and expect.outcome) or "ok"
        return unfired if result.outcome == "ok" else [unexpected(result.outcome, wanted), *unfired]
    # A program that names no backend to dryrank chooses its own.
    backend = trial.job.backend or next((it.backend for it in trace.groups if it.is_default), None)
    expect = expect.on(backend)
    trial = dataclasses.replace(trial, expect=expect)
    check = _ExpectationChecker(expect, result, trace)
    found = list(check.check_run())
    blocks: list[tuple[ExpectKeys, Sequence[int], OfRank]] = [
        ((), range(trace.world), expect.for_every_rank())
    ]
    blocks += expected_of_ranks(trial)
    for keys, members, of_rank in blocks:
        if trace.attempt and len(members) == trial.job.world:  # all, however many are left
            members = range(trace.world)
        if absent := [rank for rank in members if rank >= trace.world]:
            why = "not in the last attempt" if trace.attempt else "never started"
            found.append((keys, wording.with_subject(absent, f"[was|were] {why}")))
            continue
        for own, ranks_by_text in check.check_ranks(members, of_rank).items():
            found += [((*keys, *own), text) for text in _describe_failures(ranks_by_text)]
    return [_with_source_line(trial, backend, text, keys) for keys, text in found] + unfired


def _describe_failures(ranks_by_text: dict[str, list[int]]) -> Iterator[str]:
    """Gives a sentence for each different failure, or for the first few if every rank differs."""
    entries = list(ranks_by_text.items())
    shown = (
        entries if len(entries) <= _MAX_FAILURES_LISTED else entries[: _MAX_FAILURES_LISTED // 2]
    )
    yield from (wording.with_subject(ranks, text) for text, ranks in shown)
    if rest := [rank for _, ranks in entries[len(shown) :] for rank in ranks]:
        yield wording.with_subject(rest, "fall[s] short too, in other ways")


def expected_of_ranks(trial: Trial) -> list[tuple[ExpectKeys, Sequence[int], OfRank]]:
    """Returns the blocks under `expect.ranks`, each with the ranks that it is about."""
    if trial.expect is None or not trial.expect.ranks:
        return []
    from emulator.scenario.base import Scope
    from emulator.scenario.selections import ranks

    scope = trial.loaded.scope if trial.loaded else Scope(trial.job.world, trial.job.nodes)
    return [(("ranks", key), ranks(key, scope), block) for key, block in trial.expect.ranks.items()]


def _with_source_line(trial: Trial, backend: str | None, text: str, keys: ExpectKeys) -> str:
    if trial.loaded is None or trial.expect is None or not trial.expects_its_own:
        return f"{'.'.join(['expect', *keys])}: {text}"
    backend = trial.expect.backend_key(backend)
    if backend and keys and keys[0] in (trial.expect.backends or {})[backend].model_fields_set:
        keys = "backends", backend, *keys
    return str(trial.loaded.error(text, "expect", *keys))


class _ExpectationChecker:
    def __init__(self, expect: Expect, result: Result, trace: Trace) -> None:
        self._expect, self._result, self._trace = expect, result, trace

    def check_run(self) -> Iterator[tuple[ExpectKeys, str]]:
        expect, result = self._expect, self._result
        outcome = expect.outcome or (None if expect.describes_a_failure() else "ok")
        if outcome is not None and outcome != result.outcome:
            yield ("outcome",), unexpected(result.outcome, outcome)
        if expect.culprits is not None and list(expect.culprits) != result.culprits:
            found, wanted = in_ranges(result.culprits), in_ranges(expect.culprits)
            yield ("culprits",), f"the culprits are [{found}], not [{wanted}]"
        codes = list(dict.fromkeys(finding.code for finding in result.findings))
        if missing := [code for code in expect.findings or () if code not in codes]:
            yield ("findings",), f"no finding {', '.join(missing)} among [{', '.join(codes)}]"
        if expect.findings == () and codes:
            yield ("findings",), f"there are findings: {', '.join(codes)}"
        if expect.restarts is not None and result.restarts not in expect.restarts:
            had = wording.count(result.restarts, "restart")
            yield ("restarts",), f"the run had {had}, not {expect.restarts}"
        if problem := self._out_of_bounds(self._trace.duration, expect.time):
            yield ("time",), f"the run took {problem}"

    def check_ranks(
        self, ranks: Sequence[int], expect: OfRank
    ) -> dict[ExpectKeys, dict[str, list[int]]]:
        """For each key that does not hold, returns the ranks by the sentence that says why."""
        found: defaultdict[ExpectKeys, dict[str, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for rank in ranks if expect.model_fields_set - {"counts", "group"} else ():
            for keys, text in self._check_rank(rank, expect):
                found[keys][text].append(rank)
        for kind, bounds in (expect.counts or {}).items():
            counts = self._counts(kind, expect.group)
            for rank in (rank for rank in ranks if counts[rank] not in bounds):
                text = f"made {wording.count(counts[rank], f'{kind} call')}, not {bounds}"
                found["counts", kind][text].append(rank)
        return found

    @functools.cached_property
    def _totals(self) -> list[Total]:
        totals = (total for trace in traces_of(self._result) for total in trace.totals())
        return [total for total in totals if not total.continues]

    def _counts(self, kind: str, group: tuple[int, ...] | str | None) -> Counter[int]:
        kinds, name = kinds_named(kind), set(group) if isinstance(group, tuple) else group
        is_chosen, counts = functools.cache(lambda each: each.is_selected_by(name)), Counter[int]()
        for total in self._totals:
            for rank in total.ranks if total.kind in kinds and is_chosen(total.group) else ():
                counts[rank] += total.calls
        return counts

    def _check_rank(self, rank: int, expect: OfRank) -> Iterator[tuple[ExpectKeys, str]]:
        own = self._result.ranks[rank]
        if expect.status is not None and own.status not in expect.status:
            wanted = " or ".join(expect.status)
            yield ("status",), f"[has|have] the status {own.status}, not {wanted}"
        error = own.error and f"{own.error.type}: {own.error.message}"
        for name, text in (("error", error), ("stdout", own.stdout), ("stderr", own.stderr)):
            pattern = getattr(expect, name)
            if pattern is not None and (text is None or not pattern.search(text)):
                got = f"the {name} {text[:200]!r}" if text else f"no {name}"
                yield (name,), f"[has|have] {got}, where {pattern.pattern!r} was expected"
        if "values" in expect.model_fields_set:
            actual = as_plain(self._result.values[rank])
            if own.status != "finished":
                yield ("values",), f"did not finish, where {brief(expect.values)} was expected"
            elif problem := first_mismatch(expect.values, actual, self._expect.tolerance):
                yield ("values",), f"[has|have] {problem}"
        if problem := self._out_of_bounds(self._trace.ends[rank].time, expect.time):
            yield ("time",), f"ended after {problem}"
        if not self._trace.is_real:
            yield from self._check_profile(rank, expect)

    def _check_profile(self, rank: int, expect: OfRank) -> Iterator[tuple[ExpectKeys, str]]:
        if (bounds := expect.peak_memory) is not None:
            if not (peak := self._result.ranks[rank].peak_gpu_bytes):
                yield ("peak_memory",), "used no GPU memory"
            elif bounds.min is not None and peak < bounds.min:
                yield ("peak_memory",), f"used {size_text(peak)}, less than {size_text(bounds.min)}"
            elif bounds.max is not None and peak > bounds.max:
                yield ("peak_memory",), f"used {size_text(peak)}, more than {size_text(bounds.max)}"
        if expect.step_time is not None:
            if (step := self._trace.last_step(rank)) is None:
                yield ("step_time",), "finished no optimizer step"
            elif problem := self._out_of_bounds(step.end - step.start, expect.step_time):
                yield ("step_time",), f"made step {step.number} in {problem}"

    def _out_of_bounds(self, time: int, bounds: Time | None) -> str | None:
        if bounds is None:
            return None
        trace = self._trace
        fraction = _HARDWARE_MIN_FRACTION if trace.is_real else 1
        if bounds.min is not None and time < bounds.min * fraction:
            return f"{wording.duration(time)}, less than {wording.duration(bounds.min)}"
        slack = _HARDWARE_SLACK / trace.time_scale if trace.is_real else 0
        if bounds.max is not None and time > bounds.max + slack:
            return f"{wording.duration(time)}, more than {wording.duration(bounds.max)}"
        return None
