"""torch's second NCCL backend, `ProcessGroupNCCL2`: its watchdog's settings and its error texts."""

from __future__ import annotations

from collections.abc import Mapping

from emulator.backends.nccl import rules as nccl
from emulator.model.units import MILLISECOND, SECOND

WATCHDOG_INTERVAL = SECOND

WORK_TIMED_OUT = "Watchdog caught collective operation timeout: NCCL operation timed out"
WORK_FAILED = "NCCL operation failed"
# What later calls on the group raise.
GROUP_TIMED_OUT = "NCCL operation timed out"
GROUP_ABORTED = "NCCL communicator was aborted after a previous error"


def read_watchdog_settings(prefix: str, variables: Mapping[str, str]) -> nccl.WatchdogSettings:
    """This backend has no monitor thread, and sends no signal to the other ranks."""
    return nccl.WatchdogSettings(
        prefix,
        nccl.AsyncErrorHandling.read(variables),
        bool(nccl.setting(variables, "BLOCKING_WAIT", 0)),
        nccl.dump_wait(variables),
        heartbeat=0,
        interval=WATCHDOG_INTERVAL,
        is_nccl2=True,
    )


def log_prefix(name: str, position: int) -> str:
    return f"[TC][rank={position}][name={name}] "


def timed_out(prefix: str, elapsed: int) -> str:
    return f"{prefix}Operation timed out after {elapsed // MILLISECOND} ms"


def aborting(prefix: str, position: int, pause: int) -> str:
    return (
        f"{prefix}Aborting process on rank {position} due to timeout - timeout watchdog detected "
        f"operation timeout\n{prefix}Waiting {pause // MILLISECOND}ms for health check and flight "
        "recorder dump before aborting"
    )


def wrong_device(bound: int, found: int) -> str:
    return f"Expected tensor on cuda:{bound} but found tensor on cuda:{found}"
