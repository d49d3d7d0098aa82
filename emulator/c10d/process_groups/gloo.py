"""The stand-in for `ProcessGroupGloo`."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.backends.gloo.caller import POLICY
from emulator.backends.gloo.checks import enforce_failed
from emulator.c10d.backend_interface import WithoutOptionalMethods
from emulator.c10d.process_groups.generic import CpuBackend
from emulator.c10d.timeouts import as_timedelta
from emulator.c10d.works.work import Work
from emulator.client.invocation import Invocation
from emulator.model.operations import OpKind
from emulator.runtime.current_rank import own_rank

_c10d: Any = torch._C._distributed_c10d
_REAL: Any = _c10d.ProcessGroupGloo


class _DefaultOptions(_REAL._Options):  # type: ignore[misc]
    """A device listens on a socket, so it is made only for a program that asks for it."""

    _devices = functools.cached_property(lambda _: [ProcessGroupGloo.create_default_device()])


class ProcessGroupGloo(WithoutOptionalMethods, CpuBackend):
    real: ClassVar[Any] = _REAL
    policy = POLICY
    Device, _Options = real.Device, real._Options
    _further_messages = 0  # beyond the one call that the group counts for a monitored barrier
    supports_splitting = True
    if hasattr(real, "supports_reconfigure"):
        supports_reconfigure = True

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = dist.default_pg_timeout,
        enable_reconfigure: bool = False,
        *,
        options: Any = None,
    ) -> None:
        """The fourth argument is a timeout, or options that hold one."""
        if options is None and isinstance(timeout, self._Options):
            options = timeout
        elif options is None:
            options = _DefaultOptions()
            options._timeout = as_timedelta(timeout)
        if enable_reconfigure or getattr(options, "enable_reconfigure", False):
            own_rank("creating a process group").refuse("a group with enable_reconfigure")
        if not (isinstance(options, _DefaultOptions) or options._devices):
            raise RuntimeError("No device(s) specified")
        if not 0 <= rank < size:
            bound = f"rank < size. {rank} vs {size}" if rank >= 0 else f"rank >= 0. {rank} vs 0"
            raise RuntimeError(enforce_failed("context.cc:23", bound).removesuffix(". "))
        super().__init__(self.policy, store, rank, size, options._timeout, options._threads)
        self.options = options

    @staticmethod
    def create_device(hostname: str = "", interface: str = "", lazy_init: Any = None) -> Any:
        """Options take nothing but a real device. No connection is made through it."""
        if not (hostname or interface):
            raise ValueError("Specify either `hostname` or `interface` argument.")
        return ProcessGroupGloo.create_default_device()

    @staticmethod
    def create_default_device(lazy_init: Any = None) -> Any:
        return _REAL.create_device(hostname="127.0.0.1")

    def issue(self, call: Invocation, gpu: int | None) -> Work | None:
        if call.spec.kind is OpKind.MONITORED_BARRIER:  # it counts as its sends and receives
            self._further_messages += 2 * (1 if self.rank() else self.size() - 1) - 1
        return super().issue(call, gpu)

    def _get_sequence_number_for_group(self) -> int:
        return super()._get_sequence_number_for_group() + self._further_messages

    def _enable_collectives_timing(self) -> None:
        """Gloo accepts this, and does nothing."""

    if hasattr(real, "get_error"):

        def get_error(self) -> Any:
            return _c10d.ErrorType.SUCCESS
