"""The steps that send and receive, and the one that waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.scenario import step_options as options
from emulator.scenario.steps import Step
from emulator.steps.collectives import Done, own_object
from emulator.steps.state import InFlight, State, as_timedelta


def _arguments(state: State, step: options.Send | options.Receive) -> tuple[Any, ...]:
    if isinstance(step, options.Send):
        tensor, peer = state.tensor(step), state.peer(step, step.dst)
    else:
        tensor, peer = torch.zeros_like(state.tensor(step)), state.peer(step, step.src)
    return tensor, peer, state.group(step).handle, step.tag


def _calling(name: str) -> Callable[[State, Any], Done]:
    def call(state: State, step: options.Send | options.Receive) -> Done:
        arguments = _arguments(state, step)
        returned = getattr(dist, name)(*arguments)
        return Done(arguments[0], returned if name.startswith("i") else None)

    return call


def batch_isend_irecv(state: State, parts: Sequence[Step]) -> None:
    calls = [(part, _arguments(state, part.options)) for part in parts]
    batch = [dist.P2POp(getattr(dist, part.action), *arguments) for part, arguments in calls]
    names = tuple(part.options.name or part.action for part in parts)
    # NCCL gives one Work for the whole batch.
    state.in_flight += [InFlight(names, work) for work in dist.batch_isend_irecv(batch)]
    state.results.update(zip(names, (arguments[0] for _, arguments in calls), strict=True))


def send_object_list(state: State, step: options.SendObject) -> Done:
    peer, group = state.peer(step, step.dst), state.group(step).handle
    dist.send_object_list([own_object(state, step)], peer, group)
    return Done()


def recv_object_list(state: State, step: options.ReceiveObject) -> Done:
    received = [None]
    dist.recv_object_list(received, state.peer(step, step.src), state.group(step).handle)
    return Done(received[0])


def wait(state: State, step: options.Wait) -> Done:
    timeout = [as_timedelta(step.timeout)] if step.timeout else []
    for entry in list(state.in_flight):
        if step.name is None or step.name in entry.names:
            # A coalesced collective gives a future, which takes no timeout.
            entry.work.wait(*timeout if isinstance(entry.work, dist.Work) else ())
            state.in_flight.remove(entry)
    return Done()


ACTIONS: dict[str, Callable[[State, Any], Done]] = {
    **{name: _calling(name) for name in ("send", "recv", "isend", "irecv")},
    **{action.__name__: action for action in (send_object_list, recv_object_list, wait)},
}
