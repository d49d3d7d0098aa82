"""What each member of an NCCL or UCC collective receives. Reductions go in the order of rank."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from emulator.backends.gloo import ring
from emulator.model.backend_traits import BackendTraits
from emulator.model.chunks import Chunk, Chunks
from emulator.model.operations import OPERATIONS, Extent, OpKind, Role, Signature
from emulator.model.units import MICROSECOND

LATENCY = 100 * MICROSECOND
_BYTES_EACH_NANOSECOND = 100

_BARRIER_AS_ALL_REDUCE = Signature(OpKind.ALL_REDUCE, "float32", ((1,),), 4, "SUM")


def duration(signature: Signature) -> int:
    """Returns the time of a transfer over a nominal link."""
    return LATENCY + (0 if signature.pickled else signature.nbytes // _BYTES_EACH_NANOSECOND)


class OrderedExchange:
    """One collective, once all its members have started it."""

    def __init__(self, traits: BackendTraits, signatures: Sequence[Signature]) -> None:
        barrier = OpKind.BARRIER if traits.barrier_is_all_reduce else None
        self._signatures = [
            _BARRIER_AS_ALL_REDUCE if signature.kind is barrier else signature
            for signature in signatures
        ]

    def can_end(self) -> bool:
        """Nothing on the wire names an operation, so calls that differ are taken to hang."""
        signatures = self._signatures
        distinct = dict(zip(map(id, signatures), signatures, strict=True)).values()
        if len({signature.kind for signature in distinct}) > 1:
            return False
        if not OPERATIONS[signatures[0].kind].has_splits:
            return len({(signature.root, signature.nbytes) for signature in distinct}) == 1
        sizes = [{*signature.sends, *signature.receives} for signature in distinct]
        if all(len(own) == 1 for own in sizes):  # even splits need no table of all pairs
            return len(set().union(*sizes)) == 1
        sent = np.array([signature.sends for signature in signatures])
        return np.array_equal(sent.T, [signature.receives for signature in signatures])

    def results(self, payloads: Sequence[Chunks]) -> list[Chunks]:
        """Returns what each member receives, as the operation's row in the table says.

        A reduction uses up the payloads.
        """
        first, everyone = self._signatures[0], range(len(payloads))
        spec = OPERATIONS[first.kind]
        if spec.output is Extent.NOTHING:
            return [() for _ in everyone]
        senders = [
            (bytes(signature.nbytes),) if signature is _BARRIER_AS_ALL_REDUCE else payload
            for signature, payload in zip(self._signatures, payloads, strict=True)
        ]
        if spec.root is Role.SOURCE:
            senders = [senders[first.root or 0]]

        def share(index: int) -> Chunks:
            parts = tuple(payload[index] for payload in senders)
            return (self._reduce(parts),) if spec.reduces else parts

        if spec.input is Extent.ALL_SHARES:
            return [share(position) for position in everyone]
        common = share(0)
        if spec.root is None:
            return [common for _ in everyone]
        root_receives = spec.root is Role.DESTINATION
        return [
            common if (position == first.root) == root_receives else () for position in everyone
        ]

    def _reduce(self, parts: Chunks) -> Chunk:
        """Each member adds its own part to what came before, with its own dtype and reduce op."""
        return ring.reduce_in_order([_as_reduced(own) for own in self._signatures], parts)


def _as_reduced(signature: Signature) -> Signature:
    """Ranks scale their own inputs for an average, and truth values do not add up."""
    op = "SUM" if signature.reduce_op in ("AVG", "PREMUL_SUM") else signature.reduce_op
    if signature.dtype == "bool":
        op = {"SUM": "MAX", "PRODUCT": "MIN"}.get(op or "", op)
    return signature._replace(reduce_op=op)
