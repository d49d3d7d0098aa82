"""The addresses that groups publish in a store to connect, and which stay there afterwards."""

from __future__ import annotations

from collections import defaultdict

from emulator.comm.stores.data import StoreData
from emulator.model.trace.rendezvous import GroupJoin, GroupSpec, StaleKey
from emulator.model.units import MILLISECOND

# In the default schedule, ranks that arrive within this time of each other count as simultaneous.
TOGETHER = MILLISECOND

REUSED = (
    "A group connected under store keys that an earlier group had left there. On real ranks "
    "that is a race, which some schedules show as `stale-key`."
)


class Addresses:
    """The addresses in one store. Nothing removes them, so a group of the same name finds them."""

    def __init__(self, data: StoreData) -> None:
        self._data = data
        # Both are by prefix, and then by key.
        self._fresh: defaultdict[str, dict[str, GroupJoin]] = defaultdict(dict)
        self._stale: dict[str, dict[str, StaleKey]] = {}

    def publish(self, key: str, join: GroupJoin) -> None:
        prefix = join.group_spec.prefix
        self._data.values[key] = b"address of rank %d" % join.rank
        self._fresh[prefix][key] = join
        if prefix in self._stale:
            self._stale[prefix].pop(key, None)

    def mark_used(self, group: GroupSpec) -> None:
        """The group has connected. Another group of the same name may still be connecting."""
        fresh = self._fresh[group.prefix]
        for key, join in list(fresh.items()):
            if join.group_spec.declared == group.declared:
                self._mark_stale(key, fresh.pop(key))

    def _mark_stale(self, key: str, join: GroupJoin) -> None:
        self._stale.setdefault(join.group_spec.prefix, {})[key] = StaleKey(key, join)

    def on_restart(self) -> None:
        """All the ranks that have published an address are gone."""
        while self._fresh:
            for key, join in self._fresh.popitem()[1].items():
                self._mark_stale(key, join)
        for keys in self._stale.values():
            keys.update(
                {key: stale._replace(is_from_earlier_attempt=True) for key, stale in keys.items()}
            )

    def stale(self, reader: GroupJoin) -> StaleKey | None:
        """Returns the first stale address that this rank would read now.

        Groups of other members that got the same name are a mistake with its own diagnosis.
        """
        own = reader.group_spec
        for stale in self._stale.get(own.prefix, {}).values():
            theirs = stale.left_by.group_spec
            is_read = own.is_lazy or theirs.position < own.size
            if is_read and theirs.declared == own.declared and stale.key in self._data.values:
                return stale
        return None
