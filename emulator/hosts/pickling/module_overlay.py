"""The receiving side of `module_state`: applying the caller's state to modules as they load.

An object's counterpart is the object that the module's import has created in this interpreter. The
counterpart is changed in place, so the locks and other unpicklable things in it survive.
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
from emulator.hosts.pickling.active_patches import ActivePatch
from emulator.hosts.pickling.object_parts import (
    ABSENT,
    ACCESS_BY_KIND,
    ObjectKind,
    fingerprint,
    inner_objects,
    storage_address,
)
from emulator.runtime.patches import Patches, look_up

# An emulated rank sets this, so that using an object that was not sent counts as unsupported.
report_refusal: Callable[[str], object] = str
_LOCKS = {fingerprint(make()): make for make in (threading.Lock, threading.RLock)}


@dataclass(frozen=True)
class RecordId:
    """Stands for an object that has a record, among the parts of another."""

    record_id: int


class ObjectRecord(NamedTuple):
    """The state of one object in the user's modules."""

    name: str  # dotted, for error messages
    module_name: str | None  # of the module whose import creates its counterpart
    fingerprint: tuple[object, ...]
    kind: ObjectKind | None  # None if it is pickled whole
    parts: list[tuple[object, object]]  # keys and values, each a plain value or a RecordId
    aliases: list[tuple[str, str]]  # the library modules that hold it, each with its name there
    reuses_import: bool  # its counterpart is used unchanged
    may_reuse_import: bool  # the same, but only if it could not be pickled
    storage: int | None  # a plain tensor's address in the caller, the same for all of its views
    data: bytes | None = None  # its pickle, or with a kind the pickle of an empty object


class ModuleSnapshot(NamedTuple):
    """A pickled value, with the state of the user's modules and the patches that it needs."""

    records: dict[int, ObjectRecord]
    modules: dict[str, int]  # the id of each module's record
    patches: list[bytes]
    value: bytes
    open_files: frozenset[Identity]  # those that the caller has open for writing


class CallerOnlyObject:
    """Stands for an object that could not be sent. Only using it is an error."""

    def __init__(self, name: str) -> None:
        vars(self)["_CallerOnlyObject__name"] = name  # `__setattr__` refuses

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        name = vars(self)["_CallerOnlyObject__name"]
        what = f"the caller's `{name}`, which cannot be sent to a rank's interpreter"
        report_refusal(what)
        raise UnsupportedError(f"dryrank cannot use {what}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # code that inspects a module's globals asks for these
            raise AttributeError(name)
        self._refuse()

    __call__ = __setattr__ = __getitem__ = __setitem__ = __iter__ = __next__ = _refuse
    __bool__ = __len__ = __enter__ = __exit__ = __fspath__ = __str__ = _refuse


class _SnapshotApplier:
    current: _SnapshotApplier | None = None

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self.pending, self.open_files = snapshot.modules, snapshot.open_files
        self.patches: list[ActivePatch] = []
        self.undo = Patches()
        self._records = snapshot.records
        self._resolved: dict[int, Any] = {}
        self._used_counterparts: dict[int, object] = {}  # by id; each may stand for only one record
        self._storages: dict[int | None, int] = {}  # the caller's storage that each stands for
        self._import_depth = 0

    def watch_imports(self) -> None:
        bootstrap: Any = importlib._bootstrap
        load = functools.partial(self._load_and_apply, bootstrap._find_and_load)
        self.undo.set(bootstrap, "_find_and_load", load)

    def _load_and_apply(self, load: Callable[..., object], name: str, *rest: object) -> object:
        if name not in self.pending:
            return load(name, *rest)
        self._import_depth += 1
        try:
            with appending_to(self.open_files):
                module = load(name, *rest)
        finally:
            self._import_depth -= 1
        self.apply_to_imported()
        return module

    def apply_to_imported(self) -> None:
        if self._import_depth:  # some module is only half initialized
            return
        for name in [name for name in self.pending if name in sys.modules]:
            if (record_id := self.pending.pop(name, None)) is not None:
                self._fill(record_id, sys.modules[name])

    def loads(self, data: bytes) -> Any:
        unpickler = _RecordUnpickler(io.BytesIO(data))
        unpickler.find = self._resolve_id
        return unpickler.load()

    def _resolve_id(self, record_id: int) -> object:
        module_name = self._records[record_id].module_name
        if record_id not in self._resolved and module_name in self.pending:
            with contextlib.suppress(ImportError):
                import_module(module_name)
        return self._resolve(RecordId(record_id), ABSENT)

    def _resolve(self, part: object, counterpart: Any) -> Any:
        """Returns the object that stands here for a part, given what the import has created."""
        if type(part) is not RecordId:
            # An equal string is left in place, since argparse compares some by identity.
            is_equal_text = type(part) is type(counterpart) is str and part == counterpart
            return counterpart if is_equal_text else part
        record = self._records[key := part.record_id]
        for module, name in record.aliases:  # a seam may have replaced the library's object
            if counterpart is not ABSENT and _loaded_global(module, name) is counterpart:
                return counterpart
        if key in self._resolved:
            return self._resolved[key]
        if record.kind is ObjectKind.MODULE:
            return import_module(record.name)
        is_taken = record.kind and id(counterpart) in self._used_counterparts
        if fingerprint(counterpart) != record.fingerprint or is_taken:
            counterpart = ABSENT
        if record.kind is ObjectKind.TUPLE:
            old = dict[object, object](enumerate(() if counterpart is ABSENT else counterpart))
            items = (self._resolve(item, old.get(index, ABSENT)) for index, item in record.parts)
            return self._resolved.setdefault(key, tuple(items))
        if record.kind and counterpart is not ABSENT:
            return self._fill(key, counterpart)
        if counterpart is not ABSENT and self._can_reuse(record):
            self._resolved[key] = counterpart
            self._resolve_inner(record, counterpart)
            return self._resolved[key]
        return self._replace(key, counterpart)

    def _replace(self, key: int, counterpart: object) -> object:
        """Creates a record's object from its pickle, where the counterpart cannot stand for it."""
        record = self._records[key]
        self._resolve_inner(record, counterpart)
        created = self._create(record)
        if record.kind and key not in self._resolved and type(created) is not CallerOnlyObject:
            return self._fill(key, created)
        _never_finalize(created)
        is_unused = id(counterpart) not in self._used_counterparts
        if is_unused and self._copy_into(counterpart, created, record.storage):
            created = self._used_counterparts[id(counterpart)] = counterpart
        return self._resolved.setdefault(key, created)

    def _copy_into(self, counterpart: Any, received: Any, storage: int | None) -> bool:
        """Copies a tensor's values into its counterpart, which then keeps its views and hooks."""
        if storage is None or type(counterpart) is not type(received):
            return False
        with contextlib.suppress(RuntimeError):  # some have no strides, or overlap themselves
            if _layout(counterpart) != _layout(received):
                return False
            if self._storages.setdefault(storage_address(counterpart), storage) != storage:
                return False  # the caller has replaced one of two tensors that share memory here
            counterpart.detach().copy_(received.detach())
            counterpart.requires_grad_(received.requires_grad).grad = received.grad
            vars(counterpart).update(vars(received))
            return True
        return False

    def _resolve_inner(self, record: ObjectRecord, counterpart: object) -> None:
        inner_counterparts = inner_objects(counterpart)
        for key, inner in record.parts if inner_counterparts else ():
            self._resolve(inner, inner_counterparts.get(key, ABSENT))

    def _can_reuse(self, record: ObjectRecord) -> bool:
        has_no_other = record.may_reuse_import and record.data is None
        return record.reuses_import or (has_no_other and not record.aliases)

    def _create(self, record: ObjectRecord) -> object:
        if record.fingerprint in _LOCKS:
            return _LOCKS[record.fingerprint]()
        loaders = [functools.partial(look_up, *alias) for alias in record.aliases]
        if record.data:
            loaders.insert(0, functools.partial(self._unpickle, record))
        for loader in loaders:
            with contextlib.suppress(Exception):
                return loader()
        return CallerOnlyObject(record.name)

    def _unpickle(self, record: ObjectRecord) -> object:
        loaded = self.loads(record.data or b"")
        return loaded[0](*loaded[1:]) if record.kind else loaded

    def _fill(self, record_id: int, target: object) -> object:
        """Overwrites the parts of `target` with those in the record."""
        self._resolved[record_id] = self._used_counterparts[id(target)] = target
        record = self._records[record_id]
        assert record.kind is not None
        access = ACCESS_BY_KIND[record.kind]
        current_parts, parts = access.read(target), {}
        for key, value in record.parts:
            key = self._resolve_id(key.record_id) if type(key) is RecordId else key
            parts[key] = self._resolve(value, current_parts.get(key, ABSENT))
        access.write(target, parts)
        _never_finalize(target)
        return target


def _never_finalize(value: object) -> None:
    """Leaks an object with the caller's state, whose `__del__` might remove the caller's files.

    A Python reference would not do: it is dropped when a reused interpreter is restored.
    """
    if hasattr(type(value), "__del__") and not isinstance(value, io.IOBase):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _layout(tensor: Any) -> tuple[object, ...]:
    extent = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_leaf, extent


class _RecordUnpickler(pickle.Unpickler):
    find: Callable[[int], object]

    def persistent_load(self, record_id: int) -> object:
        return self.find(record_id)


def _loaded_global(module: str, name: str) -> object:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, ABSENT)


def apply_snapshot(snapshot: ModuleSnapshot) -> object:
    """Applies the records and patches, and returns the unpickled value."""
    if _SnapshotApplier.current:  # on hardware, one interpreter runs test after test
        _SnapshotApplier.current.undo.close()
    applier = _SnapshotApplier.current = _SnapshotApplier(snapshot)
    applier.watch_imports()
    applier.apply_to_imported()
    value = applier.loads(snapshot.value)
    for packed in snapshot.patches:
        with contextlib.suppress(ImportError):  # the ranks cannot import the patched module either
            patch, replacement = applier.loads(packed)
            applier.undo.callback(patch.write, patch.read())
            patch.write(replacement)
            applier.patches.append(patch)
    return value


def callers_open_files() -> frozenset[Identity]:
    return _SnapshotApplier.current.open_files if _SnapshotApplier.current else frozenset()


def import_remaining_modules() -> list[ActivePatch]:
    """Applies the rest of the snapshot, in a worker that will pass it on to its own ranks.

    Returns the patches that came with the snapshot.
    """
    if (applier := _SnapshotApplier.current) is None:
        return []
    for name in list(applier.pending):
        with contextlib.suppress(Exception):
            import_module(name)
    return applier.patches
