"""Taking what `mock.patch` has replaced along to a new interpreter. A fork has it anyway.

Without it, a function's ranks would call the real thing on a machine that cannot fork.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import pickle
import sys
from typing import Any, NamedTuple

from emulator.errors import InputError
from emulator.hosts import shipping


def active_patches() -> list[Any]:
    if (mock := sys.modules.get("unittest.mock")) is None:
        return []
    patches = (it for it in gc.get_referrers(mock._patch) if type(it) is mock._patch)
    return [it for it in patches if hasattr(it, "temp_original")]


class _PatchedJob(NamedTuple):
    """The patches are opened after the job, which may say where their modules are."""

    job: bytes
    patches: list[bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, tuple(self)


def with_active_patches(job: bytes) -> bytes:
    """What unpickles as the same job, once it has made the patches."""
    patches = [_packed(it) for it in active_patches() if _can_be_found_again(it)]
    return pickle.dumps(_PatchedJob(job, patches)) if patches else job


def _can_be_found_again(patch: Any) -> bool:
    """The object of a `patch.object` would arrive as a copy."""
    if inspect.ismodule(patch.target) or inspect.isclass(patch.target):
        return True
    cells = getattr(patch.getter, "__closure__", None) or ()
    return all(cell.cell_contents is not patch.target for cell in cells)


def _packed(patch: Any) -> bytes:
    try:
        value = inspect.getattr_static(patch.target, patch.attribute)
        return shipping.dumps((patch.getter, patch.attribute, value))
    except Exception as error:
        raise InputError(
            f"the mock of `{patch.attribute}` cannot be sent to the ranks' interpreters: {error}. "
            "Patch it in the rank, or pass isolation='thread'"
        ) from None


def _open(job: bytes, patches: list[bytes]) -> object:
    opened = pickle.loads(job)
    for find, name, value in map(pickle.loads, patches):
        with contextlib.suppress(ImportError):  # then the ranks cannot call the real thing either
            setattr(find(), name, value)
    return opened
