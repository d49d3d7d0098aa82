"""The steps on the store that the default group was made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from emulator.model.units import SECOND, to_seconds
from emulator.steps.compiled import CompiledStep
from emulator.steps.roster import Roster
from emulator.store_collectives import StoreCollectives

_DEFAULT_TIMEOUT = 300 * SECOND


class StoreStep(NamedTuple):
    """A step in one round, on one rank."""

    options: Any
    roster: Roster
    round: int
    timeout: int

    def fill(self, text: str, rank: int | None = None) -> str:
        rank = self.roster.rank if rank is None else rank
        return text.replace("{rank}", str(rank)).replace("{round}", str(self.round))

    @property
    def key(self) -> str:
        return self.fill(self.options.key)

    @property
    def value(self) -> str:
        return self.fill(self.options.value)

    @property
    def limit(self) -> timedelta:
        return timedelta(seconds=to_seconds(self.timeout))

    @property
    def arguments(self) -> list[str | int]:
        """What the store's method takes after the key."""
        given = [getattr(self.options, name, None) for name in ("expected", "amount")]
        given.append(self.value if hasattr(self.options, "value") else None)
        return [argument for argument in given if argument is not None]


def _broadcast(control: StoreCollectives, step: StoreStep) -> str | bytes:
    if step.roster.rank != step.options.src:
        return control.broadcast_recv(step.key, step.limit)
    control.broadcast_send(step.key, step.value)
    return step.value


def _gather(control: StoreCollectives, step: StoreStep) -> list[bytes] | None:
    if step.roster.rank == step.options.dst:
        return control.gather_recv(step.key, step.value, step.limit)
    control.gather_send(step.key, step.value)
    return None


def _scatter(control: StoreCollectives, step: StoreStep) -> bytes:
    if step.roster.rank != step.options.src:
        return control.scatter_recv(step.key, step.limit)
    values = [step.fill(step.options.value, rank) for rank in step.roster.world]
    return control.scatter_send(step.key, values)


CONTROL_STEPS: dict[str, Callable[[StoreCollectives, StoreStep], object]] = {
    "control_barrier": lambda control, step: control.barrier(step.key, step.limit),
    "control_broadcast": _broadcast,
    "control_gather": _gather,
    "control_scatter": _scatter,
    "control_all_gather": lambda control, step: control.all_gather(
        step.key, step.value, step.limit
    ),
    "control_all_sum": lambda control, step: control.all_sum(
        step.key, step.options.amount, step.limit
    ),
}
_METHODS = (
    *("set", "get", "add", "append", "compare_set", "wait", "check", "delete_key"),
    *("queue_push", "queue_pop"),
)
STORE_METHODS = {f"store_{method}": method for method in _METHODS}  # by step


class StoreSteps:
    """It does not keep the roster: that cycle would keep the rank's groups alive too long."""

    def __init__(self, timeout: int | None) -> None:
        self._timeout = timeout or _DEFAULT_TIMEOUT
        self._rounds: Counter[CompiledStep] = Counter()

    def next_round(self, roster: Roster, step: CompiledStep) -> StoreStep:
        timeout, round = step.options.timeout or self._timeout, self._rounds[step]
        self._rounds[step] += 1
        roster.torch_rank(roster.rank)  # raises for a rank that has left the world
        return StoreStep(step.options, roster, round, timeout)

    def take_with(self, store: Any, roster: Roster, step: CompiledStep) -> object:
        own = self.next_round(roster, step)
        store.set_timeout(own.limit)
        if (method := STORE_METHODS.get(step.action)) is None:
            control = StoreCollectives(store, roster.torch_rank(roster.rank), len(roster.world))
            return CONTROL_STEPS[step.action](control, own)
        key = [own.key] if method in ("wait", "check") else own.key
        return getattr(store, method)(key, *own.arguments)
