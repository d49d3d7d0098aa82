"""The changes that a rank on a thread has made to the process, undone while other ranks run."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any

from emulator.model.job import Isolation
from emulator.runtime.current_rank import current
from emulator.runtime.rank import Rank

ABSENT = object()


class SwappedValue(abc.ABC):
    """A location that holds one value for a rank, and another for everyone else."""

    key: Hashable
    inactive: Any  # whichever of the two values is not in place

    @abc.abstractmethod
    def get(self) -> Any: ...

    @abc.abstractmethod
    def set(self, value: Any) -> None: ...

    def swap(self) -> None:
        active = self.get()
        self.set(self.inactive)
        self.inactive = active


class SwappedAttribute(SwappedValue):
    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name, self.key = owner, name, (id(owner), "attribute", name)
        self.inactive = self.get()

    def get(self) -> object:
        owner, name = self._owner, self._name
        # A slot or a property is not in the instance's dict, and cannot be deleted from it.
        is_managed = hasattr(getattr(type(owner), name, None), "__set__")
        namespace = None if is_managed else getattr(owner, "__dict__", None)
        if namespace is not None and name in namespace:
            return namespace[name]
        is_a_proxy = type(owner).__setattr__ not in _PLAIN_SETTERS
        return getattr(owner, name, ABSENT) if namespace is None or is_a_proxy else ABSENT

    def set(self, value: object) -> None:
        if value is not ABSENT:
            setattr(self._owner, self._name, value)
        elif self.get() is not ABSENT:
            delattr(self._owner, self._name)


_PLAIN_SETTERS: list[Any] = [kind.__setattr__ for kind in (object, type, type(os))]


class SwappedItem(SwappedValue):
    def __init__(self, mapping: MutableMapping[Any, Any], key: Hashable) -> None:
        self._mapping, self._key, self.key = mapping, key, (id(mapping), "entry", key)
        self.inactive = self.get()

    def get(self) -> object:
        return self._mapping.get(self._key, ABSENT)

    def set(self, value: object) -> None:
        if value is not ABSENT:
            self._mapping[self._key] = value
        elif self._key in self._mapping:
            del self._mapping[self._key]


class SwappedMapping(SwappedValue):
    def __init__(self, mapping: MutableMapping[Any, Any]) -> None:
        self._mapping, self.key = mapping, (id(mapping), "contents")
        self.inactive = self.get()

    def get(self) -> dict[Any, Any]:
        return {key: self._mapping[key] for key in self._mapping}

    def set(self, value: dict[Any, Any]) -> None:
        for key in [key for key in self._mapping if key not in value]:
            del self._mapping[key]
        for key, item in value.items():
            self._mapping[key] = item


class SwappedWorkingFolder(SwappedValue):
    key = "working folder"

    def __init__(self) -> None:
        self.inactive = self.get()

    def get(self) -> str | None:
        try:
            return os.getcwd()
        except FileNotFoundError:
            return None

    def set(self, value: str | None) -> None:
        with contextlib.suppress(OSError):  # the folder has been removed
            os.chdir(value or "")


class _SwappedDescriptor(SwappedValue):
    """Its values are duplicate descriptors of the two files."""

    def __init__(self, fd: int, other: int) -> None:
        self._fd, self.key, self.inactive = fd, ("descriptor", fd), os.dup(other)

    def get(self) -> int:
        return os.dup(self._fd)

    def set(self, value: int) -> None:
        os.dup2(value, self._fd)
        os.close(value)


class RankOverlay:
    """One rank's changes, oldest first."""

    def __init__(self, rank: Rank) -> None:
        self.changes: list[SwappedValue] = []
        self._keys: set[Hashable] = set()

    def add_once(self, change: SwappedValue) -> bool:
        """Keeps a location separate for the rest of the run. Returns False if it already was."""
        is_new = change.key not in self._keys
        if is_new:
            self._keys.add(change.key)
            self.changes.append(change)
        return is_new

    def deactivate(self) -> None:
        for change in reversed(self.changes):
            change.swap()

    def activate(self) -> None:
        for change in self.changes:
            change.swap()


def own_overlay() -> RankOverlay | None:
    """Returns the running rank's overlay, or None unless that rank shares the process."""
    rank = current()
    is_sharing = rank and rank.job.isolation is Isolation.THREAD and not rank.is_in_a_fork
    return rank.part(RankOverlay) if rank and is_sharing else None


@contextlib.contextmanager
def redirected(fd: int, other: int) -> Iterator[None]:
    """Makes `fd` refer to the same file as `other`, for the running rank alone."""
    change, overlay = _SwappedDescriptor(fd, other), own_overlay()
    changes = overlay.changes if overlay else []
    change.swap()
    changes.append(change)
    try:
        yield
    finally:
        changes.remove(change)
        change.set(change.inactive)
