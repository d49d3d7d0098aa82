"""Telling an exploration which entry of a dict a call is for.

Ranks that broadcast a dict's tensors in different orders receive the right numbers in all, but
into the wrong entries.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable

from emulator.c10d.invocations import OBJECT_APIS, Invocation
from emulator.model.trace.records import CallerMessage
from emulator.model.trace.tensor_keys import TensorKeys
from emulator.runtime.rank import Rank

_MOST_CALLS = 300  # since each takes a search of the rank's objects


class KeyFinder:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._calls = rank, 0

    def tell_of(self, call: Invocation) -> None:
        if call.site.via or call.site.api in OBJECT_APIS or self._calls >= _MOST_CALLS:
            return
        self._calls += 1
        of_outputs = _keys_of(call.outputs)
        keys = TensorKeys(of_outputs or _keys_of(call.inputs), bool(of_outputs))
        self._rank.line.tell(CallerMessage(keys))


def _keys_of(tensors: Iterable[object]) -> tuple[str, ...]:
    wanted = {id(tensor): tensor for tensor in tensors}
    holders = (it for it in gc.get_referrers(*wanted.values()) if isinstance(it, dict))
    items = (item for it in holders if "__builtins__" not in it for item in list(dict.items(it)))
    return tuple(sorted({key for key, it in items if id(it) in wanted and type(key) is str}))
