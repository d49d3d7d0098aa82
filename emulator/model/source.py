"""Places in the user's program, and the errors raised there."""

from __future__ import annotations

import enum
import functools
import os
import re
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from types import FrameType
from typing import NamedTuple

from emulator.model.tracebacks import Traceback


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Holder(NamedTuple):
    """The live storages that one line has allocated."""

    nbytes: int
    storages: int
    frames: tuple[Frame, ...]


class Shortage(NamedTuple):
    """The state of a GPU when an allocation failed."""

    wanted: int
    used: int
    peak: int
    limit: int
    holders: tuple[Holder, ...]  # the largest first; they need not add up to `used`


class ErrorInfo(NamedTuple):
    """An exception, or a death by signal or exit status, as plain data."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    causes: tuple[str, ...] = ()  # messages of the exceptions that led to this one
    traceback: Traceback | None = None  # None when the process just ended
    restates: tuple[str, ...] = ()  # the causes that this error was deliberately raised to report
    is_from_python: bool = False  # raised by a `raise` statement outside dryrank, not natively
    thread: str | None = None  # on which the rank died, unless that was its main one
    shortage: Shortage | None = None  # if a virtual GPU had run out of memory

    @property
    def site(self) -> CallSite:
        return CallSite(self.frames, thread=self.thread)

    @property
    def is_signal(self) -> bool:
        """A program's own exception may have such a name too, but has a traceback."""
        return self.traceback is None and self.type in signal.Signals.__members__

    @classmethod
    def of_signal(cls, number: int, frames: tuple[Frame, ...] = ()) -> ErrorInfo:
        name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
        # macOS appends the number to the description.
        return cls(name, (signal.strsignal(number) or "").removesuffix(f": {number}"), frames)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def exit_code_of(error: ErrorInfo | None) -> int:
    """Returns the exit code of a process that has ended with this error, or its negated signal."""
    if error is None:
        return 0
    if error.is_signal:
        return -signal.Signals[error.type]
    find = {"Exit": re.search, "SystemExit": re.fullmatch}.get(error.type)
    status = find and find(r"-?\d+", error.message)
    return int(status[0]) % 256 if status else 1


class LibraryCall(NamedTuple):
    """The installed package that called torch."""

    name: str
    frame: Frame


class CallSite(NamedTuple):
    """Where a rank made a call."""

    frames: tuple[Frame, ...] = ()  # the user's, innermost first
    api: str | None = None  # the torch.distributed function
    via: str | None = None  # the part of torch that called it for the user
    handling: ErrorInfo | None = None  # the exception that was propagating at the time
    thread: str | None = None  # its name, unless it is the rank's main thread
    library: LibraryCall | None = None

    @property
    def lines(self) -> tuple[Frame, ...]:
        """The library's frame, unless it is among the user's, and then the user's."""
        if self.library is None or self.library.frame in self.frames:
            return self.frames
        return self.library.frame, *self.frames


class Origin(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    STDLIB = enum.auto()
    DRYRANK = enum.auto()


_PACKAGES = re.compile(r"^(.*/)?(site|dist)-packages/")
_STDLIB = f"{Path(os.__file__).parent}/"
_OWN = tuple(f"{Path(__file__).parents[2] / name}/" for name in ("dryrank", "emulator", "hwmode"))


@functools.cache
def origin(file: str) -> Origin:
    """Works on strings, since each forked rank starts with an empty cache and pathlib is slow."""
    path = os.path.normpath(file)
    if path.startswith(f"{_OWN[0]}scenarios/"):  # the ready ones in an installed wheel
        return Origin.USER
    if path.startswith(_OWN):
        return Origin.DRYRANK
    if "/torch/testing/_internal/" in path:
        return Origin.LIBRARY  # torch's test helpers call torch as any program does
    if (installed := within_packages(path)) != path:
        return Origin.TORCH if installed.startswith("torch/") else Origin.LIBRARY
    if path.startswith(("<frozen ", _STDLIB)):
        return Origin.STDLIB
    # A torch that was built in place lives outside site-packages.
    folders = PurePath(path).parents if "torch/" in path else ()
    if any(folder.name == "torch" and Path(folder, "_C").exists() for folder in folders):
        return Origin.TORCH
    return Origin.USER


def user_frames(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """Returns the user's frames or, if there are none, those of installed packages."""
    own, installed = [], []
    for frame in frames:
        source = origin(frame.file)
        if source is Origin.USER:
            own.append(frame)
        elif source is Origin.LIBRARY:
            installed.append(frame)
        elif source is Origin.DRYRANK and frame.function == ENTRY_FUNCTION:
            break
    return tuple(own or installed)


def within_packages(file: str) -> str:
    """Returns an installed file's path from its top package down, and any other file's as it is."""
    return _PACKAGES.sub("", file)


def library_call(frames: Sequence[Frame], api: str | None) -> LibraryCall | None:
    """Takes a library's frames, innermost first, and passes over those that only wrap `api`."""
    if not frames:
        return None
    packages = [within_packages(it.file).split("/")[0].removesuffix(".py") for it in frames]
    own = [it for it, package in zip(frames, packages, strict=True) if package == packages[0]]
    return LibraryCall(packages[0], next((it for it in own if it.function != api), own[0]))


# Above this function, a forked rank's stack holds the frames of the code that started the run.
ENTRY_FUNCTION = "run_rank"


def walk(frame: FrameType | None) -> Iterable[Frame]:
    while frame is not None:
        yield Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        frame = frame.f_back
