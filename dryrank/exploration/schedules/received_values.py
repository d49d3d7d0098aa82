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
from emulator.model.operations import OpKind
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import CallerMessage, TensorKeys

Array = np.ndarray[Any, Any]

_MAX_ELEMENTS = 4096  # a larger tensor is summarised by a few statistics
_MAX_NUMBERS = 1 << 16  # for one ReceiveSite
_NO_KEYS = TensorKeys((), are_of_outputs=True)


class ReceiveSite(NamedTuple):
    rank: int
    kind: str
    dtype: str
    site: CallSite
    tensor_keys: TensorKeys = _NO_KEYS

    def without_keys(self) -> ReceiveSite:
        return self._replace(tensor_keys=_NO_KEYS)


class ReceivedValues:
    """Pickled objects are left out: a pickled set differs with the hash seed, harmlessly."""

    def __init__(self, scheduler: RecordingScheduler) -> None:
        self._pending: dict[tuple[int, int], ReceiveSite] = {}  # by rank and operation
        self._received: defaultdict[ReceiveSite, list[Array]] = defaultdict(list)
        self._counts: Counter[ReceiveSite] = Counter()
        self._next_keys: dict[int, TensorKeys] = {}  # by rank: the dict keys of its next tensors
        self._may_have_shared_order = False
        scheduler.add_observer(self._on_turn)

    def _on_turn(self, rank: int, reply: Reply, messages: Sequence[Message]) -> None:
        for completion in reply.completions:
            if where := self._pending.pop((rank, completion.op), None):
                variants = dict.fromkeys([where, where.without_keys()])
                for variant, data in itertools.product(variants, completion.payload):
                    self._add(variant, data)
        for message in messages:
            if isinstance(message, CallerMessage) and isinstance(message.content, TensorKeys):
                self._next_keys[rank] = message.content if message.content.keys else _NO_KEYS
            elif isinstance(message, Post):
                self._expect(rank, message, self._next_keys.pop(rank, _NO_KEYS))
            elif isinstance(message, StoreCall):
                self._may_have_shared_order |= message.site.api is None and bool(message.values)

    def _expect(self, rank: int, post: Post, tensor_keys: TensorKeys) -> None:
        signature, site = post.signature, CallSite(post.site.frames[:1])
        self._may_have_shared_order |= signature.pickled
        if not signature.pickled and signature.kind is not OpKind.SPARSE_ALL_REDUCE:
            where = ReceiveSite(rank, signature.kind.value, signature.dtype, site, tensor_keys)
            self._pending[rank, post.op] = where

    def _add(self, where: ReceiveSite, data: bytes) -> None:
        if not data or self._counts[where] > _MAX_NUMBERS:
            return
        try:
            dtype = numpy_dtype(where.dtype)
        except (TypeError, AttributeError):  # NumPy has no such dtype
            return
        numbers = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        with np.errstate(all="ignore"):
            numbers = (abs(numbers) if dtype.kind == "c" else numbers).astype(np.float64)
            if len(numbers) > _MAX_ELEMENTS:
                spread = np.abs(numbers).sum(), np.square(numbers).sum()
                numbers = np.array([numbers.min(), numbers.max(), *spread])
        self._received[where].append(numbers)
        self._counts[where] += len(numbers)

    def sorted_values(self) -> dict[ReceiveSite, Array]:
        """Leaves out keyed inputs if ranks may have exchanged their orders, and so may differ."""
        return {
            where: np.sort(np.concatenate(parts))
            for where, parts in self._received.items()
            if where.tensor_keys.are_of_outputs or not self._may_have_shared_order
        }
