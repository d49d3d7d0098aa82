"""Reading and checking `@pytest.mark.ranks`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pytest

from dryrank.inputs import options, trials
from emulator.errors import InputError
from emulator.model.dates import read_start_time
from emulator.model.job import DEFAULT_OUTSIDE_WAIT, DEFAULT_WALL_LIMIT, Function, JobOptions
from hwmode.settings import DEFAULT_DEADLINE, Hardware


@dataclass(frozen=True)
class RanksMarker:
    """Each field is an argument of the marker, and means what it does in `dryrank.run`."""

    world: int
    backend: str | None = None
    faults: Any = ()
    seeds: Any = None
    expect: Any = None
    isolation: str | None = None
    seed: int | None = None
    nodes: Any = None
    cluster: Any = None
    gpus: int | None = None
    gpu_memory: int | str | None = None
    data: bool | None = None
    max_steps: int | None = None
    timeout: Any = None
    teardown: bool | None = None
    max_restarts: int | None = None
    ignore: Iterable[str] = ()
    wall_limit: float = DEFAULT_WALL_LIMIT
    outside_wait: Any = DEFAULT_OUTSIDE_WAIT
    start_time: Any = None
    deadline: Any = DEFAULT_DEADLINE
    time_scale: float | None = None

    def settings(self) -> trials.RunSettings:
        min_nodes, nodes = options.node_range(self.nodes)
        return trials.RunSettings(
            world=self.world,
            nodes=nodes,
            min_nodes=min_nodes,
            cluster=self.cluster,
            gpus=self.gpus,
            gpu_memory=options.parse_memory("gpu_memory", self.gpu_memory),
            backend=None if self.backend is None else options.backend_named(self.backend),
            seed=self.seed,
            isolation=self.isolation,
            timeout=_seconds("timeout", self.timeout),
            data=self.data,
            max_steps=self.max_steps,
            teardown=self.teardown,
            max_restarts=self.max_restarts,
            faults=options.listed_faults(self.faults),
            silenced=options.silenced_codes(self.ignore),
            job_options=JobOptions(
                wall_limit=self.wall_limit,
                outside_wait=_seconds("outside_wait", self.outside_wait),
                start_time=read_start_time(self.start_time),
            ),
        )

    def hardware(self) -> Hardware:
        deadline = _seconds("deadline", self.deadline)
        return options.check_hardware(Hardware(deadline, self.time_scale))

    def trial(self, program: Function, settings: trials.RunSettings) -> trials.Trial:
        trial = trials.trial_of_program(program, settings)
        return trial if self.expect is None else trials.with_expectation(trial, self.expect)


def _seconds(name: str, duration: Any) -> Any:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return options.parse_seconds(name, duration) if isinstance(duration, str) else duration


def read_marker(item: pytest.Function) -> RanksMarker:
    """Merges the test's markers. The closest wins: parameter, function, class, then module."""
    parameter_marks = getattr(getattr(item, "callspec", None), "marks", ())
    closest_first = [mark for mark in parameter_marks if mark.name == "ranks"]
    closest_first += item.iter_markers("ranks")
    given: dict[str, Any] = {}
    names = [field.name for field in dataclasses.fields(RanksMarker)]
    for mark in reversed(closest_first):
        if len(mark.args) + ("world" in mark.kwargs) > 1:
            raise InputError("give the number of ranks once, and all else by name")
        given.update(zip(["world"], mark.args, strict=False))
        given.update({options.one_of("argument", k, names): v for k, v in mark.kwargs.items()})
    if "world" not in given:
        raise InputError("say how many ranks there are, as in ranks(4)")
    options.check_count("world", given["world"])
    return RanksMarker(**given)


def check_test_function(item: pytest.Function) -> None:
    kinds = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if any(is_of_kind(item.obj) for is_of_kind in kinds):
        raise InputError("the test must be a plain function; call asyncio.run in one, if need be")
    if getattr(item.obj, "is_hypothesis_test", False):
        raise InputError(
            "ranks would draw different examples; call dryrank.run under @given instead"
        )


@contextlib.contextmanager
def reporting_marker_errors(item: pytest.Item) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        file, line, _ = item.location
        message = f"{file}:{(line or 0) + 1}: pytest.mark.ranks: {error}"
        raise pytest.fail.Exception(message, pytrace=False) from None
