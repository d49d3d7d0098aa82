"""Running a test with several seeds."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence

import pytest

from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin.verdicts import PytestVerdict
from emulator.errors import InputError
from emulator.kernel.choices import Choices


def seeds_for(config: pytest.Config, first: int, wanted: object = None) -> Sequence[int]:
    """The marker gives a count or a list. --dryrank-seed alone selects just that seed."""
    seeds: Sequence[int] = [first]
    if isinstance(wanted, numbers.Integral):
        seeds = range(first, first + int(wanted))
    elif wanted is not None:
        seeds = list(wanted) if isinstance(wanted, Iterable) else []
    if not seeds or not all(isinstance(seed, numbers.Integral) for seed in seeds):
        raise InputError(f"`seeds` must be a number from 1, or a list of seeds, not {wanted!r}")
    if (count := config.getoption("dryrank_seeds")) is not None:
        return range(first, first + count)
    return seeds if config.getoption("dryrank_seed") is None else [first]


def try_seeds(
    item: pytest.Item,
    trial: Trial,
    seeds: Sequence[int],
    run_test: Callable[[Trial, Choices | None], PytestVerdict],
) -> PytestVerdict:
    """A count starts an exploration. With a list, or on hardware, seeds run until one fails."""
    __tracebackhide__ = True
    option, is_count = item.config.option, isinstance(seeds, range) and len(seeds) > 1
    if option.dryrank_hardware is None and (is_count or option.dryrank_replay is not None):
        from dryrank.pytest_plugin import exploring  # late, since most tests have one run

        if option.dryrank_replay is not None:
            return exploring.follow_replay(exploring.open_replay(item.config), trial, run_test)
        return exploring.explore(item, trial.with_job(seed=seeds[0]), len(seeds), run_test)
    for seed in seeds:
        if not (verdict := run_test(trial.with_job(seed=seed), None)).has_passed:
            break
    return verdict
