"""The entries of NCCL's batches, which do not hold their own state."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator, Sequence
from itertools import compress, groupby

from emulator.incidents.dump import PENDING, Dump, InternTable, Membership
from emulator.incidents.vocabulary import BATCH_API, BATCH_ENDS
from emulator.model.source import CallSite


def end_retired_messages(dump: Dump, retired: Sequence[object], is_hooked: bool) -> None:
    """Since torch 2.15, a hook retires a batch's messages at once, and writes no closing entry.

    Those that a completed call follows have ended, if that was the hook. Others are unconfirmed.
    """
    rows = [
        row
        for row in compress(range(len(dump)), retired)
        if dump.ended[row] == PENDING and dump.operations[row].is_message
    ]
    last = next((row for row in reversed(range(len(dump))) if dump.ended[row] != PENDING), -1)
    # Without the hook, a message is retired unfinished when it fails, and nothing completes later.
    if rows and (is_hooked or rows[0] < last):
        for row in rows:
            dump.ended[row], dump.sites[row] = 0, _in_a_batch(dump.sites[row])
        dump.unconfirmed = {row for row in rows if row > last or not is_hooked}


def fold_batches(
    dump: Dump, message_seqs: Sequence[int], record_ids: Sequence[int], interned: InternTable
) -> None:
    """Reduces each batch to one entry for each message, or to one entry for all its collectives.

    NCCL leaves the entries of a batch `scheduled` for ever. A closing entry holds the state.
    """
    kept = bytearray(b"\1" * len(dump))
    if dump.lists_only_pending and not dump.is_whole:
        for row in _leftovers(dump, message_seqs, record_ids):
            kept[row] = False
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


def _leftovers(dump: Dump, message_seqs: Sequence[int], record_ids: Sequence[int]) -> Iterator[int]:
    """Yields the parts of completed batches, which stay when their closing entry is left out."""
    operations = dump.operations

    def number(row: int) -> tuple[Membership, bool, int]:
        is_message = operations[row].is_message
        return operations[row].membership, is_message, (dump.seqs, message_seqs)[is_message][row]

    rows = (row for row, operation in enumerate(operations) if not operation.ends_a_batch)
    runs = [(key, list(run)) for key, run in groupby(rows, number) if key[2]]
    batching = {key[:2] for key, run in runs if len(run) > 1 or dump.sites[run[0]].api == BATCH_API}
    for (group, is_message, seq), run in runs:
        after = run[-1] + 1
        if after < len(dump) and record_ids[after] == record_ids[run[-1]] + 1:
            continue  # no closing entry has been left out
        # A batch of one call looks like any other call.
        last = dump.last_completed.get(group.name, 0)
        if is_message:
            is_over = (group, True) in batching and (after < len(dump) or seq == last)
        else:
            is_over = group.name not in dump.groups_with_messages and seq <= last
        if is_over or len(run) > 1:
            yield from run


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
