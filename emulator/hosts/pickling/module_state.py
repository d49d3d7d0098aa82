"""Pickling a function together with the present state of the user's modules.

A fork has that state anyway. Another interpreter imports the modules again, and would miss a
changed global or a mock. So each object in them gets a record, which `module_overlay` applies
there. Records and the function's own pickle refer to objects by id, so shared objects stay shared.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import io
import logging
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from emulator.errors import InputError
from emulator.hosts import open_files
from emulator.hosts.pickling import functions, module_overlay, object_parts
from emulator.hosts.pickling.active_patches import ActivePatch, active_patches
from emulator.hosts.pickling.module_overlay import ModuleSnapshot, ObjectRecord, RecordId
from emulator.hosts.pickling.object_parts import ACCESS_BY_KIND, ObjectKind
from emulator.model.source import Origin, origin
from emulator.runtime.patches import look_up

_ATOMS = {str, bytes, int, float, complex, bool, type(None), type(object_parts.ABSENT)}
_REMEDY = "Patch it in the rank, or pass isolation='thread'"


def dumps(value: object, stand_in: functions.StandIn | None = None) -> bytes:
    """Like `functions.dumps`, but unpickling also applies the modules' state and the patches."""
    patches = [*module_overlay.import_remaining_modules(), *active_patches()]
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # this many new objects would trigger full collections
            gc.disable()
            stack.callback(gc.enable)
        builder = _SnapshotBuilder(stand_in, patches)
        data = builder.pickled(value)
        pickles = list(filter(None, map(builder.pickled_patch, patches)))
        files = open_files.identities() | module_overlay.callers_open_files()
        snapshot = ModuleSnapshot(builder.records, builder.modules, pickles, data, files)
        return pickle.dumps(functions.UnpicklesAs(module_overlay.apply_snapshot, (snapshot,)))


class _SnapshotBuilder:
    def __init__(self, stand_in: functions.StandIn | None, patches: list[ActivePatch]) -> None:
        self.records: dict[int, ObjectRecord] = {}
        self.modules: dict[str, int] = {}
        self._stand_in = stand_in
        self._objects: dict[int, Any] = {}  # keeps the objects alive, so that their ids stay unique
        self._pickled_ids: set[int] = set()
        self._unrecorded: collections.deque[tuple[Any, str | None, str, bool]] = collections.deque()
        self._aliases: dict[int, list[tuple[str, str]]] = {}  # by id, the names in library modules
        user_modules = self._scan_modules()
        self._user_modules = set(user_modules)
        replacements = [(patch.read(), str(patch.key)) for patch in patches]
        for value, _ in replacements:
            self._aliases.pop(id(value), None)
        for name, module in user_modules.items():
            self.modules[name], self._objects[id(module)] = id(module), module
        for name, module in user_modules.items():
            self._record(module, ObjectKind.MODULE, name, name, is_users=True)
            self._record_queued()
        for value, name in replacements:
            self._reference(value, None, name, is_users=True)
        self._record_queued()
        for record_id, record in list(self.records.items()):
            self.records[record_id] = self._with_pickle(self._objects[record_id], record)

    def _scan_modules(self) -> dict[str, ModuleType]:
        """Returns the user's modules, each after the modules that it imports.

        It also notes the names under which library modules hold objects.
        """
        user_modules = {}
        for name, module in list(sys.modules.items()):
            if not issubclass(type(module), ModuleType) or name in ("__main__", "__mp_main__"):
                continue
            names = object.__getattribute__(module, "__dict__")  # `vars()` would load a lazy module
            file = names.get("__file__")
            source = origin(file) if isinstance(file, str) and "/" in file else None
            if source is Origin.USER:
                is_found = self._stand_in or functions.can_be_imported(name, file)
                if is_found and names.get("__name__") == name:
                    user_modules[name] = module
            elif source is not Origin.DRYRANK and (source or name in sys.builtin_module_names):
                for key, value in list(names.items()):
                    if type(value) not in _ATOMS:
                        self._aliases.setdefault(id(value), []).append((name, key))
        return user_modules

    def _reference(self, value: Any, module: str | None, name: str, is_users: bool) -> object:
        """Returns a plain value unchanged. Queues any other for a record, and returns its id."""
        if type(value) in _ATOMS or (type(value) is tuple and _ATOMS.issuperset(map(type, value))):
            return value
        if id(value) not in self._objects:
            self._objects[id(value)] = value
            self._unrecorded.append((value, self._defining_module(value, module), name, is_users))
        return RecordId(id(value))

    def _defining_module(self, value: object, holder: str | None) -> str | None:
        """Prefers the module that defines a function or class, so a rank can skip its importers."""
        if not issubclass(type(value), type | FunctionType):
            return holder
        definer = sys.modules.get(value.__module__)
        if getattr(definer, "__dict__", {}).get(getattr(value, "__name__", "")) is not value:
            return holder
        return value.__module__ if value.__module__ in self._user_modules else None

    def _record_queued(self) -> None:
        while self._unrecorded:
            value, module, name, is_users = self._unrecorded.popleft()
            kind = object_parts.kind_of(value, self._user_modules.__contains__)
            if id(value) in self._aliases and kind not in (ObjectKind.CLASS, ObjectKind.FUNCTION):
                kind = None
            self._record(value, kind, module, name, is_users)

    def _record(
        self, value: Any, kind: ObjectKind | None, module: str | None, name: str, is_users: bool
    ) -> None:
        cls = type(value)
        if kind is ObjectKind.INSTANCE:
            is_users = cls.__module__ in self._user_modules or cls.__module__ == "__main__"
        parts = ACCESS_BY_KIND[kind].read(value) if kind else object_parts.inner_objects(value)
        if cls is tuple:
            parts, kind = dict(enumerate(value)), ObjectKind.TUPLE
        references = []
        for key, part in parts.items():
            part_name = f"{name}.{key}" if type(key) is str else name
            key = self._reference(key, module, name, is_users)
            references.append((key, self._reference(part, module, part_name, is_users)))
        aliases = self._aliases.get(id(value), []) if kind is None else []
        if aliases or (kind is None and issubclass(cls, ModuleType)):
            module = None  # a rank can get it without importing a user's module
        is_stateless = cls is object or object_parts.is_definition(value)
        reuses_import = is_stateless or object_parts.is_process_specific(cls)
        # An unpicklable object of the user's may be a connection that the caller has replaced, so
        # the one that the import creates must not be used silently.
        may_reuse_import = not is_users or issubclass(cls, io.IOBase)
        fingerprint, storage = object_parts.fingerprint(value), object_parts.storage_address(value)
        reuse = reuses_import, may_reuse_import
        self.records[id(value)] = ObjectRecord(
            name, module, fingerprint, kind, references, aliases, *reuse, storage
        )

    def _with_pickle(self, value: Any, record: ObjectRecord) -> ObjectRecord:
        is_named = issubclass(type(value), type | FunctionType | ModuleType)
        is_in_a_library = record.aliases and not is_named
        if is_in_a_library or record.kind in (ObjectKind.MODULE, ObjectKind.TUPLE):
            return record
        with contextlib.suppress(Exception):
            payload = ACCESS_BY_KIND[record.kind].blank(value) if record.kind else value
            return record._replace(data=self.pickled(payload, value))
        return record

    def pickled(self, value: object, subject: object = None) -> bytes:
        """Pickles a value with ids in place of the recorded objects in it, except `subject`."""

        def id_of(part: object) -> int | None:
            if type(part) in _ATOMS or part is subject:
                return None
            self._pickled_ids.add(id(part))
            if _is_an_array(part) and not (subject is None or _is_an_array(subject)):
                self._add_array(part, self.records[id(subject)])
            return id(part) if id(part) in self.records else None

        return functions.dumps(value, self._stand_in, id_of)

    def _add_array(self, array: object, holder: ObjectRecord) -> None:
        """Records a tensor, so that a model and its optimizer, pickled apart, still share it."""
        if id(array) not in self.records:
            self._objects[id(array)] = array
            self._record(array, None, None, holder.name, is_users=True)
            self.records[id(array)] = self._with_pickle(array, self.records[id(array)])

    def pickled_patch(self, patch: ActivePatch) -> bytes | None:
        """Returns None if the patched object's record covers the patch, or ranks cannot see it."""
        owner, value = patch.owner, patch.read()
        record, aliases = self.records.get(id(owner)), self._aliases.get(id(owner))
        if record and record.kind:
            return None
        problem = f"the mock of `{patch.key}` cannot be sent to the ranks' interpreters"
        if isinstance(owner, ModuleType | type | logging.Logger):
            if not (record or aliases or patch.find or _can_be_named(owner)):
                return None
        elif aliases and not record:
            owner = functions.UnpicklesAs(look_up, aliases[0])
        elif patch.find and not record:
            owner = functions.UnpicklesAs(patch.find)
        elif not record:
            is_users = type(owner).__module__ in {*self._user_modules, "__main__"}
            if is_users or id(owner) in self._pickled_ids:
                return None
            raise InputError(f"{problem}: its {type(owner).__name__} has no name. {_REMEDY}")
        try:
            value_record = self.records.get(id(value))
            if value_record and not (value_record.kind or value_record.data):
                functions.dumps(value, self._stand_in)  # raises the error that explains why
            return self.pickled((ActivePatch(owner, patch.key, patch.is_item), value))
        except Exception as error:
            raise InputError(f"{problem}: {error}. {_REMEDY}") from None


def _is_an_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def _can_be_named(owner: Any) -> bool:
    if isinstance(owner, type):
        return owner.__module__ != "__main__" and "<locals>" not in owner.__qualname__
    return bool(owner.__name__ != "__main__") if isinstance(owner, ModuleType) else True
