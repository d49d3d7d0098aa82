"""Showing ranks the timestamps of the run's files in virtual time. On disk they stay real."""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.serialization

from emulator.model import open_flags
from emulator.model.source import Origin, origin
from emulator.model.units import SECOND
from emulator.runtime.current_rank import current, driving
from emulator.runtime.files.clock import FileClock
from emulator.runtime.files.overlay.calls import real_stat
from emulator.runtime.patches import Patches

_STAT_OF_AN_ENTRY = os.DirEntry.stat


def _file_clock() -> FileClock | None:
    """Returns None outside a rank, and in a rank's child processes, which have the real clock."""
    rank = current()
    return None if rank is None or rank.is_in_a_fork else rank.part(FileClock)


def _stat(real: Callable[..., os.stat_result], /, *args: Any, **kwargs: Any) -> os.stat_result:
    status, clock = real(*args, **kwargs), _file_clock()
    times = status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns
    if clock is None or not any(map(clock.is_within_run, times)):
        return status
    reduced: Any = status.__reduce__()
    fields, named = list(reduced[1][0]), reduced[1][1]
    # Convert the latest first, so that one new sync point serves all three.
    virtual_times = {time: clock.to_virtual(time) for time in sorted(times, reverse=True)}
    for index, (letter, time) in enumerate(zip("amc", times, strict=True), start=7):
        if (virtual := virtual_times[time]) != time:
            fields[index] = virtual // SECOND
            named |= {f"st_{letter}time": virtual / SECOND, f"st_{letter}time_ns": virtual}
    return os.stat_result(fields, named)


def _stat_of_an_entry(entry: os.DirEntry[Any], **kwargs: Any) -> os.stat_result:
    return _stat(_STAT_OF_AN_ENTRY, entry, **kwargs)


def _utime(real: Callable[..., None], path: Any, times: Any = None, **kwargs: Any) -> None:
    """Converts the given times back to real ones. `shutil.copy2` passes those of its source."""
    _note_a_write()
    real(path, times, **kwargs)
    if (times or kwargs.pop("ns", None)) and (clock := _file_clock()):
        given = _times_of(path, kwargs)
        real(path, ns=tuple(map(clock.to_real, given)), **kwargs)
        for on_disk, virtual in zip(_times_of(path, kwargs), given, strict=True):
            clock.note_set_by_program(on_disk, virtual)


def _times_of(path: Any, options: dict[str, Any]) -> tuple[int, int]:
    status = real_stat(path, **options)
    return status.st_atime_ns, status.st_mtime_ns


def _note_a_write() -> None:
    """Ignores the caches of torch and pytest, which only some runs write."""
    if (rank := driving()) is None:
        return
    frame: Any = sys._getframe()
    while frame and origin(file := frame.f_code.co_filename) in (Origin.STDLIB, Origin.DRYRANK):
        frame = frame.f_back
    if frame and "/torch/_" not in file and "/_pytest/" not in file:
        rank.part(FileClock).note_a_write()


def _open(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", kwargs.get("flags", ""))
    if (mode & open_flags.WRITING) if isinstance(mode, int) else set(str(mode)) & set("wax+"):
        _note_a_write()
    return real(*args, **kwargs)


def _write(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _note_a_write()
    return real(*args, **kwargs)


def install(patches: Patches) -> None:
    for name in ("stat", "lstat", "fstat"):
        patches.stand_in(os, name, _stat)
    patches.set_on_built_in(os.DirEntry, "stat", _stat_of_an_entry)
    patches.stand_in(os, "utime", _utime)
    for owner in (builtins, io, os):
        patches.stand_in(owner, "open", _open)
    for name in ("mkdir", "rename", "replace"):
        patches.stand_in(os, name, _write)
    patches.wrap(torch.serialization, "_open_zipfile_writer", _write)
