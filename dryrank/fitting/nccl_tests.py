"""Reading what nccl-tests prints, with whatever a launcher and NCCL_DEBUG have put in between."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dryrank.fitting.measurements import Measurement
from emulator.errors import InputError
from emulator.network.patterns import Load, Pattern

# By the name of its program, without underscores.
COLLECTIVES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "sendrecv": "send",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
_ONLY_OUT_OF_PLACE = {"all_to_all", "send"}
_LEAST_BANDWIDTH = 1  # GB/s. Below this, its two decimals cannot check anything
_TOLERANCE = 0.03
_SHORTEST, _LONGEST = 0.001, 1e10  # microseconds

_NUMBER = r"\d{1,15}(?:\.\d*)?(?:e[-+]\d\d)?"
_HALF = rf"\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})\s+(?:{_NUMBER}|N/A)"
_START = r"(?<![\w.,])(\d{1,15})\s+\d{1,15}\s+(?:u?int|b?float|half|double|f8)\w*"
_ROW = re.compile(rf"{_START}(?:\s+[a-z]+)?(?:\s+-?\d+)?{_HALF}{_HALF}(?!\S)", re.IGNORECASE)
_DEVICE = re.compile(r"\bRank\s+(\d{1,7})\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[\S*\]\s*(.*)")
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf")


@dataclass
class _Sweep:
    """One run of one program."""

    program: str | None
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    gpu: str | None = None
    rows: list[tuple[int, list[float]]] = field(default_factory=list)  # each after its line


def collective_named(name: str) -> str | None:
    """The longest name that it holds."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((kind for key, kind in COLLECTIVES.items() if key in letters), None)


def _sweeps(file: str, text: str) -> list[_Sweep]:
    sweeps = [_Sweep(None)]
    for number, line in enumerate(text.splitlines(), start=1):
        program = _PROGRAM.search(line) if "concluded" not in line else None
        device = _DEVICE.search(line) if "device" in line else None
        if (program or device) and sweeps[-1].rows:
            sweeps.append(_Sweep(sweeps[-1].program))
        sweep = sweeps[-1]
        if program:
            sweep.program = program[1]
        elif device:
            if sweep.hosts.setdefault(int(device[1]), device[2]) != device[2]:
                cause = f"rank {device[1]} is on two hosts; was nccl-tests built with MPI=1?"
                raise InputError(f"{file}:{number}: {cause}")
            sweep.gpu = device[3].strip()
        elif row := _ROW.search(line):
            sweep.rows.append((number, [float(it) for it in row.groups()]))
        elif re.search(rf"{_START}.*\d,\d", line):
            raise InputError(f"{file}:{number}: a number has a comma; run with LC_ALL=C")
    return [sweep for sweep in sweeps if sweep.rows]


def read_log(
    file: str, text: str, collective: str | None, shape: tuple[int, int] | None
) -> list[Measurement]:
    """`shape` is the nodes and the GPUs of each, for a log that does not list them."""
    found = [it for sweep in _sweeps(file, text) for it in _measure(file, sweep, collective, shape)]
    if not found:
        raise InputError(
            f"{file}: this holds no table of nccl-tests, and is no result of `dryrank run "
            "--hardware --json`"
        )
    return found


def _shape(where: str, sweep: _Sweep, given: tuple[int, int] | None) -> tuple[int, int]:
    counts = Counter(sweep.hosts.values())
    if sweep.hosts and len(sweep.hosts) == max(sweep.hosts) + 1:
        if len(set(counts.values())) > 1:
            raise InputError(f"{where}: its hosts have different numbers of ranks")
        return len(counts), len(sweep.hosts) // len(counts)
    if given is None:
        example = "--cluster '{nodes: 2, gpus_per_node: 8}'"
        raise InputError(f"{where}: not all the ranks are listed above this; say {example}")
    return given


def _bus_factor(kind: str, ranks: int) -> float:
    if kind in ("broadcast", "reduce", "send"):
        return 1
    return (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)


def _kind(file: str, sweep: _Sweep, given: str | None, ranks: int) -> str:
    if kind := given or collective_named(sweep.program or Path(file).name):
        return kind
    line, (_, _, algbw, busbw, *_) = max(sweep.rows, key=lambda row: row[1][2])
    if sweep.program is None and ranks > 2 and busbw > 1.2 * algbw:  # no other gets past 1
        return "all_reduce"
    cause = "say which operation this measures, as in --collective all_gather"
    raise InputError(f"{file}:{sweep.rows[0][0] or line}: {cause}")


def _measure(
    file: str, sweep: _Sweep, collective: str | None, shape: tuple[int, int] | None
) -> Iterator[Measurement]:
    nodes, each = _shape(f"{file}:{sweep.rows[0][0]}", sweep, shape)
    world = nodes * each
    kind, ranks = _kind(file, sweep, collective, world), tuple(range(world))
    for line, (size, *columns) in sweep.rows:
        time, algbw, busbw = columns[:3] if kind in _ONLY_OUT_OF_PLACE else columns[3:]
        if not (size and time):
            continue  # too small to give each rank an element
        if not _SHORTEST <= time <= _LONGEST:
            raise InputError(f"{file}:{line}: no operation takes {time:g} us")
        if algbw >= _LEAST_BANDWIDTH and abs(size / time / 1000 / algbw - 1) > _TOLERANCE:
            raise InputError(f"{file}:{line}: {time:g} us for this size is not {algbw:g} GB/s")
        if algbw >= _LEAST_BANDWIDTH and abs(busbw / algbw - _bus_factor(kind, world)) > _TOLERANCE:
            raise InputError(f"{file}:{line}: its busbw is not that of {kind} on {world} ranks")
        # In a ring of messages, those between nodes are the slowest.
        party = ranks if kind != "send" else ranks[each - 1 : each + 1] if nodes > 1 else ranks[:2]
        yield Measurement(
            "nccl", nodes, world, party, Load(Pattern(kind), int(size)), time * 1000, sweep.gpu
        )
