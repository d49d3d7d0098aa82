"""Taking the steps in turn, so that each call shows the scenario's line as its place."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from emulator.model.units import to_seconds
from emulator.scenario import step_options as options
from emulator.scenario.mesh import Mesh
from emulator.scenario.steps import Step
from emulator.steps import collectives, messages, store_steps
from emulator.steps.collectives import Done
from emulator.steps.roster import Group, prefix_of_a_new_world
from emulator.steps.state import InFlight, State, as_timedelta


class _Finished(BaseException):
    pass


@functools.lru_cache(maxsize=4096)
def _caller_at(file: str, line: int) -> Callable[..., Any]:
    """A function that calls its first argument, and whose frame claims to be on this line."""
    tree: Any = ast.parse("def step(action, *args): return action(*args)")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    namespace: dict[str, Callable[..., Any]] = {}
    exec(compile(tree, file, "exec"), namespace)
    return namespace["step"]


def _make_group(state: State, name: str, members: tuple[int, ...], **settings: Any) -> None:
    handle = dist.new_group(
        [state.torch_rank(rank) for rank in members], group_desc=name, **settings
    )
    state.groups[name] = Group(handle, members)


def _new_group(state: State, step: options.NewGroup) -> Done:
    timeout, is_local = as_timedelta(step.timeout), step.use_local_synchronization
    _make_group(state, step.name, step.members, timeout=timeout, use_local_synchronization=is_local)
    return Done()


def _destroy(state: State, step: options.OnGroup) -> Done:
    dist.destroy_process_group(state.group(step).handle)
    state.forget(step)
    return Done()


def _init(state: State, step: options.Init) -> Done:
    state.world = step.ranks or state.everyone
    state.rounds[0] += 1
    prefix = prefix_of_a_new_world(int(os.environ["TORCHELASTIC_RESTART_COUNT"]), state.rounds[0])
    store = dist.PrefixStore(prefix, state.store)
    rank, size = state.torch_rank(state.rank), len(state.world)
    dist.init_process_group(state.backend, store=store, rank=rank, world_size=size)
    return Done()


def _compute(state: State, step: options.Compute) -> Done:
    time.sleep(to_seconds(step.length))
    return Done()


def _read(state: State, step: options.Touch) -> Done:
    return Done(state.earlier(step.tensor).clone())


def _write(state: State, step: options.Touch) -> Done:
    result = state.results.get(step.tensor)
    for tensor in result if isinstance(result, list) else [state.earlier(step.tensor)]:
        tensor.copy_(tensor + 1)
    return Done()


def _fail(state: State, step: options.Raise) -> Done:
    raise RuntimeError(step.message)


def _exit(state: State, step: options.Options) -> Done:
    raise _Finished


ACTIONS: dict[str, Callable[[State, Any], Done]] = {
    **collectives.ACTIONS,
    **messages.ACTIONS,
    **store_steps.ACTIONS,
    "new_group": _new_group,
    "destroy_process_group": _destroy,
    "init_process_group": _init,
    "compute": _compute,
    "read": _read,
    "write": _write,
    "fail": _fail,
    "exit": _exit,
}


class Interpreter:
    def __init__(self, rank: int, store: dist.Store, file: str, timeout: int | None) -> None:
        self._state = State(rank, store, timeout)
        self._file = file

    def run(
        self, mesh: Mesh, groups: Mapping[str, tuple[int, ...]], steps: Sequence[Step]
    ) -> dict[str, object]:
        warnings.filterwarnings("ignore", ".*_coalesced` will be deprecated")
        # First, since torch names these by their members and by how many groups the rank has.
        for name in mesh.sizes:
            own = mesh.members(name, self._state.rank)
            _make_group(self._state, name, own, use_local_synchronization=True)
        for name, members in groups.items():
            _make_group(self._state, name, members)
        with contextlib.suppress(_Finished):
            self._take_all(steps)
        return self._state.report()

    def _is_mine(self, step: Step) -> bool:
        state, own = self._state, step.options
        group = state.groups.get(getattr(own, "group", ""))
        limits = step.ranks, getattr(own, "ranks", None), group and group.members
        return all(ranks is None or state.rank in ranks for ranks in limits)

    def _take_all(self, steps: Sequence[Step]) -> None:
        for step in filter(self._is_mine, steps):
            if step.action == "repeat":
                for _ in range(step.repeat):
                    self._take_all(step.steps)
            elif step.action == "attempt":
                self._attempt(step)
            else:
                _caller_at(self._file, step.line)(self._take, step)

    def _attempt(self, step: Step) -> None:
        try:
            self._take_all(step.attempt)
            return
        except Exception:
            pass  # left first, since the exception keeps the broken group alive
        self._take_all(step.fallback or ())

    def _take(self, step: Step) -> None:
        state, own = self._state, step.options
        if step.action == "batch_isend_irecv":
            if parts := list(filter(self._is_mine, own)):
                messages.batch_isend_irecv(state, parts)
            return
        if step.action == "init_process_group" and step.ranks:
            own = own.model_copy(update={"ranks": step.ranks})
        result, work = ACTIONS[step.action](state, own)
        name = getattr(own, "name", None) or step.action
        if work is not None:
            state.in_flight.append(InFlight((name,), work))
        elif step.action != "compute":
            state.synchronize()
        if result is not None:
            state.results[name] = result
