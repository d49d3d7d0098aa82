"""Stand-ins that answer for a rank's GPUs, and act as their originals for everyone else."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from emulator.cuda.devices import gpus_here

Answer = Callable[..., Any]  # takes the rank's Gpus, then the original's arguments


def for_function(original: Any, answer: Answer) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        gpus = gpus_here()
        return original(*args, **kwargs) if gpus is None else answer(gpus, *args, **kwargs)

    return stand_in


def for_class(original: Any, make: Answer, is_virtual: Callable[[object], bool]) -> Any:
    """`make` returns None to leave the call to the original."""

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            gpus = gpus_here()
            made = None if gpus is None else make(gpus, *args, **kwargs)
            return original(*args, **kwargs) if made is None else made

        def __instancecheck__(cls, instance: object) -> bool:
            return is_virtual(instance) or isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __new__(kind, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
            if not bases:
                return super().__new__(kind, name, bases, body)
            # A subclass is the original's, since it outlives the run.
            bases = tuple(original if isinstance(base, kind) else base for base in bases)
            return type(original)(name, bases, body)

    # Pickle looks a class up by these names.
    module = "torch" if original.__module__ == "torch._C" else original.__module__
    return Kind(original.__name__, (), {"__module__": module})
