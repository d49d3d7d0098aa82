"""The stack of torch function modes: all of it for dryrank, and only its own for the program.

Test harnesses count the modes to find one that has leaked, and pop what they take for a leak.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches

_depth = torch._C._len_torch_function_stack
_mode_at = torch._C._get_function_stack_at
_pop = torch._C._pop_torch_function_stack
_push = torch._C._push_on_torch_function_stack


class HiddenMode(TorchFunctionMode):
    """A mode of dryrank's, which the program does not find on the stack."""


def all_modes() -> list[Any]:
    """From the bottom up."""
    return [_mode_at(level) for level in range(_depth())]


@contextlib.contextmanager
def modes_lifted() -> Iterator[list[Any]]:
    """Empties the stack, and afterwards puts back what the list then holds, from the bottom up."""
    modes = [_pop() for _ in range(_depth())][::-1]
    try:
        yield modes
    finally:
        returned = all_modes() if _depth() else ()  # the race watcher joins the stack at any time
        for mode in modes:
            if mode not in returned:
                _push(mode)


def remove_mode(mode: object) -> None:
    """Removes its topmost entry, and leaves the modes above that."""
    with modes_lifted() as modes:
        levels = [level for level, each in enumerate(modes) if each is mode]
        if levels:
            del modes[levels[-1]]


def _programs_modes() -> list[Any]:
    return [mode for mode in all_modes() if not isinstance(mode, HiddenMode)]


def _programs_depth() -> int:
    return len(_programs_modes())


def _programs_mode_at(level: int) -> Any:
    if not 0 <= level < len(modes := _programs_modes()):
        raise RuntimeError("Tried to get stack at idx that's too big")
    return modes[level]


def _pop_programs_mode() -> Any:
    if not (modes := _programs_modes()):
        raise RuntimeError("trying to pop from empty mode stack")
    remove_mode(modes[-1])
    return modes[-1]


def _show_the_compiler_all(patches: Patches, utils: Any) -> None:
    """Its guards compare what it has read with the real stack, in C++."""
    utils._len_torch_function_stack, utils._pop_torch_function_stack = _depth, _pop
    patches.set(utils, "get_torch_function_mode_stack_at", _mode_at)


def install(patches: Patches) -> None:
    """`torch.overrides`, which runs the modes, has imported the real functions by now."""
    patches.set(torch._C, "_len_torch_function_stack", _programs_depth)
    patches.set(torch._C, "_get_function_stack_at", _programs_mode_at)
    patches.set(torch._C, "_pop_torch_function_stack", _pop_programs_mode)
    once_imported(patches, "torch._dynamo.utils", _show_the_compiler_all)
