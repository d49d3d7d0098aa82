"""Wrapping init_process_group and new_group, to impose a scenario's timeout and to fire faults."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from emulator.client.blocking import as_generator
from emulator.model.faults.fault import INIT, NEW_GROUP, STORE_USE
from emulator.model.faults.triggers import TriggerPoint
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import StandIn
from emulator.runtime.rank_base import any_driving_rank


def _set_up(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rank, name = any_driving_rank(), real.__name__
    if rank is None or not (rank.job.counts_calls or rank.job.imposes_timeout):
        return real(*args, **kwargs)
    try:
        bound = inspect.signature(real).bind(*args, **kwargs)
    except TypeError:
        return real(*args, **kwargs)  # so that the error is in Python's own words
    job, given = rank.job, bound.arguments
    if job.imposes_timeout and job.timeout and (name == INIT or given.get("timeout") is None):
        given["timeout"] = timedelta(seconds=job.timeout)
    if (faults := rank.faults) is None:
        return real(*bound.args, **bound.kwargs)
    everyone = range(dist.get_world_size()) if name == NEW_GROUP else ()
    members = tuple(sorted(everyone if given.get("ranks") is None else given["ranks"]))
    point = TriggerPoint((name, STORE_USE), members, given.get("group_desc"))
    call = as_generator(real)(*bound.args, **bound.kwargs)
    return rank.run(faults.around_set_up(point, capture_site()._replace(api=name), call))


ALIASES = [(real, StandIn(real, _set_up)) for real in (dist.init_process_group, dist.new_group)]
