"""How TCPStore, FileStore and HashStore differ, and what their errors say."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from emulator.model.units import MICROSECOND, MILLISECOND, SECOND

LATENCY = 50 * MICROSECOND
CONNECT_LATENCY = MILLISECOND
# A real process takes a while to exit, and clients that are a step behind rely on it.
LINGER = 100 * MILLISECOND
LARGEST_VALUE = 8 << 20  # in bytes. libuv's server drops a client that sends more


class StoreKind(enum.Enum):
    TCP = "TCPStore"
    FILE = "FileStore"
    HASH = "HashStore"


class ErrorReply(NamedTuple):
    """An exception for the rank to raise, by the name of its class."""

    type: str
    message: str


class NotEmulated(NamedTuple):
    """Tells the rank to refuse the call as `unsupported`."""

    what: str


SERVER_GONE = ErrorReply(
    "DistNetworkError",
    "Failed to recv, got 0 bytes. Connection was likely closed. "
    "Did the remote server shutdown or crash?",
)
BROKEN_PIPE = ErrorReply("DistNetworkError", "Broken pipe")
QUEUE_EMPTY = ErrorReply("QueueEmptyError", "queue is empty")
NO_QUEUES = ErrorReply("NotImplementedError", "queue support is not implemented.")
NO_LEGACY_QUEUES = ErrorReply(
    "NotImplementedError", "queues not implemented on legacy TCPStore backend"
)
RESET = ErrorReply("DistNetworkError", "Connection reset by peer")
NOT_A_NUMBER = ErrorReply("ValueError", "stoll")
OUT_OF_RANGE = ErrorReply("IndexError", "stoll")


def real_timeout(kind: StoreKind, timeout: int) -> int | None:
    """Returns how long a wait really lasts. A timeout of zero means none."""
    if timeout == 0:
        return None
    # FileStore compares whole seconds.
    return (timeout // SECOND + 1) * SECOND if kind is StoreKind.FILE else timeout


def timed_out(kind: StoreKind, verb: str, keys: Sequence[str], timeout: int) -> ErrorReply:
    ms = timeout // MILLISECOND
    if kind is StoreKind.HASH:
        return ErrorReply("DistStoreError", "Wait timeout")
    if kind is StoreKind.FILE:
        if verb == "get":
            return ErrorReply("RuntimeError", f"Timeout waiting for key: {keys[0]} after {ms} ms")
        return ErrorReply("RuntimeError", "Wait timeout")
    if verb == "barrier":
        return ErrorReply("DistStoreError", f"barrier timeout after {ms}ms, key: {keys[0]}")
    listed = ", ".join(f"/{key}" for key in keys)
    return ErrorReply("DistStoreError", f"wait timeout after {ms}ms, keys: {listed}")


def server_timeout(timeout: int) -> int:
    """A server that waits for its clients compares whole seconds."""
    return (timeout // SECOND + 1) * SECOND


def clients_missing(timeout: int, joined: int, expected: int) -> ErrorReply:
    return ErrorReply(
        "DistStoreError",
        f"Timed out after {server_timeout(timeout) // SECOND} seconds waiting for clients. "
        f"{joined}/{expected} clients joined.",
    )


def no_server(host: str, port: int, timeout: int) -> ErrorReply:
    return ErrorReply(
        "DistNetworkError",
        f"The client socket has timed out after {timeout // MILLISECOND}ms "
        f"while trying to connect to ({host}, {port}).",
    )


def port_taken(port: int, uses_libuv: bool) -> ErrorReply:
    if uses_libuv:
        why = (
            f"port: {port}, useIpv6: false, code: -98, name: EADDRINUSE, "
            "message: address already in use"
        )
    else:
        why = " ".join(
            f"The server socket has failed to bind to {host}:{port} "
            "(errno: 98 - Address already in use)."
            for host in ("[::]", "0.0.0.0")
        )
    return ErrorReply(
        "DistNetworkError",
        f"The server socket has failed to listen on any local network address. {why}",
    )
