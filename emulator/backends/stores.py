"""How TCPStore, FileStore and HashStore differ, and what their errors say."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from emulator.trace.units import MICROSECOND, MILLISECOND, SECOND

LATENCY = 50 * MICROSECOND
CONNECT_LATENCY = MILLISECOND
# A real process takes a while to exit, and clients that are a step behind rely on it.
LINGER = 100 * MILLISECOND


class Flavour(enum.Enum):
    TCP = "TCPStore"
    FILE = "FileStore"
    HASH = "HashStore"


class Refusal(NamedTuple):
    """An exception for the rank to raise, by the name of its class."""

    type: str
    message: str


class NotEmulated(NamedTuple):
    """An answer for which the rank refuses the call, as `unsupported`."""

    what: str


SERVER_GONE = Refusal(
    "DistNetworkError",
    "Failed to recv, got 0 bytes. Connection was likely closed. "
    "Did the remote server shutdown or crash?",
)
BROKEN_PIPE = Refusal("DistNetworkError", "Broken pipe")
QUEUE_EMPTY = Refusal("QueueEmptyError", "queue is empty")
NO_QUEUES = Refusal("NotImplementedError", "queue support is not implemented.")
NOT_A_NUMBER = Refusal("ValueError", "stoll")


def patience(flavour: Flavour, timeout: int) -> int | None:
    """How long a wait really lasts. A timeout of zero means none."""
    if timeout == 0:
        return None
    # FileStore compares whole seconds.
    return (timeout // SECOND + 1) * SECOND if flavour is Flavour.FILE else timeout


def timed_out(flavour: Flavour, verb: str, keys: Sequence[str], timeout: int) -> Refusal:
    ms = timeout // MILLISECOND
    if flavour is Flavour.HASH:
        return Refusal("DistStoreError", "Wait timeout")
    if flavour is Flavour.FILE:
        if verb == "get":
            return Refusal("RuntimeError", f"Timeout waiting for key: {keys[0]} after {ms} ms")
        return Refusal("RuntimeError", "Wait timeout")
    if verb == "barrier":
        return Refusal("DistStoreError", f"barrier timeout after {ms}ms, key: {keys[0]}")
    listed = ", ".join(f"/{key}" for key in keys)
    return Refusal("DistStoreError", f"wait timeout after {ms}ms, keys: {listed}")


def server_patience(timeout: int) -> int:
    return (timeout // SECOND + 1) * SECOND


def clients_missing(timeout: int, joined: int, expected: int) -> Refusal:
    return Refusal(
        "DistStoreError",
        f"Timed out after {server_patience(timeout) // SECOND} seconds waiting for clients. "
        f"{joined}/{expected} clients joined.",
    )


def client_patience(timeout: int) -> int:
    """A client tries to connect a second time before it gives up."""
    return 2 * timeout


def no_server(host: str, port: int, timeout: int) -> Refusal:
    return Refusal(
        "DistNetworkError",
        f"The client socket has timed out after {timeout // MILLISECOND}ms "
        f"while trying to connect to ({host}, {port}).",
    )


def port_taken(port: int) -> Refusal:
    return Refusal(
        "DistNetworkError",
        "The server socket has failed to listen on any local network address. "
        f"port: {port}, useIpv6: false, code: -98, name: EADDRINUSE, "
        "message: address already in use",
    )
