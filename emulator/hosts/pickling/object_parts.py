"""Taking objects apart, so that their counterparts in another interpreter can be made alike."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import inspect
import io
import marshal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

Parts = dict[Any, Any]


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
_IS_HEAP_TYPE = 1 << 9
_PICKLING = ("__reduce__", "__reduce_ex__", "__slots__")
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
# Their objects belong to one process, and hold none of a program's settings.
_OF_A_PROCESS = {
    *("_thread", "_queue", "concurrent", "multiprocessing", "asyncio"),
    *("_abc", "_contextvars", "weakref", "_weakrefset", "_pytest"),
}


class Shape(NamedTuple):
    read: Callable[[Any], Parts]
    write: Callable[[Any, Parts], object]
    blank: Callable[[Any], tuple[Any, ...]]  # a function and its arguments, which make one to fill


def is_dunder(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def is_mock(value: object) -> bool:
    return any(it.__name__ == "NonCallableMock" for it in type(value).__mro__)


def _globals_of(module: ModuleType) -> Parts:
    """Without its submodules, which are imported only if they are needed."""
    return {
        name: value
        for name, value in list(vars(module).items())
        if not is_dunder(name) and sys.modules.get(f"{module.__name__}.{name}", ABSENT) is not value
    }


def _attributes_of(cls: type) -> Parts:
    return {
        name: value
        for name, value in vars(cls).items()
        if not is_dunder(name) or type(value) is FunctionType or is_mock(value)
    }


def _write_attributes(read: Callable[[Any], Parts], owner: Any, parts: Parts) -> None:
    kind: Any = type if isinstance(owner, type) else ModuleType
    present = read(owner)
    for name in present.keys() - parts.keys():
        kind.__delattr__(owner, name)
    for name, value in parts.items():
        if present.get(name, ABSENT) is not value:
            kind.__setattr__(owner, name, value)


def _refill(container: Any, parts: Parts) -> None:
    container.clear()
    container.extend(parts.values()) if type(container) is list else container.update(parts)


def _read_function(function: FunctionType) -> Parts:
    parts: Parts = {name: getattr(function, name) for name in (*_DEFAULTS, *_NAMES)}
    for place, cell in enumerate(function.__closure__ or ()):
        parts[place] = cell
    return parts | vars(function)


def _blank_function(code: bytes, module: str, *cells: CellType) -> FunctionType:
    return FunctionType(marshal.loads(code), vars(import_module(module)), None, None, cells)


def _write_function(function: FunctionType, parts: Parts) -> None:
    for name, value in parts.items():
        if isinstance(name, str):
            setattr(function, name, value)
        elif function.__closure__ and function.__closure__[name] is not value:
            _write_cell(function.__closure__[name], _read_cell(value))


def _read_cell(cell: CellType) -> Parts:
    with contextlib.suppress(ValueError):
        return {"cell_contents": cell.cell_contents}
    return {}


def _write_cell(cell: CellType, parts: Parts) -> None:
    for name, value in parts.items():
        setattr(cell, name, value)


def _blank_cell() -> CellType:
    return CellType()


def _read_mock(mock: object) -> Parts:
    """Each mock has a class of its own, which holds its magic methods."""
    own = vars(type(mock)).items()
    return vars(mock) | {(name,): value for name, value in own if name != "__doc__"}


def _write_mock(mock: object, parts: Parts) -> None:
    for key, value in parts.items():
        setattr(type(mock), key[0], value) if type(key) is tuple else vars(mock).update(
            {key: value}
        )


def _blank_mock(name: str, *bases: type) -> object:
    return object.__new__(type(name, bases, {}))


def _blank_instance(cls: type) -> object:
    return cls.__new__(cls) if issubclass(cls, threading.local) else object.__new__(cls)


def _itself(value: object) -> object:
    return value


SHAPES = {
    "module": Shape(_globals_of, functools.partial(_write_attributes, _globals_of), tuple),
    "class": Shape(
        _attributes_of,
        functools.partial(_write_attributes, _attributes_of),
        lambda it: (_itself, it),
    ),
    "function": Shape(
        _read_function,
        _write_function,
        lambda it: (
            _blank_function,
            marshal.dumps(it.__code__),
            it.__globals__["__name__"],
            *(it.__closure__ or ()),
        ),
    ),
    "cell": Shape(_read_cell, _write_cell, lambda it: (_blank_cell,)),
    "dict": Shape(dict, _refill, lambda it: (type(it),)),
    "set": Shape(dict.fromkeys, _refill, lambda it: (set,)),
    "list": Shape(lambda it: dict(enumerate(it)), _refill, lambda it: (list,)),
    "mock": Shape(
        _read_mock, _write_mock, lambda it: (_blank_mock, type(it).__name__, *type(it).__bases__)
    ),
    "instance": Shape(
        lambda it: dict(vars(it)),
        lambda it, parts: _refill(vars(it), parts),
        lambda it: (_blank_instance, type(it)),
    ),
}
_CONTAINERS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "dict",
    set: "set",
    list: "list",
}


def shape_of(value: Any, is_own: Callable[[object], bool]) -> str | None:
    """None for what is pickled whole. `is_own` takes the name of a module."""
    kind = type(value)
    if kind is FunctionType:
        return "function" if is_own(value.__globals__.get("__name__")) else None
    if issubclass(kind, type):
        return "class" if is_own(value.__module__) and not issubclass(value, enum.Enum) else None
    if kind is CellType:
        return "cell"
    if is_mock(value):
        return "mock"
    return _CONTAINERS.get(kind) or ("instance" if _is_all_in_its_dict(kind, is_own) else None)


def _is_all_in_its_dict(kind: type, is_own: Callable[[object], bool]) -> bool:
    """How a library pickles a base class, such as `nn.Module`, does not count for the user's."""
    if issubclass(kind, threading.local):
        return True
    bases = kind.__mro__[:-1]
    deciding = [it for it in bases if is_own(it.__module__) or not is_own(kind.__module__)]
    return (
        bool(kind.__dictoffset__)
        and not (is_of_a_process(kind) or any("__getstate__" in vars(it) for it in deciding))
        and all(
            it.__flags__ & _IS_HEAP_TYPE
            and not inspect.isbuiltin(vars(it).get("__new__"))
            and not any(vars(it).get(name) for name in _PICKLING)
            for it in bases
        )
    )


def wrapped_by(value: Any) -> Parts:
    """Parts of what is pickled whole: a model's tensors, or the function inside a decorator."""
    if (torch := sys.modules.get("torch")) and issubclass(type(value), torch.nn.Module):
        return dict(torch.nn.Module.named_parameters(value))
    if issubclass(type(value), type) or not (callable(value) and is_definition(value)):
        return {}
    inner = getattr(value, "__dict__", {}).get("__wrapped__")
    return {"__wrapped__": inner} if type(inner) is FunctionType else {}


def is_of_a_process(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package in _OF_A_PROCESS or issubclass(kind, threading.Thread)


def is_definition(value: object) -> bool:
    """Code, which an import makes again as it was. Its signature tells it from other code."""
    kind = type(value)
    is_code = issubclass(kind, type | FunctionType) or kind.__module__ == "typing"
    return is_code or (hasattr(kind, "__get__") and not hasattr(kind, "__self__"))


def signature(value: Any) -> tuple[object, ...]:
    """The same for an object and its counterpart."""
    kind = type(value)
    detail: object = None
    if kind is FunctionType:
        code, inner = value.__code__, vars(value).get("__wrapped__")
        detail = code.co_filename, code.co_firstlineno, code.co_name, inner and signature(inner)
    elif issubclass(kind, type):
        detail = value.__module__, value.__qualname__
    elif kind in (staticmethod, classmethod, property):
        detail = signature(value.fget if kind is property else value.__func__)
    elif issubclass(kind, io.IOBase):
        with contextlib.suppress(AttributeError, ValueError):
            detail = str(value.name)
    return kind.__module__, kind.__qualname__, detail
