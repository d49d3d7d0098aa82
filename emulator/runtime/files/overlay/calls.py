"""Python's file functions, turned to the run's tree."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from fcntl import F_GETFL, fcntl
from posix import fstat
from posix import open as open_descriptor
from typing import Any

from emulator.model import open_flags
from emulator.runtime.files.overlay.entries import Entries
from emulator.runtime.files.overlay.tree import Tree
from emulator.runtime.patches import Aliases, Patches, StandIn, built_in

Call = Callable[..., Any]
Locate = Callable[[str], str]

SEEN = "dryrank_is_from_the_overlay"  # marks an error that the real file system would have given
_READERS = "stat", "access", "statvfs", "getxattr", "listxattr"
_CHANGERS = "chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags"


@contextlib.contextmanager
def _naming(*given: Any) -> Iterator[None]:
    """An error names the paths that the program gave."""
    try:
        yield
    except OSError as error:
        for field, path in zip(("filename", "filename2"), given, strict=False):
            if error.filename is not None and not isinstance(path, int):
                setattr(error, field, os.fspath(path))
        vars(error)[SEEN] = True
        raise


def _is_a_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _in_order(args: tuple[Any, ...], kwargs: dict[str, Any], *names: str) -> list[Any]:
    """Takes these first parameters out of `kwargs`, if they were given by name."""
    return [*args, *(kwargs.pop(name) for name in names[len(args) :] if name in kwargs)]


def _before_the_hole(path: str) -> bytes | None:
    """Returns None unless the file is mostly one hole at its end, as a saved checkpoint is."""
    if os.path.islink(path) or not os.path.isfile(path):
        return None
    with io.FileIO(path) as file:
        if (status := fstat(file.fileno())).st_blocks * 1024 >= status.st_size:
            return None
        hole = os.lseek(file.fileno(), 0, os.SEEK_HOLE)
        return os.pread(file.fileno(), hole, 0) if hole >= status.st_blocks * 512 else None


class FileCalls:
    """Each method takes the real function, and then that function's arguments."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._opened: dict[int, tuple[str, os.stat_result]] = {}  # the folders, by descriptor

    def _name_of(self, descriptor: int) -> str:
        name, opened = self._opened.get(descriptor, ("", None))
        if not stat.S_ISDIR((status := fstat(descriptor)).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), descriptor)
        if opened is None or not os.path.samestat(opened, status):
            self.tree.refuse("a run without data that uses a folder which native code has opened")
        return name

    def _locate(self, locate: Locate, path: Any, folder: int | None = None) -> Any:
        if not _is_a_path(path):
            return path
        name = os.fsdecode(path)
        found = locate(name if folder is None else os.path.join(self._name_of(folder), name))
        return f"{found}/" if name.endswith("/") else found

    def _on_path(self, locate: Locate, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not (given := _in_order(args, kwargs, "path")):
            return real(**kwargs)
        with _naming(given[0]):
            path = self._locate(locate, given[0], kwargs.pop("dir_fd", None))
            return real(path, *given[1:], **kwargs)

    def read(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        follows = kwargs.get("follow_symlinks", real.__name__ not in ("lstat", "readlink"))
        locate = functools.partial(self.tree.for_reading, follows=follows)
        return self._on_path(locate, real, *args, **kwargs)

    def readlink(self, real: Call, path: Any, **kwargs: Any) -> Any:
        target = self.read(real, path, **kwargs)
        return os.fsencode(target) if isinstance(os.fspath(path), bytes) else target

    def create(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_path(self.tree.for_creating, real, *args, **kwargs)

    def remove(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_path(self.tree.for_removing, real, *args, **kwargs)

    def change(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], int) and not fcntl(args[0], F_GETFL) & open_flags.WRITING:
            return None  # the descriptor may be of an original
        follows = kwargs.get("follow_symlinks", not real.__name__.startswith("l"))
        locate = functools.partial(self.tree.for_writing, follows=follows)
        if args and real.__name__ != "truncate" and self._is_too_large_to_copy(args[0]):
            return None  # it keeps its mode and its times
        return self._on_path(locate, real, *args, **kwargs)

    def _is_too_large_to_copy(self, path: Any) -> bool:
        tree = self.tree
        return _is_a_path(path) and tree.is_too_large_to_copy(tree.for_reading(os.fsdecode(path)))

    def _on_two_paths(
        self, first: Locate, second: Locate, real: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        source, target, *rest = _in_order(args, kwargs, "src", "dst")
        folders = kwargs.pop("src_dir_fd", None), kwargs.pop("dst_dir_fd", None)
        with _naming(source, target):
            paths = map(self._locate, (first, second), (source, target), folders)
            return real(*paths, *rest, **kwargs)

    def rename(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        tree = self.tree
        return self._on_two_paths(tree.for_removing, tree.for_replacing, real, *args, **kwargs)

    def link(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        def link(source: str, target: str, **options: Any) -> None:
            if self.tree.is_original(source) and self.tree.holds(target):
                self.tree.link_to_original(source, target)
            else:
                real(source, target, **options)

        locate = self.tree.for_reading, self.tree.for_creating
        return self._on_two_paths(*locate, link, *args, **kwargs)

    def symlink(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        source, target, *rest = _in_order(args, kwargs, "src", "dst")
        with _naming(source, target):
            path = self._locate(self.tree.for_creating, target, kwargs.pop("dir_fd", None))
            return real(source, path, *rest, **kwargs)

    def copyfile(self, real: Call, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        """A copy of a checkpoint must not fill the disk."""
        source = self.tree.find(os.fsdecode(src), follow_symlinks).path
        if self.tree.is_too_large_to_copy(source) and not os.path.lexists(dst):
            with _naming(dst):
                self.tree.link_to_original(source, self._locate(self.tree.for_creating, dst))
            return dst
        if self.tree.holds(source) and (start := _before_the_hole(source)) is not None:
            with open(dst, "wb") as copy:
                copy.write(start)
                copy.truncate(os.path.getsize(source))
            return dst
        return real(src, dst, follow_symlinks=follow_symlinks)

    def open_descriptor(
        self, real: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        follows, name = not flags & os.O_NOFOLLOW, ""

        def locate(given: str) -> str:
            nonlocal name
            if flags & os.O_CREAT and given.endswith("/"):  # fails before it follows a link
                return f"{self.tree.find(given.rstrip('/') or '/', follows=False).path}/"
            if flags & os.O_CREAT and flags & os.O_EXCL:
                return self.tree.for_creating(given)
            if flags & open_flags.WRITING:
                return self.tree.for_writing(given, not flags & os.O_TRUNC, follows)
            name, found = self.tree.find(given, follows or given.endswith("/"))
            return found

        with _naming(path):
            descriptor: int = real(self._locate(locate, path, dir_fd), flags, mode)
        if name and stat.S_ISDIR((status := fstat(descriptor)).st_mode):
            self._opened[descriptor] = name, status
        return descriptor

    def open(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        """With an opener, the file keeps the name that the program gave."""
        if len(args) < 8 and kwargs.get("opener") is None:
            kwargs["opener"] = functools.partial(self.open_descriptor, open_descriptor, mode=0o666)
        return real(*args, **kwargs)

    def listdir(self, real: Call, path: Any = None) -> list[Any]:
        folder = self._name_of(path) if isinstance(path, int) else path
        with _naming(folder := os.curdir if folder is None else folder):
            found = self._locate(self.tree.for_reading, folder)
            names = self.tree.names_in(found) if self.tree.holds(found) else real(found)
        return list(map(os.fsencode, names)) if isinstance(os.fspath(folder), bytes) else names

    def scandir(self, real: Call, path: Any = None) -> Entries:
        names = self.listdir(lambda found: [it.name for it in real(found)], path)
        return Entries(os.curdir if path is None else path, names)

    def chdir(self, real: Call, path: Any) -> None:
        name = self._name_of(path) if isinstance(path, int) else path
        self._on_path(self.tree.for_entering, real, name)

    def getcwd(self, real: Call) -> Any:
        name = self.tree.name_of(os.fsdecode(path := real()))
        return os.fsencode(name) if isinstance(path, bytes) else name


# The functions that each method of `FileCalls` stands in for.
_OF_OS = {
    "read": (*_READERS, "lstat"),
    "create": ("mkdir", "mkfifo", "mknod"),
    "remove": ("remove", "unlink", "rmdir"),
    "change": (*_CHANGERS, "lchmod", "lchown", "fchmod", "fchown"),
    "rename": ("rename", "replace"),
    "open_descriptor": ("open",),
    "chdir": ("chdir", "fchdir"),
    "getcwd": ("getcwd", "getcwdb"),
    **{name: (name,) for name in ("readlink", "link", "symlink", "listdir", "scandir")},
}
_FUNCTIONS = [
    *((os, name, method) for method in _OF_OS for name in _OF_OS[method] if hasattr(os, name)),
    (builtins, "open", "open"),
    (io, "open_code", "read"),
]
_installed: list[FileCalls] = []  # at most one


def _call(method: str, real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if _installed:
        return getattr(_installed[0], method)(real, *args, **kwargs)
    return real(*args, **kwargs)


_STAND_INS = {
    (owner, name): StandIn(built_in(owner, name), functools.partial(_call, method))
    for owner, name, method in _FUNCTIONS
}
real_stat = _STAND_INS[os, "stat"]  # whose times are not virtual
# Modules keep functions under names of their own, and so does the import system.
ALIASES = Aliases((built_in(*place), stand_in) for place, stand_in in _STAND_INS.items())


def install(patches: Patches, calls: FileCalls) -> None:
    """dryrank's other stand-ins must see the program's paths, so these go below them."""
    _installed.append(calls)
    patches.callback(_installed.pop)
    for place, stand_in in _STAND_INS.items():
        patches.set_below(*place, stand_in)
    patches.enter_context(ALIASES.swapped([vars(sys.modules["__main__"])]))
    patches.wrap(shutil, "copyfile", functools.partial(_call, "copyfile"))
