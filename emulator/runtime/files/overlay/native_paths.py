"""The well-known functions that open a file in native code, which are given its path in the tree.

Any other finds a relative path through the working folder, and is denied an absolute one.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.runtime.files.overlay.calls import FileCalls
from emulator.runtime.import_hooks import replace_once_imported
from emulator.runtime.patches import Patches

Call = Callable[..., Any]


class _Opener(NamedTuple):
    module: str
    name: str  # of a function, or of a class and its method
    position: int  # of the path
    keyword: str
    mode: str  # which the next argument may replace
    takes_mode: bool = False


_OPENERS = (
    _Opener("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer", "w"),
    _Opener("torch", "UntypedStorage.from_file", 0, "filename", "r"),
    _Opener("sqlite3", "connect", 0, "database", "a"),
    _Opener("safetensors", "safe_open", 0, "filename", "r"),
    _Opener("safetensors", "serialize_file", 1, "filename", "w"),
    _Opener("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    _Opener("tokenizers", "Tokenizer.save", 1, "path", "w"),
    _Opener("pyarrow", "memory_map", 0, "path", "r", takes_mode=True),
    _Opener("h5py", "File.__init__", 1, "name", "r", takes_mode=True),
)


def _open(calls: FileCalls, opener: _Opener, real: Call, /, *args: Any, **kwargs: Any) -> Any:
    given, at = list(args), opener.position
    path = given[at] if at < len(given) else kwargs.get(opener.keyword)
    if not (isinstance(path, str | os.PathLike) and calls.applies()) or path in ("", ":memory:"):
        return real(*args, **kwargs)
    mode = (*given[at + 1 :], kwargs.get("mode"))[0] if opener.takes_mode else None
    mode, tree = mode or opener.mode, calls.tree
    if mode in ("r", "rb"):
        found = tree.for_reading(os.fsdecode(path))
    else:
        found = tree.for_writing(os.fsdecode(path), keeps_content=not mode.startswith("w"))
    if at < len(given):
        given[at] = found
    else:
        kwargs[opener.keyword] = found
    return real(*given, **kwargs)


def _install(calls: FileCalls, opener: _Opener, patches: Patches, module: Any) -> None:
    kind, _, name = opener.name.rpartition(".")
    owner, around = (
        getattr(module, kind) if kind else module,
        functools.partial(_open, calls, opener),
    )
    if hasattr(owner, name):
        is_a_method = kind and opener.position
        (patches.wrap if is_a_method else patches.stand_in)(owner, name, around)


def install(patches: Patches, calls: FileCalls) -> None:
    for opener in _OPENERS:
        installer = functools.partial(_install, calls, opener)
        is_a_function = "." not in opener.name and not opener.name.startswith("_")
        replace_once_imported(
            patches, opener.module, installer, opener.name if is_a_function else None
        )
