"""What all the ranks of a run share: the steps, made ready for taking, and the settings."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence

from emulator.backends import versions
from emulator.backends.nccl import nccl2
from emulator.backends.nccl import rules as nccl
from emulator.comm.protocol import Stride
from emulator.model.job import ENVIRONMENT_DEFAULTS, Function, Job
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.rank_set import RankSet
from emulator.model.source import Frame, Site
from emulator.model.units import MICROSECOND, from_seconds
from emulator.scenario.steps import Step, every_step
from emulator.shapes import gloo
from emulator.shapes.backend import Backend
from emulator.shapes.calls import FORMS, Invocation, Strides, invocation
from emulator.shapes.player import as_torch_takes_it
from emulator.steps.program import Program

_CALLING_TORCH = ("new_group", "destroy_process_group", "init_process_group", "batch_isend_irecv")
_ROOTED = (Kind.REDUCE, Kind.BROADCAST, Kind.GATHER, Kind.SCATTER)


def program_of(job: Job) -> Program:
    assert isinstance(job.program, Function)
    assert isinstance(job.program.call, Program)
    return job.program.call


def variables_of(job: Job) -> dict[str, str]:
    return {**ENVIRONMENT_DEFAULTS, **os.environ, **dict(job.variables)}


def implementation_of(job: Job) -> str | None:
    """Which of NCCL's backends the job runs on, if any."""
    if job.backend is None or job.backend not in versions.NCCL_NAMES:
        return None
    return versions.implementation_of(job.backend, variables_of(job))


def watch_of(job: Job) -> nccl.WatchdogSettings | None:
    if (implementation := implementation_of(job)) is None:
        return None
    read = nccl.WatchdogSettings.read if implementation == versions.LEGACY else nccl2.read_watch
    return read("", variables_of(job))


class Part:
    """A step, with all that can be worked out once for every rank."""

    def __init__(self, step: Step, file: str, batch: Site | None = None) -> None:
        self.action, self.options, self.times = step.action, step.options, step.repeat
        own = self.options
        self.ranks = getattr(own, "ranks", None) if step.ranks is None else step.ranks
        self.group: str = getattr(own, "group", "")
        self.name: str = getattr(own, "name", None) or self.action
        self.form = form = FORMS.get(self.action)
        api = form.api if form else self.action if self.action in _CALLING_TORCH else None
        self.site = batch or Site((Frame(file, step.line, "step"),), api)
        self.sleep: Stride | None = None
        if self.action == "compute":
            self.sleep = Stride(self.site, length=max(own.length, MICROSECOND))
        self.inner = parts_of(step.steps or step.attempt or (), file)
        self.inner += [Part(it, file, self.site) for it in step.batch_isend_irecv or ()]
        self.fallback = parts_of(step.fallback or (), file)
        self.other = getattr(own, "src", getattr(own, "dst", None))  # the root or the peer
        self.has_root = form is not None and form.kind in _ROOTED
        # Then the call follows from the size of the group and the rank's position alone.
        self.is_plain = (
            form is not None
            and form.kind not in POINT_TO_POINT
            and self.other is None
            and not (getattr(own, "async_op", False) or getattr(own, "input_split_sizes", None))
        )
        self.strides: Strides = {}
        self._calls: dict[tuple[int, int | None, bool], Invocation] = {}

    def call(self, size: int, other: int | None, is_root: bool) -> Invocation:
        if (found := self._calls.get(key := (size, other, is_root))) is None:
            assert self.form is not None
            found = self._calls[key] = invocation(self.form, self.options, self.site, *key)
            found.strides = self.strides if self.is_plain else {}
        return found

    def call_on(self, backend: Backend) -> Invocation:
        """Of a plain one."""
        own, root = backend.enrolment, 0 if self.has_root else None
        return self.call(own.size, root, own.position == root)


def parts_of(steps: Sequence[Step], file: str) -> list[Part]:
    return [Part(step, file) for step in steps]


class Score:
    def __init__(self, job: Job) -> None:
        self.job, self.program = job, (program := program_of(job))
        program.show_source()
        self.parts = parts_of(program.steps, program.file)
        self.everyone = RankSet(range(job.world))
        forms = (FORMS.get(step.action) for step in every_step(program.steps))
        self.has_messages = any(form and form.kind in POINT_TO_POINT for form in forms)
        self.implementation, self.watch = implementation_of(job), watch_of(job)
        self.counts_every_group = versions.release() >= (2, 14)
        given = as_torch_takes_it(from_seconds(job.timeout or 0))
        self.timeout = given or (nccl.DEFAULT_TIMEOUT if self.watch else gloo.DEFAULT_TIMEOUT)
        counted = (fault.ranks for fault in job.faults if not fault.has_timer)
        is_surveyed = job.survey is not None and job.survey.lists_calls
        self.victims = frozenset(self.everyone if is_surveyed else ()).union(*counted)
        self._numbered: dict[tuple[int, int], tuple[int, ...]] = {}
        self._hashed: dict[tuple[tuple[int, ...], int], str] = {}

    def as_torch_numbers(self, members: tuple[int, ...], world: tuple[int, ...]) -> tuple[int, ...]:
        """Raises ValueError if one has left the world."""
        if world is self.everyone:
            return members
        # Both live as long as the program does.
        if (key := (id(members), id(world))) not in self._numbered:
            self._numbered[key] = RankSet(map(world.index, members))
        return self._numbered[key]

    def hashed_name(self, members: tuple[int, ...], groups_so_far: int) -> str:
        """torch's for a group that only its members create."""
        if (key := (members, groups_so_far)) not in self._hashed:
            text = "_".join(map(str, (*members, groups_so_far)))
            self._hashed[key] = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
        return self._hashed[key]
