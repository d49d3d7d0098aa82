"""The steps on the store that the default group was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from emulator.model.units import SECOND
from emulator.scenario import step_options as options
from emulator.steps.collectives import Done
from emulator.steps.state import State, as_timedelta
from emulator.store_collectives import StoreCollectives

_DEFAULT_TIMEOUT = 300 * SECOND


class _Call:
    """One step's key, value and timeout."""

    def __init__(self, state: State, step: options.OnKey) -> None:
        self._state, self._step = state, step
        self._round = state.rounds[id(step)]
        state.rounds[id(step)] += 1
        self.key = self._filled(step.key, state.rank)
        self.value = self._filled(getattr(step, "value", ""), state.rank)
        self.timeout = as_timedelta(step.timeout or state.timeout or _DEFAULT_TIMEOUT)
        self.store: Any = state.store
        self.store.set_timeout(self.timeout)
        self.control = StoreCollectives(self.store, state.torch_rank(state.rank), len(state.world))

    def _filled(self, text: str, rank: int) -> str:
        return text.replace("{rank}", str(rank)).replace("{round}", str(self._round))

    def broadcast(self, step: options.TextFromRoot) -> str | bytes:
        if self._state.rank != step.src:
            return self.control.broadcast_recv(self.key, self.timeout)
        self.control.broadcast_send(self.key, self.value)
        return self.value

    def gather(self, step: options.TextToRoot) -> list[bytes] | None:
        if self._state.rank == step.dst:
            return self.control.gather_recv(self.key, self.value, self.timeout)
        self.control.gather_send(self.key, self.value)
        return None

    def scatter(self, step: options.TextFromRoot) -> bytes:
        if self._state.rank != step.src:
            return self.control.scatter_recv(self.key, self.timeout)
        values = [self._filled(step.value, rank) for rank in self._state.world]
        return self.control.scatter_send(self.key, values)


_CALLS: dict[str, Callable[[_Call, Any], object]] = {
    "store_set": lambda call, _: call.store.set(call.key, call.value),
    "store_get": lambda call, _: call.store.get(call.key),
    "store_add": lambda call, step: call.store.add(call.key, step.amount),
    "store_append": lambda call, _: call.store.append(call.key, call.value),
    "store_compare_set": lambda call, it: call.store.compare_set(call.key, it.expected, call.value),
    "store_wait": lambda call, _: call.store.wait([call.key]),
    "store_check": lambda call, _: call.store.check([call.key]),
    "store_delete_key": lambda call, _: call.store.delete_key(call.key),
    "store_queue_push": lambda call, _: call.store.queue_push(call.key, call.value),
    "store_queue_pop": lambda call, _: call.store.queue_pop(call.key),
    "control_barrier": lambda call, _: call.control.barrier(call.key, call.timeout),
    "control_broadcast": _Call.broadcast,
    "control_gather": _Call.gather,
    "control_scatter": _Call.scatter,
    "control_all_gather": lambda call, _: call.control.all_gather(
        call.key, call.value, call.timeout
    ),
    "control_all_sum": lambda call, step: call.control.all_sum(call.key, step.amount, call.timeout),
}


def _action(make: Callable[[_Call, Any], object]) -> Callable[[State, Any], Done]:
    return lambda state, step: Done(make(_Call(state, step), step))


ACTIONS = {name: _action(make) for name, make in _CALLS.items()}
