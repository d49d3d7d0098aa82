"""How the members of a new UCC team find each other: through the group's store."""

from __future__ import annotations

import ctypes
import os
import secrets
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

import torch.distributed as dist

from hwmode.ucc import abi

# The originals: torch's C++ makes these calls unseen, so they are not recorded or hit by faults.
_store: Any = dist.Store
_set, _get, _check, _delete = _store.set, _store.get, _store.check, _store.delete_key
_clone = _store.clone

_POLL_SECONDS = 0.0005
_LEAST_TIMEOUT = 30.0  # no time scale shortens connecting, which takes seconds on a busy machine


def _agree_on_a_name(store: dist.Store, position: int, size: int) -> str:
    """The name keeps a team's keys apart from those of earlier groups with the same prefix.

    These are torch's keys, and the only waits in connecting that the store's timeout ends. The
    launcher's store outlives a restart, so later attempts have keys of their own.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    first, *others = (f"group_id{at}" + f"/{attempt}" * (attempt != "0") for at in range(size))
    _delete(store, first)
    if position:
        _set(store, others[position - 1], "")
    else:
        for key in others:
            _get(store, key)
            _delete(store, key)
        _set(store, first, secrets.token_hex(8))
    return str(_get(store, first).decode())


class StoreAllGather:
    """The out-of-band all-gather that UCC asks for. It calls these methods from C."""

    def __init__(self, store: dist.Store, position: int, size: int, timeout: float) -> None:
        # A connection of its own, since one that waits for a key holds up the rank's other threads.
        self._store: dist.Store | None = _clone(store)
        self._position, self._size, self._round = position, size, 0
        self._team = _agree_on_a_name(self._store, position, size)
        self._deadline = monotonic() + max(timeout, _LEAST_TIMEOUT)
        self._target = self._length = 0
        self._error: Exception | None = None
        start, test = abi.StartAllGather(self._in_c(self._start)), self._in_c(self._test)
        done = abi.OnRequest(lambda _: abi.OK)
        self.callbacks = abi.OutOfBand(start, abi.OnRequest(test), done, None, size, position)

    def stop_waiting(self) -> None:
        """From now on each exchange ends at once. Destroying a context uses one as a barrier."""
        self._store = None

    def check_the_deadline(self) -> None:
        """Nothing else notices a member that dies while the team connects."""
        if monotonic() > self._deadline:
            raise RuntimeError("Timeout expired")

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
        if self._store is not None:
            _set(self._store, self._key(self._position), ctypes.string_at(source, length))
        request[0] = target  # any address but null
        return abi.OK

    def _test(self, request: int) -> int:
        if self._store is None:
            return abi.OK
        keys = [self._key(position) for position in range(self._size)]
        if not _check(self._store, keys):
            self.check_the_deadline()
            sleep(_POLL_SECONDS)
            return abi.IN_PROGRESS
        gathered = b"".join(_get(self._store, key) for key in keys)
        ctypes.memmove(self._target, gathered, min(len(gathered), self._length * self._size))
        return abi.OK
