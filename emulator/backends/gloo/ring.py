"""Reductions in the order of Gloo's ring, so that floating-point results match bit for bit."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.model.borrowed_buffers import BLOCK, BorrowedBuffer, LocalBuffer, pieces
from emulator.model.chunks import Chunk, copy_of, overwrite
from emulator.model.operations import OPERATIONS, Signature
from emulator.network.patterns import Pattern

Array = NDArray[Any]

_MAX_SEGMENT = 1 << 20
SMALL = 2048  # the most bytes for `all_reduce_small`
IN_CACHE = 1 << 18  # bytes that stay in the processor's cache from one hop to the next

# Each takes the member's own values, then those that it was sent. MIN and MAX keep their own
# unless the comparison holds, as C++ does: that settles NaN and the sign of zero.
_COMBINE: dict[str | None, Callable[[Array, Array], Array]] = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": lambda own, sent: np.where(sent < own, sent, own),
    "MAX": lambda own, sent: np.where(own < sent, sent, own),
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat16", "float8")):
        import ml_dtypes

        exotic: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return exotic
    return np.dtype("uint8" if name == "bool" else name)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _is_to_a_root(signature: Signature) -> bool:
    return OPERATIONS[signature.kind].pattern is Pattern.REDUCE


def segment_bytes(signature: Signature, size: int) -> int:
    """Returns the most that one message of the ring carries."""
    total = signature.nbytes
    if _is_to_a_root(signature):
        segment = min(-(-total // (2 * size)), _MAX_SEGMENT)
    else:
        segment = -(-total // _segments(total, _MAX_SEGMENT, size))
    return _round_up(segment, numpy_dtype(signature.dtype).itemsize)


def segment_count(signature: Signature, size: int) -> int:
    limit = segment_bytes(signature, size) if _is_to_a_root(signature) else _MAX_SEGMENT
    return _segments(signature.nbytes, limit, size)


def _segments(total: int, segment: int, size: int) -> int:
    return _round_up(max(-(-total // segment), 2 * size), size)


def _chunks(signatures: Sequence[Signature]) -> Iterator[tuple[int, slice]]:
    """Yields each member, with the bytes whose reduction ends there."""
    size = len(signatures)
    # Members that disagree on the dtype still need whole elements.
    widest = max(signatures, key=lambda signature: numpy_dtype(signature.dtype).itemsize)
    segment = segment_bytes(widest, size)
    length = segment * segment_count(widest, size) // size
    for owner, start in enumerate(range(0, widest.nbytes, length)):
        yield owner, slice(start, start + length)


def _partial_results(
    signatures: Sequence[Signature], inputs: Sequence[Chunk]
) -> Iterator[tuple[int, int, slice, Array]]:
    """Yields, for each hop: the member, the chunk's owner, its bytes, and the values so far."""
    size = len(inputs)
    arrays = [np.frombuffer(data, np.uint8) for data in inputs]
    for owner, span in _chunks(signatures):
        values = arrays[owner - 1][span]
        for hop in range(2, size + 1):
            member = (owner - hop) % size
            dtype = numpy_dtype(signatures[member].dtype)
            combine = _COMBINE[signatures[member].reduce_op]
            values = combine(arrays[member][span].view(dtype), values.view(dtype))
            yield member, owner, span, values


@np.errstate(all="ignore")
def all_reduce(signatures: Sequence[Signature], inputs: Sequence[Chunk | BorrowedBuffer]) -> Chunk:
    """Borrowed buffers get the result in place. It is returned in place of the first copy."""
    buffers = [
        data if isinstance(data, BorrowedBuffer) else LocalBuffer(memoryview(data))
        for data in inputs
    ]
    totals = _all_reduce_blocks(signatures, buffers)
    if copies := [data for data in inputs if not isinstance(data, BorrowedBuffer)]:
        return overwrite(copies[0], totals)
    deque(totals, maxlen=0)
    return b""


def _all_reduce_blocks(
    signatures: Sequence[Signature], buffers: Sequence[BorrowedBuffer]
) -> Iterator[memoryview]:
    for owner, chunk in _chunks(signatures):
        ring = [(owner - hop) % len(buffers) for hop in range(1, len(buffers) + 1)]
        for span in pieces(slice(*chunk.indices(signatures[0].nbytes)), BLOCK):
            blocks = _open_blocks(buffers, span)
            yield from _reduce_block([(signatures[member], blocks[member]) for member in ring])
    _open_blocks(buffers, slice(0, 0))


@np.errstate(all="ignore")
def reduce_in_order(signatures: Sequence[Signature], inputs: Sequence[Chunk]) -> Chunk:
    """Reduces from the first member to the last, for all elements alike, in place of the first."""
    arrays = (np.frombuffer(data, np.uint8) for data in inputs)
    return overwrite(inputs[0], _reduce_block(list(zip(signatures, arrays, strict=True))))


def _open_blocks(buffers: Sequence[BorrowedBuffer], span: slice) -> list[Array]:
    for buffer in buffers:
        buffer.open_block(span)  # first, so that the buffers' owners copy in parallel
    return [np.frombuffer(buffer.block(), np.uint8) for buffer in buffers]


def _reduce_block(ring: Sequence[tuple[Signature, Array]]) -> Iterator[memoryview]:
    (_, first), *hops = ring
    writable = [block for _, block in ring if block.flags.writeable]
    for piece in pieces(slice(0, len(first)), IN_CACHE):
        values = first[piece]
        for signature, block in hops:
            dtype = numpy_dtype(signature.dtype)
            values = _COMBINE[signature.reduce_op](block[piece].view(dtype), values.view(dtype))
        values = values.view(np.uint8)
        for block in writable:
            block[piece] = values
        yield values.data


@np.errstate(all="ignore")
def all_reduce_small(signature: Signature, inputs: Sequence[Chunk]) -> Chunk:
    """Makes each hop for all chunks together, since NumPy's calls are what small tensors cost."""
    values = np.frombuffer(b"".join(inputs), numpy_dtype(signature.dtype))
    hops = values[_ring_order(signature, len(inputs))]
    combine, total = _COMBINE[signature.reduce_op], hops[0]
    for own in hops[1:]:
        total = combine(own, total)
    return bytes(total.tobytes())


@functools.lru_cache(maxsize=64)
def _ring_order(signature: Signature, size: int) -> Array:
    """Returns, for each hop and element, its index in the concatenation of the members' inputs."""
    width = numpy_dtype(signature.dtype).itemsize
    elements = np.arange(signature.nbytes // width)
    _, first_chunk = next(_chunks([signature] * size))
    owners = elements // (first_chunk.stop // width)
    members = (owners - np.arange(1, size + 1)[:, None]) % size
    places: Array = members * len(elements) + elements
    return places


@np.errstate(all="ignore")
def reduce(signatures: Sequence[Signature], inputs: Sequence[Chunk], root: int) -> list[Chunk]:
    """Returns what each member is left with: the root the result, the others partial results."""
    outputs = [np.frombuffer(data, np.uint8).copy() for data in inputs]
    for member, owner, span, values in _partial_results(signatures, inputs):
        outputs[member][span] = values.view(np.uint8)
        if member == owner:
            # The loop runs on past the last hop, for all but two segments of the chunk.
            signature = signatures[owner - 1]
            extra = slice(span.start, span.stop - 2 * segment_bytes(signature, len(inputs)))
            own = outputs[owner - 1][extra].view(numpy_dtype(signature.dtype))
            own[:] = _COMBINE[signature.reduce_op](own, outputs[owner][extra].view(own.dtype))
            outputs[root][span] = values.view(np.uint8)
    return [copy_of([output.data], len(output)) for output in outputs]


@np.errstate(all="ignore")
def combine(signature: Signature, first: Chunk, second: Chunk) -> Chunk:
    """Reduces two tensors of one member, as it does before the ring begins."""
    own, other = (np.frombuffer(data, numpy_dtype(signature.dtype)) for data in (first, second))
    return _COMBINE[signature.reduce_op](own, other).tobytes()
