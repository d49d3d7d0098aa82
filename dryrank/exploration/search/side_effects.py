"""Detecting a program that leaves files behind which its later runs would see."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter, deque
from collections.abc import Iterator

from dryrank.exploration.runs.run import ExploredRun
from dryrank.report.text import relative_path
from dryrank.result import traces_of
from emulator.errors import InputError
from emulator.model.job import SCRATCH, Job

_MAX_ENTRIES = 3000  # under each root, breadth first

ADVICE = (
    f"{SCRATCH} names a folder that is new for every run. Read it from the environment, or pass "
    f"it in an argument, as in '{SCRATCH}/checkpoint' with the quotes."
)

FileListing = dict[str, tuple[int, int]]  # each path's modification time and size


def list_files(job: Job) -> FileListing:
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


def changed_path(before: FileListing, between: FileListing, after: FileListing) -> str | None:
    """Returns a path that one of two runs changed."""
    by_first = (path for path in reversed(between) if between[path] != before.get(path))
    # In the first run, an old folder may only have gained a __pycache__.
    by_first = (path for path in by_first if path not in before or not os.path.isdir(path))
    by_second = (path for path in reversed(after) if after[path] != between.get(path))
    return next(itertools.chain(by_first, by_second), None)


def make_same_calls(one: ExploredRun, other: ExploredRun) -> bool:
    """False for a run that resumes from the other's last checkpoint. Values are ignored."""
    return _call_counts(one) == _call_counts(other)


def _call_counts(run: ExploredRun) -> Counter[object]:
    counts: Counter[object] = Counter()
    for trace in traces_of(run.result):
        for total in trace.totals():
            counts.update({(rank, total.kind): total.calls for rank in total.ranks})
    return counts


def leaked_state_error(path: str | None, symptom: str) -> InputError:
    cause = (
        f"it finds {relative_path(path)} as the last run has left it. "
        "Remove that, unless it is a cache"
        if path
        else "it finds a file or a global as the last run has left it, or draws unseeded numbers"
    )
    return InputError(f"the program cannot be explored, as {cause}. {ADVICE}\n\nHere, {symptom}")
