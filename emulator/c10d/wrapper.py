"""torch's checking wrapper: before each collective, the members meet and compare their calls."""

from __future__ import annotations

import pickle
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from emulator.c10d.backends import Backend
from emulator.c10d.invocations import Invocation
from emulator.c10d.plans import Payload, Transfer
from emulator.c10d.posting import launch, monitored_barrier
from emulator.c10d.signatures import op_type, signatures
from emulator.c10d.work import Work
from emulator.comm.protocol import StreamLaunch
from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.runtime.memory import type_name

_UNPRINTED = {"ALLTOALL", "ALLTOALL_BASE", "ALLREDUCE_COALESCED", "BARRIER", "COALESCED"}
_OPTIONS = (
    "TensorOptions(dtype=float (default), device={}, layout=Strided (default), "
    "requires_grad=false (default), pinned_memory=false (default), memory_format=(nullopt))"
)


class Fingerprint(NamedTuple):
    number: int
    op_type: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    devices: tuple[str, ...]

    @classmethod
    def of(cls, number: int, call: Invocation, gpu: int | None) -> Fingerprint:
        name = op_type(call)
        tensors = [] if name in _UNPRINTED else call.share
        if name == "_REDUCE_SCATTER_BASE":
            tensors = call.inputs + call.outputs
        elif name == "ALLGATHER" and len({tensor.shape for tensor in call.outputs}) > 1:
            tensors = []  # the members' shares differ on purpose
        elif name == "REDUCE_SCATTER" and len({tensor.shape for tensor in call.inputs}) > 1:
            tensors = []
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        devices = (_OPTIONS.format("cpu" if gpu is None else "cuda"),) * len(tensors)
        return cls(number, name, shapes, tuple(type_name(it.dtype) for it in tensors), devices)

    def __str__(self) -> str:
        if not self.shapes:
            return f"CollectiveFingerPrint(SequenceNumber={self.number}OpType={self.op_type})"
        return (
            f"CollectiveFingerPrint(SequenceNumber={self.number}, OpType={self.op_type}, "
            f"TensorShape={list(self.shapes[0])}, TensorDtypes={' '.join(self.dtypes)}, "
            f"TensorDeviceTypes={' '.join(self.devices)})"
        )

    def _aspects(self) -> dict[str, str]:
        return {
            "\t Sequence number": str(self.number),
            "  Op type": self.op_type,
            "  Tensor Tensor shapes": " ".join(str(n) for shape in self.shapes for n in shape),
            "  Tensor Tensor dtypes": " ".join(self.dtypes),
            "  Tensor Tensor devices": " ".join(self.devices),
        }

    def complaint(self, position: int, everyones: list[Fingerprint]) -> str | None:
        for rank, other in enumerate(everyones):
            if other != self:
                pairs = zip(self._aspects().items(), other._aspects().values(), strict=True)
                differences = [f"{name}: {a}vs {b}" for (name, a), b in pairs if a != b]
                return (
                    f"Detected mismatch between collectives on ranks. Rank {position} is running "
                    f"collective: {self}, but Rank {rank} is running collective: {other}."
                    f"Collectives differ in the following aspects: {''.join(differences)}"
                )
        return None


class _ProcessGroupWrapper(Backend):
    real = getattr(torch._C._distributed_c10d, "_ProcessGroupWrapper", None)

    def __init__(self, pg: Backend, gloo_pg: Backend) -> None:
        super().__init__(pg.store, pg.rank(), pg.size())
        self.wrapped_pg, self.group, self.options = pg, pg.group, pg.options
        self.supports_coalescing = pg.supports_coalescing
        self.supports_splitting = pg.supports_splitting
        self._side = gloo_pg
        self._checked = 0  # messages do not count, since members make different numbers of them

    def issue(self, call: Invocation, gpu: int | None) -> Work | None:
        if call.kind not in POINT_TO_POINT and call.kind is not Kind.MONITORED_BARRIER:
            self._check(call, gpu)
        return self.wrapped_pg.issue(call, gpu)

    def _check(self, call: Invocation, gpu: int | None) -> None:
        rank, side = self.owner, self._side.group
        own = Fingerprint.of(self._checked, call, gpu)
        monitored_barrier(rank, side, call.site, -1, name_all=True, continues=True)
        everyones: list[Fingerprint] = []

        def receive(payload: Payload) -> None:
            everyones.extend(map(pickle.loads, payload))

        signature = Signature(Kind.ALL_GATHER, "uint8", ((0,),), pickled=True)
        transfer = Transfer(signature, (pickle.dumps(own),), receive)
        exchange = launch(rank, side, transfer, call.site, side.timeout, continues=True)
        exchange.wait(call.site)
        exchange.raise_if_failed()
        if complaint := own.complaint(self.rank(), everyones):
            # It goes into the trace, so that the diagnosis can name the odd one out.
            refused = Transfer(signatures(call, self.group.backend)[0], rejected=complaint)
            on = None if self.group.backend == "gloo" else StreamLaunch(())
            flight = launch(rank, self.group, refused, call.site, 0, on=on, is_verdict=True)
            flight.wait(call.site)
            flight.raise_if_failed()
        self._checked += 1

    def name(self) -> str:
        return self.wrapped_pg.name()

    def set_timeout(self, timeout: timedelta) -> None:
        self.wrapped_pg.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self.wrapped_pg._get_sequence_number_for_group()

    def _start_coalescing(self) -> None:
        self.wrapped_pg._start_coalescing()

    def _end_coalescing(self) -> Work | None:
        return self.wrapped_pg._end_coalescing()

    def abort(self) -> None:
        self.wrapped_pg.abort()

    def shutdown(self) -> None:
        self.wrapped_pg.shutdown()

    def __getattr__(self, name: str) -> Any:
        is_its_own = name != "wrapped_pg" and name in dir(self.wrapped_pg)
        return getattr(self.wrapped_pg, name) if is_its_own else super().__getattr__(name)
