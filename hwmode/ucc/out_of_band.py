"""How the members of a new UCC team find each other: through the group's store."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from time import sleep
from typing import Any

import torch.distributed as dist

from hwmode.ucc import abi

# The originals: torch's C++ makes these calls unseen, so they are not recorded or hit by faults.
_store: Any = dist.Store
_set, _get, _check, _delete = _store.set, _store.get, _store.check, _store.delete_key

_POLL_SECONDS = 0.0005
_team_numbers = itertools.count()


def _agree_on_a_number(store: dist.Store, position: int, size: int) -> int:
    """The number keeps a team's keys apart from those of earlier groups of the same name.

    These are torch's keys, and the only waits in connecting that the store's timeout ends.
    """
    global _team_numbers
    number = next(_team_numbers)
    _delete(store, "group_id0")
    for other in range(1, size) if position == 0 else ():
        number = max(number, int(_get(store, f"group_id{other}")))
        _delete(store, f"group_id{other}")
    _set(store, f"group_id{position}", str(number))
    number = int(_get(store, "group_id0"))
    _team_numbers = itertools.count(number + 1)
    return number


class StoreAllGather:
    """The out-of-band all-gather that UCC asks for. It calls these methods from C."""

    def __init__(self, store: dist.Store, position: int, size: int) -> None:
        self._store, self._position, self._size = store, position, size
        self._team, self._round = _agree_on_a_number(store, position, size), 0
        self._target = self._length = 0
        self._error: Exception | None = None
        start, test = abi.StartAllGather(self._in_c(self._start)), self._in_c(self._test)
        done = abi.OnRequest(lambda _: abi.OK)
        self.callbacks = abi.OutOfBand(start, abi.OnRequest(test), done, None, size, position)

    def raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _in_c(self, method: Callable[..., int]) -> Callable[..., int]:
        def callback(*args: Any) -> int:
            try:
                return method(*args)
            except Exception as error:
                self._error = error
                return abi.NO_MESSAGE

        return callback

    def _key(self, position: int) -> str:
        return f"{self._team}teamr{position}/{self._round}"

    def _start(self, source: int, target: int, length: int, _: None, request: Any) -> int:
        self._round, self._target, self._length = self._round + 1, target, length
        _set(self._store, self._key(self._position), ctypes.string_at(source, length))
        request[0] = target  # any address but null
        return abi.OK

    def _test(self, request: int) -> int:
        keys = [self._key(position) for position in range(self._size)]
        if not _check(self._store, keys):
            sleep(_POLL_SECONDS)
            return abi.IN_PROGRESS
        gathered = b"".join(_get(self._store, key) for key in keys)
        ctypes.memmove(self._target, gathered, min(len(gathered), self._length * self._size))
        return abi.OK
