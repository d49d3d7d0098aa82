"""The addresses that groups publish in a store to connect, and which stay there afterwards."""

from __future__ import annotations

from collections import defaultdict

from emulator.comm.stores.data import StoreData
from emulator.model.trace.records import GroupJoin, GroupSpec, StaleKey
from emulator.model.units import MILLISECOND

# In the plain schedule, ranks that come within this time of each other count as together.
TOGETHER = MILLISECOND

REUSED = (
    "A group connected under store keys that an earlier group had left there. On real ranks "
    "that is a race, which some schedules show as `stale-key`."
)


class Addresses:
    """Those of one store. Nothing removes them, so a group of the same name finds the old ones."""

    def __init__(self, data: StoreData) -> None:
        self._data = data
        self._published: defaultdict[str, dict[str, GroupJoin]] = defaultdict(dict)  # by prefix
        self._spent: dict[str, dict[str, StaleKey]] = {}

    def publish(self, key: str, joining: GroupJoin) -> None:
        prefix = joining.enrolment.prefix
        self._data.values[key] = b"address of rank %d" % joining.rank
        self._published[prefix][key] = joining
        if prefix in self._spent:
            self._spent[prefix].pop(key, None)

    def spend(self, group: GroupSpec) -> None:
        """The group has connected. Another that got the same name may still be meeting."""
        published = self._published[group.prefix]
        for key in [
            key for key, it in published.items() if it.enrolment.declared == group.declared
        ]:
            self._spend(key, published.pop(key))

    def _spend(self, key: str, joining: GroupJoin) -> None:
        self._spent.setdefault(joining.enrolment.prefix, {})[key] = StaleKey(key, joining)

    def outlive_the_ranks(self) -> None:
        while self._published:
            for key, joining in self._published.popitem()[1].items():
                self._spend(key, joining)
        for keys in self._spent.values():
            keys.update({key: it._replace(is_from_before=True) for key, it in keys.items()})

    def stale(self, reader: GroupJoin) -> StaleKey | None:
        """The first that this rank would read now.

        Groups of other members that got the same name are a mistake with its own diagnosis.
        """
        own = reader.enrolment
        for it in self._spent.get(own.prefix, {}).values():
            theirs = it.left_by.enrolment
            is_read = own.is_lazy or theirs.position < own.size
            if is_read and theirs.declared == own.declared and it.key in self._data.values:
                return it
        return None
