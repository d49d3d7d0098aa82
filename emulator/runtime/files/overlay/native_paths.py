"""The well-known functions that open a file in native code, which are given its path in the tree.

Any other finds a relative path through the working folder, and is denied an absolute one.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.runtime.files.overlay.tree import Tree
from emulator.runtime.import_hooks import once_imported, replace_once_imported
from emulator.runtime.patches import Patches

Call = Callable[..., Any]


class _Opener(NamedTuple):
    module: str
    name: str  # of a function, or of a class and its method
    position: int  # of the path
    keyword: str
    mode: str  # which the next argument may replace
    takes_mode: bool = False


_NO_PATH = re.compile(r"$|:memory:|file:")
_OPENERS = (
    _Opener("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer", "w"),
    _Opener("torch", "PyTorchFileReader", 0, "file_name", "r"),
    _Opener("torch", "UntypedStorage.from_file", 0, "filename", "r"),
    _Opener("torch.profiler", "profile.export_chrome_trace", 1, "path", "w"),
    _Opener("sqlite3", "connect", 0, "database", "a"),
    _Opener("safetensors", "safe_open", 0, "filename", "r"),
    _Opener("safetensors", "serialize_file", 1, "filename", "w"),
    _Opener("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    _Opener("tokenizers", "Tokenizer.save", 1, "path", "w"),
    _Opener("pyarrow", "memory_map", 0, "path", "r", takes_mode=True),
    _Opener("h5py", "File.__init__", 1, "name", "r", takes_mode=True),
)


def _open(tree: Tree, opener: _Opener, real: Call, /, *args: Any, **kwargs: Any) -> Any:
    given, at = list(args), opener.position
    path = given[at] if at < len(given) else kwargs.get(opener.keyword)
    if not isinstance(path, str | os.PathLike) or _NO_PATH.match(os.fsdecode(path)):
        return real(*args, **kwargs)
    mode = (*given[at + 1 :], kwargs.get("mode"))[0] if opener.takes_mode else None
    mode = mode or opener.mode
    if mode in ("r", "rb"):
        found = tree.for_reading(os.fsdecode(path))
    else:
        found = tree.for_writing(os.fsdecode(path), keeps_content=not mode.startswith("w"))
    if at < len(given):
        given[at] = found
    else:
        kwargs[opener.keyword] = found
    return real(*given, **kwargs)


def _replace_in_a_class(opener: _Opener, around: Call, patches: Patches, module: Any) -> None:
    kind, name = opener.name.split(".")
    is_a_method = opener.position > 0
    (patches.wrap if is_a_method else patches.stand_in)(getattr(module, kind), name, around)


def install(patches: Patches, tree: Tree) -> None:
    for opener in _OPENERS:
        around = functools.partial(_open, tree, opener)
        if "." in opener.name:
            once_imported(
                patches, opener.module, functools.partial(_replace_in_a_class, opener, around)
            )
        elif opener.module.startswith("torch"):  # no other module has it, so none needs searching
            patches.stand_in(sys.modules[opener.module], opener.name, around)
        else:
            replace_once_imported(patches, opener.module, opener.name, around)
