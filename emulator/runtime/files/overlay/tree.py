"""The file system as the ranks of one run see it, in a tree below the run's folder.

A folder is unfolded when something in it first changes: the tree gets a folder of that name, with
a stub for each entry. A stub is a symbolic link to the original, so renaming or deleting one costs
nothing, and native code that is given a path into the tree sees the same files as the rank.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from fcntl import LOCK_EX, lockf
from io import FileIO
from posix import getcwd, getpid, mkdir, readlink, rename, scandir, statvfs, symlink, unlink, utime
from posix import stat as status_of
from shutil import copyfileobj
from typing import NamedTuple, NoReturn

from emulator.model.gpu_memory import size_text
from emulator.runtime.files.overlay.changes import log_in

_STUB = "/./."  # before the original's path, which sets a stub apart from the program's own links
_ORIGINAL = ".dryrank-original"  # a stub in a folder that gets its other stubs only on demand
_MOST_STUBS = 50_000
_MOST_LINKS = 40
_MOST_COPIED = 1 << 30
DEVICES = "/dev", "/proc", "/sys"
_SHARED_MEMORY = "/dev/shm/"  # people keep checkpoints there


class Place(NamedTuple):
    name: str  # the absolute path that the program knows, with no links in it
    path: str  # where that really is


class Tree:
    def __init__(self, folder: str, own: Sequence[str], refuse: Callable[[str], NoReturn]) -> None:
        """Files below the `own` folders are dryrank's, and are changed in place."""
        self.root, self._log = f"{folder}/files", log_in(folder)
        self._own, self.refuse = tuple(f"{each}/" for each in own), refuse
        self._devices = tuple(f"{each}/" for each in DEVICES)
        self._least_free = self._free_space() // 2
        with self._locked(), contextlib.suppress(FileExistsError):
            _make_folder(self.root, "")

    def name_of(self, path: str) -> str:
        """Turns a path into the tree, such as the working folder, into the program's."""
        return path[len(self.root) :] or "/" if self.holds(path) else path

    def find(self, path: str, follows: bool = True) -> Place:
        """If a folder on the way is missing, the result fails as the path would."""
        absolute = path if path.startswith("/") else f"{getcwd()}/{path}"
        rest = self.name_of(absolute).split("/")[::-1]
        places, links = [Place("", self.root)], 0
        while rest:
            if (part := rest.pop()) in ("", ".", ".."):
                if (part or follows) and len(places) > 1 and not _is_a_folder(places[-1].path):
                    return Place(*("/".join([each, part, *rest[::-1]]) for each in places[-1]))
                places = places[:-1] or places if part == ".." else places
                continue
            name = f"{places[-1].name}/{part}"
            if places[-1].name and self.is_direct(name):
                return Place(*["/".join([name, *reversed(rest)])] * 2)
            entry = f"{places[-1].path}/{part}"
            try:
                target = self._read_link(places[-1].path, part)
            except OSError:
                rest = rest[::-1] if any(rest) else []
                return Place("/".join([name, *rest]), "/".join([entry, *rest]))
            if target is None or target.startswith(_STUB):
                places.append(Place(name, entry if target is None else target[len(_STUB) :]))
            elif not (follows or any(rest)):
                places.append(Place(name, entry))
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                rest += reversed(target.split("/"))
                places = places[:1] if target.startswith("/") else places
        return places[-1]

    def is_direct(self, name: str) -> bool:
        """Whether the name stands for itself."""
        name += "/"
        return name.startswith(self._own) or (
            name.startswith(self._devices) and not name.startswith(_SHARED_MEMORY)
        )

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.root}/")

    def _read_link(self, folder: str, part: str) -> str | None:
        """Returns None for anything else that is there."""
        entry = f"{folder}/{part}"
        try:
            return _target(entry)
        except FileNotFoundError:
            if not self.holds(folder):
                raise
        with self._locked():  # another process may be replacing a stub
            if (original := self.original_of(folder)) is not None:
                with contextlib.suppress(FileExistsError):
                    _add_stub(entry, f"{original}/{part}")
            return _target(entry)

    def original_of(self, folder: str) -> str | None:
        """Returns None unless the folder was too large to unfold at once, or can't be listed."""
        with contextlib.suppress(OSError):
            return readlink(f"{folder}/{_ORIGINAL}")[len(_STUB) :]
        return None

    def names_in(self, folder: str) -> list[str]:
        original = self.original_of(folder)
        names = dict.fromkeys(_names(folder) + ([] if original is None else _names(original)))
        return [name for name in names if name != _ORIGINAL]

    def unfold(self, name: str) -> str:
        """Takes the name of a folder that exists, and returns its path in the tree."""
        path = self.root
        with self._locked():
            for part in filter(None, name.split("/")):
                target, path = self._read_link(path, part), f"{path}/{part}"
                if target is not None:
                    _make_folder(self._next, target[len(_STUB) :])
                    unlink(path)
                    rename(self._next, path)
        return path

    def for_reading(self, path: str, follows: bool = True) -> str:
        return self.find(path, follows or path.endswith("/")).path

    def for_entering(self, path: str) -> str:
        place = self.find(path)
        is_a_folder = _is_a_folder(place.path) and not self.is_direct(place.name)
        return self.unfold(place.name) if is_a_folder else place.path

    def for_creating(self, path: str) -> str:
        place = self.find(path, follows=False)
        return place.path if _mode(place.path, follows=False) else self._entry(place)

    def for_replacing(self, path: str) -> str:
        """Returns an entry that the system treats as it would the original."""
        entry = self._entry(place := self.find(path, follows=False))
        if entry != place.path and stat.S_ISDIR(_mode(place.path, follows=False)):
            self.unfold(place.name)
        return entry

    def for_removing(self, path: str) -> str:
        folder, _, part = (entry := self.for_replacing(path)).rpartition("/")
        original = self.original_of(folder)
        if original is not None and _mode(f"{original}/{part}", follows=False):
            self.refuse(f"removing one of the very many files in {original} without data")
        return entry

    def for_writing(self, path: str, keeps_content: bool = True, follows: bool = True) -> str:
        """Returns a file that may be changed, in place of the original."""
        place = self.find(path, follows)
        mode = _mode(place.path, follows)
        is_a_file = (stat.S_ISREG(mode) or stat.S_ISLNK(mode) or not mode) and path[-1] != "/"
        if self.is_direct(place.name) or not is_a_file:
            return self.for_entering(path)
        if self._free_space() < self._least_free:
            self.refuse("a run without data that has written half of the disk's free space")
        if (entry := self._entry(place)) != place.path and stat.S_ISREG(mode):
            self._replace_stub(entry, place, keeps_content)
        return entry

    def is_original(self, path: str) -> bool:
        return not (self.holds(path) or self.is_direct(path)) and stat.S_ISREG(_mode(path, False))

    def is_too_large_to_copy(self, path: str) -> bool:
        return self.is_original(path) and status_of(path).st_size > _MOST_COPIED

    def link_to_original(self, original: str, entry: str) -> None:
        symlink(_STUB + original, entry)

    def _entry(self, place: Place) -> str:
        folder, _, part = place.name.rpartition("/")
        if self.is_direct(place.name) or not _is_a_folder(self.find(folder or "/").path):
            return place.path
        with FileIO(self._log, "a") as log:
            log.write(os.fsencode(place.name) + b"\0")
        unfolded = self.unfold(folder)
        with contextlib.suppress(FileNotFoundError):
            self._read_link(unfolded, part)  # its stub may be due
        return f"{unfolded}/{part}"

    def _replace_stub(self, entry: str, place: Place, keeps_content: bool) -> None:
        status = status_of(place.path)
        if keeps_content and self.is_too_large_to_copy(place.path):
            size = size_text(status.st_size)
            self.refuse(f"changing {place.name}, which has {size}, in a run without data")
        with self._locked():
            if _target(entry) is None:
                return
            with FileIO(self._next, "w") as copy:
                if keeps_content:
                    with FileIO(place.path) as original:
                        copyfileobj(original, copy)
                os.fchmod(copy.fileno(), stat.S_IMODE(status.st_mode))
            utime(self._next, ns=(status.st_atime_ns, status.st_mtime_ns))
            rename(self._next, entry)

    @property
    def _next(self) -> str:
        """Where an entry is made, so that no reader sees half of it."""
        return f"{self.root}-{getpid()}"

    def _free_space(self) -> int:
        disk = statvfs(os.path.dirname(self.root))
        return disk.f_bavail * disk.f_frsize

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """This kind of lock belongs to the process, so a finalizer may take it again."""
        with FileIO(self._log, "a") as file:
            lockf(file, LOCK_EX)
            yield


def _target(entry: str) -> str | None:
    try:
        return readlink(entry)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return None


def _mode(path: str, follows: bool = True) -> int:
    try:
        return status_of(path, follow_symlinks=follows).st_mode
    except OSError:
        return 0


def _is_a_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode(path))


def _names(folder: str, most: int | None = None) -> list[str]:
    with scandir(folder or "/") as entries:
        return [entry.name for entry in itertools.islice(entries, most)]


def _add_stub(entry: str, original: str) -> None:
    symlink(_target(original) or _STUB + original, entry)


def _make_folder(path: str, original: str) -> None:
    mkdir(path)
    try:
        names: list[str] | None = _names(original, _MOST_STUBS)
    except PermissionError:
        names = None
    if names is None or len(names) == _MOST_STUBS:
        symlink(_STUB + original, f"{path}/{_ORIGINAL}")
    else:
        for name in names:
            with contextlib.suppress(OSError):  # it has just been deleted
                _add_stub(f"{path}/{name}", f"{original}/{name}")
    status = status_of(original or "/")  # programs sort checkpoints by their age
    utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
