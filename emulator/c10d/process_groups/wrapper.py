"""torch's checking wrapper: before each collective, the members compare their calls."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from emulator.backends import versions
from emulator.backends.call_plans import BoundTransfer, CallTensors, Transfer
from emulator.backends.ordered_plans import are_uneven
from emulator.c10d import backend_interface as interface
from emulator.c10d.process_groups.base import BackendStandIn
from emulator.c10d.profiler import record_event
from emulator.c10d.python_backends import FORWARDED
from emulator.c10d.tensors import ops
from emulator.c10d.works.work import BaseWork
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import PendingOp
from emulator.comm.protocol import StreamLaunch
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunks
from emulator.model.operations import OpKind, Signature
from emulator.model.source import CallSite
from emulator.model.tensors import scalar_type_name

_WITHOUT_TENSORS = {"ALLTOALL", "ALLTOALL_BASE", "ALLREDUCE_COALESCED", "BARRIER", "COALESCED"}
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
    def of(cls, number: int, call: CallSpec, gpu: int | None) -> Fingerprint:
        name, tensors = call.op_type, call.share
        if name == "_REDUCE_SCATTER_BASE":
            tensors = (*call.inputs, *call.outputs)
        shares = {"ALLGATHER": call.outputs, "REDUCE_SCATTER": call.inputs}.get(name, ())
        if name in _WITHOUT_TENSORS or are_uneven(shares):  # uneven shares differ on purpose
            tensors = ()
        shapes = tuple(tensor.shape for tensor in tensors)
        dtypes = tuple(scalar_type_name(tensor.dtype) for tensor in tensors)
        devices = (_OPTIONS.format("cpu" if gpu is None else "cuda"),) * len(tensors)
        return cls(number, name, shapes, dtypes, devices)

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

    def mismatch_error(self, position: int, everyones: list[Fingerprint]) -> str | None:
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


class _ProcessGroupWrapper(BackendStandIn):
    real = getattr(torch._C._distributed_c10d, "_ProcessGroupWrapper", None)

    def __init__(self, backend: BackendStandIn, gloo_backend: BackendStandIn) -> None:
        super().__init__(backend.store)
        self.wrapped_pg, self.group = backend, backend.group
        self._helper = gloo_backend  # the group on which the fingerprints are compared
        self._checked = 0  # messages do not count, since members make different numbers of them

    def issue(self, call: Invocation, gpu: int | None) -> BaseWork | None:
        if not call.spec.is_message and call.spec.kind is not OpKind.MONITORED_BARRIER:
            own = Fingerprint.of(self._checked, call.spec, gpu)
            if error := own.mismatch_error(self.rank(), self._exchange(own, call.site)):
                self._reject(call, error)
            self._checked += 1
        return self.wrapped_pg.issue(call, gpu)

    def _exchange(self, own: Fingerprint, site: CallSite) -> list[Fingerprint]:
        """Returns the fingerprints of all the members, after a monitored barrier."""
        helper = self._helper.group
        everyones: list[Fingerprint] = []
        barrier = CallSpec("monitored_barrier_", self.size(), self.rank(), wait_all_ranks=True)
        call = Invocation(barrier, site, CallTensors(ops, (), ()), continues=True)
        self._helper.issue(call, None)

        def receive(chunks: Chunks) -> None:
            everyones.extend(map(pickle.loads, chunks))

        op = helper.new_op(Transfer(Signature(OpKind.ALL_GATHER, "uint8", ((0,),), pickled=True)))
        op.deliver_to(ops, BoundTransfer(receive=receive))
        if torch.autograd._profiler_enabled():
            record_event(helper.policy, op)
        helper.post(op, call, helper.timeout, (pickle.dumps(own),), continues=True)
        self.owner.wait_for(op, site)
        op.raise_if_failed()
        return everyones

    def _reject(self, call: Invocation, error: str) -> None:
        """The call is posted all the same, so that the diagnosis can name the odd one out."""
        group = self.group
        transfer = Transfer(group.policy.signatures(call.spec)[0])
        op = PendingOp(self.owner, group, group.next_seq(False), transfer, "RuntimeError")
        launch = StreamLaunch(()) if group.policy.traits.uses_streams else None
        group.post(op, call, 0, (), rejected=error, launch=launch, is_mismatch=True)
        self.owner.wait_for(op, call.site)
        op.raise_if_failed()

    def describe_to_the_profiler(self, call: Invocation, group: dist.ProcessGroup) -> None:
        self.wrapped_pg.describe_to_the_profiler(call, group)

    def get_error(self) -> Any:
        if not hasattr(self.wrapped_pg, "get_error"):
            raise RuntimeError(f"Backend {self.name()} does not support getError")
        return self.wrapped_pg.get_error()


def _of_the_wrapped(name: str) -> property:
    return property(
        lambda wrapper: getattr(wrapper.wrapped_pg, name),
        lambda wrapper, value: setattr(wrapper.wrapped_pg, name, value),
    )


def _reject_a_timeout(wrapper: _ProcessGroupWrapper, timeout: object) -> NoReturn:
    raise RuntimeError(f"Backend {wrapper.name()} does not support setting timeout")


# All else is the wrapped backend's, including what only a ProcessGroup can ask of a backend.
for _name in (interface.NAMES | FORWARDED.keys() | {"options"}) - interface.COLLECTIVES:
    if _name not in ("get_error", "Options", "supports_reconfigure"):
        setattr(_ProcessGroupWrapper, _name, _of_the_wrapped(_name))
if not versions.overrides("ProcessGroupWrapper", "setTimeout"):  # as in torch 2.11
    _ProcessGroupWrapper.set_timeout = _reject_a_timeout  # type: ignore[assignment, method-assign]
