"""One call of a `c10d::` operator, read the same way whatever the backend."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from emulator.model.operations import Kind
from emulator.model.source import Site

GROUP_TYPE = "__torch__.torch.classes.c10d.ProcessGroup"
OBJECT_APIS = {name for name in dir(dist) if name.endswith(("_object", "_object_list"))}
BLOCKING_APIS = {"send", "recv", "send_object_list", "recv_object_list"}
MONITORED_BARRIER = "monitored_barrier_"


class Layout(NamedTuple):
    """Which arguments an operator reads and writes."""

    kind: Kind
    input: int | None = None
    output: int | None = None


LAYOUTS = {
    "_allgather_base_": Layout(Kind.ALL_GATHER, 1, 0),
    "_reduce_scatter_base_": Layout(Kind.REDUCE_SCATTER, 1, 0),
    "allgather_": Layout(Kind.ALL_GATHER, 1, 0),
    "allgather_coalesced_": Layout(Kind.ALL_GATHER, 1, 0),
    "allgather_into_tensor_coalesced_": Layout(Kind.ALL_GATHER, 1, 0),
    "allreduce_": Layout(Kind.ALL_REDUCE, 0, 0),
    "allreduce_coalesced_": Layout(Kind.ALL_REDUCE, 0, 0),
    "alltoall_": Layout(Kind.ALL_TO_ALL, 1, 0),
    "alltoall_base_": Layout(Kind.ALL_TO_ALL, 1, 0),
    "barrier": Layout(Kind.BARRIER),
    "broadcast_": Layout(Kind.BROADCAST, 0, 0),
    "gather_": Layout(Kind.GATHER, 1, 0),
    "gather_into_tensor_": Layout(Kind.GATHER, 1, 0),
    MONITORED_BARRIER: Layout(Kind.MONITORED_BARRIER),
    "recv_": Layout(Kind.RECV, None, 0),
    "recv_any_source_": Layout(Kind.RECV, None, 0),
    "reduce_": Layout(Kind.REDUCE, 0, 0),
    "reduce_scatter_": Layout(Kind.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_tensor_coalesced_": Layout(Kind.REDUCE_SCATTER, 1, 0),
    "scatter_": Layout(Kind.SCATTER, 1, 0),
    "send": Layout(Kind.SEND, 0),
}


@functools.cache
def operators() -> dict[str, int]:
    """The installed torch's operators that take a process group, with that argument's place."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d":
            types = [str(arg.type) for arg in overload(name)._schema.arguments]
            if GROUP_TYPE in types:
                found[name] = types.index(GROUP_TYPE)
    return found


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.c10d, packet), variant or "default")


@functools.cache
def _parameters(name: str) -> list[str]:
    return [argument.name for argument in overload(name)._schema.arguments]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return [_mapped(item, change) for item in value] if isinstance(value, list) else change(value)


@dataclass(frozen=True)
class Invocation:
    name: str
    args: tuple[Any, ...]  # the last ones may be left out, for their defaults
    group: dist.ProcessGroup
    site: Site
    is_forged: bool = False  # a fault made it, so the program's use of the tensors is no race

    @property
    def kind(self) -> Kind:
        return LAYOUTS[self.name].kind

    def get(self, parameter: str, default: Any = None) -> Any:
        return dict(zip(_parameters(self.name), self.args, strict=False)).get(parameter, default)

    def but(self, **changes: object) -> Invocation:
        named = zip(_parameters(self.name), self.args, strict=False)
        return dataclasses.replace(self, args=tuple(changes.get(name, old) for name, old in named))

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Invocation:
        places = LAYOUTS[self.name][1:]
        args = (_mapped(arg, change) if at in places else arg for at, arg in enumerate(self.args))
        return dataclasses.replace(self, args=tuple(args))

    @property
    def is_root(self) -> bool:
        return bool(self.get("root_rank") == self.group.rank())

    @property
    def inputs(self) -> list[torch.Tensor]:
        place = LAYOUTS[self.name].input
        is_idle = self.kind is Kind.BROADCAST and not self.is_root
        return [] if place is None or is_idle else list(tensors_in(self.args[place]))

    @property
    def outputs(self) -> list[torch.Tensor]:
        place = LAYOUTS[self.name].output
        is_idle = self.kind is (Kind.BROADCAST if self.is_root else Kind.GATHER)
        return [] if place is None or is_idle else list(tensors_in(self.args[place]))

    @property
    def share(self) -> list[torch.Tensor]:
        """The tensors that stand for one rank's part in the operation."""
        if self.kind in (Kind.REDUCE_SCATTER, Kind.SCATTER):
            return self.outputs
        return self.inputs[:1] if self.kind is Kind.ALL_TO_ALL else self.inputs or self.outputs

    @property
    def is_blocking(self) -> bool:
        """Whether the caller is about to wait for it."""
        is_async = self.get("async_op", self.name != MONITORED_BARRIER)
        return not is_async or self.site.api in BLOCKING_APIS
