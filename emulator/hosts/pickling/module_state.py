"""Pickling a function together with the present state of the user's modules. A fork has it anyway.

Another interpreter imports those modules anew, and would miss a redirected path or a mock. Each
object in them gets a record, which `overlay` applies there. Records refer to each other by number,
as does the function's own pickle, so an object that is met twice arrives as one.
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
from emulator.hosts.pickling.active_patches import Patch, active_patches
from emulator.hosts.pickling.module_overlay import Record, Reference
from emulator.model.source import Origin, origin

_ATOMS = {str, bytes, int, float, complex, bool, type(None), type(object_parts.ABSENT)}
_REMEDY = "Patch it in the rank, or pass isolation='thread'"


def dumps(value: object, stand_in: functions.StandIn | None = None) -> bytes:
    """As `shipping.dumps`. To unpickle it also puts the modules and the patches in place."""
    patches = [*module_overlay.complete(), *active_patches()]
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # so many new objects would have it search all the others
            gc.disable()
            stack.callback(gc.enable)
        state = _State(stand_in, patches)
        data = state.pickled(value)
        packed = [it for patch in patches if (it := state.packed(patch))]
        files = open_files.identities() | module_overlay.callers_open_files()
        return pickle.dumps(
            module_overlay.Shipment(state.records, state.modules, packed, data, files)
        )


class _State:
    def __init__(self, stand_in: functions.StandIn | None, patches: list[Patch]) -> None:
        self.records: dict[int, Record] = {}
        self.modules: dict[str, int] = {}
        self._stand_in = stand_in
        self._objects: dict[int, Any] = {}  # which keeps their ids from being used again
        self._met: set[int] = set()  # in a pickle
        self._waiting: collections.deque[tuple[Any, str | None, str, bool]] = collections.deque()
        self._aliases: dict[int, list[tuple[str, str]]] = {}  # in libraries
        own = self._sort_the_modules()
        self._own = set(own)
        replacements = [(patch.read(), str(patch.key)) for patch in patches]
        for value, _ in replacements:
            self._aliases.pop(id(value), None)
        for name, module in own.items():
            self.modules[name], self._objects[id(module)] = id(module), module
        for name, module in own.items():
            self._record(module, "module", name, name, is_the_users=True)
            self._record_the_waiting()
        for value, name in replacements:
            self._refer(value, None, name, is_the_users=True)
        self._record_the_waiting()
        for number, record in list(self.records.items()):
            self.records[number] = self._with_its_pickle(self._objects[number], record)

    def _sort_the_modules(self) -> dict[str, ModuleType]:
        """Gives the user's, each after those that it imports."""
        own = {}
        for name, module in list(sys.modules.items()):
            if not issubclass(type(module), ModuleType) or name in ("__main__", "__mp_main__"):
                continue
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy one
            file = names.get("__file__")
            source = origin(file) if isinstance(file, str) and "/" in file else None
            if source is Origin.USER:
                is_found = self._stand_in or functions.can_be_imported(name, file)
                if is_found and names.get("__name__") == name:
                    own[name] = module
            elif source is not Origin.DRYRANK and (source or name in sys.builtin_module_names):
                for key, value in list(names.items()):
                    if type(value) not in _ATOMS:
                        self._aliases.setdefault(id(value), []).append((name, key))
        return own

    def _refer(self, value: Any, home: str | None, name: str, is_the_users: bool) -> object:
        if type(value) in _ATOMS or (type(value) is tuple and _ATOMS.issuperset(map(type, value))):
            return value
        if id(value) not in self._objects:
            self._objects[id(value)] = value
            self._waiting.append((value, self._home_of(value, home), name, is_the_users))
        return Reference(id(value))

    def _home_of(self, value: object, holder: str | None) -> str | None:
        """A rank need not import a module that has only imported the function or class."""
        if not issubclass(type(value), type | FunctionType):
            return holder
        definer = sys.modules.get(value.__module__)
        if getattr(definer, "__dict__", {}).get(getattr(value, "__name__", "")) is not value:
            return holder
        return value.__module__ if value.__module__ in self._own else None

    def _record_the_waiting(self) -> None:
        while self._waiting:
            value, home, name, is_the_users = self._waiting.popleft()
            shape = object_parts.shape_of(value, self._own.__contains__)
            if id(value) in self._aliases and shape not in ("class", "function"):
                shape = None
            self._record(value, shape, home, name, is_the_users)

    def _record(
        self, value: Any, shape: str | None, home: str | None, name: str, is_the_users: bool
    ) -> None:
        kind = type(value)
        if shape == "instance":
            is_the_users = kind.__module__ in self._own or kind.__module__ == "__main__"
        inner = object_parts.SHAPES[shape].read(value) if shape else object_parts.wrapped_by(value)
        if kind is tuple:
            inner, shape = dict(enumerate(value)), "tuple"
        references = [
            (
                self._refer(key, home, name, is_the_users),
                self._refer(it, home, f"{name}.{key}" if type(key) is str else name, is_the_users),
            )
            for key, it in inner.items()
        ]
        aliases = self._aliases.get(id(value), []) if shape is None else []
        if aliases or (shape is None and issubclass(kind, ModuleType)):
            home = None  # it can be had without importing a module of the user's
        is_kept = (
            kind is object
            or object_parts.is_definition(value)
            or object_parts.is_of_a_process(kind)
        )
        # What cannot be pickled may be a connection that the caller has put in place of another.
        may_be_kept = not is_the_users or issubclass(kind, io.IOBase)
        self.records[id(value)] = Record(
            name,
            home,
            object_parts.signature(value),
            shape,
            references,
            aliases,
            is_kept,
            may_be_kept,
        )

    def _with_its_pickle(self, value: Any, record: Record) -> Record:
        is_named = issubclass(type(value), type | FunctionType | ModuleType)
        if record.shape in ("module", "tuple") or (record.aliases and not is_named):
            return record
        with contextlib.suppress(Exception):
            whole = object_parts.SHAPES[record.shape].blank(value) if record.shape else value
            return record._replace(data=self.pickled(whole, value))
        return record

    def pickled(self, value: object, subject: object = None) -> bytes:
        def number_of(part: object) -> int | None:
            if type(part) in _ATOMS or part is subject:
                return None
            self._met.add(id(part))
            if _is_an_array(part) and not (subject is None or _is_an_array(subject)):
                self._add_array(part, self.records[id(subject)])
            return id(part) if id(part) in self.records else None

        return functions.dumps(value, self._stand_in, number_of)

    def _add_array(self, array: object, holder: Record) -> None:
        """A model and its optimizer are pickled apart, and must still share their tensors."""
        if id(array) not in self.records:
            self._objects[id(array)] = array
            self._record(array, None, None, holder.name, is_the_users=True)
            self.records[id(array)] = self._with_its_pickle(array, self.records[id(array)])

    def packed(self, patch: Patch) -> bytes | None:
        """None if its owner takes it along, or is of no concern to the ranks."""
        owner, value = patch.owner, patch.read()
        record, aliases = self.records.get(id(owner)), self._aliases.get(id(owner))
        if record and record.shape:
            return None
        problem = f"the mock of `{patch.key}` cannot be sent to the ranks' interpreters"
        if isinstance(owner, ModuleType | type | logging.Logger):
            if not (record or aliases or patch.find or _can_be_named(owner)):
                return None
        elif aliases and not record:
            owner = module_overlay.Named(*aliases[0])
        elif patch.find and not record:
            owner = module_overlay.Found(patch.find)
        elif not record:
            if id(owner) in self._met or type(owner).__module__ in {*self._own, "__main__"}:
                return None
            raise InputError(f"{problem}: its {type(owner).__name__} has no name. {_REMEDY}")
        try:
            if (sent := self.records.get(id(value))) and not (sent.shape or sent.data):
                functions.dumps(value, self._stand_in)  # for the reason
            return self.pickled((Patch(owner, patch.key, patch.is_item), value))
        except Exception as error:
            raise InputError(f"{problem}: {error}. {_REMEDY}") from None


def _is_an_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def _can_be_named(owner: Any) -> bool:
    if isinstance(owner, type):
        return owner.__module__ != "__main__" and "<locals>" not in owner.__qualname__
    return bool(owner.__name__ != "__main__") if isinstance(owner, ModuleType) else True
