"""Making and destroying one rank's groups, with the names and store prefixes that torch gives."""

from __future__ import annotations

import sys

from emulator.backends.call_policy import StreamCallPolicy
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.cpu_groups import CpuGroup
from emulator.client.faults.injector import FaultInjector
from emulator.client.groups import GroupClient, GroupOptions, world_prefix
from emulator.client.pending_ops import abandon
from emulator.client.stream_groups import StreamGroup
from emulator.comm.protocol import RUN_STORE
from emulator.model.trace.rank_events import NewGroupCall
from emulator.model.trace.rendezvous import GroupSpec
from emulator.steps.without_data.calls import PlainGpus
from emulator.steps.without_data.shared import SharedRun

NOT_INITIALIZED = (
    "Default process group has not been initialized, please make sure to call init_process_group."
)


class TorchWorld:
    """Does what `torch.distributed` does in Python. Ranks are numbered as torch numbers them."""

    __slots__ = (
        "_alive",
        "_client",
        "_faults",
        "_named",
        "_prefix",
        "_run",
        "_uids",
        "default",
        "gpu",
        "gpus",
        "store_timeout",
    )

    def __init__(self, run: SharedRun, client: Client, faults: FaultInjector | None) -> None:
        self._run, self._client, self._faults = run, client, faults
        self.gpus = PlainGpus(run.job.gpus)
        self.gpu = run.job.local_rank_of(client.index) % run.job.gpus if run.is_on_gpus else None
        self.store_timeout = run.timeout
        self.default: GroupClient | None = None
        self._alive: list[GroupClient] = []
        self._prefix = ""
        self._named = self._uids = 0

    def _next_name(self) -> str:
        self._named += 1
        return str(self._named - 1)

    def init(self, position: int, size: int, earlier_worlds: int) -> Blocking[GroupClient]:
        if self.default is not None:
            raise ValueError("trying to initialize the default process group twice!")
        name = self._next_name()
        self._prefix = f"{world_prefix(self._run.job.attempt, earlier_worlds)}/{name}//"
        if self._faults:
            yield from self._faults.while_connecting()
        spec = self._spec(self._prefix, name, position, size, members=())
        self.default = yield from self._join(spec, "default_pg", self._run.timeout)
        return self.default

    def new_group(
        self, description: str, members: tuple[int, ...], timeout: int, is_local: bool
    ) -> Blocking[GroupClient | None]:
        client, world = self._client, self.default
        if world is None:
            raise ValueError(NOT_INITIALIZED)
        is_member = world.position in members
        if is_local and not is_member:
            return None
        if is_local:
            so_far = int(self._next_name()) if self._run.counts_local_groups else len(self._alive)
            name = self._run.hashed_name(members, so_far)
        else:
            name = self._next_name()
        if self._faults:
            yield from self._faults.while_connecting()
        if not is_local:
            about = world.id, name, members, is_member
            client.tell(NewGroupCall(*about, client.location, description))
        split = None
        if isinstance(world, StreamGroup) and world.bound_gpu is not None:
            yield from world.split(world.bound_gpu)
            split = world.id, world.splits
        if not is_member:
            return None
        position = members.index(world.position)
        spec = self._spec(f"{self._prefix}{name}//", name, position, len(members), members)
        return (yield from self._join(spec, description, timeout, split))

    def _spec(
        self, prefix: str, name: str, position: int, size: int, members: tuple[int, ...]
    ) -> GroupSpec:
        prefix = sys.intern(prefix + ("cuda//" if self._run.policy.traits.needs_gpus else "cpu//"))
        return GroupSpec(RUN_STORE, prefix, name, position, size, members, is_default=not members)

    def _get_store_timeout(self) -> int:
        return self.store_timeout

    def _join(
        self, spec: GroupSpec, description: str, timeout: int, split: tuple[int, int] | None = None
    ) -> Blocking[GroupClient]:
        policy, variables = self._run.policy, self._run.variables
        options = GroupOptions(
            spec, timeout, self._get_store_timeout, variables, description, self._uids, split
        )
        self._uids += 1
        group: GroupClient
        if isinstance(policy, StreamCallPolicy):
            policy = policy.of_a_split() if split else policy
            group = StreamGroup(self._client, policy, options, self.gpus)
            group.guessed_gpu = self.gpu  # a step's barrier names the rank's GPU
            yield from group.join(options)
            if policy.connects_at_creation and self.gpu is not None:
                group.bound_gpu = self.gpu
                yield from group.connect_whole_group(self.gpu, is_split=split is not None)
        else:
            group = CpuGroup(self._client, policy, options)
            yield from group.join(options)
        self._alive.append(group)
        return group

    def destroy(self, group: GroupClient) -> Blocking[None]:
        """Destroying the default group destroys all, in reverse order of their names."""
        doomed = list(self._alive) if group is self.default else [group]
        for each in sorted(doomed, key=lambda each: each.spec.name, reverse=True):
            yield from each.shutdown()
        for each in doomed:
            self._alive.remove(each)
            abandon(self._client, each)
        if group is self.default:
            self.default, self._named = None, 0
