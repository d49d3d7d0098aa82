"""Reading what nccl-tests prints, with whatever a launcher and NCCL_DEBUG have put in between."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dryrank.fitting.machine import MeasuredTime
from emulator.backends.nccl.traits import TRAITS as NCCL
from emulator.errors import InputError
from emulator.network.patterns import Load, Pattern

# Keyed by the name of the nccl-tests program, without underscores. A longer name comes first.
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
_MIN_BANDWIDTH = 1  # GB/s; a smaller figure has too few digits to check against
_TOLERANCE = 0.03
_SHORTEST, _LONGEST = 0.001, 1e10  # microseconds

_NUMBER = r"\d{1,15}(?:\.\d*)?(?:e[-+]\d\d)?"
_TIMINGS = rf"\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})\s+(?:{_NUMBER}|N/A)"
_ROW_START = r"(?<![\w.,])(\d{1,15})\s+\d{1,15}\s+(?:u?int|b?float|half|double|f8)\w*"
_PER_ITERATION = rf"(?:\s+(?:{_NUMBER}|N/A|-?nan|inf)){{4}}"  # the statistics that `-I 1` adds
_LONG_ROW, _ROW = (
    re.compile(rf"{_ROW_START}(?:\s+[a-z]+)?(?:\s+-?\d+)?{half}{half}(?!\S)", re.IGNORECASE)
    for half in (_TIMINGS + _PER_ITERATION, _TIMINGS)
)
_DEVICE = re.compile(r"\bRank\s+(\d{1,7})\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[\S*\]\s*(.*)")
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf")


@dataclass
class _Table:
    """The table from one run of one nccl-tests program."""

    program: str | None
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    gpu: str | None = None
    rows: list[tuple[int, list[float]]] = field(default_factory=list)  # with line numbers
    has_long_rows: bool = False  # half of such a row, if a log line cuts it, looks like a short one


def collective_named(name: str) -> str | None:
    """Returns the collective whose name is part of this one."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((kind for key, kind in COLLECTIVES.items() if key in letters), None)


def _read_tables(file: str, text: str) -> list[_Table]:
    tables = [_Table(None)]
    for number, line in enumerate(text.splitlines(), start=1):
        program = _PROGRAM.search(line) if "concluded" not in line else None
        device = _DEVICE.search(line) if "device" in line else None
        if (program or device) and tables[-1].rows:
            tables.append(_Table(tables[-1].program))
        table = tables[-1]
        if program:
            table.program = program[1]
        elif device:
            if table.hosts.setdefault(int(device[1]), device[2]) != device[2]:
                cause = f"rank {device[1]} is on two hosts; was nccl-tests built with MPI=1?"
                raise InputError(f"{file}:{number}: {cause}")
            table.gpu = device[3].strip()
        elif row := _LONG_ROW.search(line) or (not table.has_long_rows and _ROW.search(line)):
            table.has_long_rows = row.re is _LONG_ROW
            table.rows.append((number, list(map(float, row.groups()))))
        elif re.search(rf"{_ROW_START}.*\d,\d", line):
            raise InputError(f"{file}:{number}: a number has a comma; run with LC_ALL=C")
    return [table for table in tables if table.rows]


def read_log(
    file: str, text: str, collective: str | None, shape: tuple[int, int] | None
) -> list[MeasuredTime]:
    """`shape` is the number of nodes and of GPUs on each, for a log that lists no devices."""
    tables = _read_tables(file, text)
    found = [time for table in tables for time in _measure(file, table, collective, shape)]
    if not found:
        raise InputError(
            f"{file}: this holds no table of nccl-tests, and is no result of `dryrank run "
            "--hardware --json`"
        )
    return found


def _shape(where: str, table: _Table, given: tuple[int, int] | None) -> tuple[int, int]:
    counts = Counter(table.hosts.values())
    if table.hosts and len(table.hosts) == max(table.hosts) + 1:
        if len(set(counts.values())) > 1:
            raise InputError(f"{where}: its hosts have different numbers of ranks")
        return len(counts), len(table.hosts) // len(counts)
    if given is None:
        example = "--cluster '{nodes: 2, gpus_per_node: 8}'"
        raise InputError(f"{where}: not all the ranks are listed above this; say {example}")
    return given


def _bus_factor(kind: str, ranks: int) -> float:
    if kind in ("broadcast", "reduce", "send"):
        return 1
    return (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)


def _kind(file: str, table: _Table, given: str | None, ranks: int) -> str:
    if kind := given or collective_named(table.program or Path(file).name):
        return kind
    _, (_, _, algbw, busbw, *_) = max(table.rows, key=lambda row: row[1][2])
    if table.program is None and ranks > 2 and busbw > 1.2 * algbw:  # no other has a factor over 1
        return "all_reduce"
    cause = "say which operation this measures, as in --collective all_gather"
    raise InputError(f"{file}:{table.rows[0][0]}: {cause}")


def _measure(
    file: str, table: _Table, collective: str | None, shape: tuple[int, int] | None
) -> Iterator[MeasuredTime]:
    nodes, per_node = _shape(f"{file}:{table.rows[0][0]}", table, shape)
    world = nodes * per_node
    kind, ranks = _kind(file, table, collective, world), tuple(range(world))
    for line, (size, *columns) in table.rows:
        time, algbw, busbw = columns[:3] if kind in _ONLY_OUT_OF_PLACE else columns[3:]
        if not (size and time):
            continue  # too small to give each rank an element
        if not _SHORTEST <= time <= _LONGEST:
            raise InputError(f"{file}:{line}: no operation takes {time:g} us")
        if algbw >= _MIN_BANDWIDTH and abs(size / time / 1000 / algbw - 1) > _TOLERANCE:
            raise InputError(f"{file}:{line}: {time:g} us for this size is not {algbw:g} GB/s")
        if algbw >= _MIN_BANDWIDTH and abs(busbw / algbw - _bus_factor(kind, world)) > _TOLERANCE:
            raise InputError(f"{file}:{line}: its busbw is not that of {kind} on {world} ranks")
        members = ranks
        if kind == "send":  # in a ring of messages, the one between nodes is the slowest
            members = ranks[per_node - 1 : per_node + 1] if nodes > 1 else ranks[:2]
        load = Load(Pattern(kind), int(size))
        yield MeasuredTime(NCCL.cost_model, nodes, world, members, load, time * 1000, table.gpu)
