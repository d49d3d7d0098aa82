"""The steps that carry Python objects. Each returns its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist


class ObjectCall(NamedTuple):
    value: Any  # the rank's own object
    group: Any
    size: int
    other: Any  # the root or the peer, as torch numbers it
    is_root: bool


def _all_gather(call: ObjectCall) -> object:
    gathered = [None] * call.size
    dist.all_gather_object(gathered, call.value, call.group)
    return gathered


def _broadcast(call: ObjectCall) -> object:
    objects = [call.value]
    dist.broadcast_object_list(objects, call.other, call.group)
    return objects[0]


def _gather(call: ObjectCall) -> object:
    gathered = [None] * call.size if call.is_root else None
    dist.gather_object(call.value, gathered, call.other, call.group)
    return gathered


def _scatter(call: ObjectCall) -> object:
    received = [None]
    objects = call.value if isinstance(call.value, list) else [call.value] * call.size
    dist.scatter_object_list(received, objects if call.is_root else None, call.other, call.group)
    return received[0]


def _send(call: ObjectCall) -> None:
    dist.send_object_list([call.value], call.other, call.group)


def _recv(call: ObjectCall) -> object:
    received = [None]
    dist.recv_object_list(received, call.other, call.group)
    return received[0]


OBJECT_STEPS: dict[str, Callable[[ObjectCall], object]] = {
    "all_gather_object": _all_gather,
    "broadcast_object_list": _broadcast,
    "gather_object": _gather,
    "scatter_object_list": _scatter,
    "send_object_list": _send,
    "recv_object_list": _recv,
}
