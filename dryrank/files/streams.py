"""Writing to stdout and stderr, which may be closed or have a narrow encoding."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import TextIO

_last_output_time = -math.inf


def last_output_time() -> float:
    return _last_output_time


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write(stream: TextIO | None, text: str) -> None:
    global _last_output_time
    if stream is None:  # the process was started with this stream closed
        return
    _last_output_time = monotonic()
    try:
        stream.write(encodable(text, stream))
        stream.flush()
    except BrokenPipeError:  # as after `| head`; the run still ends with its verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def echo_to_current_streams() -> Callable[[str, str], None]:
    """Returns a function that passes a rank's output on to the stream of the same name."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}  # during a run they may be a rank's own
    return lambda name, text: write(streams[name], text)
