"""The start of a search: running the plain schedule, and checking that it repeats.

It may not, if the program leaves files behind which its later runs see.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter, deque
from collections.abc import Iterator
from time import monotonic

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.harness import Case, ExploredRun
from dryrank.exploration.runs.races import RaceDetector
from dryrank.exploration.schedules.dpor import DporScheduler
from dryrank.exploration.search.state import SearchState
from dryrank.report.text import relative_path
from dryrank.result import trace_of, traces_of
from emulator.errors import InputError
from emulator.model.job import SCRATCH, Instrumentation, Job

ONE_AT_A_TIME = "so the runs were made one at a time"

_MAX_ENTRIES = 3000  # under each root, breadth first

_ADVICE = (
    f"{SCRATCH} names a folder that is new for every run. Read it from the environment, or pass "
    f"it in an argument, as in '{SCRATCH}/checkpoint' with the quotes."
)

FileListing = dict[str, tuple[int, int]]  # each path's modification time and size


def run_baseline(state: SearchState) -> None:
    """Sets `state.found` if the plain schedule fails."""
    job = state.harness.trial.job
    before = _list_files(job) if state.config.checks_determinism else None
    state.plain = first = latest = _run_plain(state)
    if before is not None and not _has_failed(state, first):
        between, latest = _list_files(job), _run_plain(state)
        state.changed_path = _changed_path(before, between, _list_files(job))
        _check_second_run(state, latest)
    if _has_failed(state, latest):
        state.found = FailingRun(latest, latest.result, number=1, repeats=latest is first)
        return
    state.detector = RaceDetector(state.harness, latest)
    state.detector.learn_noise(first, latest)


def _run_plain(state: SearchState) -> ExploredRun:
    scheduler, began = DporScheduler(state.harness.lag, ()), monotonic()
    run = state.harness.run(Case(), Instrumentation(), scheduler=scheduler)
    state.seconds_per_run = monotonic() - began
    state.plain_backtracks = scheduler.backtrack_set(trace_of(run.result))
    return run


def _check_second_run(state: SearchState, second: ExploredRun) -> None:
    if state.changed_path:
        check_still_passes(state, second)
        state.is_serial = True
        state.notices.append(
            f"{relative_path(state.changed_path)} changed while the program ran, {ONE_AT_A_TIME}, "
            f"and each saw what the last had left. {_ADVICE}"
        )
    if difference := schedule_diff.describe_nondeterminism(state.plain, second):
        # A run that resumes from the other's last checkpoint makes other calls.
        has_resumed = not second.failure and _call_counts(state.plain) != _call_counts(second)
        if has_resumed and (state.changed_path or state.config.templates):
            raise _leaked_state_error(state.changed_path, difference)
        state.is_deterministic = False
        state.notices.append(f"The program is not deterministic: {difference}")


def check_still_passes(state: SearchState, plain: ExploredRun) -> None:
    """If the plain schedule passed and fails later, earlier runs have left state behind."""
    if _has_failed(state, plain):
        symptom = f"the plain schedule passed at first, and now fails:\n\n{plain.result}"
        raise _leaked_state_error(state.changed_path, symptom)


def _has_failed(state: SearchState, plain: ExploredRun) -> bool:
    """Where faults are drawn, the user's expectation may hold only after one has fired."""
    return bool(plain.failure) and not (state.config.templates and plain.result.outcome == "ok")


def _list_files(job: Job) -> FileListing:
    """Lists the working folder, and the paths in the program's arguments and variables."""
    given = [*job.program.args, *(value for _, value in job.variables)]
    texts = (os.fspath(value) for value in given if isinstance(value, str | os.PathLike))
    paths = (text.rpartition("=")[2] for text in texts if isinstance(text, str))
    roots = [os.curdir, *(path for path in paths if path.startswith((os.sep, os.pardir)))]
    return dict(entry for root in roots for entry in itertools.islice(_walk(root), _MAX_ENTRIES))


def _walk(root: str) -> Iterator[tuple[str, tuple[int, int]]]:
    waiting = deque([root])
    while waiting:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path := waiting.popleft())
            yield os.path.normpath(path), (status.st_mtime_ns, status.st_size)
            if os.path.isdir(path) and (path == root or not os.path.islink(path)):
                with os.scandir(path) as entries:
                    first = itertools.islice(entries, max(_MAX_ENTRIES - len(waiting), 0))
                    waiting += (e.path for e in first if not e.name.startswith((".", "__pyc")))


def _changed_path(before: FileListing, between: FileListing, after: FileListing) -> str | None:
    """Returns a path that one of two runs changed."""
    by_first = (path for path in reversed(between) if between[path] != before.get(path))
    # In the first run, an old folder may only have gained a __pycache__.
    by_first = (path for path in by_first if path not in before or not os.path.isdir(path))
    by_second = (path for path in reversed(after) if after[path] != between.get(path))
    return next(itertools.chain(by_first, by_second), None)


def _call_counts(run: ExploredRun) -> Counter[object]:
    counts: Counter[object] = Counter()
    for trace in traces_of(run.result):
        for total in trace.totals():
            counts.update({(rank, total.kind): total.calls for rank in total.ranks})
    return counts


def _leaked_state_error(path: str | None, symptom: str) -> InputError:
    cause = (
        f"it finds {relative_path(path)} as the last run has left it. "
        "Remove that, unless it is a cache"
        if path
        else "it finds a file or a global as the last run has left it, or draws unseeded numbers"
    )
    return InputError(f"the program cannot be explored, as {cause}. {_ADVICE}\n\nHere, {symptom}")
