"""What UCC's errors and logs say."""

from __future__ import annotations

from emulator.model.units import SECOND

TIMED_OUT = "Timeout expired"


def timeout_log(timeout: int, operation: str) -> str:
    return f"timeout {timeout / SECOND:g} sec. has expired on {operation}"


def not_supported(position: int) -> str:
    return (
        f"[torch/csrc/distributed/c10d/ProcessGroupUCC.cpp] [Rank {position}][ProcessGroupUCC-0]"
        "[READY]failed to init collective, error code -1: Operation is not supported, "
        "system error code 0"
    )
