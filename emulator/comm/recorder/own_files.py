"""Telling the dumps that dryrank wrote from a real job's, which it never replaces."""

from __future__ import annotations

from pathlib import Path

from emulator.comm.recorder.contents import Contents, as_pickle

_MARK = "written_by_dryrank"


def as_a_file(contents: Contents) -> bytes:
    return as_pickle({_MARK: True, **contents})


def was_written_by_dryrank(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return _MARK.encode() in stream.read(64)


def write_for_a_rank(path: str, dump: bytes) -> str | None:
    """Returns what the rank logs if that fails.

    The variable that names the file may be left over from the very job that is being reproduced.
    """
    file = Path(path)
    try:
        if file.exists() and not was_written_by_dryrank(file):
            return f"dryrank did not write {path}, and will not replace it with a dump"
        file.write_bytes(dump)
    except OSError:
        return f"Error opening file for writing Flight Recorder debug info: {path}"
    return None
