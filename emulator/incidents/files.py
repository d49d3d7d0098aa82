"""From the files and folders that the user names to each rank's dumps."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from emulator.errors import InputError
from emulator.incidents import fields
from emulator.incidents.dump import Dump
from emulator.incidents.entries import Catalogue
from emulator.incidents.plain_data import FILE_BYTES, Unreadable
from emulator.incidents.reading import MOST_RANKS, read_dump

_SHOWN = 10
_RANK = r"rank[-_=.]?([0-9]+)"


class Skipped(NamedTuple):
    file: str
    why: str
    rank: int | None = None  # whose dump it seems to be

    def __str__(self) -> str:
        return f"{fields.text(self.file)} was left out: {self.why}"


@dataclass
class Evidence:
    dumps: dict[int, list[Dump]] = field(default_factory=dict)  # by rank, one for each backend
    skipped: list[Skipped] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # all that hold a dump, or seem to
    digest: str = ""

    @property
    def damaged(self) -> set[int]:
        """Ranks that did leave a file, but none that could be read."""
        return {it.rank for it in self.skipped if it.rank is not None} - self.dumps.keys()


def describe(skipped: list[Skipped]) -> list[str]:
    """Files that seem to be a rank's are all named, and of the others the first few."""
    strays = [it for it in skipped if it.rank is None]
    shown = [it for it in skipped if it.rank is not None] + strays[:_SHOWN]
    more = len(skipped) - len(shown)
    return [*map(str, shown), *[f"{more:,} more files were left out"] * (more > 0)]


def gather(paths: Iterable[str]) -> Evidence:
    evidence, catalogue, digests = Evidence(), Catalogue(), []
    chosen: dict[tuple[int, str | None], tuple[Path, Dump]] = {}
    for path in _files(paths):
        rank = _rank_in(path)
        try:
            dump = read_dump(data := _content(path), catalogue)
        except Unreadable as error:
            evidence.skipped.append(Skipped(str(path), str(error), rank))
            continue
        evidence.files.append(path)
        if rank is None or not _could_be_of(rank, dump):
            why = f"its name holds no rank below {MOST_RANKS:,}"
            why = (
                why
                if rank is None
                else f"its name says rank {rank}, which is in none of its groups"
            )
            evidence.skipped.append(Skipped(str(path), why))
            continue
        digests.append((rank, xxhash.xxh3_64_intdigest(data)))
        if rival := chosen.get((rank, dump.backend)):
            loser, (path, dump) = sorted([(path, dump), rival], key=lambda it: _worth(it[1]))
            if _worth(loser[1])[0] != _worth(dump)[0]:
                why = f"{fields.text(str(path))} is a later dump of rank {rank}"
                evidence.skipped.append(Skipped(str(loser[0]), why))
        chosen[rank, dump.backend] = path, dump
    if not chosen:
        reasons = "".join(f"\n  {line}" for line in describe(evidence.skipped))
        raise InputError(f"found no Flight Recorder dump{reasons}")
    for (rank, _), (_, dump) in sorted(chosen.items(), key=lambda it: (it[0][0], it[0][1] or "")):
        evidence.dumps.setdefault(rank, []).append(dump)
    # A log that has a number in its name says nothing of that rank.
    patterns = {_pattern(path) for path, _ in chosen.values()}
    evidence.skipped = [
        it if _pattern(Path(it.file)) in patterns else it._replace(rank=None)
        for it in evidence.skipped
    ]
    evidence.files += (Path(it.file) for it in evidence.skipped if it.rank is not None)
    evidence.digest = xxhash.xxh3_128_hexdigest(repr(sorted(digests)).encode())
    return evidence


def _files(paths: Iterable[str]) -> list[Path]:
    found: list[Path] = []

    def name_it_too(error: OSError) -> None:
        found.append(Path(error.filename))

    for path in paths:
        try:
            os.stat(path)
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"{fields.text(path)}: {why}") from None
        if not os.path.isdir(path):
            found.append(Path(path))
            continue
        for folder, inner, names in os.walk(path, onerror=name_it_too):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            found += (Path(folder, name) for name in sorted(names) if not name.startswith("."))
    return list(dict.fromkeys(found))


def _content(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise Unreadable("it is not a file that can be read")
        if path.stat().st_size > FILE_BYTES:
            raise Unreadable(f"it is larger than {FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(str(error.strerror).lower()) from None


def _rank_in(path: Path) -> int | None:
    """The number after the word "rank", or else the last number of the name or of its folder."""
    name, folder = path.name, path.parent.name
    for pattern, text in (
        *((_RANK, name), (f"^{_RANK}$", folder)),
        *(("[0-9]+", name), (_RANK, folder), ("[0-9]+", folder)),
    ):
        if numbers := re.findall(pattern, text, re.IGNORECASE):
            return rank if (rank := int(numbers[-1])) < MOST_RANKS else None
    return None


def _could_be_of(rank: int, dump: Dump) -> bool:
    """A copy with a date in its name must not pass for one more rank."""
    listed = [members for name, members in dump.members.items() if name]
    return not listed or any(rank in members for members in listed)


def _pattern(path: Path) -> str:
    return re.sub(r"[0-9]+", "0", path.name)


def _worth(dump: Dump) -> tuple[int, bool]:
    """Of a rank's several dumps the latest counts, and of its two forms the one with stacks."""
    return max(dump.posted, default=0), any(site.frames for site in dump.sites)
