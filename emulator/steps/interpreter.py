"""Taking a scenario's steps in turn. A subclass makes the calls, through torch or without data."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from emulator.client.blocking import Blocking
from emulator.steps.compiled import CompiledProgram, CompiledStep
from emulator.steps.roster import NamedGroup, Roster


class StepOutcome(NamedTuple):
    result: object = None
    work: Any = None  # of a call that is still in flight


class NamedWork(NamedTuple):
    names: tuple[str, ...]  # by which a `wait` step may ask for it
    work: Any


class _ExitStep(BaseException):
    """It passes through `try`."""


class Interpreter(Roster):
    __slots__ = ("in_flight", "program", "results", "worlds")

    def __init__(self, program: CompiledProgram, rank: int, everyone: tuple[int, ...]) -> None:
        super().__init__(rank, everyone)
        self.program = program
        self.results: dict[str, Any] = {}
        self.in_flight: list[NamedWork] = []
        self.worlds = 1  # how many default groups the rank has made

    # What a subclass provides.

    def call(self, step: CompiledStep) -> Blocking[StepOutcome]:
        """Takes any step that the rest of this class does not."""
        raise NotImplementedError

    def batch(self, steps: Sequence[CompiledStep]) -> Blocking[Sequence[Any]]:
        """Starts the messages together. NCCL gives one Work for all of them."""
        raise NotImplementedError

    def wait(self, work: Any, timeout: int | None) -> Blocking[None]:
        raise NotImplementedError

    def synchronize(self) -> Blocking[None]:
        """A GPU only queues an operation, and a step is over when its operation is."""
        raise NotImplementedError

    def compute(self, step: CompiledStep) -> Blocking[None]:
        raise NotImplementedError

    def new_group(
        self, name: str, members: tuple[int, ...], timeout: int | None, is_local: bool
    ) -> Blocking[Any]:
        raise NotImplementedError

    def destroy_group(self, name: str) -> Blocking[None]:
        raise NotImplementedError

    def init_world(self, earlier_worlds: int) -> Blocking[None]:
        raise NotImplementedError

    def after_a_caught_error(self) -> None:
        """Frees what the failed step had made. With data, Python does that by itself."""

    # The interpreter itself.

    def run(self) -> Blocking[None]:
        mesh = self.program.mesh
        # These come first, since torch names them by their members and the groups made so far.
        for name in mesh.sizes:
            yield from self._make_group(name, mesh.members(name, self.rank), is_local=True)
        for name, members in self.program.groups.items():
            yield from self._make_group(name, members)
        with contextlib.suppress(_ExitStep):
            yield from self._take_all(self.program.steps)

    def _is_taken(self, step: CompiledStep) -> bool:
        """A step on a group that is gone is taken, and raises."""
        if step.ranks is not None and self.rank not in step.ranks:
            return False
        group = self.groups.get(step.group)
        return group is None or group.is_member

    def _take_all(self, steps: Iterable[CompiledStep]) -> Blocking[None]:
        for step in steps:
            if not self._is_taken(step):
                continue
            if step.action == "repeat":
                rounds = itertools.repeat(step.inner, step.times)
                yield from self._take_all(itertools.chain.from_iterable(rounds))
            elif step.action == "attempt":
                yield from self._try(step)
            else:
                yield from self.take(step)

    def _try(self, step: CompiledStep) -> Blocking[None]:
        try:
            yield from self._take_all(step.inner)
            return
        except Exception:
            pass  # the handler is left first, since the exception keeps a broken group alive
        self.after_a_caught_error()
        yield from self._take_all(step.fallback)

    def take(self, step: CompiledStep) -> Blocking[None]:
        options, result = step.options, None
        match step.action:
            case "compute":
                return (yield from self.compute(step))
            case "batch_isend_irecv":
                return (yield from self._start_batch(step))
            case "fail":
                raise RuntimeError(options.message)
            case "exit":
                raise _ExitStep
            case "wait":
                yield from self._wait_by_name(options.name, options.timeout)
            case "new_group":
                is_local = options.use_local_synchronization
                yield from self._make_group(
                    options.name, options.members, options.timeout, is_local
                )
            case "destroy_process_group":
                yield from self.destroy_group(step.group)
                self.forget(step.group)
            case "init_process_group":
                self.world, self.worlds = step.ranks or self.everyone, self.worlds + 1
                yield from self.init_world(self.worlds - 1)
            case _:
                result, work = yield from self.call(step)
                if work is not None:
                    self.in_flight.append(NamedWork((step.name,), work))
                    return self._keep(step, result)
        yield from self.synchronize()
        return self._keep(step, result)

    def _keep(self, step: CompiledStep, result: object) -> None:
        if result is not None:
            self.results[step.name] = result

    def _make_group(
        self,
        name: str,
        members: tuple[int, ...],
        timeout: int | None = None,
        is_local: bool = False,
    ) -> Blocking[None]:
        handle = yield from self.new_group(name, members, timeout, is_local)
        self.groups[name] = NamedGroup(handle, members, self.rank in members)

    def _start_batch(self, step: CompiledStep) -> Blocking[None]:
        if messages := [each for each in step.inner if self._is_taken(each)]:
            names = tuple(each.name for each in messages)
            self.in_flight += [NamedWork(names, work) for work in (yield from self.batch(messages))]

    def _wait_by_name(self, name: str | None, timeout: int | None) -> Blocking[None]:
        for entry in list(self.in_flight):
            if name is None or name in entry.names:
                yield from self.wait(entry.work, timeout)
                self.in_flight.remove(entry)
