"""Finds the backends: every folder beside this file is one.

Only each folder's `traits.py` is imported at once, because the command line needs the names
before it has imported NumPy or torch. A backend's other modules are imported on first use.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from emulator.model.backend_traits import BackendTraits

if TYPE_CHECKING:
    from emulator.backends.call_policy import CallPolicy
    from emulator.backends.policy import Policy


@dataclass(frozen=True)
class Backend:
    traits: BackendTraits

    @functools.cached_property
    def policy(self) -> type[Policy[Any]]:
        """What the backend decides in the engine."""
        policy: type[Policy[Any]] = self.module("policy").POLICY
        return policy

    def module(self, name: str) -> ModuleType:
        """Imports a module of this backend's folder."""
        return _import(self.traits.name, name)

    @functools.cached_property
    def call_policy(self) -> CallPolicy:
        """What the backend decides for the rank that calls it."""
        policy: CallPolicy = self.module("caller").POLICY
        return policy


def _import(folder: str, name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{folder}.{name}")


BACKENDS = tuple(
    Backend(_import(folder.name, "traits").TRAITS)
    for folder in pkgutil.iter_modules([str(Path(__file__).parent)])
    if folder.ispkg
)
DEFAULT_BACKEND = next(backend for backend in BACKENDS if backend.traits.is_default)
_BY_NAME = {name: backend for backend in BACKENDS for name in backend.traits.names}
BACKEND_NAMES = tuple(_BY_NAME)  # with the aliases of all releases of torch


def backend_named(name: str) -> Backend:
    """Takes a backend's name or one of its aliases."""
    return _BY_NAME[name]


def traits_of(name: str | None) -> BackendTraits | None:
    """Returns None for no name, and for a name that is not an emulated backend's."""
    backend = _BY_NAME.get(name or "")
    return backend.traits if backend else None


def traits_of_real_group(name: str) -> BackendTraits:
    """Returns the traits for a backend's name as a hardware run or a dump gives it.

    A name such as "undefined" is taken for the backend that accepts both CPU and GPU tensors.
    """
    everyone = (backend.traits for backend in BACKENDS)
    return traits_of(name) or next(t for t in everyone if t.uses_gpus and not t.needs_gpus)


def name_among(backend: str | None, names: Collection[str]) -> str | None:
    """Returns the name that stands for this backend: its own, or else that of its family."""
    traits = traits_of(backend)
    candidates = backend, traits.name if traits else None
    return next((name for name in candidates if name in names), None)
