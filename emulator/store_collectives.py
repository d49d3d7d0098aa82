"""Control collectives over any torch.distributed store."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

Data = str | bytes

_FIVE_MINUTES = timedelta(minutes=5)


class StoreCollectives:
    """Small collectives that need only a store. Each call needs a key of its own.

    The layout of keys matches that of torch 2.13's `_StoreCollectives`, so ranks may mix the two.
    """

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._used: set[str] = set()

    def barrier(self, key: str, timeout: timedelta = _FIVE_MINUTES, block: bool = True) -> None:
        self._claim(key)
        last = f"{key}/last_members"
        arrived = self._store.add(f"{key}/num_members", 1)
        self._store.set(f"{key}/{self._rank}", "joined")
        if arrived == self._world_size:
            self._store.set(last, "<val_ignored>")
        elif block:
            self._wait_for_ranks("barrier", key, [last], timeout)

    def broadcast_send(self, key: str, data: Data, timeout: timedelta = _FIVE_MINUTES) -> None:
        self._claim(key)
        self._store.set(key, data)

    def broadcast_recv(self, key: str, timeout: timedelta = _FIVE_MINUTES) -> bytes:
        self._claim(key)
        return self._get(key, timeout)

    def gather_send(self, key: str, data: Data, timeout: timedelta = _FIVE_MINUTES) -> None:
        self._claim(key)
        self._store.set(f"{key}/{self._rank}", data)

    def gather_recv(self, key: str, data: Data, timeout: timedelta = _FIVE_MINUTES) -> list[bytes]:
        self._claim(key)
        keys = [f"{key}/{rank}" for rank in self._others()]
        self._wait_for_ranks("gather", key, keys, timeout)
        gathered = list(self._store.multi_get(keys)) if keys else []
        gathered.insert(self._rank, _as_bytes(data))
        return gathered

    def scatter_send(
        self, key: str, data: Sequence[Data], timeout: timedelta = _FIVE_MINUTES
    ) -> bytes:
        if len(data) != self._world_size:
            raise ValueError(f"scatter needs {self._world_size} values, and got {len(data)}")
        self._claim(key)
        for rank in self._others():
            self._store.set(f"{key}/{rank}", data[rank])
        return _as_bytes(data[self._rank])

    def scatter_recv(self, key: str, timeout: timedelta = _FIVE_MINUTES) -> bytes:
        self._claim(key)
        return self._get(f"{key}/{self._rank}", timeout)

    def all_gather(self, key: str, data: Data, timeout: timedelta = _FIVE_MINUTES) -> list[bytes]:
        self.gather_send(key, data)
        keys = [f"{key}/{rank}" for rank in range(self._world_size)]
        self._wait_for_ranks("all_gather", key, keys, timeout)
        return list(self._store.multi_get(keys))

    def all_sum(self, key: str, data: int, timeout: timedelta = _FIVE_MINUTES) -> int:
        self._claim(key)
        self._store.add(key, data)
        self.barrier(f"{key}/barrier", timeout)
        return int(self._store.add(key, 0))

    def _others(self) -> list[int]:
        return [rank for rank in range(self._world_size) if rank != self._rank]

    def _claim(self, key: str) -> None:
        if key in self._used:
            raise RuntimeError(f"Key {key} has already been used.")
        self._used.add(key)

    def _get(self, key: str, timeout: timedelta) -> bytes:
        self._store.wait([key], timeout)
        return bytes(self._store.get(key))

    def _wait_for_ranks(self, what: str, key: str, keys: list[str], timeout: timedelta) -> None:
        try:
            if keys:
                self._store.wait(keys, timeout)
        except RuntimeError as error:
            missing = [rank for rank in self._others() if not self._store.check([f"{key}/{rank}"])]
            listed = "".join(f"{rank}, " for rank in missing)
            raise RuntimeError(f"{what} failed -- missing ranks: {listed}{error}") from error


def _as_bytes(data: Data) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(data)
