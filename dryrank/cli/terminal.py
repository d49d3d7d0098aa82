"""What the command says, and how it exits."""

from __future__ import annotations

import enum
import math
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import TextIO

from dryrank.report.text import printable


class ExitStatus(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3  # the machine falls short, or the outcome is undecided
    INTERRUPTED = 130


_written_at = -math.inf


def last_output() -> float:
    return _written_at


def write(stream: TextIO | None, text: str) -> None:
    global _written_at
    if stream is None:  # the command was started with it closed
        return
    _written_at = monotonic()
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # as after `| head`; the run still ends with its verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str) -> None:
    """On stderr, since stdout is the ranks'."""
    write(sys.stderr, printable(f"{text}\n"))


def say_here() -> Callable[[str], None]:
    """As `say`, on the stream of this moment, and over a progress line if it has one."""
    stream = sys.stderr
    return lambda text: write(stream, "\r\x1b[K" * stream.isatty() + f"{text}\n\n")


def show(text: str) -> None:
    write(sys.stdout, printable(f"{text}\n"))


def echo_here() -> Callable[[str, str], None]:
    """To the streams of this moment: during a run, sys.stdout may be a rank's own."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    return lambda name, text: write(streams[name], text)
