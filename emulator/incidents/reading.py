"""Reading one file, of any version of the format."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from array import array
from typing import Any

from emulator.incidents import fields, plain_data
from emulator.incidents.batches import fold_batches
from emulator.incidents.dump import PENDING, Dump
from emulator.incidents.entries import DESCRIBING_KEYS, Catalogue, Membership
from emulator.incidents.plain_data import Unreadable
from emulator.model.rank_set import RankSet
from emulator.model.units import MICROSECOND

MOST_RANKS = 1 << 17
_LATEST = 2**62


def read_dump(data: bytes, catalogue: Catalogue) -> Dump:
    content, allowance = plain_data.load(data), fields.Allowance(len(data))
    if isinstance(content, list) and content:  # as before the format had a version
        content = {"entries": content}
    if not isinstance(content, dict) or not (
        "entries" in content or content.keys() >= {"version", "pg_config"}
    ):
        raise Unreadable("it is not a Flight Recorder dump")
    entries = fields.items(content.get("entries") or [])
    if not set(map(type, entries)) <= {dict} or not all(_column(entries, "profiling_name")):
        raise Unreadable("its entries are not a Flight Recorder's")
    operations = catalogue.operations(_rows(entries, *DESCRIBING_KEYS), allowance)
    is_gloo = bool(operations) and operations[0].membership.backend == "gloo"
    dump = Dump(
        operations,
        catalogue.sites(_column(entries, "frames", []), allowance),
        _numbers(entries, "collective_seq_id", "seq_id"),
        _numbers(entries, "time_created_ns"),
        _ends(entries, is_gloo),
        _members(content.get("pg_config") or {}, allowance),
        _is_whole(entries, is_gloo),
    )
    dump.has_a_kernel_running = "started" in _column(entries, "state")
    # Only the dump itself notices a completion before the watchdog has, which retires the entry.
    unretired = map(operator.not_, _column(entries, "retired", True))
    dump.taken = max([0, *itertools.compress(dump.ended, unretired)])
    if entries and "time_created_us" in entries[0]:
        times = _numbers(entries, "time_created_us")
        dump.posted = array("q", (min(time * MICROSECOND, _LATEST) for time in times))
    distinct = set(operations)
    if len({operation.membership.backend for operation in distinct}) > 1:
        raise Unreadable("it mixes Gloo's entries with another backend's")
    if any(operation.is_message for operation in distinct):
        dump.misnumbered = _misnumbered(dump)
    if any(operation.ends_a_batch for operation in distinct):
        fold_batches(dump, _numbers(entries, "p2p_seq_id", "seq_id"), catalogue)
    return dump


def _rows(entries: list[dict[str, Any]], *keys: str) -> list[tuple[Any, ...]]:
    try:
        return list(map(operator.itemgetter(*keys), entries))
    except KeyError:
        return [tuple(map(entry.get, keys)) for entry in entries]


def _column(entries: list[dict[str, Any]], key: str, default: object = None) -> list[Any]:
    return list(map(dict.get, entries, itertools.repeat(key), itertools.repeat(default)))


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
    raise Unreadable(f"one of its entries has an impossible {key}")


def _ends(entries: list[dict[str, Any]], is_gloo: bool) -> array[int]:
    """Gloo never changes a state. It retires an entry, whether the operation failed or not."""
    key = "time_discovered_completed_ns"
    ends = [
        entry.get(key) or 0
        if entry.get("state") == "completed" or (is_gloo and entry.get("retired", True))
        else PENDING
        for entry in entries
    ]
    return _counts(key, ends, PENDING)


def _is_whole(entries: list[dict[str, Any]], is_gloo: bool) -> bool:
    if entries and "record_id" not in entries[0]:
        return entries[0].get("seq_id") == 1
    # A reset of the recorder starts the ids anew, but not a group's count of operations.
    if entries and entries[0].get("op_id", 1) not in (0, 1) and not is_gloo:
        return False
    return not entries or entries[-1].get("record_id") == len(entries) - 1


def _members(config: object, allowance: fields.Allowance) -> dict[str, tuple[int, ...]]:
    """Gloo's names no group. It has the world's ranks under "", until a subgroup is made."""
    found = {}
    for name, about in fields.mapping(config).items():
        ranks = about.get("ranks", "") if isinstance(about, dict) else about  # so in version 1.4
        if not isinstance(ranks, str):
            ranks = str(list(map(fields.whole, fields.items(ranks))))
        allowance.spend(len(ranks))
        if members := _ranks(ranks):
            found[str(name) if isinstance(name, int) else fields.text(name)] = members
    return found


@functools.lru_cache(maxsize=1024)
def _ranks(written: str) -> tuple[int, ...]:
    ranks = [int(number[:9]) for number in re.findall(r"[0-9]+", written)]
    if max(ranks, default=0) >= MOST_RANKS:
        raise Unreadable(f"it names a rank beyond the first {MOST_RANKS:,}")
    return RankSet(ranks) if ranks == sorted(set(ranks)) else tuple(dict.fromkeys(ranks))


def _misnumbered(dump: Dump) -> set[Membership]:
    """Today a message carries the last collective's number. Up to torch 2.4 it could take one."""
    found, last = set(), {}
    for operation, seq in zip(dump.operations, dump.seqs, strict=True):
        group = operation.membership
        if not operation.is_message:
            last[group] = seq
        elif seq > last.setdefault(group, 0 if dump.is_whole else seq):
            found.add(group)
    return found
