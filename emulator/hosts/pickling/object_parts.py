"""Reading and writing the parts of an object, to give its counterpart the same state."""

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


class ObjectKind(enum.Enum):
    """The kinds of object that are sent part by part. Anything else is pickled whole."""

    MODULE = enum.auto()
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    DICT = enum.auto()
    SET = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    MOCK = enum.auto()
    INSTANCE = enum.auto()


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
_IS_HEAP_TYPE = 1 << 9
_CUSTOM_PICKLING = ("__reduce__", "__reduce_ex__", "__slots__")
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
# The objects of these packages belong to one process, and hold none of a program's settings.
_PROCESS_SPECIFIC_PACKAGES = {
    *("_thread", "_queue", "concurrent", "multiprocessing", "asyncio"),
    *("_abc", "_contextvars", "weakref", "_weakrefset", "_pytest"),
}


class ObjectAccess(NamedTuple):
    """How to read, overwrite and create one kind of object."""

    read: Callable[[Any], Parts]
    write: Callable[[Any, Parts], object]
    # Returns a function and its arguments, which create an empty object for `write` to fill.
    blank: Callable[[Any], tuple[Any, ...]]


def is_dunder(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def is_mock(value: object) -> bool:
    return any(base.__name__ == "NonCallableMock" for base in type(value).__mro__)


def _globals_of(module: ModuleType) -> Parts:
    """Leaves out submodules, which are imported only if they are needed."""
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
    cls: Any = type if isinstance(owner, type) else ModuleType
    current = read(owner)
    for name in current.keys() - parts.keys():
        cls.__delattr__(owner, name)
    for name, value in parts.items():
        if current.get(name, ABSENT) is not value:
            cls.__setattr__(owner, name, value)


def _refill(container: Any, parts: Parts) -> None:
    container.clear()
    if type(container) is list:
        container.extend(parts.values())
    else:
        container.update(parts)


def _read_function(function: FunctionType) -> Parts:
    parts: Parts = {name: getattr(function, name) for name in (*_DEFAULTS, *_NAMES)}
    return parts | dict(enumerate(function.__closure__ or ())) | vars(function)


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


def _read_mock(mock: object) -> Parts:
    """Each mock has a class of its own for its magic methods. Their keys here are 1-tuples."""
    own = vars(type(mock)).items()
    return vars(mock) | {(name,): value for name, value in own if name != "__doc__"}


def _write_mock(mock: object, parts: Parts) -> None:
    for key, value in parts.items():
        if type(key) is tuple:
            setattr(type(mock), key[0], value)
        else:
            vars(mock)[key] = value


def _blank_mock(name: str, *bases: type) -> object:
    return object.__new__(type(name, bases, {}))


def _blank_instance(cls: type) -> object:
    return cls.__new__(cls) if issubclass(cls, threading.local) else object.__new__(cls)


def _identity(value: object) -> object:
    return value


ACCESS_BY_KIND = {
    ObjectKind.MODULE: ObjectAccess(
        _globals_of, functools.partial(_write_attributes, _globals_of), tuple
    ),
    ObjectKind.CLASS: ObjectAccess(
        _attributes_of,
        functools.partial(_write_attributes, _attributes_of),
        lambda value: (_identity, value),
    ),
    ObjectKind.FUNCTION: ObjectAccess(
        _read_function,
        _write_function,
        lambda value: (
            _blank_function,
            marshal.dumps(value.__code__),
            value.__globals__["__name__"],
            *(value.__closure__ or ()),
        ),
    ),
    ObjectKind.CELL: ObjectAccess(_read_cell, _write_cell, lambda value: (CellType,)),
    ObjectKind.DICT: ObjectAccess(dict, _refill, lambda value: (type(value),)),
    ObjectKind.SET: ObjectAccess(dict.fromkeys, _refill, lambda value: (set,)),
    ObjectKind.LIST: ObjectAccess(
        lambda value: dict(enumerate(value)), _refill, lambda value: (list,)
    ),
    ObjectKind.MOCK: ObjectAccess(
        _read_mock,
        _write_mock,
        lambda value: (_blank_mock, type(value).__name__, *type(value).__bases__),
    ),
    ObjectKind.INSTANCE: ObjectAccess(
        lambda value: dict(vars(value)),
        lambda value, parts: _refill(vars(value), parts),
        lambda value: (_blank_instance, type(value)),
    ),
}
_CONTAINERS: dict[type, ObjectKind] = {
    dict: ObjectKind.DICT,
    collections.OrderedDict: ObjectKind.DICT,
    set: ObjectKind.SET,
    list: ObjectKind.LIST,
}


def kind_of(value: Any, is_users: Callable[[object], bool]) -> ObjectKind | None:
    """Returns None for an object that is pickled whole. `is_users` tests a module's name."""
    cls = type(value)
    if cls is FunctionType:
        return ObjectKind.FUNCTION if is_users(value.__globals__.get("__name__")) else None
    if issubclass(cls, type):
        is_sent_in_parts = is_users(value.__module__) and not issubclass(value, enum.Enum)
        return ObjectKind.CLASS if is_sent_in_parts else None
    if cls is CellType:
        return ObjectKind.CELL
    if is_mock(value):
        return ObjectKind.MOCK
    if cls in _CONTAINERS:
        return _CONTAINERS[cls]
    return ObjectKind.INSTANCE if _has_only_dict_state(cls, is_users) else None


def _has_only_dict_state(cls: type, is_users: Callable[[object], bool]) -> bool:
    """A user's class may inherit `__getstate__` from a library's, such as `nn.Module`."""
    if issubclass(cls, threading.local):
        return True
    bases = cls.__mro__[:-1]
    relevant_bases = [
        base for base in bases if is_users(base.__module__) or not is_users(cls.__module__)
    ]
    if is_process_specific(cls) or any("__getstate__" in vars(base) for base in relevant_bases):
        return False
    return bool(cls.__dictoffset__) and all(
        base.__flags__ & _IS_HEAP_TYPE
        and not inspect.isbuiltin(vars(base).get("__new__"))
        and not any(vars(base).get(name) for name in _CUSTOM_PICKLING)
        for base in bases
    )


def inner_objects(value: Any) -> Parts:
    """Returns a model's parameters or a decorator's function, within what is pickled whole."""
    if (torch := sys.modules.get("torch")) and issubclass(type(value), torch.nn.Module):
        return dict(torch.nn.Module.named_parameters(value))
    if issubclass(type(value), type) or not (callable(value) and is_definition(value)):
        return {}
    inner = getattr(value, "__dict__", {}).get("__wrapped__")
    return {"__wrapped__": inner} if type(inner) is FunctionType else {}


def storage_address(value: Any) -> int | None:
    """Returns None for anything but a plain tensor or parameter with a storage."""
    torch = sys.modules.get("torch")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        with contextlib.suppress(RuntimeError):
            return int(value.untyped_storage().data_ptr())
    return None


def is_process_specific(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    return package in _PROCESS_SPECIFIC_PACKAGES or issubclass(cls, threading.Thread)


def is_definition(value: object) -> bool:
    """Whether the object is code, which an import creates again unchanged."""
    cls = type(value)
    is_code = issubclass(cls, type | FunctionType) or cls.__module__ == "typing"
    return is_code or (hasattr(cls, "__get__") and not hasattr(cls, "__self__"))


def fingerprint(value: Any) -> tuple[object, ...]:
    """Returns a value that is equal for an object and its counterpart in another interpreter."""
    cls = type(value)
    detail: object = None
    if cls is FunctionType:
        code, inner = value.__code__, vars(value).get("__wrapped__")
        detail = code.co_filename, code.co_firstlineno, code.co_name, inner and fingerprint(inner)
    elif issubclass(cls, type):
        detail = value.__module__, value.__qualname__
    elif cls in (staticmethod, classmethod, property):
        detail = fingerprint(value.fget if cls is property else value.__func__)
    elif issubclass(cls, io.IOBase):
        with contextlib.suppress(AttributeError, ValueError):
            detail = str(value.name)
    return cls.__module__, cls.__qualname__, detail
