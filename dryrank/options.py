"""Checking the options that the command line and `run` share."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Collection, Iterable

from emulator.diagnosis.findings import CODES
from emulator.errors import InputError, MachineError
from emulator.job import Function, Isolation, Job, Script

BACKENDS = ("gloo", "nccl", "ucc")
_LONGEST = 1e9


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    close = difflib.get_close_matches(str(value), allowed, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(allowed))}"
    raise InputError(f"unknown {name} {value!r}; {hint}")


def silenced_codes(codes: Iterable[str] | str) -> frozenset[str]:
    listed = codes if isinstance(codes, Iterable) and not isinstance(codes, str) else [codes]
    return frozenset(one_of("finding code", code, CODES) for code in listed)


def isolation_for(program: Script | Function, chosen: str | None) -> Isolation:
    if chosen is None:
        return Isolation.PROCESS if isinstance(program, Script) else Isolation.THREAD
    return Isolation(one_of("isolation", chosen, [each.value for each in Isolation]))


def check(job: Job) -> Job:
    for name, value in (("world size", job.world), ("number of hash seeds", job.hash_seeds)):
        if not isinstance(value, numbers.Integral) or value < 1:
            raise InputError(f"the {name} must be a whole number from 1, not {value!r}")
    if not isinstance(job.seed, numbers.Integral):
        raise InputError(f"the seed must be a whole number, not {job.seed!r}")
    timeout = 1 if job.timeout is None else job.timeout
    for name, seconds in (("wall-clock limit", job.wall_limit), ("timeout", timeout)):
        if not (isinstance(seconds, int | float) and 0 < seconds < _LONGEST):
            raise InputError(f"the {name} must be a positive number of seconds, not {seconds!r}")
    if job.backend is not None and one_of("backend", job.backend, BACKENDS) != "gloo":
        raise MachineError(f"this version of dryrank emulates gloo, not {job.backend}")
    return job
