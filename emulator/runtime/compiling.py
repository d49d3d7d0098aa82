"""`torch.compile` runs eagerly: the compiler would trace into the emulator."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from emulator.comm.protocol import Notice
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches

_NOTICE = Notice("torch.compile ran eagerly, so the compiler itself was not exercised.")


def install(patches: Patches) -> None:
    """Patches the compiler only once something else has imported it, since that takes seconds."""
    is_eager = False

    def force_eager() -> None:
        nonlocal is_eager
        if not is_eager:
            is_eager = True
            from torch._dynamo import decorators, eval_frame

            patches.set(eval_frame, "_stance", eval_frame.DynamoStance("force_eager"))
            patches.wrap(decorators, "_set_stance", _stay_eager)
            patches.wrap(eval_frame, "_callback_from_stance", _note_compiled_call)

    def compile(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        force_eager()
        return real(*args, **kwargs)

    if "torch._dynamo" in sys.modules:
        force_eager()
    patches.wrap(torch, "compile", compile)


def _stay_eager(set_stance: Callable[[Any], Any], stance: Any) -> Any:
    return set_stance(type(stance)("force_eager"))


def _note_compiled_call(choose: Callable[[object], object], callback: object) -> object:
    # `torch.compiler.disable`, which torch itself uses widely, passes no callback.
    if callback and (rank := current()):
        rank.line.tell(_NOTICE)
    return choose(callback)
