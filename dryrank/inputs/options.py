"""Checking the options that the command line and `run` share."""

from __future__ import annotations

import difflib
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from emulator.backends import versions
from emulator.backends.registry import BACKEND_NAMES
from emulator.diagnosis.findings import CODES
from emulator.errors import InputError
from emulator.model.active_nodes import NodeRange
from emulator.model.job import MOST_GPUS, Function, Isolation, Job, Script
from emulator.model.units import to_seconds
from hwmode.settings import Hardware

_MAX_SECONDS = 1e9
_COUNTS = {
    "world": "world size",
    "nodes": "number of nodes",
    "hash_seeds": "number of hash seeds",
    "max_steps": "number of steps",
}


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    """Returns the value if it is allowed, and otherwise raises with a suggestion."""
    if isinstance(value, str) and value in allowed:
        return value
    close = difflib.get_close_matches(str(value), allowed, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(allowed))}"
    raise InputError(f"unknown {name} {value!r}; {hint}")


def as_list(value: Any) -> list[Any]:
    """Takes an argument that may be one item or several."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def some_of(name: str, values: Iterable[str] | str, allowed: Collection[str]) -> frozenset[str]:
    return frozenset(one_of(name, value, allowed) for value in as_list(values))


def silenced_codes(codes: Iterable[str] | str) -> frozenset[str]:
    return some_of("finding code", codes, CODES)


def listed_faults(faults: object) -> list[object]:
    if isinstance(faults, Iterable) and not isinstance(faults, str | Mapping):
        return list(faults)
    return [faults] if faults else []


def isolation_for(program: Script | Function, chosen: str | None) -> Isolation:
    if chosen is None:
        has_no_globals = isinstance(program, Function) and program.is_steps
        return Isolation.THREAD if has_no_globals else Isolation.PROCESS
    return Isolation(one_of("isolation", chosen, [each.value for each in Isolation]))


def backend_named(name: object) -> str:
    return one_of("backend", name.lower() if isinstance(name, str) else name, BACKEND_NAMES)


def check_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InputError(f"the {_COUNTS[name]} must be a whole number from 1, not {value!r}")


def node_range(value: object) -> tuple[int | None, int | None]:
    """Returns the least and the most nodes that the `nodes` argument allows."""
    if value is None:
        return None, None
    if (nodes := NodeRange.read(value)) is None:
        raise InputError(
            f'the number of nodes must be a whole number from 1, or a range such as "1:4", '
            f"not {value!r}"
        )
    return nodes


def default_gpus(ranks: int) -> int:
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else min(ranks, MOST_GPUS)


def check_gpus(count: object) -> None:
    if not isinstance(count, numbers.Integral) or not 0 <= int(count) <= MOST_GPUS:
        raise InputError(f"the number of GPUs must be from 0 to {MOST_GPUS}, not {count!r}")


def parse_memory(name: str, size: object) -> int | None:
    """Reads a number of bytes, or a size such as "16GiB". `name` is the option's, for the error."""
    if size is None:
        return None
    from emulator.scenario.values import memory_size

    try:
        return memory_size(size)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def parse_seconds(name: str, text: str | None) -> float | None:
    """Reads a duration such as "250ms". `name` is the option's, for the error."""
    if text is None:
        return None
    from emulator.scenario.values import duration

    try:
        return to_seconds(duration(text))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def check_seconds(name: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and 0 < seconds < _MAX_SECONDS):
        raise InputError(f"the {name} must be a positive number of seconds, not {seconds!r}")


def check_timeout(timeout: object) -> None:
    if timeout is not None:
        check_seconds("timeout", timeout)


def check_job(job: Job) -> Job:
    check_count("hash_seeds", job.options.hash_seeds)
    if job.world % job.nodes:
        raise InputError(f"{job.world} ranks do not divide among {job.nodes} nodes")
    if job.min_nodes is not None and not 0 < job.min_nodes < job.nodes:
        raise InputError(f"a job of {job.nodes} nodes cannot shrink to {job.min_nodes}")
    if not isinstance(job.seed, numbers.Integral):
        raise InputError(f"the seed must be a whole number, not {job.seed!r}")
    if not isinstance(job.max_restarts, numbers.Integral) or job.max_restarts < 0:
        raise InputError(f"max restarts must be a whole number from 0, not {job.max_restarts!r}")
    if job.max_steps is not None:
        check_count("max_steps", job.max_steps)
    if not isinstance(job.data, bool):
        raise InputError(f"`data` must be True or False, not {job.data!r}")
    if job.skips_large_tensors and versions.release() < (2, 12):
        raise InputError("running a program without data needs torch 2.12 or later")
    check_seconds("wall-clock limit", job.options.wall_limit)
    if job.options.outside_wait != 0:
        check_seconds("outside wait", job.options.outside_wait)
    check_timeout(job.timeout)
    return job


def check_hardware(hardware: Hardware) -> Hardware:
    check_seconds("deadline", hardware.deadline)
    scale = hardware.time_scale
    if scale is not None and not (isinstance(scale, int | float) and 1e-6 <= scale <= 1):
        raise InputError(f"the time scale must be from 0.000001 to 1, not {scale!r}")
    return hardware
