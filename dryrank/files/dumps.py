"""Writing a run's Flight Recorder dumps into a folder."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from dryrank.files.writing import write_for_the_user
from emulator.errors import InputError, MachineError
from emulator.incidents.vocabulary import RECORDERS
from emulator.incidents.writing import MARK, DumpWriter
from emulator.model.trace.records import Trace

_NAME = re.compile(r"rank_[0-9]+")


def check_folder(folder: str) -> list[Path]:
    """Gives the dumps of an earlier run that lie there. A real job's are never replaced."""
    path = Path(folder)
    try:
        nearest = next(it for it in (path, *path.absolute().parents) if it.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest}: is not a folder; dumps are a file for each rank")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"{folder}: permission denied")
        folders = [it for it in (path, *(path / name for name in RECORDERS)) if it.is_dir()]
        earlier = [it for each in folders for it in each.iterdir() if _NAME.fullmatch(it.name)]
        if foreign := next((file for file in earlier if not _is_our_own(file)), None):
            raise InputError(f"{foreign}: dryrank did not write this, and will not replace it")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    return earlier


def is_needed_for_dumps(file: str, folder: str) -> bool:
    """Whether a dump, or a folder that leads to one, could come to lie there."""
    path, home = Path(os.path.realpath(file)), Path(os.path.realpath(folder))
    folders = [home, *(home / name for name in RECORDERS)]
    is_a_dump = path.parent in folders and _NAME.fullmatch(path.name) is not None
    return is_a_dump or path in folders or path in home.parents


def _is_our_own(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return MARK.encode() in stream.read(64)


def write_dumps(trace: Trace, folder: str) -> list[int]:
    """Gives the ranks that leave none."""
    earlier, recorders = check_folder(folder), DumpWriter(trace)
    is_mixed = len(recorders.backends) > 1  # torch's analyzer reads one backend's at a time
    files = {
        Path(folder, backend * is_mixed, f"rank_{rank}"): (rank, backend)
        for backend in recorders.backends
        for rank in recorders.living
    }
    try:
        for backend in recorders.backends:
            (place := Path(folder, backend * is_mixed)).mkdir(parents=True, exist_ok=True)
            needed = len(recorders.dump(recorders.living[0], backend)) * len(recorders.living)
            if needed > (free := shutil.disk_usage(place).free):
                sizes = f"about {needed >> 20:,} MiB, and {free >> 20:,} MiB are free"
                raise MachineError(f"{folder}: the dumps need {sizes}")
        for file in set(earlier) - files.keys():
            file.unlink()
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    for file, (rank, backend) in files.items():
        write_for_the_user(file, recorders.dump(rank, backend))
    return recorders.dead
