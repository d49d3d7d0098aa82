"""Calls for tests of the client and the backends' policies that need no torch."""

import contextlib

from emulator.backends.call_plans import CallTensors
from emulator.model.calls import OPERATORS, CallSpec
from emulator.model.tensors import TensorSpec


def tensor(*shape, dtype="float32", gpu=0, **fields):
    return TensorSpec(dtype, shape, gpu=gpu, **fields)


def call(name, sources=(), targets=None, size=2, position=0, **fields):
    """In place unless `targets` are given. A reduction is a sum unless it says otherwise."""
    if OPERATORS[name][0].reduces:
        fields.setdefault("reduce_op", "SUM")
    targets = sources if targets is None else targets
    return CallSpec(name, size, position, tuple(sources), tuple(targets), **fields)


class ByteOps:
    """The `TensorOps` that moving data needs, on bytearrays."""

    unobserved = contextlib.nullcontext
    read_raw = staticmethod(bytes)
    clone = staticmethod(bytearray)

    @staticmethod
    def bind(plan, call, tensors):
        return plan.bind(call, tensors)

    @staticmethod
    def read(tensors):
        return b"".join(tensors)

    @staticmethod
    def write_raw(tensor, *chunks):
        data = b"".join(chunks)
        tensor[: len(data)] = data

    fill = write_raw

    @classmethod
    def write(cls, tensors, data):
        for each in tensors:
            cls.write_raw(each, data[: len(each)])
            data = data[len(each) :]

    @classmethod
    def copier(cls, lists):
        return lambda chunks: [cls.write(*pair) for pair in zip(lists, chunks, strict=True)]


def buffers(sources, targets=None):
    sources = list(map(bytearray, sources))
    return CallTensors(
        ByteOps, sources, sources if targets is None else list(map(bytearray, targets))
    )
