"""From what the user asks for to an exploration. The command line and `explore` both come here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from dryrank.exploration.result import Exploration, conclude
from dryrank.exploration.runs.outputs import ASPECTS
from dryrank.exploration.runs.run import Harness
from dryrank.exploration.schedules.departures import DEFAULT_LAG
from dryrank.exploration.schedules.fault_points import check_templates
from dryrank.exploration.search.config import Progress, SearchConfig
from dryrank.exploration.search.driver import Search
from dryrank.inputs import options, trials
from emulator.errors import InputError
from emulator.model.units import from_seconds
from emulator.scenario import limits
from emulator.scenario.base import Scope


def make_harness(
    trial: trials.Trial,
    expect: object = None,
    check: Callable[..., Any] | None = None,
    compare: Callable[..., Any] | None = None,
    varies: Iterable[str] | str = (),
    lag: float | None = None,
) -> Harness:
    for name, function in (("check", check), ("compare", compare)):
        if not (function is None or callable(function)):
            raise InputError(f"`{name}` must be a function, not {function!r}")
    if lag is not None and not (isinstance(lag, int | float) and 0 <= lag < limits.SECONDS):
        raise InputError(f"the lag must be a number of seconds from 0, not {lag!r}")
    listed = varies if isinstance(varies, Iterable) and not isinstance(varies, str) else [varies]
    return Harness(
        trial if expect is None else trials.expecting(trial, expect),
        expect,
        check,
        compare,
        frozenset(options.one_of("aspect", name, ASPECTS) for name in listed),
        DEFAULT_LAG if lag is None else from_seconds(lag),
    )


def explore(
    subject: Harness, effort: SearchConfig, progress: Progress | None = None
) -> tuple[Exploration, bool]:
    """With whether it was interrupted."""
    job = subject.trial.job
    check_templates(effort.templates, Scope(job.world, job.nodes, job.cluster))
    if effort.ray is not None:
        from dryrank.exploration.workers.on_ray import import_ray

        import_ray()
    search = Search(subject, effort, progress)
    search.carry_out()
    return conclude(search), search.was_interrupted
