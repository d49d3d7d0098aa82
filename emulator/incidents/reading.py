"""Reading one file, of any version of the format."""

from __future__ import annotations

import functools
import operator
import re
from array import array
from collections.abc import Sequence
from itertools import compress, repeat
from typing import Any

from emulator.incidents import fields, plain_data
from emulator.incidents.dump import DESCRIBING_KEYS, PENDING, Dump, InternTable, Membership
from emulator.incidents.plain_data import UnreadableDump
from emulator.incidents.vocabulary import BATCH_API, BATCH_ENDS
from emulator.model.rank_set import RankSet
from emulator.model.source import CallSite
from emulator.model.units import MICROSECOND

MOST_RANKS = 1 << 17
_LATEST = 2**62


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
    if any(operation.is_message for operation in distinct):
        dump.misnumbered = _misnumbered(dump)
    if any(operation.ends_a_batch for operation in distinct):
        _fold_batches(dump, _numbers(entries, "p2p_seq_id", "seq_id"), interned)
    return dump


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


def _fold_batches(dump: Dump, message_seqs: Sequence[int], interned: InternTable) -> None:
    """Reduces each batch to one entry for each message, or to one entry for all its collectives.

    NCCL leaves the entries of a batch `scheduled` for ever. A closing entry holds the state.
    """
    kept = bytearray(b"\1" * len(dump))
    for end in [index for index, op in enumerate(dump.operations) if op.ends_a_batch]:
        parts = _batch_rows(dump, message_seqs, end, kept)
        if parts and dump.operations[parts[0]].is_message:
            kept[end] = False
            for part in parts:
                dump.ended[part], dump.posted[part] = dump.ended[end], dump.posted[parts[0]]
                dump.sites[part] = _in_a_batch(dump.sites[part])
            continue
        kept[parts.start : end] = bytes(len(parts))
        if parts.start == 0 and not dump.is_whole:
            kept[end] = False  # some of its parts may have been overwritten
        elif parts:
            _merge_collectives(dump, parts, interned)
    dump.operations = list(compress(dump.operations, kept))
    dump.sites = list(compress(dump.sites, kept))
    dump.seqs, dump.posted, dump.ended = (
        array("q", compress(column, kept)) for column in (dump.seqs, dump.posted, dump.ended)
    )


def _batch_rows(dump: Dump, message_seqs: Sequence[int], end: int, kept: bytearray) -> range:
    """Returns the rows before a closing entry that share its group and sequence number."""
    group, start = dump.operations[end].membership, end
    are_messages = dump.operations[end - 1].is_message
    seqs = message_seqs if are_messages else dump.seqs
    while start and kept[start - 1] and dump.ended[start - 1] == PENDING:
        part = dump.operations[start - 1]
        if (part.membership, part.is_message, seqs[start - 1]) != (group, are_messages, seqs[end]):
            break
        start -= 1
    return range(start, end)


@functools.lru_cache(maxsize=1024)
def _in_a_batch(site: CallSite) -> CallSite:
    return site._replace(api=BATCH_API)


def _merge_collectives(dump: Dump, parts: range, interned: InternTable) -> None:
    first, signatures = dump.operations[parts[0]], [dump.operations[row].signature for row in parts]
    signature = first.signature._replace(
        kind=BATCH_ENDS[dump.operations[parts.stop].name] or first.signature.kind,
        shapes=tuple(shape for part_signature in signatures for shape in part_signature.shapes),
        nbytes=sum(part_signature.nbytes for part_signature in signatures),
    )
    dump.operations[parts.stop] = interned.intern(first, signature=signature, group_size=None)
    dump.sites[parts.stop] = dump.sites[parts[0]]
