"""What each member of an NCCL or UCC collective receives. Reductions go in order of rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from emulator.backends.gloo import ring
from emulator.model.operations import Kind, Signature
from emulator.model.units import MICROSECOND

Payload = tuple[bytes, ...]

LATENCY = 100 * MICROSECOND
_BYTES_EACH_NANOSECOND = 100

# NCCL's barrier is an all-reduce of one float, and pairs with any other.
_NCCL_BARRIER = Signature(Kind.ALL_REDUCE, "float32", ((1,),), 4, "SUM")


def duration(signature: Signature) -> int:
    return LATENCY + (0 if signature.pickled else signature.nbytes // _BYTES_EACH_NANOSECOND)


def _on_the_wire(signature: Signature, backend: str) -> Signature:
    return _NCCL_BARRIER if (signature.kind, backend) == (Kind.BARRIER, "nccl") else signature


def _reduce(signatures: Sequence[Signature], parts: Sequence[bytes]) -> bytes:
    """Each member adds its own to what came before, with its own idea of the dtype and the op."""
    return ring.in_a_row(list(map(_as_reduced, signatures)), parts)


def _as_reduced(signature: Signature) -> Signature:
    """Ranks scale their own inputs. Truth values do not add up."""
    op = "SUM" if signature.reduce_op in ("AVG", "PREMUL_SUM") else signature.reduce_op
    if signature.dtype == "bool":
        op = {"SUM": "MAX", "PRODUCT": "MIN"}.get(op or "", op)
    return signature._replace(reduce_op=op)


class OrderedExchange:
    """One collective, once all its members have come."""

    def __init__(self, backend: str, sides: Sequence[tuple[Signature, Payload]]) -> None:
        self.signatures = [_on_the_wire(signature, backend) for signature, _ in sides]
        self.payloads = [
            payload if wire is own else (bytes(wire.nbytes),)
            for wire, (own, payload) in zip(self.signatures, sides, strict=True)
        ]

    def can_end(self) -> bool:
        """Nothing on the wire names an operation. Those that differ are taken to hang."""
        signatures = self.signatures
        if any(signature.kind is not signatures[0].kind for signature in signatures):
            return False
        if signatures[0].kind is Kind.ALL_TO_ALL:
            distinct = {id(it): it for it in signatures}.values()
            sizes = [{*it.sends, *it.receives} for it in distinct]
            if all(len(own) == 1 for own in sizes):  # even splits need no table of all pairs
                return len(set().union(*sizes)) == 1
            sent = np.array([signature.sends for signature in signatures])
            return np.array_equal(sent.T, [signature.receives for signature in signatures])
        return len({(signature.root, signature.nbytes) for signature in signatures}) == 1

    def result(self, position: int) -> Payload:
        return _RESULTS[self.signatures[position].kind](self, position)

    @functools.cached_property
    def gathered(self) -> Payload:
        return tuple(payload[0] for payload in self.payloads)

    @functools.cached_property
    def reduced(self) -> Payload:
        return (_reduce(self.signatures, self.gathered),)

    def shares_for(self, position: int) -> Payload:
        return tuple(payload[position] for payload in self.payloads)

    @property
    def root(self) -> int:
        return self.signatures[0].root or 0


_RESULTS: dict[Kind, Callable[[OrderedExchange, int], Payload]] = {
    Kind.ALL_GATHER: lambda it, at: it.gathered,
    Kind.ALL_REDUCE: lambda it, at: it.reduced,
    Kind.ALL_TO_ALL: lambda it, at: it.shares_for(at),
    Kind.BARRIER: lambda it, at: (),
    Kind.BROADCAST: lambda it, at: () if at == it.root else it.payloads[it.root],
    Kind.GATHER: lambda it, at: it.gathered if at == it.root else (),
    Kind.REDUCE: lambda it, at: it.reduced if at == it.root else (),
    Kind.REDUCE_SCATTER: lambda it, at: (_reduce(it.signatures, it.shares_for(at)),),
    Kind.SCATTER: lambda it, at: (it.payloads[it.root][at],),
}
