"""The interpreter's calls, made straight on the client. It raises what torch's Python would."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.faults.injector import FaultInjector
from emulator.client.groups import GroupClient
from emulator.client.invocation import Invocation
from emulator.client.stores import StoreClient
from emulator.client.stream_groups import StreamGroup
from emulator.client.stream_ops import synchronize
from emulator.comm.protocol import RUN_STORE, Note, Sleep, StoreCall
from emulator.model.faults.fault import DEFAULT_GROUP, INIT, NEW_GROUP, STORE_USE
from emulator.model.faults.triggers import TriggerPoint
from emulator.model.source import CallSite
from emulator.model.units import MICROSECOND, MILLISECOND
from emulator.steps.compiled import CompiledStep
from emulator.steps.interpreter import Interpreter, StepOutcome
from emulator.steps.roster import NamedGroup
from emulator.steps.store_steps import STORE_METHODS, StoreSteps
from emulator.steps.without_data.calls import invocation_of
from emulator.steps.without_data.issuer import HandleIssuer
from emulator.steps.without_data.shared import SharedRun, as_torch_takes_it
from emulator.steps.without_data.world import NOT_INITIALIZED, TorchWorld

T = TypeVar("T")

_SEND_TO_SELF = (
    "Invalid destination rank: destination rank should not be the same as the rank of the "
    "current process."
)


@functools.lru_cache(maxsize=256)
def _in_function(site: CallSite, function: str | None) -> CallSite:
    return site._replace(api=function)


class SpecInterpreter(Interpreter):
    __slots__ = ("_run", "_store", "_torch", "_unreturned", "client", "faults")

    def __init__(self, run: SharedRun, index: int, record: Callable[[Note], None]) -> None:
        super().__init__(run.program, index, run.everyone)
        self._run, self.client = run, Client(run.job, index, record, run.may_send)
        self.faults = FaultInjector(self.client) if index in run.counts_calls else None
        self._torch = TorchWorld(run, self.client, self.faults)
        self._store: tuple[StoreSteps, StoreClient] | None = None  # made on first use
        self._unreturned: Sequence[Any] = ()  # the messages of a batch that raised part way

    def take(self, step: CompiledStep) -> Blocking[None]:
        """Nearly all of a large run is blocking collectives, each one request, and computing."""
        self.client.location = step.site
        if step.is_blocking_collective and self.faults is None:
            group, call = self._call_of(step)
            gpu = self._torch.gpu if call.spec.sources or call.spec.targets else None
            if group.can_run(call, gpu):
                return group.run(call, gpu)
        elif step.action == "compute":
            return self.compute(step)
        return super().take(step)

    def compute(self, step: CompiledStep) -> Blocking[None]:
        until = self.client.now + max(step.options.length, MICROSECOND)
        sleep: Sleep | None = step.cache.get(Sleep)
        if sleep is None or sleep.until != until:  # ranks that are in step share the request
            sleep = step.cache[Sleep] = Sleep(until, step.site, polls=0)
        return self.client.wait_out(sleep)

    def _call_of(self, step: CompiledStep) -> tuple[GroupClient, Invocation]:
        group: GroupClient | None = self.group(step.group).handle
        other = self.resolve(step.group, step.other) if step.has_other else None
        if group is None:
            raise ValueError(NOT_INITIALIZED)
        if other is not None and (members := group.spec.declared):
            if other not in members:
                raise ValueError(f"Global rank {other} is not part of group {step.group}")
            other = members.index(other)
        return group, invocation_of(self._run, step, group, other)

    def call(self, step: CompiledStep) -> Blocking[StepOutcome]:
        if step.call is None:
            yield from self._call_the_store(step)
            return StepOutcome()
        group, call = self._call_of(step)
        if step.action == "send" and call.spec.peer == group.position:
            raise ValueError(_SEND_TO_SELF)
        work = yield from self._issue(step, group, call)
        if work is None or step.is_async:
            return StepOutcome(work=work)
        yield from work.wait()
        return StepOutcome()

    def _issue(self, step: CompiledStep, group: GroupClient, call: Invocation) -> Blocking[Any]:
        gpu = self._torch.gpu if call.spec.share else None
        if (faults := self.faults) is None:
            return (yield from group.issue(call, gpu))
        members = group.spec.declared or self._run.as_torch_numbers(self.world, self.world)
        due = yield from faults.count_call(call, members, step.group)
        return (yield from faults.issue(call, HandleIssuer(group, gpu), due))

    def batch(self, steps: Sequence[CompiledStep]) -> Blocking[Sequence[Any]]:
        calls = [(step, *self._call_of(step)) for step in steps]
        if any(call.spec.peer is None for _, _, call in calls):
            raise ValueError("Must specify global_rank or group_rank")
        group = calls[0][1]
        if any(other is not group for _, other, _ in calls):
            raise ValueError("All ops need to use the same group.")
        coalesced = None
        if isinstance(group, StreamGroup) and group.stream_policy.supports_coalescing:
            coalesced = group
            coalesced.start_batch()
        works: list[Any] = []
        self._unreturned = works
        for step, _, call in calls:
            works.append((yield from self._issue(step, group, call)))
        self._unreturned = ()
        if coalesced is not None:
            works = [(yield from coalesced.end_batch())]
        return [work for work in works if work is not None]

    def after_a_caught_error(self) -> None:
        self.free(self._unreturned)
        self._unreturned = ()

    def free(self, works: Sequence[Any]) -> None:
        """Withdraws the messages among them, in the order in which Python frees a list."""
        kept = self.faults.kept if self.faults else ()
        for work in reversed(works):
            if work not in kept and (drop := work.cancellation()) is not None:
                self.client.tell(drop)

    def wait(self, work: Any, timeout: int | None) -> Blocking[None]:
        yield from work.wait(as_torch_takes_it(timeout) // MILLISECOND * MILLISECOND)

    def synchronize(self) -> Blocking[None]:
        stream = self._torch.gpus
        yield from synchronize(self.client, stream, self.client.location)
        stream.pending.clear()

    def _call_the_store(self, step: CompiledStep) -> Blocking[None]:
        if self._store is None:
            self._store = StoreSteps(self.program.timeout), StoreClient(self.client)
        own, method = self._store[0].next_round(self, step), STORE_METHODS[step.action]
        timeout = self._torch.store_timeout = as_torch_takes_it(own.timeout)
        verb = "queue_pop_blocking" if method == "queue_pop" else method
        values = tuple(each.encode() if isinstance(each, str) else each for each in own.arguments)
        call = StoreCall(RUN_STORE, verb, (own.key,), values, step.site, timeout)
        yield from self._store[1].call(call, self.faults)

    def _torch_ranks(self, members: tuple[int, ...]) -> tuple[int, ...]:
        try:
            return self._run.as_torch_numbers(members, self.world)
        except ValueError:
            return tuple(map(self.torch_rank, members))  # raises, and names the rank

    def init_world(self, earlier_worlds: int) -> Blocking[None]:
        create = self._torch.init(self.torch_rank(self.rank), len(self.world), earlier_worlds)
        group = yield from self._set_up(TriggerPoint((INIT, STORE_USE)), create)
        self.groups[DEFAULT_GROUP] = NamedGroup(group, self.world)

    def new_group(
        self, name: str, members: tuple[int, ...], timeout: int | None, is_local: bool
    ) -> Blocking[GroupClient | None]:
        ranks, limit = self._torch_ranks(members), as_torch_takes_it(timeout) or self._run.timeout
        create = self._torch.new_group(name, ranks, limit, is_local)
        return self._set_up(TriggerPoint((NEW_GROUP, STORE_USE), ranks, name), create)

    def _set_up(self, point: TriggerPoint, create: Blocking[T]) -> Blocking[T]:
        client = self.client
        client.location = site = _in_function(client.location, point.names[0])
        if self.faults is None:
            return create
        # Faults before and after the call fire outside torch's function.
        client.location = outside = _in_function(site, None)

        def inside() -> Blocking[T]:
            client.location = site
            made = yield from create
            client.location = outside
            return made

        return self.faults.around_set_up(point, site, inside())

    def destroy_group(self, name: str) -> Blocking[None]:
        if (group := self.group(name).handle) is None:
            raise AssertionError("Process group cannot be None")
        return self._torch.destroy(group)
