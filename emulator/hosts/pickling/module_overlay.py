"""Laying the caller's module state over the same modules, as another interpreter imports them.

An object is changed in place where the import has made its counterpart, so locks and the like stay.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib._bootstrap
import io
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from emulator.errors import UnsupportedError
from emulator.hosts.open_files import Identity, appending_to
from emulator.hosts.pickling.active_patches import Patch
from emulator.hosts.pickling.object_parts import ABSENT, SHAPES, signature, wrapped_by

_bootstrap: Any = importlib._bootstrap
# An emulated rank sets this, to have a refusal count as one.
report_refusal: Callable[[str], object] = str
_LOCKS = {signature(make()): make for make in (threading.Lock, threading.RLock)}


@dataclass(frozen=True)
class Reference:
    number: int


class Record(NamedTuple):
    name: str
    home: str | None  # the first module that holds it
    signature: tuple[object, ...]
    shape: str | None
    parts: list[tuple[object, object]]  # each a plain value or a Reference
    aliases: list[tuple[str, str]]  # the modules of libraries that hold it, and its names there
    is_kept: bool  # its counterpart serves as it is
    may_be_kept: bool  # likewise, if it has no pickle
    data: bytes | None = None  # its pickle, or that of a blank for its shape


class Shipment(NamedTuple):
    records: dict[int, Record]
    modules: dict[str, int]
    patches: list[bytes]
    value: bytes
    open_files: frozenset[Identity]  # that the caller is writing

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, tuple(self)


class Named(NamedTuple):
    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, tuple(self)


class Found(NamedTuple):
    find: Callable[[], object]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, ()


def _look_up(module: str, name: str) -> object:
    return getattr(import_module(module), name)


class Unsent:
    """In place of an object that stayed with the caller. It matters only if it is used."""

    def __init__(self, name: str) -> None:
        vars(self)["_Unsent__name"] = name

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        name = vars(self)["_Unsent__name"]
        what = f"the caller's `{name}`, which cannot be sent to a rank's interpreter"
        report_refusal(what)
        raise UnsupportedError(f"dryrank cannot use {what}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # asked by whatever goes through a module's globals
            raise AttributeError(name)
        self._refuse()

    __call__ = __setattr__ = __getitem__ = __setitem__ = __iter__ = __next__ = _refuse
    __bool__ = __len__ = __enter__ = __exit__ = __fspath__ = __str__ = _refuse


class _Overlay:
    current: _Overlay | None = None

    def __init__(self, shipment: Shipment) -> None:
        self.pending, self.open_files = shipment.modules, shipment.open_files
        self.patches: list[Patch] = []
        self.undo = contextlib.ExitStack()
        self._records = shipment.records
        self._made: dict[int, Any] = {}
        self._taken: dict[int, object] = {}  # counterparts, each of which stands for one object
        self._depth = 0

    def watch_imports(self) -> None:
        load = _bootstrap._find_and_load

        def load_and_lay(name: str, *rest: object) -> object:
            if name not in self.pending:
                return load(name, *rest)
            self._depth += 1
            try:
                with appending_to(self.open_files):
                    module = load(name, *rest)
            finally:
                self._depth -= 1
            self.lay_the_imported()
            return module

        _bootstrap._find_and_load = load_and_lay
        self.undo.callback(setattr, _bootstrap, "_find_and_load", load)

    def lay_the_imported(self) -> None:
        """Only between imports, when no module is half made."""
        for name in [] if self._depth else [it for it in self.pending if it in sys.modules]:
            if (number := self.pending.pop(name, None)) is not None:
                self._fill(number, sys.modules[name])

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.find = self._find
        return unpickler.load()

    def _find(self, number: int) -> object:
        home = self._records[number].home
        if number not in self._made and home in self.pending:
            with contextlib.suppress(ImportError):
                import_module(home)
        return self._lay(Reference(number), ABSENT)

    def _lay(self, part: object, present: Any) -> Any:
        """What the caller has, where the import has left `present`."""
        if type(part) is not Reference:
            is_the_same = type(part) is type(present) is str and part == present
            return present if is_the_same else part  # argparse tells some strings by identity
        record = self._records[number := part.number]
        for module, name in record.aliases:  # it may be a seam by now
            if present is not ABSENT and _peek(module, name) is present:
                return present
        if number in self._made:
            return self._made[number]
        if record.shape == "module":
            return import_module(record.name)
        if signature(present) != record.signature or (record.shape and id(present) in self._taken):
            present = ABSENT
        if record.shape == "tuple":
            old: dict[object, object] = dict(enumerate(() if present is ABSENT else present))
            made: Any = tuple(self._lay(it, old.get(at, ABSENT)) for at, it in record.parts)
        elif record.shape and present is not ABSENT:
            return self._fill(number, present)
        elif present is not ABSENT and self._serves(record):
            made = self._made[number] = present
            self._lay_the_wrapped(record, present)
        else:
            self._lay_the_wrapped(record, present)
            made = self._make(record)
            if record.shape and number not in self._made and type(made) is not Unsent:
                return self._fill(number, made)
            _never_finalize(made)
            is_free = type(present) is type(made) and id(present) not in self._taken
            if is_free and _copy_into(present, made):
                made = self._taken[id(present)] = present
        return self._made.setdefault(number, made)

    def _lay_the_wrapped(self, record: Record, present: object) -> None:
        wrapped = wrapped_by(present)
        for key, inner in record.parts if wrapped else ():
            self._lay(inner, wrapped.get(key, ABSENT))

    def _serves(self, record: Record) -> bool:
        has_no_other = record.may_be_kept and record.data is None
        return record.is_kept or (has_no_other and not record.aliases)

    def _make(self, record: Record) -> object:
        if record.signature in _LOCKS:
            return _LOCKS[record.signature]()
        ways = [functools.partial(_look_up, *alias) for alias in record.aliases]
        for way in [functools.partial(self._unpickle, record)] * bool(record.data) + ways:
            with contextlib.suppress(Exception):
                return way()
        return Unsent(record.name)

    def _unpickle(self, record: Record) -> object:
        loaded = self.loads(record.data or b"")
        return loaded[0](*loaded[1:]) if record.shape else loaded

    def _fill(self, number: int, target: object) -> object:
        self._made[number] = self._taken[id(target)] = target
        record = self._records[number]
        shape = SHAPES[str(record.shape)]
        present, parts = shape.read(target), {}
        for key, value in record.parts:
            key = self._find(key.number) if type(key) is Reference else key
            parts[key] = self._lay(value, present.get(key, ABSENT))
        shape.write(target, parts)
        _never_finalize(target)
        return target


def _never_finalize(value: object) -> None:
    """With the caller's state in it, its `__del__` might remove the caller's files."""
    if hasattr(type(value), "__del__") and not isinstance(value, io.IOBase):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _copy_into(present: Any, sent: Any) -> bool:
    """A tensor keeps its views and hooks, which no pickle has, if it only takes the values."""
    torch = sys.modules.get("torch")
    if torch is None or type(sent) not in (torch.Tensor, torch.nn.Parameter):
        return False
    with contextlib.suppress(RuntimeError):  # some tensors have no strides, or overlap themselves
        layouts = {
            (it.shape, it.stride(), it.dtype, it.device, it.is_leaf, it.untyped_storage().nbytes())
            for it in (present, sent)
        }
        if len(layouts) == 1:
            present.detach().copy_(sent.detach())
            present.requires_grad_(sent.requires_grad).grad = sent.grad
            vars(present).update(vars(sent))
            return True
    return False


class _Unpickler(pickle.Unpickler):
    find: Callable[[int], object]

    def persistent_load(self, number: int) -> object:
        return self.find(number)


def _peek(module: str, name: str) -> object:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, ABSENT)


def _open(*fields: Any) -> object:
    shipment = Shipment(*fields)
    if _Overlay.current:  # a real rank's interpreter goes from test to test
        _Overlay.current.undo.close()
    overlay = _Overlay.current = _Overlay(shipment)
    overlay.watch_imports()
    overlay.lay_the_imported()
    opened = overlay.loads(shipment.value)
    for packed in shipment.patches:
        with contextlib.suppress(ImportError):  # then the ranks cannot call the real thing either
            patch, replacement = overlay.loads(packed)
            overlay.undo.callback(patch.write, patch.read())
            patch.write(replacement)
            overlay.patches.append(patch)
    return opened


def callers_open_files() -> frozenset[Identity]:
    return _Overlay.current.open_files if _Overlay.current else frozenset()


def complete() -> list[Patch]:
    """In a worker, which passes the state on to its ranks. Gives the patches that came with it."""
    if (overlay := _Overlay.current) is None:
        return []
    for name in list(overlay.pending):
        with contextlib.suppress(Exception):
            import_module(name)
    return overlay.patches
