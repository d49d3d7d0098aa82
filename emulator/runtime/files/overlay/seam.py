"""Putting a rank without data behind the overlay, and noticing the failures that this causes."""

from __future__ import annotations

import fcntl
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Container
from typing import Any, NoReturn

from emulator.errors import UnsupportedError
from emulator.model.job import Job, JobResources
from emulator.model.made_up import MadeUpUse, Use
from emulator.model.source import ErrorInfo
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current, nearest
from emulator.runtime.files.overlay import calls, native_paths
from emulator.runtime.files.overlay.calls import SEEN, FileCalls
from emulator.runtime.files.overlay.changes import changed_names
from emulator.runtime.files.overlay.confinement import confine_to, watch_python
from emulator.runtime.files.overlay.tree import DEVICES, Tree
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase
from emulator.temp_folders import folders_beside

_DENIED = re.compile(r"permission denied|not permitted|read-?only|(unable to|can.?n.t) open", re.I)
_MISSING = re.compile(r"no such file|os error 2|no module named", re.I)
_CWD_POSITION = 3  # among the further arguments of Popen's `_execute_child`

_installed: list[Tree] = []  # at most one


class Confinement:
    """One rank's."""

    def __init__(self, rank: RankBase) -> None:
        self._rank = rank
        self.is_enforced = False
        self._failed_command: MadeUpUse | None = None

    def begin(self) -> None:
        folders = [*folders_beside(_folder_of(self._rank.job)), *DEVICES]
        self.is_enforced = confine_to(folders)
        if not self.is_enforced:
            watch_python(folders)

    def note_status(self, status: int | None) -> None:
        """Libraries try many commands that are not there, and go on without them."""
        if status and status > 0 and not self._rank.is_in_a_fork:
            site = capture_site()
            self._failed_command = MadeUpUse(Use.CHANGES_FILES, site)
            if site.frames and site.library is None and site.via is None:
                self._rank.record(MadeUpUse(Use.COMMAND_FAILS, site))
                self._failed_command = None

    def explain(self, error: BaseException, described: ErrorInfo) -> None:
        """Reports an error that may come of native code or a command which met the overlay."""
        links = [it for it in (error, error.__cause__, error.__context__) if it is not None]
        text = "" if SEEN in vars(links[-1]) else " ".join(described.causes or [described.message])
        changed = changed_names(_folder_of(self._rank.job))
        is_hidden = changed and (_MISSING.search(text) or any(name in text for name in changed))
        if is_hidden or _DENIED.search(text):
            self._rank.record(MadeUpUse(Use.CHANGES_FILES, described.site))
        elif self._failed_command and _may_answer_a_command(error, described):
            self._rank.record(self._failed_command)


def _may_answer_a_command(error: BaseException, described: ErrorInfo) -> bool:
    kinds = OSError, subprocess.SubprocessError, SystemExit, AssertionError
    return isinstance(error, kinds) or described.is_from_python


def for_another_process(path: str) -> str:
    """Returns the path by which a process outside the overlay may write a rank's file."""
    return _installed[0].for_writing(path) if _installed else path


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
    options = list(rest)
    if (folder := options[_CWD_POSITION]) is not None:
        options[_CWD_POSITION] = _installed[0].for_entering(os.fsdecode(folder))
    execute(child, *((args, path) if _may_start_commands() else (["false"], None)), *options)


def _watch_new_interpreters(patches: Patches, module: Any) -> None:
    """They are confined as commands are, and do not have the overlay."""
    patches.wrap(module.Popen, "wait", _note_status)


def _reopen_files(tree: Tree, keep: Container[int]) -> None:
    """A fork of the caller has its open files, such as a log."""
    import psutil  # late, since it is slow to import

    for file in psutil.Process().open_files():
        flags = fcntl.fcntl(file.fd, fcntl.F_GETFL) if file.fd > 2 and file.fd not in keep else 0
        if flags & (os.O_WRONLY | os.O_RDWR) and not tree.is_direct(file.path):
            path = os.devnull if tree.is_too_large_to_copy(file.path) else file.path
            copy = os.open(path, flags & (os.O_WRONLY | os.O_RDWR | os.O_APPEND))
            os.lseek(copy, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(copy, file.fd, os.get_inheritable(file.fd))
            os.close(copy)


def install(patches: Patches, resources: JobResources) -> None:
    """The process must be the rank's own, and must end with it."""
    folder = resources.folder
    assert folder is not None
    tree = Tree(os.path.realpath(folder), folders_beside(folder), _refuse)
    _installed.append(tree)
    patches.callback(_installed.pop)
    os.makedirs(temporary := os.path.join(folder, "tmp"), exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    sys.dont_write_bytecode = True
    patches.wrap(os, "system", _system)
    patches.wrap(subprocess.Popen, "_execute_child", _execute)
    patches.wrap(subprocess.Popen, "wait", _note_status)
    for method in ("spawn_posix", "forkserver"):
        once_imported(patches, f"multiprocessing.popen_{method}", _watch_new_interpreters)
    calls.install(patches, FileCalls(tree))
    native_paths.install(patches, tree)
    _reopen_files(tree, keep=[file.fd for file in resources.console])
    os.chdir(os.curdir)  # into the tree, where native code finds relative paths too
