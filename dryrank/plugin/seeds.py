"""Running a test with several seeds."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Sequence

import pytest

from dryrank.plugin.verdicts import Verdict
from dryrank.trials import Trial
from emulator.errors import InputError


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


def try_seeds(trial: Trial, seeds: Sequence[int], attempt: Callable[[Trial], Verdict]) -> Verdict:
    """The first verdict that is no pass, or else the last."""
    __tracebackhide__ = True
    for seed in seeds:
        verdict = attempt(dataclasses.replace(trial, job=dataclasses.replace(trial.job, seed=seed)))
        if not verdict.has_passed:
            break
    return verdict
