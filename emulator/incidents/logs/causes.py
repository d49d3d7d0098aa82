"""Finding the first cause in a job's logs. A rank is blamed only where the lines leave no other.

The loudest lines are those of ranks that waited. The cause is a rank that did not: one that failed
by itself, that is in another collective, that is behind, or that is silent.
"""

from __future__ import annotations

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding
from emulator.incidents.confidence import LOW
from emulator.incidents.logs import failures, rows, waits
from emulator.incidents.logs.blame import LogCause
from emulator.incidents.logs.ranks import JobLog

_SETTINGS = (
    "To tell next time, keep every rank's stderr and the launcher's. On NCCL, set "
    "TORCH_FR_DUMP_TEMP_FILE to a prefix in a shared folder, TORCH_NCCL_TRACE_BUFFER_SIZE=2000, "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and NCCL_DEBUG=WARN, and import the dumps too. On Gloo, set "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL."
)


def find_cause(job: JobLog) -> LogCause:
    for rule in (
        failures.failed_by_itself,
        waits.named_by_torch,
        waits.in_another_collective,
        waits.absent_ranks,
        waits.at_another_line,
        failures.out_of_memory_before_its_wait,
    ):
        if (cause := rule(job)) is not None:
            return cause
    return _inconclusive(job)


def _inconclusive(job: JobLog) -> LogCause:
    timeouts = job.timeouts
    if job.is_empty:
        message = "the log holds no timeout, error or failed rank that dryrank knows"
    elif not job.shows_a_failure:
        message = "the log shows errors, but none that is known to have ended a rank"
    elif job.unlogged:
        message = (
            f"the log shows a failure, but none of these files is of {wording.ranks(job.unlogged)}"
        )
    elif len(timeouts) == job.world > 1 and len(set(map(rows.describe, timeouts.values()))) == 1:
        message = (
            f"all ranks had joined {rows.operation_of(timeouts[0])}, and the log does not tell "
            "whether a link, a GPU or a call's arguments are at fault"
            if job.is_world_known
            else f"{wording.ranks(timeouts)} wait in {rows.operation_of(timeouts[0])}, and the "
            "log does not tell whether the job has more ranks"
        )
    else:
        message = "the log shows a failure, but not which rank caused it"
    advice = (
        _SETTINGS + " Set RAY_DEDUP_LOGS=0, or Ray leaves out most ranks' lines." * job.is_folded
    )
    shown = rows.rows_of(job) if job.ranks else ()
    return LogCause(
        Finding("inconclusive-log", message, shown, advice, (), 0), LOW, "no rank is blamed"
    )
