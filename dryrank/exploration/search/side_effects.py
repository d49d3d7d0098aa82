"""Noticing a program that writes where its other runs would see it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter, deque
from collections.abc import Iterator

from dryrank.exploration.runs.run import Run
from dryrank.report.text import shorten
from dryrank.result import traces_of
from emulator.errors import InputError
from emulator.model.job import SCRATCH, Job

_MOST_ENTRIES = 3000  # in each place, the shallowest first

ADVICE = (
    f"{SCRATCH} names a folder that is new for every run. Read it from the environment, or pass "
    f"it in an argument, as in '{SCRATCH}/checkpoint' with the quotes."
)

Listing = dict[str, tuple[int, int]]


def look(job: Job) -> Listing:
    """At the working folder, and at the paths that the program is given."""
    given = [*job.program.args, *(value for _, value in job.variables)]
    texts = (os.fspath(it) for it in given if isinstance(it, str | os.PathLike))
    paths = (text.rpartition("=")[2] for text in texts if isinstance(text, str))
    places = [os.curdir, *(it for it in paths if it.startswith((os.sep, os.pardir)))]
    return dict(entry for it in places for entry in itertools.islice(_walk(it), _MOST_ENTRIES))


def _walk(place: str) -> Iterator[tuple[str, tuple[int, int]]]:
    waiting = deque([place])
    while waiting:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path := waiting.popleft())
            yield os.path.normpath(path), (status.st_mtime_ns, status.st_size)
            if os.path.isdir(path) and (path == place or not os.path.islink(path)):
                with os.scandir(path) as entries:
                    some = itertools.islice(entries, max(_MOST_ENTRIES - len(waiting), 0))
                    waiting += (it.path for it in some if not it.name.startswith((".", "__pyc")))


def written(before: Listing, between: Listing, after: Listing) -> str | None:
    """A path that two runs have changed. A folder may have only got a __pycache__ in the first."""
    changed = (it for it in reversed(between) if between[it] != before.get(it))
    files = (it for it in changed if it not in before or not os.path.isdir(it))
    again = (it for it in reversed(after) if after[it] != between.get(it))
    return next(itertools.chain(files, again), None)


def do_the_same_work(one: Run, other: Run) -> bool:
    """Values aside. A run that resumes from the other's last checkpoint does not."""
    return _work(one) == _work(other)


def _work(run: Run) -> Counter[object]:
    calls: Counter[object] = Counter()
    for total in (it for trace in traces_of(run.result) for it in trace.totals()):
        calls.update({(rank, total.kind): total.calls for rank in total.ranks})
    return calls


def cannot_start_afresh(path: str | None, symptom: str) -> InputError:
    cause = (
        f"it finds {shorten(path)} as the last run has left it. Remove that, unless it is a cache"
        if path
        else "it finds a file or a global as the last run has left it, or draws unseeded numbers"
    )
    return InputError(f"the program cannot be explored, as {cause}. {ADVICE}\n\nHere, {symptom}")
