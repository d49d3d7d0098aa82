"""What a rank on a thread has changed in the process is lifted while the others run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any

from emulator.model.job import Isolation
from emulator.runtime.rank import Rank, current

ABSENT = object()


class Place:
    """Somewhere that has one value for a rank, and another for everyone else."""

    key: Hashable
    hidden: Any  # the one of the two that is not there now

    def get(self) -> Any:
        raise NotImplementedError

    def put(self, value: Any) -> None:
        raise NotImplementedError

    def hiding(self, value: object, is_absent: bool) -> Place:
        """For a place that has already been changed."""
        self.hidden = ABSENT if is_absent else value
        return self

    def swap(self) -> None:
        shown = self.get()
        self.put(self.hidden)
        self.hidden = shown


class Attribute(Place):
    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name, self.key = owner, name, (id(owner), "attribute", name)
        self.hidden = self.get()

    def get(self) -> object:
        owner, name = self._owner, self._name
        # A slot or a property is not in the namespace, and cannot be taken out of it.
        is_managed = hasattr(getattr(type(owner), name, None), "__set__")
        namespace = None if is_managed else getattr(owner, "__dict__", None)
        if namespace is not None and name in namespace:
            return namespace[name]
        is_a_proxy = type(owner).__setattr__ not in _PLAIN_SETTERS
        return getattr(owner, name, ABSENT) if namespace is None or is_a_proxy else ABSENT

    def put(self, value: object) -> None:
        if value is not ABSENT:
            setattr(self._owner, self._name, value)
        elif self.get() is not ABSENT:
            delattr(self._owner, self._name)


_PLAIN_SETTERS: list[Any] = [kind.__setattr__ for kind in (object, type, type(os))]


class Entry(Place):
    def __init__(self, mapping: MutableMapping[Any, Any], key: Hashable) -> None:
        self._mapping, self._key, self.key = mapping, key, (id(mapping), "entry", key)
        self.hidden = self.get()

    def get(self) -> object:
        return self._mapping.get(self._key, ABSENT)

    def put(self, value: object) -> None:
        if value is not ABSENT:
            self._mapping[self._key] = value
        elif self._key in self._mapping:
            del self._mapping[self._key]


class Contents(Place):
    def __init__(self, mapping: MutableMapping[Any, Any]) -> None:
        self._mapping, self.key = mapping, (id(mapping), "contents")
        self.hidden = self.get()

    def get(self) -> dict[Any, Any]:
        return {key: self._mapping[key] for key in self._mapping}

    def put(self, value: dict[Any, Any]) -> None:
        for key in [key for key in self._mapping if key not in value]:
            del self._mapping[key]
        for key, item in value.items():
            self._mapping[key] = item


class WorkingFolder(Place):
    key = "working folder"

    def __init__(self) -> None:
        self.hidden = self.get()

    def get(self) -> str | None:
        try:
            return os.getcwd()
        except FileNotFoundError:
            return None

    def put(self, value: str | None) -> None:
        with contextlib.suppress(OSError):  # it has been removed
            os.chdir(value or "")


class _Descriptor(Place):
    """`hidden` is a further descriptor, of the file that this one does not have now."""

    def __init__(self, fd: int, other: int) -> None:
        self._fd, self.key, self.hidden = fd, ("descriptor", fd), os.dup(other)

    def get(self) -> int:
        return os.dup(self._fd)

    def put(self, value: int) -> None:
        os.dup2(value, self._fd)
        os.close(value)


class Overlay:
    def __init__(self, rank: Rank) -> None:
        self.places: list[Place] = []
        self._kept: set[Hashable] = set()

    def keep(self, place: Place) -> bool:
        """Make it the rank's own for good. False if it already was."""
        is_new = place.key not in self._kept
        if is_new:
            self._kept.add(place.key)
            self.places.append(place)
        return is_new

    def lift(self) -> None:
        for place in reversed(self.places):
            place.swap()

    def lay(self) -> None:
        for place in self.places:
            place.swap()


def own_overlay() -> Overlay | None:
    """That of the rank whose code this is, if it shares the process."""
    rank = current()
    is_sharing = rank and rank.job.isolation is Isolation.THREAD and not rank.is_in_a_fork
    return rank.part(Overlay) if rank and is_sharing else None


@contextlib.contextmanager
def redirected(fd: int, other: int) -> Iterator[None]:
    """For this rank alone, `fd` is the same file as `other`."""
    place, overlay = _Descriptor(fd, other), own_overlay()
    places = overlay.places if overlay else []
    place.swap()
    places.append(place)
    try:
        yield
    finally:
        places.remove(place)
        place.put(place.hidden)
