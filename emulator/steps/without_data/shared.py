"""What all the ranks of a run without data share, so that each rank stays small."""

from __future__ import annotations

import hashlib
import os
from datetime import timedelta

from emulator.backends import versions
from emulator.backends.registry import DEFAULT_BACKEND, backend_named
from emulator.model.job import ENVIRONMENT_DEFAULTS, Function, Job
from emulator.model.operations import KIND_OF_FUNCTION, POINT_TO_POINT
from emulator.model.rank_set import RankSet
from emulator.model.units import from_seconds, to_seconds
from emulator.scenario.steps import every_step
from emulator.steps.program import Program


def as_torch_takes_it(timeout: int | None) -> int:
    """Rounds to whole microseconds, as a timedelta does. Returns 0 for none."""
    return from_seconds(timedelta(seconds=to_seconds(timeout or 0)).total_seconds())


class SharedRun:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.program, Function)
        program = job.program.call
        assert isinstance(program, Program)
        self.job, self.program = job, program.compile()
        self.steps = list(every_step(program.steps))
        self.variables = {**ENVIRONMENT_DEFAULTS, **os.environ, **dict(job.variables)}
        name = job.backend or DEFAULT_BACKEND.traits.name
        self.policy = backend_named(name).call_policy.implementation(name, self.variables)
        traits = self.policy.traits
        self.timeout = as_torch_takes_it(from_seconds(job.timeout or 0)) or traits.default_timeout
        self.is_on_gpus = traits.uses_gpus and job.gpus > 0
        self.everyone = RankSet(range(job.world))
        self.may_send = any(
            KIND_OF_FUNCTION.get(step.action) in POINT_TO_POINT for step in self.steps
        )
        # From torch 2.14 a group that only its members create is counted too.
        self.counts_local_groups = versions.release() >= (2, 14)
        self.counts_calls = frozenset().union(
            *(fault.ranks for fault in job.faults if not fault.has_timer),
            self.everyone
            if job.instrumentation is not None and job.instrumentation.lists_calls
            else (),
        )
        self._renumbered: dict[tuple[int, int], tuple[int, ...]] = {}
        self._hashed_names: dict[tuple[tuple[int, ...], int], str] = {}

    def as_torch_numbers(self, members: tuple[int, ...], world: tuple[int, ...]) -> tuple[int, ...]:
        """Raises ValueError if a member has left the world."""
        if world is self.everyone:
            return members
        key = id(members), id(world)  # both live for as long as the program does
        if key not in self._renumbered:
            self._renumbered[key] = RankSet(map(world.index, members))
        return self._renumbered[key]

    def hashed_name(self, members: tuple[int, ...], groups_so_far: int) -> str:
        """Returns torch's name for a group that only its members create."""
        if (key := (members, groups_so_far)) not in self._hashed_names:
            text = "_".join(map(str, (*members, groups_so_far))).encode()
            self._hashed_names[key] = hashlib.sha1(text, usedforsecurity=False).hexdigest()
        return self._hashed_names[key]
