"""Printing from the command, and its exit statuses."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable

from dryrank.files.streams import write
from dryrank.report.text import printable

_ERASE_LINE = "\r\x1b[K"


class ExitStatus(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3  # the machine falls short, or the outcome is undecided
    INTERRUPTED = 130


def print_out(text: str) -> None:
    write(sys.stdout, printable(f"{text}\n"))


def print_err(text: str) -> None:
    """A single run's diagnosis goes here, since stdout belongs to the ranks."""
    write(sys.stderr, printable(f"{text}\n"))


def stderr_printer() -> Callable[[str], None]:
    """Returns a function that prints a paragraph, over the progress line if there is one."""
    stream = sys.stderr  # during a run it may be a rank's own
    return lambda text: write(stream, f"{_ERASE_LINE if stream.isatty() else ''}{text}\n\n")
