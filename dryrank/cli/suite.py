"""Many scenarios in a row: finding them, showing progress, and summing up."""

from __future__ import annotations

import enum
import os
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from dryrank.api import keep_warm
from dryrank.cli.judgement import Judge, Judgement
from dryrank.cli.terminal import ExitStatus, show, write
from dryrank.files.kinds import is_a_report_or_replay
from dryrank.inputs import trials
from dryrank.inputs.targets import SCENARIO_SUFFIXES
from dryrank.report.text import printable
from dryrank.result import FORMAT, Result
from emulator.errors import InputError, MachineError
from emulator.model.faults.fault import ON_THE_NETWORK
from emulator.runtime.output import Echo
from emulator.scenario import limits
from hwmode.launch.worker_pool import has_room_for, keep_worker_pool
from hwmode.settings import NeedsPrivileges

_SCENARIO_KEY = re.compile(rb'(?i)"(world|mesh|cluster|steps|script|entry|expect)"\s*:')

Suite = dict[str, trials.Trial | InputError]  # by file


class Standing(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    SKIPPED = "skipped"  # a fault cannot be made real
    UNAVAILABLE = "unavailable"  # the machine falls short
    INVALID = "invalid"


def standing_of(passed: bool, result: Result) -> Standing:
    if result.outcome == "undecided":
        return Standing.UNDECIDED
    return Standing.PASSED if passed else Standing.FAILED


@dataclass(frozen=True)
class Entry:
    file: str
    name: str
    standing: Standing
    summary: str
    seconds: float = 0
    judgement: Judgement | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "name": self.name,
            "status": self.standing.value,
            "summary": self.summary,
            "seconds": round(self.seconds, 3),
            "result": self.judgement and self.judgement.to_dict(),
        }


def find_scenarios(target: str) -> Iterator[str]:
    """In a folder, names that start with a dot or an underscore are left out."""
    if not os.path.isdir(target):
        yield target
        return
    for folder, inner, names in os.walk(target):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "_")))
        for path in (Path(folder, name) for name in sorted(names) if name[0] not in "._"):
            if path.suffix.lower() in SCENARIO_SUFFIXES and not _is_other_json(path):
                yield str(path)


def _is_other_json(path: Path) -> bool:
    """Results, settings and schemas often lie beside scenarios."""
    if path.suffix.lower() != ".json" or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    if is_a_report_or_replay(path):
        return True
    with path.open("rb") as file:
        text = file.read(limits.FILE_BYTES).replace(b"\0", b"")
    return b'"$defs"' in text or not _SCENARIO_KEY.search(text)


def judge_one(file: str, trial: trials.Trial, judge: Judge, echo: Echo | None = None) -> Entry:
    began = monotonic()
    try:
        judgement = judge(trial, echo)
    except NeedsPrivileges as error:
        return Entry(file, trial.name, Standing.SKIPPED, str(error))
    except MachineError as error:
        return Entry(file, trial.name, Standing.UNAVAILABLE, str(error))
    standing = standing_of(judgement.passed, judgement.result)
    return Entry(file, trial.name, standing, judgement.summary, monotonic() - began, judgement)


def load_suite(targets: Sequence[str], settings: trials.Settings) -> Suite:
    files = list(dict.fromkeys(file for target in targets for file in find_scenarios(target)))
    if not files:
        raise InputError(f"{targets[0]}: no scenario (.yaml, .yml or .json) is in this folder")
    loaded: Suite = {}
    for file in files:
        try:
            loaded[file] = trials.of_scenario(file, settings)
        except InputError as error:
            loaded[file] = error
    return loaded


def run_suite(loaded: Suite, judge: Judge, entries: list[Entry]) -> None:
    """Adds to `entries` as it goes, so that an interrupted suite keeps what it has."""
    with keep_warm(), keep_worker_pool(_most_real_ranks(list(loaded.values()))):
        for number, (file, trial) in enumerate(loaded.items(), start=1):
            count = f"[{number:{len(str(len(loaded)))}}/{len(loaded)}]"
            if isinstance(trial, InputError):
                entries.append(Entry(file, file, Standing.INVALID, str(trial)))
            else:
                _show_for_now(f"{count} {'running':11} {file}")
                entries.append(judge_one(file, trial, judge))
                _show_for_now("")
            entry = entries[-1]
            outcome = entry.summary if entry.standing is Standing.PASSED else ""
            took = (
                f"  ({outcome}{'; ' * bool(outcome)}{entry.seconds:.2f} s)"
                if entry.judgement
                else ""
            )
            show(f"{count} {entry.standing.value:11} {file}{took}")


def _most_real_ranks(loaded: Sequence[trials.Trial | InputError]) -> int:
    jobs = [each.job for each in loaded if isinstance(each, trials.Trial)]
    real = [job for job in jobs if not any(fault.kind in ON_THE_NETWORK for fault in job.faults)]
    return max((job.world for job in real if has_room_for(job.world)), default=0)


def _show_for_now(text: str) -> None:
    if sys.stdout.isatty():
        width = os.get_terminal_size().columns or 80
        write(sys.stdout, f"\r\x1b[K{printable(text)[: width - 1]}")


def sum_up(entries: Sequence[Entry], seconds: float) -> str:
    parts = []
    for entry in entries:
        if entry.standing is not Standing.PASSED and entry.judgement is not None:
            text = textwrap.indent(entry.judgement.text, "    ")
            parts.append(f"\n{entry.standing.value}: {entry.file}\n\n{text}\n")
    others = [it for it in entries if it.judgement is None]
    for entry in others:
        where = "" if entry.summary.startswith(entry.file) else f"{entry.file}: "
        parts.append(f"{entry.standing.value}: {where}{entry.summary}")
    counts = Counter(entry.standing for entry in entries)
    tally = ", ".join(
        f"{counts[standing]} {standing.value}" for standing in Standing if counts[standing]
    )
    return "\n".join(
        ["", *parts, *[""] * bool(others), f"{tally or 'nothing ran'} in {seconds:.1f} s"]
    )


def exit_status(*standings: Standing) -> ExitStatus:
    """A skip does not fail a suite, unless nothing else is in it."""
    if Standing.INVALID in standings:
        return ExitStatus.BAD_INPUT
    if Standing.FAILED in standings:
        return ExitStatus.FAILED
    is_open = Standing.UNAVAILABLE in standings or Standing.UNDECIDED in standings
    return ExitStatus.NO_VERDICT if is_open or Standing.PASSED not in standings else ExitStatus.OK


def to_dict(entries: Sequence[Entry]) -> dict[str, Any]:
    return {"format": FORMAT, "scenarios": [entry.to_dict() for entry in entries]}
