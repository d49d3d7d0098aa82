"""Finding each rank's dumps among the files and folders that the user names."""

from __future__ import annotations

import codecs
import io
import os
import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from emulator.errors import InputError
from emulator.incidents import fields
from emulator.incidents.dump import Dump, InternTable
from emulator.incidents.plain_data import FILE_BYTES, UnreadableDump
from emulator.incidents.reading import MOST_RANKS, read_dump

_SHOWN = 10
_JSON_DUMP = re.compile(
    rb'(\xef\xbb\xbf)?\s*[\[{].*"(entries|pg_config|profiling_name|nccl_comm_state)"', re.DOTALL
)
# A log has runs of zeros too, where several nodes have appended to it.
_BINARY = re.compile(rb"\A[^\0].{0,14}\0|[\x01-\x06\x0e-\x1a]", re.DOTALL)
_RANK = r"rank[-_=.]?([0-9]+)"


class SkippedFile(NamedTuple):
    file: str
    why: str
    rank: int | None = None  # the rank whose dump the file seems to be

    def __str__(self) -> str:
        return f"{fields.text(self.file)} was left out: {self.why}"


@dataclass
class DumpSet:
    """All the dumps of one job."""

    dumps: dict[int, list[Dump]] = field(default_factory=dict)  # by rank, one for each backend
    skipped: list[SkippedFile] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # those that hold a dump, or seem to
    digest: str = ""

    @property
    def damaged(self) -> set[int]:
        """Ranks that did leave a file, but none that could be read."""
        return {file.rank for file in self.skipped if file.rank is not None} - self.dumps.keys()


def describe(skipped: list[SkippedFile]) -> list[str]:
    """Names every skipped file that seems to be a rank's dump, and the first few others."""
    unrelated = [file for file in skipped if file.rank is None]
    shown = [file for file in skipped if file.rank is not None] + unrelated[:_SHOWN]
    lines = list(map(str, shown))
    if more := len(skipped) - len(shown):
        lines.append(f"{more:,} more files were left out")
    return lines


def is_text(path: Path) -> bool:
    """Whether the file may be a log. A dump in JSON has one of its keys near its start."""
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            start = file.read(4096)
    except OSError:
        return False
    if path.suffix == ".gz" or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    is_a_dump = start.startswith(pickle.PROTO) or _JSON_DUMP.match(start)
    return bool(start) and not is_a_dump and not (b"\0" in start and _BINARY.search(start))


def load_dumps(files: Iterable[Path]) -> DumpSet:
    dump_set, interned, digests = DumpSet(), InternTable(), []
    chosen: dict[tuple[int, str], tuple[Path, Dump]] = {}  # by rank and backend
    for path in files:
        rank = _rank_in(path)
        try:
            dump = read_dump(data := _content(path), interned)
        except UnreadableDump as error:
            dump_set.skipped.append(SkippedFile(str(path), str(error), rank))
            continue
        dump_set.files.append(path)
        if rank is None or not _could_be_of(rank, dump):
            why = f"its name says rank {rank}, which is in none of its groups"
            if rank is None:
                why = f"its name holds no rank below {MOST_RANKS:,}"
            dump_set.skipped.append(SkippedFile(str(path), why))
            continue
        digests.append((rank, xxhash.xxh3_64_intdigest(data)))
        if other := chosen.get((rank, dump.backend)):
            both = sorted([(path, dump), other], key=lambda pair: _preference(pair[1]))
            (dropped_path, dropped), (path, dump) = both
            if _preference(dropped)[0] != _preference(dump)[0]:
                why = f"{fields.text(str(path))} is a later dump of rank {rank}"
                dump_set.skipped.append(SkippedFile(str(dropped_path), why))
        chosen[rank, dump.backend] = path, dump
    for (rank, _), (_, dump) in sorted(chosen.items()):
        dump_set.dumps.setdefault(rank, []).append(dump)
    # A skipped file counts as a rank's damaged dump only if it is named like the good dumps.
    patterns = {_pattern(path) for path, _ in chosen.values()}
    dump_set.skipped = [
        file if _pattern(Path(file.file)) in patterns else file._replace(rank=None)
        for file in dump_set.skipped
    ]
    dump_set.files += (Path(file.file) for file in dump_set.skipped if file.rank is not None)
    dump_set.digest = xxhash.xxh3_128_hexdigest(repr(sorted(digests)).encode())
    return dump_set


def files_in(paths: Iterable[str]) -> list[Path]:
    found: list[Path] = []

    def keep_unreadable_folder(error: OSError) -> None:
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
        for folder, subfolders, names in os.walk(path, onerror=keep_unreadable_folder):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            found += (Path(folder, name) for name in sorted(names) if not name.startswith("."))
    return list(dict.fromkeys(found))


def _content(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableDump("it is not a file that can be read")
        if path.stat().st_size > FILE_BYTES:
            raise UnreadableDump(f"it is larger than {FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableDump(str(error.strerror).lower()) from None


def _rank_in(path: Path) -> int | None:
    """Returns the number after "rank", or else the last number in the file's or folder's name."""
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


def _preference(dump: Dump) -> tuple[int, bool]:
    """Orders a rank's dumps: the latest is preferred, and then the one that has stacks."""
    return max(dump.posted, default=0), any(site.frames for site in dump.sites)
