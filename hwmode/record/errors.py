"""Classifying a real backend's error messages."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple


class ErrorCause(enum.Enum):
    OWN_CLOSURE = r"Application timeout caused pair closure"
    LOST_PEER = (
        r"Connection (closed|reset|refused|was likely closed)|Broken pipe|Failed to (recv|send)"
        r"|Socket (unexpectedly )?closed|remote process exited|ncclRemoteError"
    )
    MISMATCH = r"Detected mismatch between collectives|Unhandled error"  # UCC's, for too much data
    TIMEOUT = r"(?i)timed out|timeout|failed to pass monitoredBarrier"


def cause_of(message: str | None) -> ErrorCause | None:
    """Returns None if the backend only refused the call's arguments."""
    return next((cause for cause in ErrorCause if re.search(cause.value, message or "")), None)


def has_reached_the_peers(message: str) -> bool:
    """Whether a call that raised this error had started an operation."""
    return bool(
        cause_of(message)
        or re.search(r"NCCL error|communicator was aborted|failed to post collective", message)
    )


class BackendAbort(NamedTuple):
    """What a backend prints as it aborts the process, where the program gets no exception."""

    message: str
    timeout_ms: int | None = None


def find_abort(stderr: str) -> BackendAbort | None:
    overrun = r"terminate called after throwing an instance of 'gloo::EnforceNotMet'\n.*"
    watchdog = r"Watchdog caught collective operation timeout: .*Timeout\(ms\)=(\d+).*"
    nccl2_timeout = r"\[TC\].* Operation timed out after (\d+) ms"
    if found := re.search(watchdog, stderr) or re.search(nccl2_timeout, stderr):
        return BackendAbort(found[0], int(found[1]))
    found = re.search(f"{overrun}|raised the following async exception: .*", stderr)
    return BackendAbort(found[0]) if found else None


def store_timeout_ms(message: str) -> int | None:
    found = re.search(r"wait timeout after (\d+)ms", message)
    return int(found[1]) if found else None
