"""What all the stand-ins for torch's backends share."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NoReturn

import torch.distributed as dist

from emulator.c10d import torch_groups
from emulator.c10d.python_backends import PythonBackend
from emulator.c10d.stores.base import locate
from emulator.c10d.timeouts import Timeout, as_timedelta, nanoseconds
from emulator.c10d.works.work import BaseWork
from emulator.client.groups import GroupClient, GroupOptions
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import abandon
from emulator.model.trace.rendezvous import GroupSpec
from emulator.runtime.current_rank import current, own_rank
from emulator.runtime.rank import Rank


class NextGroup:
    """What `new_group` knows of the group that it is making, and does not pass to the backend."""

    def __init__(self, rank: Rank) -> None:
        self.reset()

    def reset(self) -> None:
        self.name, self.description = "unnamed", "undefined"
        self.members: tuple[int, ...] = ()
        self.is_default = False
        self.split: tuple[int, int] | None = None  # as in `GroupOptions`


@contextlib.contextmanager
def creating(
    rank: Rank,
    name: str,
    members: tuple[int, ...],
    is_default: bool = False,
    description: str = "undefined",
) -> Iterator[None]:
    group = rank.part(NextGroup)
    group.name, group.description = name, description
    group.members, group.is_default = members, is_default
    try:
        yield
    finally:
        group.reset()


class _BackendMeta(type):
    """Outside a rank, a stand-in acts as the real class, where the installed torch has one."""

    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_real = current() is None and cls.real is not None
        return cls.real(*args, **kwargs) if is_real else super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, cls.real or ())


class BackendStandIn(PythonBackend, metaclass=_BackendMeta):
    """An emulated backend."""

    real: ClassVar[Any] = None
    takes_cpu = False  # although the real backend needs GPUs
    group: GroupClient
    options: Any

    def __init__(self, store: dist.Store) -> None:
        self.owner = own_rank("creating a process group")
        super().__init__(store)

    def _group_options(
        self, rank: int, size: int, timeout: timedelta, uid: int = 0
    ) -> GroupOptions:
        known, store = self.owner.part(NextGroup), weakref.proxy(self.store)
        where = locate(self.store)
        spec = GroupSpec(*where, known.name, rank, size, known.members, known.is_default)
        split, known.split = known.split, None
        return GroupOptions(
            spec,
            nanoseconds(timeout),
            store_timeout=lambda: nanoseconds(store.timeout),
            variables=os.environ,
            description=known.description,
            uid=uid,
            split=split,
        )

    def _join(self, group: GroupClient, options: GroupOptions) -> None:
        self.owner.run(group.join(options))
        self.group = group
        close = functools.partial(abandon, self.owner, group)
        weakref.finalize(self, self.owner.deferred.append, close).atexit = False

    def issue(self, call: Invocation, gpu: int | None) -> BaseWork | None:
        """`gpu` is the virtual device of the call's tensors. Torch functions are switched off."""
        raise NotImplementedError

    def describe_to_the_profiler(self, call: Invocation, group: dist.ProcessGroup) -> None:
        """Only NCCL does anything here."""

    def members_at(self, positions: Sequence[int]) -> tuple[int, ...]:
        declared = self.group.spec.declared
        return tuple(declared[at] if declared else at for at in positions)

    def device_types(self, requested: str) -> tuple[str, ...]:
        if not self.group.policy.traits.needs_gpus:
            return (requested,)
        return ("cpu", "cuda") if self.takes_cpu else ("cuda",)

    def on_attached(self, group: dist.ProcessGroup) -> None:
        torch_groups.register(group, self.group)

    def family_name(self) -> str:
        return self.group.policy.traits.name

    def refuse(self, what: str) -> NoReturn:
        self.owner.refuse(what)

    # The rest is torch's interface.

    def rank(self) -> int:
        return self.group.position

    def size(self) -> int:
        return self.group.size

    def name(self) -> str:
        return self.group.policy.name

    def set_timeout(self, timeout: Timeout) -> None:
        self.options._timeout = timeout = as_timedelta(timeout)
        self.group.timeout = nanoseconds(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self.group.collectives + self.group.messages

    def abort(self) -> None:
        self.owner.let_gpus_catch_up()
        self.owner.run(self.group.abort())

    def shutdown(self) -> None:
        self.owner.run(self.group.shutdown())
