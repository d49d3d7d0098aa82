"""The command that repeats a run, as result files and pages keep it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

_HIDDEN = "***"
_SECRET = r"(?:token|secret|passw(?:or)?d|credentials?|(?:api|access|secret|private)[-_]?key)"
_SECRET_FLAG = re.compile(rf"(?i)--?[\w.-]*{_SECRET}")
_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
# A word may be a whole command line, as after `sh -c`.
_SECRET_WITHIN = re.compile(rf"(?i)({_SECRET}=|(?<!\S)--[\w.-]*{_SECRET}\s+){_VALUE}")
_LOGIN_IN_A_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def shareable_command(words: Sequence[str]) -> str:
    """Files get passed round, so values whose names say that they are secret are left out."""
    return shlex.join(map(_without_secrets, ["", *words], words))


def _without_secrets(previous: str, word: str) -> str:
    if _SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
        return _HIDDEN
    return _LOGIN_IN_A_URL.sub(_HIDDEN, _SECRET_WITHIN.sub(rf"\1{_HIDDEN}", word))
