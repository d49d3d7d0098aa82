"""The well-known functions that open a file in native code, which are given its path in the tree.

Any other finds a relative path through the working folder, and is denied an absolute one.
"""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.runtime.files.overlay.calls import FileCalls
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Aliases, Patches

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
    if not isinstance(path, str | os.PathLike) or path in ("", ":memory:"):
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


def _install(calls: FileCalls, openers: list[_Opener], patches: Patches, module: Any) -> None:
    pairs = []
    for opener in openers:
        kind, _, name = opener.name.rpartition(".")
        owner = getattr(module, kind) if kind else module
        real, around = getattr(owner, name), functools.partial(_open, calls, opener)
        (patches.wrap if kind and opener.position else patches.stand_in)(
            owner, name, calls.for_ranks(around)
        )
        pairs += [] if kind else [(real, getattr(owner, name))]
    patches.enter_context(Aliases(pairs).swapped([]))


def install(patches: Patches, calls: FileCalls) -> None:
    by_module = defaultdict(list)
    for opener in _OPENERS:
        by_module[opener.module].append(opener)
    for module, openers in by_module.items():
        once_imported(patches, module, functools.partial(_install, calls, openers))
