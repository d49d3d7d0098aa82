"""Stand-ins that call an override in a rank with virtual GPUs, and the original elsewhere."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch

from emulator.cuda.devices import current_gpus

Override = Callable[..., Any]  # takes the rank's Gpus, then the original's arguments
_Entry = TypeVar("_Entry")


def with_originals(table: Mapping[str, _Entry]) -> Iterator[tuple[str, Any, _Entry]]:
    """Looks each path up within `torch`, and skips those that this torch lacks."""
    for path, entry in table.items():
        with contextlib.suppress(AttributeError):
            yield path, operator.attrgetter(path)(torch), entry


def absent(name: str) -> Callable[..., NoReturn]:
    """Returns the original for a binding that this build of torch lacks."""

    def binding(*args: object, **kwargs: object) -> NoReturn:
        raise AttributeError(f"module 'torch._C' has no attribute {name!r}")

    binding.__name__ = binding.__qualname__ = name
    return binding


def function_stand_in(original: Any, override: Override) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        gpus = current_gpus()
        return original(*args, **kwargs) if gpus is None else override(gpus, *args, **kwargs)

    return stand_in


def class_stand_in(
    original: Any, make: Override, is_virtual: Callable[[object], bool], members: type | None = None
) -> Any:
    """Returns a stand-in class. Where `make` returns None, the original is instantiated.

    A rank that reads an attribute of the class gets that of `members`, if there is one.
    """

    class StandInType(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            gpus = current_gpus()
            instance = None if gpus is None else make(gpus, *args, **kwargs)
            return original(*args, **kwargs) if instance is None else instance

        def __instancecheck__(cls, instance: object) -> bool:
            return is_virtual(instance) or isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, original)

        def __getattr__(cls, name: str) -> Any:
            is_own = not name.startswith("__") and hasattr(members, name) and current_gpus()
            return getattr(members if is_own else original, name)

        def __new__(metaclass, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
            if not bases:
                return super().__new__(metaclass, name, bases, body)
            # A subclass outlives the run, so it must derive from the original class.
            bases = tuple(original if isinstance(base, metaclass) else base for base in bases)
            return type(original)(name, bases, body)

    # Pickle looks a class up by these names.
    module = "torch" if original.__module__ == "torch._C" else original.__module__
    return StandInType(original.__name__, (), {"__module__": module})
