"""The names that torch's stub file declares. It also lists those that a CPU build lacks."""

from __future__ import annotations

import re
from pathlib import Path

import torch

_STUB = Path(torch.__file__).parent / "_C" / "__init__.pyi"


def _read() -> dict[str, list[str]]:
    members: dict[str, list[str]] = {"": []}
    owner = ""
    text = _STUB.read_text() if _STUB.exists() else ""
    for indent, kind, name in re.findall(r"\n(    |)(def|class) (\w+)", text):
        if not indent:
            owner = ""
        if kind == "def":
            members[owner].append(name)
        elif not indent:
            owner, members[name] = name, []
    return members


_MEMBERS = _read()


def declared_functions(owner: str = "") -> list[str]:
    """Returns the functions of `torch._C`, or the methods of one of its classes."""
    return _MEMBERS.get(owner, [])
