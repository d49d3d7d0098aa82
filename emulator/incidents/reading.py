"""Reading one file, of any version of the format."""

from __future__ import annotations

import functools
import operator
import re
from array import array
from itertools import compress, repeat
from typing import Any

from emulator.incidents import batches, fields, group_status, plain_data
from emulator.incidents.dump import (
    DESCRIBING_KEYS,
    PENDING,
    Dump,
    InternTable,
    Membership,
    RecordedOp,
)
from emulator.incidents.plain_data import UnreadableDump
from emulator.model.rank_set import RankSet
from emulator.model.units import MICROSECOND

MOST_RANKS = 1 << 17
_LATEST = 2**62
_HOOKED = "nccl2:"  # how the entries start that torch's FlightRecorderHook writes for NCCL


def read_dump(data: bytes, interned: InternTable) -> Dump:
    content, budget = plain_data.load(data), fields.WorkBudget(len(data))
    if isinstance(content, list) and content:  # as before the format had a version
        content = {"entries": content}
    if not isinstance(content, dict) or not (
        "entries" in content or content.keys() >= {"version", "pg_config"}
    ):
        raise UnreadableDump("it is not a Flight Recorder dump")
    entries = fields.items(content.get("entries") or [])
    if not set(map(type, entries)) <= {dict} or not all(_column(entries, "profiling_name")):
        raise UnreadableDump("its entries are not a Flight Recorder's")
    operations = interned.operations(_rows(entries, *DESCRIBING_KEYS), budget)
    only_retires = bool(operations) and not operations[0].membership.traits.records_completion
    dump = Dump(
        operations,
        interned.sites(_column(entries, "frames", []), budget),
        _numbers(entries, "collective_seq_id", "seq_id"),
        _numbers(entries, "time_created_ns"),
        _ends(entries, only_retires),
        _members(content.get("pg_config") or {}, budget),
        _is_whole(entries, only_retires),
    )
    dump.has_a_kernel_running = "started" in _column(entries, "state")
    # The watchdog retires what it sees complete. So an entry that is complete but not retired was
    # noticed by the dump itself, and its end is the time of the dump.
    unretired = map(operator.not_, _column(entries, "retired", True))
    dump.taken = max([0, *compress(dump.ended, unretired)])
    if entries and "time_created_us" in entries[0]:
        times = _numbers(entries, "time_created_us")
        dump.posted = array("q", (min(time * MICROSECOND, _LATEST) for time in times))
    distinct = set(operations)
    if len({operation.membership.backend for operation in distinct}) > 1:
        raise UnreadableDump("it mixes Gloo's entries with another backend's")
    dump.lists_only_pending = not only_retires and dump.ended.count(PENDING) == len(dump)
    groups = {operation.membership for operation in distinct}
    dump.last_completed = group_status.last_completed(
        content.get("pg_status"), dump.members, groups
    )
    if not only_retires:
        _read_messages_and_batches(dump, distinct, entries, interned)
    return dump


def _read_messages_and_batches(
    dump: Dump, distinct: set[RecordedOp], entries: list[dict[str, Any]], interned: InternTable
) -> None:
    message_seqs = _numbers(entries, "p2p_seq_id", "seq_id")
    after_messages = set(compress(dump.operations, message_seqs))
    dump.groups_with_messages = {operation.membership.name for operation in after_messages}
    has_closing_entries = any(operation.ends_a_batch for operation in distinct)
    record_ids = _numbers(entries, "record_id") if dump.lists_only_pending else array("q")
    if any(operation.is_message for operation in distinct):
        # A collective that was left out would seem to have given its number to a message.
        if not record_ids or record_ids[-1] - record_ids[0] < len(record_ids):
            dump.misnumbered = _misnumbered(dump)
        if not has_closing_entries:
            is_hooked = fields.text(entries[0]["profiling_name"]).startswith(_HOOKED)
            batches.end_retired_messages(dump, _column(entries, "retired"), is_hooked)
    if has_closing_entries or (dump.lists_only_pending and not dump.unconfirmed):
        batches.fold_batches(dump, message_seqs, record_ids, interned)


def _rows(entries: list[dict[str, Any]], *keys: str) -> list[tuple[Any, ...]]:
    try:
        return list(map(operator.itemgetter(*keys), entries))
    except KeyError:
        return [tuple(map(entry.get, keys)) for entry in entries]


def _column(entries: list[dict[str, Any]], key: str, default: object = None) -> list[Any]:
    return list(map(dict.get, entries, repeat(key), repeat(default)))


def _numbers(entries: list[dict[str, Any]], *names: str) -> array[int]:
    key = next((name for name in names if entries and name in entries[0]), names[0])
    return _counts(key, _column(entries, key, 0))


def _counts(key: str, values: list[Any], least: int = 0) -> array[int]:
    try:
        column = array("q", values)
        if not column or least <= min(column) <= max(column) <= _LATEST:
            return column
    except (TypeError, OverflowError):
        pass
    raise UnreadableDump(f"one of its entries has an impossible {key}")


def _ends(entries: list[dict[str, Any]], only_retires: bool) -> array[int]:
    """Gloo never changes a state. It retires an entry, whether the operation failed or not."""
    key = "time_discovered_completed_ns"
    ends = [
        entry.get(key) or 0
        if entry.get("state") == "completed" or (only_retires and entry.get("retired", True))
        else PENDING
        for entry in entries
    ]
    return _counts(key, ends, PENDING)


def _is_whole(entries: list[dict[str, Any]], only_retires: bool) -> bool:
    if entries and "record_id" not in entries[0]:
        return entries[0].get("seq_id") == 1
    # A reset of the recorder starts the ids anew, but not a group's count of operations.
    if entries and entries[0].get("op_id", 1) not in (0, 1) and not only_retires:
        return False
    return not entries or entries[-1].get("record_id") == len(entries) - 1


def _members(config: object, budget: fields.WorkBudget) -> dict[str, tuple[int, ...]]:
    """Reads `pg_config`. Gloo's has only the world's ranks, under "", until a subgroup is made."""
    found = {}
    for name, settings in fields.mapping(config).items():
        # Version 1.4 has the bare ranks in place of the settings.
        ranks = settings.get("ranks", "") if isinstance(settings, dict) else settings
        if not isinstance(ranks, str):
            ranks = str(list(map(fields.count, fields.items(ranks))))
        budget.spend(len(ranks))
        if members := _ranks(ranks):
            found[str(name) if isinstance(name, int) else fields.text(name)] = members
    return found


@functools.lru_cache(maxsize=1024)
def _ranks(text: str) -> tuple[int, ...]:
    ranks = [int(number[:9]) for number in re.findall(r"[0-9]+", text)]
    if max(ranks, default=0) >= MOST_RANKS:
        raise UnreadableDump(f"it names a rank beyond the first {MOST_RANKS:,}")
    return RankSet(ranks) if ranks == sorted(set(ranks)) else tuple(dict.fromkeys(ranks))


def _misnumbered(dump: Dump) -> set[Membership]:
    """Finds the groups in which a message took a collective's number, as up to torch 2.4."""
    found, last = set(), {}
    for operation, seq in zip(dump.operations, dump.seqs, strict=True):
        group = operation.membership
        if not operation.is_message:
            last[group] = seq
        elif seq > last.setdefault(group, 0 if dump.is_whole else seq):
            found.add(group)
    return found
