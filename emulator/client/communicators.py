"""Connecting a group that connects on first use, and ending it: abort, shutdown and timeouts."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from emulator.backends.call_policy import GroupIdentity, StreamCallPolicy
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.connections import Connections, rings_of
from emulator.client.groups import GroupClient, GroupOptions
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import pending_ops
from emulator.client.stream_ops import Devices, StreamOp
from emulator.comm.protocol import CloseGroup, Communicator, Completion, Connect, RegisterGroup
from emulator.model.calls import CallSpec
from emulator.model.job import MOST_GPUS
from emulator.model.source import CallSite
from emulator.model.training import TrainingContext


class LazyGroup(GroupClient):
    """The communicators of a group on streams. `StreamGroup` adds the calls."""

    __slots__ = (
        "_gave_up_at",
        "_lowest_gpu",
        "_store_timeout",
        "_watchdog_timed_out",
        "abort_reason",
        "bound_gpu",
        "connections",
        "devices",
        "guessed_gpu",
        "is_aborted",
        "settings",
        "splits",
        "stream_policy",
        "was_aborted_by_watchdog",
    )

    def __init__(
        self, client: Client, policy: StreamCallPolicy, options: GroupOptions, devices: Devices
    ) -> None:
        super().__init__(client, policy, options)
        self.stream_policy, self.devices = policy, devices
        identity = GroupIdentity(options.uid, self.spec.name, options.description, self.position)
        self.settings = policy.settings(identity, options.variables)
        self.connections = Connections(self.position, self.size)
        self.bound_gpu: int | None = None
        self.guessed_gpu: int | None = None  # in place of torch's guess from the rank's number
        self._lowest_gpu: int | None = None  # of those that have a communicator
        self.splits = 0
        self.is_aborted = self.was_aborted_by_watchdog = self._watchdog_timed_out = False
        self.abort_reason = ""
        self._gave_up_at: int | None = None  # when a wait() timed out
        self._store_timeout = options.store_timeout

    def join(self, options: GroupOptions) -> Blocking[None]:
        name, watchdog = self.policy.traits.name, self.settings.watchdog
        request = RegisterGroup(self.spec, self.client.site(), name, watchdog, options.split)
        self.id = yield from self.client.request(request)

    def usual_gpu(self) -> int:
        """Returns torch's guess, for a call that names no device. It ignores the current one."""
        for gpu in (self.bound_gpu, self._lowest_gpu, self.guessed_gpu):
            if gpu is not None:
                return gpu
        return self.client.index % self.devices.count

    def _connect(
        self,
        communicators: Sequence[Communicator],
        gpu: int | None,
        site: CallSite,
        is_split: bool = False,
        is_in_a_collective: bool = False,
        training: TrainingContext | None = None,
    ) -> Blocking[bool]:
        """Returns whether all members have just connected in a collective.

        A split connects through its parent, and not through the store.
        """
        connections = self.connections
        if not (new := connections.missing(communicators)):
            return False
        client, policy, cluster_gpu = self.client, self.stream_policy, None
        if gpu is not None and policy.binds_to_gpus:
            node = client.job.node_of(client.index)
            cluster_gpu = node * MOST_GPUS + self.devices.physical(gpu)
            if not all(each.is_transport for each in new):
                self._lowest_gpu = gpu if self._lowest_gpu is None else min(gpu, self._lowest_gpu)
        asked = tuple(each._replace(uses_the_store=False) for each in new) if is_split else new
        timeout = self._store_timeout() if policy.connects_with_store_timeout else self.timeout
        if all(each.is_transport for each in new):
            timeout = 0  # only the store has one
        about = self.id, asked, cluster_gpu, site, timeout, is_in_a_collective, connections.gpus
        answer: bool = yield from client.request(Connect(*about, training))
        connections.made += new
        return answer

    def _whole_group(self, gpu: int | None) -> Communicator:
        return self.connections.whole_group(gpu if self.stream_policy.binds_to_gpus else None)

    def connect_whole_group(self, gpu: int, is_split: bool = False) -> Blocking[None]:
        yield from self._connect([self._whole_group(gpu)], gpu, self.client.site(), is_split)

    def connect_for(
        self,
        calls: Sequence[CallSpec],
        gpu: int | None,
        first: Invocation,
        is_private: bool = False,
    ) -> Blocking[None]:
        """Blocks the host until all that one call, or one batch, needs is connected."""
        connections = self.connections
        connect = functools.partial(
            self._connect, gpu=gpu, site=first.site, training=first.training
        )
        if is_private:
            yield from connect(connections.pair(calls[0]))
            return
        whole, needed = self._whole_group(gpu), list[Communicator]()
        messages = [call for call in calls if call.is_message]
        is_collective = len(messages) < len(calls)
        if (yield from connect([whole], is_in_a_collective=is_collective)):
            connections.made += (rings_of(whole),)  # no member has left its call in between
        if is_collective and self.settings.connects_rings_late and self.size > 1:
            needed.append(rings_of(whole))
        if self.stream_policy.connects_pairs:
            needed += [each for call in messages for each in connections.direction(whole, call)]
        yield from connect(needed, is_in_a_collective=is_collective)
        if is_collective:
            self.is_ready = not self._has_failed
            for call in calls:
                connections.note_collective(whole, call)

    def split(self, gpu: int) -> Blocking[None]:
        """Every member of the parent takes part in a split, in the new group or not."""
        if self.stream_policy.binds_to_one_gpu:
            yield from self.check_usable(gpu)
            yield from self.connect_whole_group(gpu)
        self.splits += 1
        communicator = Communicator(f"0/split {self.splits}", uses_the_store=False)
        yield from self._connect([communicator], gpu, self.client.site())

    @property
    def has_timed_out(self) -> bool:
        return self._watchdog_timed_out or self._gave_up_at is not None

    @property
    def _has_failed(self) -> bool:
        return self.is_aborted or self.was_aborted_by_watchdog or self.has_timed_out

    def note_completion(self, completion: Completion) -> None:
        if completion.is_interim:
            self._watchdog_timed_out, self.is_ready = True, False
        elif completion.error and self.stream_policy.is_abort(completion.error, self.position):
            self.was_aborted_by_watchdog, self.is_ready = True, False

    def check_usable(self, gpu: int | None) -> Blocking[None]:
        policy = self.stream_policy
        if self.has_timed_out:
            yield from self._join_the_watchdog()
        policy.check_group(self, gpu)
        if policy.binds_to_one_gpu and self.bound_gpu is None:
            self.bound_gpu = gpu

    def _join_the_watchdog(self) -> Blocking[None]:
        """Some backends wait here for the watchdog's thread, which is about to end the process."""
        is_waited_for = self.stream_policy.leaves_timeouts_to_watchdog and not self.is_aborted
        if is_waited_for and (delay := self.settings.watchdog.time_to_abort):
            yield from self.client.pause(delay)

    def after_a_failed_wait(self) -> Blocking[None]:
        if not self.stream_policy.leaves_timeouts_to_watchdog:
            yield from self.abort()
        elif not (self.is_aborted or self.has_timed_out):
            self._gave_up_at, self.is_ready = self.client.now, False

    def _has_the_watchdog_noticed(self) -> bool:
        if self._watchdog_timed_out or self._gave_up_at is None:
            return self._watchdog_timed_out
        return bool(self.client.now >= self.settings.watchdog.next_check(self._gave_up_at))

    def _in_flight(self) -> list[StreamOp]:
        ops = pending_ops(self.client)
        return [op for op in ops if isinstance(op, StreamOp) and op.group is self]

    def abort(self) -> Blocking[None]:
        """What is in flight ends with garbage, which the program has asked for."""
        if not self.stream_policy.supports_abort:
            return
        if self._has_the_watchdog_noticed():
            yield from self._join_the_watchdog()
        self.is_aborted, self.is_ready = True, False
        client, ops = self.client, self._in_flight()
        client.tell(CloseGroup(self.id))
        for op in ops:
            if op.posted is not None:
                yield from client.wait(op, client.site())
                op.observe_error()

    def drain(self) -> Blocking[None]:
        for op in self._in_flight():
            op.is_awaited_at_exit = True
            yield from self.client.wait(op, self.client.site())

    def shutdown(self) -> Blocking[None]:
        policy = self.stream_policy
        if policy.supports_abort and not (
            policy.leaves_timeouts_to_watchdog and self.has_timed_out
        ):
            yield from self.drain()
        yield from self.abort()
