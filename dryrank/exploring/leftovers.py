"""Noticing a program that writes where its other runs would see it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator

from emulator.job import Job

_MOST_ENTRIES = 3000  # in each place, the shallowest first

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
    files = (it for it in between if between[it] != before.get(it) and not os.path.isdir(it))
    again = (it for it in reversed(after) if after[it] != between.get(it))
    return next(itertools.chain(files, again), None)
