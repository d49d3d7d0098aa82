"""Printing from the command, and its exit statuses."""

from __future__ import annotations

import enum
import math
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import TextIO

from dryrank.report.text import printable

_ERASE_LINE = "\r\x1b[K"


class ExitStatus(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3  # the machine falls short, or the outcome is undecided
    INTERRUPTED = 130


_last_output_time = -math.inf


def last_output_time() -> float:
    return _last_output_time


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write(stream: TextIO | None, text: str) -> None:
    global _last_output_time
    if stream is None:  # the command was started with this stream closed
        return
    _last_output_time = monotonic()
    try:
        stream.write(encodable(text, stream))
        stream.flush()
    except BrokenPipeError:  # as after `| head`; the run still ends with its verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_out(text: str) -> None:
    write(sys.stdout, printable(f"{text}\n"))


def print_err(text: str) -> None:
    """A single run's diagnosis goes here, since stdout belongs to the ranks."""
    write(sys.stderr, printable(f"{text}\n"))


# During a run, sys.stdout and sys.stderr may be a rank's own. The next two bind the real ones.


def stderr_printer() -> Callable[[str], None]:
    """Returns a function that prints a paragraph, over the progress line if there is one."""
    stream = sys.stderr
    return lambda text: write(stream, f"{_ERASE_LINE if stream.isatty() else ''}{text}\n\n")


def echo_here() -> Callable[[str, str], None]:
    """Returns a function that passes a rank's output on to the stream of the same name."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    return lambda name, text: write(streams[name], text)
