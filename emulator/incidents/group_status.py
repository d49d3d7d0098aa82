"""Reading `pg_status`, in which NCCL's watchdog notes the last call that it saw complete."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from emulator.incidents.dump import Membership

_NUMBER = re.compile(r"-?[0-9]{1,18}")
_LARGEST = 2**62


def last_completed(
    status: object, listed: Collection[str], used: Iterable[Membership]
) -> dict[str, int]:
    """Returns each group's number by its name, leaving out whatever cannot be understood.

    `listed` are the groups in `pg_config`, and `used` are those of the entries.
    """
    by_id = {}
    for key, numbers in status.items() if isinstance(status, dict) else ():
        last = numbers.get("last_completed_collective") if isinstance(numbers, dict) else None
        if (index := _number(key)) is not None and (seq := _number(last)) is not None:
            by_id[index] = max(seq, 0)
    names = _names(sorted(by_id), listed, {group.number: group.name for group in used})
    return {names[index]: seq for index, seq in by_id.items() if index in names}


def _number(value: object) -> int | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value):  # as in JSON
        return int(value)
    return value if isinstance(value, int) and abs(value) < _LARGEST else None


def _names(ids: list[int], listed: Collection[str], known: dict[int, str]) -> dict[int, str]:
    """The status goes by `pg_id`, which only an entry links to a name.

    But ids and numeric names both count up as groups are made. `pg_config` lists either the groups
    that have been used, as the status does, or all of them.
    """
    if not all(map(_NUMBER.fullmatch, listed)):
        return known
    names = sorted(listed, key=int)
    guess = dict(zip(ids if len(ids) == len(names) else range(len(names)), names, strict=True))
    return guess if guess.keys() >= set(ids) and guess.items() >= known.items() else known
