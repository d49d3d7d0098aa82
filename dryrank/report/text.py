"""Preparing file names, and a program's own words, for a report."""

import os
import re
from pathlib import Path

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters, so that a program's own words can't steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def relative_path(file: str) -> str:
    """Makes a path within the working folder relative to it."""
    path, here = Path(file), os.getcwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else file
