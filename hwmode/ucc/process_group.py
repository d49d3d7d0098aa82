"""Stands in for torch's `ProcessGroupUCC` on CPU tensors, and makes the calls that it makes."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.backends.ucc import checks
from emulator.backends.ucc.traits import TRAITS
from emulator.c10d import python_backends
from emulator.c10d.backend_interface import WithoutOptionalMethods
from emulator.c10d.dispatch import KernelSlot
from emulator.c10d.operators import read_call
from emulator.c10d.tensors.spans import tensors_in
from emulator.c10d.timeouts import Timeout, as_timedelta
from emulator.client.invocation import Invocation
from emulator.comm.protocol import Notice
from emulator.model.calls import OPERATORS
from emulator.model.operations import OpKind
from emulator.model.source import CallSite
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import any_rank
from hwmode.record.entries import MissingRequirement
from hwmode.ucc import library, works
from hwmode.ucc.arguments import request_for
from hwmode.ucc.out_of_band import StoreAllGather
from hwmode.ucc.team import Team

_TORCHS_OWN = getattr(torch._C._distributed_c10d, "ProcessGroupUCC", None)
_TORCH_LACKS_IT = f"torch {torch.__version__} has no ProcessGroupUCC"


def _record(entry: Any) -> None:
    if rank := any_rank():
        rank.tell(entry)


def _give_up(reason: str) -> NoReturn:
    """The run then ends with status 3, and is not taken for the program's failure."""
    _record(MissingRequirement(reason))
    raise RuntimeError(reason)


class ProcessGroupUCC(WithoutOptionalMethods, python_backends.PythonBackend):
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: Timeout = dist.default_pg_timeout
    ) -> None:
        super().__init__(store)
        try:
            ran = f"UCC {library.version()} ran under dryrank's own process group"
        except OSError as error:
            _give_up(f"{_TORCH_LACKS_IT}, and {library.lack() or f'loading UCC failed: {error}'}")
        _record(Notice(f"{ran}, since {_TORCH_LACKS_IT}."))
        self.options = types.SimpleNamespace(backend=TRAITS.name, _timeout=as_timedelta(timeout))
        self._position, self._size, self._posted = rank, size, 0
        self._team: Team | None = None
        self._posting = threading.RLock()

    def issue(self, call: Invocation) -> dist.Work:
        spec, tensors = call.spec, call.tensors
        assert tensors is not None
        checks.before_connecting(spec)
        with self._posting:
            timeout = self.options._timeout.total_seconds()
            if self._team is None:
                self._team = Team(StoreAllGather(self.store, self._position, self._size, timeout))
                weakref.finalize(self, self._team.close).atexit = False
            checks.after_connecting(spec)
            request = request_for(spec, tensors.sources, tensors.targets, timeout)
            work = works.UccWork(call, request)
            self._posted += 1
            self._team.post(request.args, work.end)
        return work

    def refuse(self, what: str) -> NoReturn:
        _give_up(f"{_TORCH_LACKS_IT}, and dryrank's own group over the UCC library lacks {what}")

    def rank(self) -> int:
        return self._position

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return TRAITS.name

    def set_timeout(self, timeout: Timeout) -> None:
        self.options._timeout = as_timedelta(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._posted


def _call(slot: KernelSlot, keys: Any, *args: Any) -> object:
    group = dist.ProcessGroup.unbox(args[slot.group_position])
    with torch._C.DisableTorchFunction():
        device = next((tensor.device.type for tensor in tensors_in(args)), "cpu")
        if (backend := python_backends.backends_of(group).get(device)) is None:
            return slot.original(keys, *args)
        if slot.name not in OPERATORS:
            backend.refuse(f"the operator c10d::{slot.name}")
        call = read_call(slot.name, args, group, CallSite(), has_gpus=False)
        if device != "cpu" and call.spec.kind is not OpKind.BARRIER:
            backend.refuse("support for GPU tensors")
        return slot.pack(args, backend.issue(call))


def routed(slot: KernelSlot) -> KernelSlot:
    """Returns the operator with a kernel that serves these groups too."""
    return slot._replace(original=functools.partial(_call, slot))


def _wrap_for_debugging(wrap: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(backend := kwargs.get("wrapped_pg", args and args[0]), ProcessGroupUCC):
        backend.refuse("the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL")
    return wrap(*args, **kwargs)


def _note_torchs_own(init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    init(*args, **kwargs)
    _record(Notice("UCC ran under torch's own ProcessGroupUCC."))


def install(patches: Patches) -> None:
    """Comes before the patches that record, so that those see what the program sees."""
    if _TORCHS_OWN is not None:
        patches.wrap(_TORCHS_OWN, "__init__", _note_torchs_own)
        return
    for module in (dist, distributed_c10d, torch._C._distributed_c10d):
        patches.set(module, "ProcessGroupUCC", ProcessGroupUCC)
    for module in (dist, distributed_c10d):
        patches.set(module, "is_ucc_available", functools.cache(lambda: library.lack() is None))
    patches.wrap(distributed_c10d, "_create_process_group_wrapper", _wrap_for_debugging)
    python_backends.install(patches)
    works.install(patches)
