"""Telling an exploration which entry of a dict a call is for.

Ranks that broadcast a dict's tensors in different orders receive the right numbers in all, but
into the wrong entries.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable

from emulator.client.invocation import OBJECT_FUNCTIONS, Invocation
from emulator.model.trace.rank_events import CallerMessage, TensorKeys
from emulator.runtime.rank import Rank

_MOST_CALLS = 300  # each one searches all the rank's objects


class KeyFinder:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._calls = rank, 0

    def report(self, call: Invocation) -> None:
        is_direct = not call.site.via and call.site.api not in OBJECT_FUNCTIONS
        if call.tensors is None or not is_direct or self._calls >= _MOST_CALLS:
            return
        self._calls += 1
        of_outputs = _keys_of(call.spec.outputs_among(call.tensors))
        keys = of_outputs or _keys_of(call.spec.inputs_among(call.tensors))
        self._rank.record(CallerMessage(TensorKeys(keys, bool(of_outputs))))


def _keys_of(tensors: Iterable[object]) -> tuple[str, ...]:
    """Returns the string keys under which any dict, other than a module's, holds the tensors."""
    wanted = {id(tensor): tensor for tensor in tensors}
    keys = set()
    for holder in gc.get_referrers(*wanted.values()):
        if isinstance(holder, dict) and "__builtins__" not in holder:
            items = list(dict.items(holder))
            keys |= {key for key, value in items if id(value) in wanted and type(key) is str}
    return tuple(sorted(keys))
