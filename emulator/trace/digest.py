"""One hash over a run's events, their virtual times and the values exchanged."""

from __future__ import annotations

from collections.abc import Iterable

import xxhash

from emulator.trace.records import Call


class Digest:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def event(self, time: int, rank: int, what: str) -> None:
        self._hash.update(f"{time} {rank} {what}\n".encode())

    def call(self, call: Call, payload: Iterable[bytes]) -> None:
        signature = call.signature
        what = f"{call.group.id} {signature.kind.value}"
        if signature.pickled:
            # Pickles hold addresses and random ids, which change their length too.
            self.event(call.posted, call.rank, f"{what} {signature.root} {signature.peer}")
            return
        self.event(call.posted, call.rank, f"{what} {signature[1:]}")
        for part in payload:
            self._hash.update(part)

    def hex(self) -> str:
        return self._hash.hexdigest()
