"""Folding NCCL's coalesced batches.

The entries of a batch stay `scheduled` for ever. A closing entry follows them and holds the state.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from itertools import compress

from emulator.incidents.dump import PENDING, Dump
from emulator.incidents.entries import InternTable
from emulator.incidents.vocabulary import BATCH_API, BATCH_ENDS
from emulator.model.source import CallSite


def fold_batches(dump: Dump, message_seqs: Sequence[int], interned: InternTable) -> None:
    """Reduces each batch to one entry for each message, or to one entry for all its collectives."""
    kept = bytearray(b"\1" * len(dump))
    for end in [index for index, op in enumerate(dump.operations) if op.ends_a_batch]:
        parts = _parts(dump, message_seqs, end, kept)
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
            _merge(dump, parts, interned)
    dump.operations = list(compress(dump.operations, kept))
    dump.sites = list(compress(dump.sites, kept))
    dump.seqs, dump.posted, dump.ended = (
        array("q", compress(column, kept)) for column in (dump.seqs, dump.posted, dump.ended)
    )


def _parts(dump: Dump, message_seqs: Sequence[int], end: int, kept: bytearray) -> range:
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


def _merge(dump: Dump, parts: range, interned: InternTable) -> None:
    first, signatures = dump.operations[parts[0]], [dump.operations[row].signature for row in parts]
    signature = first.signature._replace(
        kind=BATCH_ENDS[dump.operations[parts.stop].name] or first.signature.kind,
        shapes=tuple(shape for part_signature in signatures for shape in part_signature.shapes),
        nbytes=sum(part_signature.nbytes for part_signature in signatures),
    )
    dump.operations[parts.stop] = interned.intern(first, signature=signature, group_size=None)
    dump.sites[parts.stop] = dump.sites[parts[0]]
