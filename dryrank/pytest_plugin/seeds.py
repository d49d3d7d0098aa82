"""Running a test with several seeds."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence

import pytest

from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin.verdicts import Verdict
from emulator.errors import InputError
from emulator.kernel.choices import Choices


def seeds_for(config: pytest.Config, first: int, asked: object = None) -> Sequence[int]:
    """`asked` is the marker's: a count, or the seeds. --dryrank-seed alone means just that one."""
    seeds: Sequence[int] = [first]
    if isinstance(asked, numbers.Integral):
        seeds = range(first, first + int(asked))
    elif asked is not None:
        seeds = list(asked) if isinstance(asked, Iterable) else []
    if not seeds or not all(isinstance(seed, numbers.Integral) for seed in seeds):
        raise InputError(f"`seeds` must be a number from 1, or a list of seeds, not {asked!r}")
    if (count := config.getoption("dryrank_seeds")) is not None:
        return range(first, first + count)
    return seeds if config.getoption("dryrank_seed") is None else [first]


def try_seeds(
    item: pytest.Item,
    trial: Trial,
    seeds: Sequence[int],
    attempt: Callable[[Trial, Choices | None], Verdict],
) -> Verdict:
    """A count is explored. Listed seeds, and real ranks, get a run each until one does not pass."""
    __tracebackhide__ = True
    option, is_a_count = item.config.option, isinstance(seeds, range) and len(seeds) > 1
    if option.dryrank_hardware is None and (is_a_count or option.dryrank_replay is not None):
        from dryrank.pytest_plugin import exploring  # late, since most tests have one run

        if option.dryrank_replay is not None:
            return exploring.follow(exploring.replay_of(item.config), trial, attempt)
        return exploring.explore(item, _with_seed(trial, seeds[0]), len(seeds), attempt)
    for seed in seeds:
        if not (verdict := attempt(_with_seed(trial, seed), None)).has_passed:
            break
    return verdict


def _with_seed(trial: Trial, seed: int) -> Trial:
    return dataclasses.replace(trial, job=dataclasses.replace(trial.job, seed=seed))
