"""The texts of UCC's errors. torch adds a place in its source, the group and errno to each."""

from __future__ import annotations

TIMED_OUT = "Timeout expired"
TRUNCATED = "Message truncated"  # only in the log
UNHANDLED = "Unhandled error"
NOT_SUPPORTED = "Operation is not supported"


def failed_to(action: str, status: int, meaning: str) -> str:
    return f"failed to {action}, error code {status}: {meaning}"
