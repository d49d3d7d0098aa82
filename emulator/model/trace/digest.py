"""One hash over a run's events, their virtual times and the values exchanged."""

from __future__ import annotations

import functools
import marshal

import xxhash

from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.chunks import Chunks
from emulator.model.operations import Signature
from emulator.model.trace.calls import Call

_BATCH = 1024
_MARSHAL_VERSION = 2  # the bytes of later versions depend on which objects are shared


class Digest:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._events: list[tuple[object, ...]] = []
        # The latest signature and its hash. Hashing is slow, and consecutive calls share one.
        self._signature: Signature | None = None
        self._signature_hash = 0

    def event(self, *facts: int | str | None) -> None:
        self._events.append(facts)

    def call(self, call: Call, payload: Chunks | BorrowedBuffer | None) -> None:
        signature = call.signature
        if signature is not self._signature:
            self._signature, self._signature_hash = signature, _hash_of(signature)
        event: tuple[int, ...] = call.posted, call.rank, call.group.id, self._signature_hash
        if isinstance(payload, BorrowedBuffer):
            event += (payload.fingerprint,)
        elif payload and not signature.pickled:
            event += tuple(map(xxhash.xxh3_64_intdigest, payload))
        self._events.append(event)
        if len(self._events) > _BATCH:
            self._flush()

    def _flush(self) -> None:
        self._hash.update(marshal.dumps(self._events, _MARSHAL_VERSION))
        self._events.clear()

    def hex(self) -> str:
        self._flush()
        return self._hash.hexdigest()


@functools.lru_cache(maxsize=1024)
def _hash_of(signature: Signature) -> int:
    if signature.pickled:
        # Pickles hold addresses and random ids, which change their length too.
        signature = signature._replace(shapes=(), nbytes=0)
    return xxhash.xxh3_64_intdigest(repr((signature.kind.value, *signature[1:])).encode())
