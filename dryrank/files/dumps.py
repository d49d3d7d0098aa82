"""Writing a run's Flight Recorder dumps into a folder."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from dryrank.files.writing import write_output
from emulator.comm.recorder.own_files import was_written_by_dryrank
from emulator.errors import InputError, MachineError
from emulator.incidents.vocabulary import RECORDERS
from emulator.incidents.writing import DumpWriter
from emulator.model.trace.trace import Trace

_DUMP_NAME = re.compile(r"rank_[0-9]+")


def check_folder(folder: str) -> list[Path]:
    """Returns the dumps that an earlier run left in the folder. A real job's are never replaced."""
    path = Path(folder)
    try:
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest}: is not a folder; dumps are a file for each rank")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"{folder}: permission denied")
        files = (file for each in _dump_folders(path) if each.is_dir() for file in each.iterdir())
        earlier = [file for file in files if _DUMP_NAME.fullmatch(file.name)]
        if foreign := next((file for file in earlier if not was_written_by_dryrank(file)), None):
            raise InputError(f"{foreign}: dryrank did not write this, and will not replace it")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    return earlier


def is_needed_for_dumps(file: str, folder: str) -> bool:
    """Whether a dump, or a folder that leads to one, could be written at this path."""
    path, home = Path(os.path.realpath(file)), Path(os.path.realpath(folder))
    folders = _dump_folders(home)
    is_a_dump = path.parent in folders and _DUMP_NAME.fullmatch(path.name) is not None
    return is_a_dump or path in folders or path in home.parents


def _dump_folders(folder: Path) -> list[Path]:
    return [folder, *(folder / name for name in RECORDERS)]


def write_dumps(trace: Trace, folder: str) -> list[int]:
    """Returns the ranks that crashed, and so leave no dump."""
    earlier, writer = check_folder(folder), DumpWriter(trace)
    # torch's analyzer reads one backend's dumps at a time, so several get a subfolder each.
    is_mixed = len(writer.backends) > 1
    places = {name: Path(folder, name) if is_mixed else Path(folder) for name in writer.backends}
    files = {
        place / f"rank_{rank}": (rank, backend)
        for backend, place in places.items()
        for rank in writer.living
    }
    try:
        for backend, place in places.items():
            place.mkdir(parents=True, exist_ok=True)
            needed = len(writer.dump(writer.living[0], backend)) * len(writer.living)
            if needed > (free := shutil.disk_usage(place).free):
                sizes = f"about {needed >> 20:,} MiB, and {free >> 20:,} MiB are free"
                raise MachineError(f"{folder}: the dumps need {sizes}")
        for file in set(earlier) - files.keys():
            file.unlink()
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    for file, (rank, backend) in files.items():
        write_output(file, writer.dump(rank, backend))
    return writer.dead
