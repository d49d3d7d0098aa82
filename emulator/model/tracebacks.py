"""A formatted traceback that still knows its frames, and can be sent to another process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import TracebackException
from typing import NamedTuple


class TracebackEntry(NamedTuple):
    """One stack frame, or the headings and messages between two frames."""

    text: str  # whole lines, as Python prints them
    file: str | None = None  # set only for a stack frame


@dataclass(frozen=True)
class Traceback:
    """A `TracebackException` itself can't be hashed, and holds a class that may not unpickle."""

    entries: tuple[TracebackEntry, ...]

    @classmethod
    def of(cls, exception: TracebackException) -> Traceback:
        files = {
            text: frame.filename
            for link in chain_of(exception)
            for frame in link.stack
            for text in link.stack.from_list([frame]).format()
        }
        entries: list[TracebackEntry] = []
        for are_frames, texts in itertools.groupby(exception.format(), files.__contains__):
            if are_frames:
                entries += [TracebackEntry(text, files[text]) for text in texts]
            else:
                entries.append(TracebackEntry("".join(texts)))
        return cls(tuple(entries))

    @classmethod
    def without_frames(cls, text: str) -> Traceback:
        return cls((TracebackEntry(text),))

    @functools.cached_property
    def text(self) -> str:
        return "".join(entry.text for entry in self.entries)


def chain_of(exception: TracebackException) -> Iterator[TracebackException]:
    """Yields the exception, and all those that caused it or were being handled."""
    pending = [exception]
    while pending:
        yield (link := pending.pop())
        pending += [other for other in (link.__cause__, link.__context__) if other is not None]
