"""Shorthands for running a function and reading its result."""

import linecache
import textwrap

import torch
import torch.distributed as dist
from ruamel.yaml import YAML

import dryrank


def run(program, world=2, **options):
    """A function gets threads, which start faster. `isolation=None` is the product's default."""
    usual = {"backend": "gloo", "wall_limit": 30}
    if callable(program):
        usual["isolation"] = "thread"
    return dryrank.run(program, world, **usual | options)


def values(program, world=2, **options):
    """What the ranks return, in a run that must have nothing wrong with it."""
    result = run(program, world, **options)
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    return result.values


def survivors(program, world=2, **options):
    """What the ranks return, in a run that may have warnings."""
    result = run(program, world, **options)
    assert result.outcome == "ok", str(result)
    return result.values


def verdict(result):
    return result.outcome, result.findings[0].code, result.culprits


def lines(finding, rank):
    """The source text at which a finding places this rank."""
    places = [place for place in finding.locations if place.rank == rank]
    linecache.checkcache()  # many tests have a train.py
    return [linecache.getline(place.file, place.line).strip() for place in places]


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def scenario(text, **options):
    """Runs a scenario that is written as YAML."""
    return dryrank.run(YAML(typ="safe", pure=True).load(textwrap.dedent(text)), **options)


def statuses(result):
    return [rank.status for rank in result.ranks]


def reduce_five_times(rank):
    totals = [torch.full([4], rank + 1.0 + 10 * step) for step in range(5)]
    for total in totals:
        dist.all_reduce(total)
    return [total[0].item() for total in totals]
