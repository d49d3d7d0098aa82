"""Many scenarios in a row: finding them, running them, and summing up."""

from __future__ import annotations

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dryrank.api import keep_warm
from dryrank.cli.judgement import Judge, ScenarioRun, run_and_judge
from dryrank.cli.progress_bars import status_line
from dryrank.cli.terminal import print_out
from dryrank.files.kinds import is_a_report_or_replay
from dryrank.inputs import trials
from dryrank.inputs.targets import SCENARIO_SUFFIXES
from dryrank.report.records import ScenarioStatus
from emulator.errors import InputError
from emulator.scenario import limits
from hwmode.launch.worker_pool import has_room_for, keep_worker_pool

if TYPE_CHECKING:
    from dryrank.report.schema import SuiteFile

_SCENARIO_KEY = re.compile(rb'(?i)"(world|mesh|cluster|steps|script|entry|expect)"\s*:')

Suite = dict[str, trials.Trial | InputError]  # by file


def find_scenarios(target: str) -> Iterator[str]:
    """In a folder, names that start with a dot or an underscore are left out."""
    if not os.path.isdir(target):
        yield target
        return
    for folder, subfolders, names in os.walk(target):
        subfolders[:] = sorted(name for name in subfolders if name[0] not in "._")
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


def load_suite(targets: Sequence[str], settings: trials.RunSettings) -> Suite:
    files = list(dict.fromkeys(file for target in targets for file in find_scenarios(target)))
    if not files:
        raise InputError(f"{targets[0]}: no scenario (.yaml, .yml or .json) is in this folder")
    suite: Suite = {}
    for file in files:
        try:
            suite[file] = trials.trial_of_scenario(file, settings)
        except InputError as error:
            suite[file] = error
    return suite


def run_suite(suite: Suite, judge: Judge, runs: list[ScenarioRun]) -> None:
    """Appends to `runs` as it goes, so that an interrupted suite keeps what it has."""
    with keep_warm(), keep_worker_pool(_largest_hardware_world(suite.values())):
        for number, (file, trial) in enumerate(suite.items(), start=1):
            counter = f"[{number:{len(str(len(suite)))}}/{len(suite)}]"
            if isinstance(trial, InputError):
                run = ScenarioRun(file, file, ScenarioStatus.INVALID, str(trial))
            else:
                with status_line(f"{counter} {'running':11} {file}"):
                    run = run_and_judge(file, trial, judge)
            runs.append(run)
            outcome = f"{run.summary}; " if run.status is ScenarioStatus.PASSED else ""
            details = f"  ({outcome}{run.seconds:.2f} s)" if run.judgement else ""
            print_out(f"{counter} {run.status.value:11} {file}{details}")


def _largest_hardware_world(loaded: Iterable[trials.Trial | InputError]) -> int:
    jobs = [trial.job for trial in loaded if isinstance(trial, trials.Trial)]
    return max((job.world for job in jobs if has_room_for(job.world)), default=0)


def render_totals(runs: Sequence[ScenarioRun], seconds: float) -> str:
    """Repeats what did not pass, and then counts each status."""
    lines = [""]
    for run in runs:
        if run.status is not ScenarioStatus.PASSED and run.judgement is not None:
            text = textwrap.indent(run.judgement.text, "    ")
            lines.append(f"\n{run.status.value}: {run.file}\n\n{text}\n")
    if not_run := [run for run in runs if run.judgement is None]:
        for run in not_run:
            where = "" if run.summary.startswith(run.file) else f"{run.file}: "
            lines.append(f"{run.status.value}: {where}{run.summary}")
        lines.append("")
    counts = Counter(run.status for run in runs)
    tally = ", ".join(f"{counts[s]} {s.value}" for s in ScenarioStatus if counts[s])
    return "\n".join([*lines, f"{tally or 'nothing ran'} in {seconds:.1f} s"])


def suite_file(runs: Sequence[ScenarioRun]) -> SuiteFile:
    from dryrank.report.schema import SuiteEntry, SuiteFile  # late, as few runs write a file

    entries = [
        SuiteEntry(
            file=run.file,
            name=run.name,
            status=run.status.value,
            summary=run.summary,
            seconds=round(run.seconds, 3),
            result=run.judgement.build_file() if run.judgement else None,
        )
        for run in runs
    ]
    return SuiteFile(scenarios=entries)
