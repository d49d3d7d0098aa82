"""The numbers that each rank receives at each line of its program, in no particular order."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dryrank.exploration.schedules.departures import RecordingScheduler
from emulator.backends.gloo.ring import numpy_dtype
from emulator.comm.protocol import Message, Post, Reply, StoreCall
from emulator.model.operations import Kind
from emulator.model.source import Site
from emulator.model.trace.records import CallerMessage
from emulator.model.trace.tensor_keys import TensorKeys

Array = np.ndarray[Any, Any]

_LARGE = 4096  # elements, past which a few statistics stand for a tensor
_MOST_NUMBERS = 1 << 16  # for one place
_NAMELESS = TensorKeys((), are_of_outputs=True)


class ReceiveSite(NamedTuple):
    rank: int
    kind: str
    dtype: str
    site: Site
    name: TensorKeys = _NAMELESS

    def unnamed(self) -> ReceiveSite:
        return self._replace(name=_NAMELESS)


class ReceivedValues:
    """Objects are left out: a pickled set differs with the string-hash seed, and does no harm."""

    def __init__(self, steering: RecordingScheduler) -> None:
        self._pending: dict[tuple[int, int], ReceiveSite] = {}  # by rank and operation
        self._received: defaultdict[ReceiveSite, list[Array]] = defaultdict(list)
        self._counts: Counter[ReceiveSite] = Counter()
        self._names: dict[int, TensorKeys] = {}  # of each rank's next call
        self._may_have_sent_names = False
        self._other_witness, steering.witness = steering.witness, self._note

    def _note(self, rank: int, reply: Reply, said: Sequence[Message]) -> None:
        if self._other_witness:
            self._other_witness(rank, reply, said)
        for completion in reply.completions:
            if place := self._pending.pop((rank, completion.op), None):
                places = dict.fromkeys([place, place.unnamed()])
                for each, data in itertools.product(places, completion.payload):
                    self._add(each, data)
        for message in said:
            if isinstance(message, CallerMessage) and isinstance(message.content, TensorKeys):
                self._names[rank] = message.content if message.content.keys else _NAMELESS
            elif isinstance(message, Post):
                self._expect(rank, message, self._names.pop(rank, _NAMELESS))
            elif isinstance(message, StoreCall):
                self._may_have_sent_names |= message.site.api is None and bool(message.values)

    def _expect(self, rank: int, post: Post, name: TensorKeys) -> None:
        signature, site = post.signature, Site(post.site.frames[:1])
        self._may_have_sent_names |= signature.pickled
        if not signature.pickled and signature.kind is not Kind.SPARSE_ALL_REDUCE:
            place = ReceiveSite(rank, signature.kind.value, signature.dtype, site, name)
            self._pending[rank, post.op] = place

    def _add(self, place: ReceiveSite, data: bytes) -> None:
        if not data or self._counts[place] > _MOST_NUMBERS:
            return
        try:
            dtype = numpy_dtype(place.dtype)
        except (TypeError, AttributeError):  # NumPy has none like it
            return
        numbers = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        with np.errstate(all="ignore"):
            numbers = (abs(numbers) if dtype.kind == "c" else numbers).astype(np.float64)
            if len(numbers) > _LARGE:
                spread = np.abs(numbers).sum(), np.square(numbers).sum()
                numbers = np.array([numbers.min(), numbers.max(), *spread])
        self._received[place].append(numbers)
        self._counts[place] += len(numbers)

    def sorted(self) -> dict[ReceiveSite, Array]:
        """Ranks that tell each other their order may gather one entry beside another."""
        return {
            place: np.sort(np.concatenate(parts))
            for place, parts in self._received.items()
            if place.name.are_of_outputs or not self._may_have_sent_names
        }
