"""A scenario that repeats the cause in a log. A log has only the last operation, so that is all."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator

from emulator.diagnosis.findings import Finding
from emulator.incidents.logs import rows
from emulator.incidents.logs.ranks import JobLog
from emulator.incidents.logs.records import Cause
from emulator.incidents.scenarios import sizing
from emulator.incidents.scenarios.layout import spans
from emulator.model.operations import OpKind
from emulator.model.units import SECOND

_STEPS = OpKind.ALL_REDUCE, OpKind.ALL_GATHER, OpKind.REDUCE_SCATTER, OpKind.ALL_TO_ALL


def write_scenario(job: JobLog, cause: Finding) -> str:
    return "\n".join(_lines(job, cause)) + "\n"


def _lines(job: JobLog, cause: Finding) -> Iterator[str]:
    first, world = next(iter(job.timeouts.values()), None), job.world
    timeout = math.ceil(first.milliseconds / 1000) * SECOND if first else sizing.USUAL_TIMEOUT
    timeout = min(max(timeout, sizing.REAL_TIMEOUT), sizing.LONGEST_TIMEOUT)
    yield "# Made by `dryrank import` from a log, on the default group and with small tensors."
    yield f"name: {json.dumps(cause.message[:200])}"
    yield f"world: {world}"
    yield f"backend: {'nccl' if first or cause.code == 'out-of-memory' else 'gloo'}"
    yield from sizing.cluster_lines(world)
    yield f"timeout: {timeout // SECOND}s"
    yield f"time_scale: {sizing.REAL_TIMEOUT / timeout:.5f}"
    if world > sizing.MOST_RANKS_WITH_DATA:
        yield "data: false"
    yield from ("steps:", "  - barrier  # connects")
    yield from _ending(job, cause)
    yield from (
        "expect:",
        f"  outcome: {cause.verdict.value}",
        f"  culprits: {_listed(cause.culprits)}",
    )


def _listed(ranks: Collection[int]) -> str:
    return text if (text := spans(ranks)).startswith("[") else f"[{text}]"


def _step_of(job: JobLog, ranks: Collection[int]) -> str:
    timeouts = (job.ranks[rank].timeout for rank in ranks if rank in job.ranks)
    kinds = {rows.kind_of(timeout) for timeout in timeouts if timeout}
    return next((kind for kind in _STEPS if kind in kinds), OpKind.ALL_REDUCE).value


def _ending(job: JobLog, cause: Finding) -> Iterator[str]:
    others = sorted(set(range(job.world)) - set(cause.culprits))
    blamed, usual, own = (
        _listed(cause.culprits),
        _step_of(job, others),
        _step_of(job, cause.culprits),
    )
    if cause.code == "left-early":
        yield f"  - {own}: {{ranks: {blamed}}}"
    elif cause.code in ("kind-mismatch", "size-mismatch"):
        if cause.code == "kind-mismatch" and own == usual:
            own = next(kind.value for kind in _STEPS if kind.value != usual)
        shape = ", shape: [2]" if cause.code == "size-mismatch" else ""
        yield f"  - {usual}: {{ranks: {_listed(others)}}}"
        yield f"  - {own}: {{ranks: {blamed}{shape}}}"
    else:
        yield from (f"  - {usual}", "faults:")
        kind, *options = _fault(job, cause)
        yield f"  - {kind}: {{{', '.join([f'ranks: {blamed}', f'before: {usual}', *options])}}}"


def _fault(job: JobLog, cause: Finding) -> list[str]:
    """Returns its kind, and then its options."""
    if cause.code in ("died", "stalled"):
        return ["crash" if cause.code == "died" else "stall"]
    kind = "OutOfMemoryError" if cause.code == "out-of-memory" else "RuntimeError"
    text = rows.error_text(job.ranks[cause.culprits[0]].errors[Cause.OWN])
    return ["raise", f"error: {kind}", f"message: {json.dumps(text)}"]
