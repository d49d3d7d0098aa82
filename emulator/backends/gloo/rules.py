"""Gloo's rules: who waits for whom, who notices a lost peer, and what the errors say."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from emulator.backends.gloo import schedules
from emulator.backends.gloo.schedules import ALGORITHMS
from emulator.model.operations import OpKind, Signature
from emulator.model.units import MICROSECOND, MILLISECOND
from emulator.network.patterns import STARS, Pattern

WORKER_THREADS = 2
LATENCY = 100 * MICROSECOND
TIMEOUTS_TO_CONNECT = 5  # how many timeouts a rank waits for a peer whose address it has

SOURCE = "/__w/pytorch/pytorch/third_party/gloo/gloo"
_TCP = f"{SOURCE}/transport/tcp"
_ADVICE = "Check the logs of the remote worker before reporting an error. GLHF! 🏖️"

CLOSED_BY_TIMEOUT = "Application timeout caused pair closure"
CANNOT_CONNECT = f"Gloo connectFullMesh failed with [{_TCP}/pair.h:311] Connect timeout [none]"
NO_TIME_TO_MONITOR = (
    "Rank 0 timed out in monitoredBarrier after 0 ms.\n"
    "No ranks successfully processed in monitoredBarrier."
)
WAIT_TIMED_OUT = "Operation timed out!"

# For a member of a ring: the offsets of the neighbour that it waits for first, and of the one that
# it receives from.
RINGS = {
    Pattern.ALL_REDUCE: (1, 1),
    Pattern.REDUCE: (1, 1),
    Pattern.ALL_GATHER: (1, -1),
    Pattern.BARRIER: (-1, -1),
}
# The kinds that pass a dense tensor round a ring.
DENSE_RINGS = {kind for kind in OpKind if ALGORITHMS[kind] in RINGS} - {
    OpKind.BARRIER,
    OpKind.SPARSE_ALL_REDUCE,
}


def wire_kind(kind: OpKind) -> OpKind:
    """Returns the operation that Gloo really runs. Calls match only if they agree on it."""
    return OpKind.ALL_REDUCE if kind is OpKind.REDUCE_SCATTER else kind


def duration(signature: Signature) -> int:
    """Returns the time over a nominal link: a fixed latency, then a byte each nanosecond."""
    return LATENCY + (0 if signature.pickled else signature.nbytes)


def is_local(signature: Signature) -> bool:
    """Whether the operation returns without sending or receiving anything."""
    return signature.nbytes == 0 and not signature.pickled and signature.kind in DENSE_RINGS


def needs(signature: Signature, position: int, size: int) -> Collection[int] | None:
    """Returns the members that must have started before this one can finish, or None for all."""
    algorithm, root = ALGORITHMS[signature.kind], signature.root
    if root is None:
        return None
    if algorithm is Pattern.BROADCAST:
        relative = (position - root) % size
        tree = (*ancestors(relative), *children(relative, size))
        return [(member + root) % size for member in tree]
    if algorithm in STARS and position != root:
        return [root]
    if algorithm is Pattern.REDUCE and signature.nbytes:
        return schedules.needed_in_a_reduce(signature, position, size)
    return None


def neighbours(signature: Signature, position: int, size: int) -> Collection[int]:
    """Returns the members that this one talks to directly, and whose loss it therefore notices."""
    algorithm, root = ALGORITHMS[signature.kind], signature.root or 0
    if algorithm is Pattern.BROADCAST:
        relative = (position - root) % size
        tree = (*ancestors(relative)[:1], *children(relative, size))
        return [(member + root) % size for member in tree]
    if algorithm in STARS:
        return range(size) if position == root else [root]
    if algorithm is Pattern.ALL_TO_ALL or (algorithm is Pattern.REDUCE and position == root):
        return range(size)
    if algorithm is Pattern.BARRIER:
        steps = [1 << bit for bit in range((size - 1).bit_length())]
        return [(position + sign * step) % size for step in steps for sign in (1, -1)]
    return [(position + 1) % size, (position - 1) % size]


def observers(signature: Signature, lost: Collection[int], size: int) -> Collection[int]:
    """Returns at least the members that have one of the lost among their neighbours."""
    found = {signature.root or 0}
    for position in lost:
        if isinstance(peers := neighbours(signature, position, size), range):
            return peers
        found.update(peers)
    return found


def ancestors(member: int) -> list[int]:
    """Returns the ancestors in the binomial tree of a broadcast from member 0, the parent first."""
    found = []
    while member:
        member -= 1 << (member.bit_length() - 1)
        found.append(member)
    return found


def children(member: int, size: int) -> Iterator[int]:
    step = 1 << member.bit_length()
    while member + step < size:
        yield member + step
        step *= 2


def timed_out(sending: bool, timeout: int) -> str:
    line, direction = (129, "send") if sending else (78, "recv")
    return (
        f"[{_TCP}/unbound_buffer.cc:{line}] Timed out waiting {timeout // MILLISECOND}ms "
        f"for {direction} operation to complete"
    )


def peer_closed(rank: int) -> str:
    return (
        f"[{_TCP}/pair.cc:553] Connection closed by peer {_address(rank)}. "
        f"This is typically caused by a remote worker crashing. {_ADVICE}"
    )


def peer_reset(rank: int) -> str:
    return (
        f"[{_TCP}/pair.cc:537] Read error {_address(rank)}: Connection reset by peer. This is "
        f"typically caused by a remote worker hanging or bugs in the application. {_ADVICE}"
    )


def refused(rank: int) -> str:
    return (
        f"Gloo connectFullMesh failed with [{_TCP}/pair.cc:152] timed out connecting: "
        f"SO_ERROR: Connection refused, remote={_address(rank)}$0"
    )


def _address(rank: int) -> str:
    return f"[127.0.0.1]:{40000 + rank % 20000}"


def overrun(sent: int, expected: int) -> str:
    """Returns what a rank prints as it aborts, having been sent more than it had room for."""
    return (
        "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n"
        f"  what():  [enforce fail at {_TCP}/pair.cc:456] op.preamble.length <= op.nbytes. "
        f"{sent} vs {expected}. Received data size doesn't match expected size. "
        "Is there a distributed collective mismatch in your code?"
    )


def monitored_barrier_failed(
    position: int, missing: Collection[int], timeout: int, name_all: bool, cause: str
) -> str:
    if position != 0:
        return (
            f"Rank {position} successfully reached monitoredBarrier, but received errors while "
            "waiting for send/recv from rank 0. Please check rank 0 logs for faulty rank."
            f"\n Original exception: \n{cause}"
        )
    failed = f"failed to pass monitoredBarrier in {timeout // MILLISECOND} ms"
    if name_all:
        return f"[Rank 0]: Ranks {', '.join(map(str, sorted(missing)))} {failed}"
    return f"[Rank 0]: Rank {min(missing)} {failed}\n Original exception: \n{cause}"
