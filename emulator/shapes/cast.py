"""A generator for each rank of a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from emulator.hosts.generator.host import GeneratorHost
from emulator.model.job import Job
from emulator.runtime.output import Echo
from emulator.shapes.interpreter import Interpreter
from emulator.shapes.score import Score


@contextlib.contextmanager
def generators(job: Job, echo: Echo | None) -> Iterator[list[GeneratorHost]]:
    score, hosts = Score(job), []
    try:
        for index in range(job.world):
            hosts.append(host := GeneratorHost(echo))
            host.adopt(Interpreter(score, index, host.notes).live())
        yield hosts
    finally:
        for host in hosts:
            host.stop()
