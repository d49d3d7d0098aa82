"""A generator for each rank of a job."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from emulator.hosts.generators import GeneratorHost
from emulator.hosts.output import Echo
from emulator.job import Function, Job
from emulator.shapes.interpreter import Interpreter
from emulator.shapes.score import Score
from emulator.steps.program import Program

_OBJECTS_PER_RANK = 100


@contextlib.contextmanager
def generators(job: Job, echo: Echo | None) -> Iterator[list[GeneratorHost]]:
    assert isinstance(job.program, Function)
    assert isinstance(job.program.call, Program)
    job.program.call.show_source()
    score, hosts = Score(job, job.program.call), []
    with _collecting_seldom(job.world):
        try:
            for index in range(job.world):
                hosts.append(host := GeneratorHost(echo))
                host.adopt(Interpreter(score, index, host.notes).live())
            yield hosts
        finally:
            for host in hosts:
                host.stop()


@contextlib.contextmanager
def _collecting_seldom(world: int) -> Iterator[None]:
    """Or Python spends a third of the run looking through the ranks for garbage."""
    young, *older = before = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_PER_RANK * world), *older)
    try:
        yield
    finally:
        gc.set_threshold(*before)
