"""Reading a log in bounded memory, and telling each line's writer from the prefixes that it has."""

from __future__ import annotations

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

BLOCK = 1 << 16
LONGEST_LINE = 4000

# Each starts with a fixed character, which makes the search fast. A paste may have lost the escape.
_COLOURS = re.compile(
    r"\x00|\x1b\[[0-9;?]{0,20}[A-Za-z]|\\(?:u001b|x1b)\[[0-9;]{1,20}m|\[[0-9;]{1,20}m"
)
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,6})\]: ?")
_TIME = r"\d{4}-\d\d-\d\d[T _]\d\d:\d\d:\d\d[.,\d]{0,10}(?:Z|[+-]\d\d:?\d\d)?"
# What tools put before a line. The group is the part that tells writers apart.
_PREFIX = re.compile(
    "|".join(
        [
            rf"\[?{_TIME}\]?\s(?:std(?:out|err) [FP] )?()",  # Kubernetes and others
            r"(?:> |`+|\[\d+\] )()",  # a quotation in an issue
            r" {0,6}(\d{1,6}): ",  # srun --label
            r"\[(\d+,\d+)\]<std(?:out|err)>: ?",  # mpirun --tag-output
            r"\[([a-z_]{1,30}\d{1,4})\]:",  # torchrun --tee
            r"\[(pod/[^\]\s]{1,200})\] ",  # kubectl logs --prefix
            r"\((?:[^()\s]{1,80} )?(pid=\d+(?:, ip=[^()\s]{1,120})?)\) ?",  # Ray
            r"([a-z][\w.-]{0,60}\d) {0,20}\| ",  # docker compose
            r"([a-z][a-z0-9.-]{0,60}\d[a-z0-9.-]{0,60}|\d{1,3}(?:\.\d{1,3}){3}): ",  # pdsh
        ]
    )
)


class Source(NamedTuple):
    """Whatever wrote a line, as far as its file and its prefixes tell."""

    file: str
    labels: tuple[str, ...] = ()
    rank: int | None = None  # which torch itself has put before the line


class Line(NamedTuple):
    source: Source
    number: int
    text: str  # without the prefixes
    is_bare: bool  # it had none, and so may be the rest of the line before


def blocks(path: Path, note_progress: Callable[[int], object]) -> Iterator[str]:
    """Yields the text in pieces that end with a line, or with an entry if a line is endless."""
    with path.open("rb") as raw:
        data = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if path.suffix == ".gz" else raw
        encoding = json.detect_encoding(data.peek(4)[:4])
        text, rest, done = io.TextIOWrapper(data, encoding, "replace", newline=""), "", 0
        while more := text.read(BLOCK):
            rest += more
            end = max(rest.rfind("\n"), rest.rfind("\r")) + 1 or max(rest.rfind("[rank"), 0)
            end = end if len(rest) - end < BLOCK else len(rest)
            yield rest[:end]
            rest = rest[end:]
            note_progress(raw.tell() - done)
            done = raw.tell()
        yield rest


def lines_of(block: str, file: str, first: int) -> Iterator[Line]:
    """A progress bar or another rank may have written before an entry, on the same line."""
    for number, whole in enumerate(_COLOURS.sub("", block).split("\n"), start=first):
        for part in filter(None, whole.split("\r")):
            head, *tagged = _GLOBAL_RANK.split(part)
            labels, text = _without_prefixes(head)
            if text.strip():
                yield Line(Source(file, labels), number, text[:LONGEST_LINE], text == head)
            before = ""
            for rank, text in zip(tagged[::2], tagged[1::2], strict=True):
                # Two ranks' prefixes may come before either's text.
                own = int(rank) if before in ("", rank) else None
                before = "" if text else rank
                if text:
                    yield Line(Source(file, labels, own), number, text[:LONGEST_LINE], False)


def _without_prefixes(text: str) -> tuple[tuple[str, ...], str]:
    labels, at = list[str](), 0
    while at < LONGEST_LINE and (found := _PREFIX.match(text, at)):
        labels += filter(None, found.groups())
        at = found.end()
    return tuple(labels), text[at:]
