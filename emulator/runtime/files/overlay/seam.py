"""Putting a rank without data behind the overlay, and noticing the failures that this causes."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

from emulator.errors import UnsupportedError
from emulator.model.job import Isolation, Job
from emulator.model.made_up import MadeUpUse, Use
from emulator.model.source import ErrorInfo
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current, nearest
from emulator.runtime.files.overlay import calls, native_paths
from emulator.runtime.files.overlay.calls import SEEN, FileCalls
from emulator.runtime.files.overlay.changes import changed_names
from emulator.runtime.files.overlay.confinement import confine_to, watch_python
from emulator.runtime.files.overlay.tree import Tree
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase
from emulator.temp_folders import folders_beside

_DEVICES = "/dev", "/proc", "/sys"
_DENIED = re.compile(r"permission denied|not permitted|read-?only|(unable to|can.?n.t) open", re.I)
_MISSING = re.compile(r"no such file|not exist|not found|no module named", re.I)

_installed: list[Tree] = []  # at most one


class Confinement:
    """One rank's."""

    def __init__(self, rank: RankBase) -> None:
        self._rank = rank
        self.is_enforced = False
        self._failed_command: MadeUpUse | None = None

    def begin(self) -> None:
        job = self._rank.job
        self.is_enforced = confine_to(folders := [*folders_beside(_folder_of(job)), *_DEVICES])
        if not self.is_enforced and job.isolation is Isolation.PROCESS:  # it can't be undone either
            watch_python(folders)

    def note_status(self, status: int | None) -> None:
        if status:
            self._failed_command = MadeUpUse(Use.CHANGES_FILES, capture_site())

    def explain(self, error: BaseException, described: ErrorInfo) -> None:
        """Reports an error that may come of native code or a command which met the overlay."""
        links = [it for it in (error, error.__cause__, error.__context__) if it is not None]
        unseen = " ".join(map(repr, links)) if SEEN not in vars(links[-1]) else ""
        unseen += " ".join(described.causes) if unseen else ""
        is_hidden = _MISSING.search(unseen) and changed_names(_folder_of(self._rank.job))
        if is_hidden or _DENIED.search(unseen):
            self._rank.record(MadeUpUse(Use.CHANGES_FILES, described.site))
        elif self._failed_command and _may_answer_a_command(error, described):
            self._rank.record(self._failed_command)


def _may_answer_a_command(error: BaseException, described: ErrorInfo) -> bool:
    kinds = OSError, subprocess.SubprocessError, SystemExit, AssertionError
    return isinstance(error, kinds) or described.is_from_python


def for_another_process(path: str) -> str:
    """Returns the path by which a process outside the overlay may write a rank's file."""
    return _installed[0].for_writing(path) if _installed else path


def is_written_by_the_run(path: str) -> bool:
    return any(not tree.is_original(tree.for_reading(path)) for tree in _installed)


def _folder_of(job: Job) -> str:
    assert job.resources.folder is not None
    return job.resources.folder


def _refuse(what: str) -> NoReturn:
    if rank := nearest():
        rank.refuse(what)
    raise UnsupportedError(f"dryrank cannot emulate {what}")


def _may_start_commands() -> bool:
    return (rank := current()) is None or rank.part(Confinement).is_enforced


def _note_status(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    status = real(*args, **kwargs)
    if rank := current():
        rank.part(Confinement).note_status(status)
    return status


def _system(system: Callable[[Any], int], command: Any) -> Any:
    """Where nothing can deny a command its changes, it fails without having run."""
    return _note_status(system, command if _may_start_commands() else "false")


def _execute(execute: Callable[..., None], child: Any, args: Any, path: Any, *rest: Any) -> None:
    execute(child, *((args, path) if _may_start_commands() else (["false"], None)), *rest)


def install(patches: Patches, folder: str, isolation: Isolation) -> None:
    tree = Tree(os.path.realpath(folder), folders_beside(folder), _refuse)
    _installed.append(tree)
    patches.callback(_installed.pop)
    os.makedirs(temporary := os.path.join(folder, "tmp"), exist_ok=True)
    patches.set(tempfile, "tempdir", temporary)
    patches.set(sys, "dont_write_bytecode", True)
    patches.wrap(os, "system", _system)
    patches.wrap(subprocess.Popen, "_execute_child", _execute)
    patches.wrap(subprocess.Popen, "wait", _note_status)
    file_calls = FileCalls(tree, is_everyones=isolation is Isolation.PROCESS)
    calls.install(patches, file_calls)
    native_paths.install(patches, file_calls)
    if isolation is Isolation.PROCESS:
        os.environ["TMPDIR"] = temporary
        os.chdir(os.curdir)  # into the tree, where native code finds relative paths too
