"""Starting a generator for each rank of a job whose steps run without data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from emulator.hosts.generator.host import GeneratorHost
from emulator.model.job import Job
from emulator.runtime.output import Echo
from emulator.steps.without_data.lifecycle import run_without_data
from emulator.steps.without_data.shared import SharedRun


@contextlib.contextmanager
def generator_hosts(job: Job, echo: Echo | None) -> Iterator[list[GeneratorHost]]:
    run, hosts = SharedRun(job), []
    try:
        for index in range(job.world):
            hosts.append(host := GeneratorHost(echo))
            host.adopt(run_without_data(run, index, host.notes.append))
        yield hosts
    finally:
        for host in hosts:
            host.stop()
