"""What a real process tells the run above it. Each message opens a connection of its own."""

from __future__ import annotations

import os
import socket
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

from emulator.hosts.process.channel import Channel
from emulator.model.job import Job
from emulator.model.source import ErrorInfo


class Placement(NamedTuple):
    """A process's place in a job, from its environment or from its `init_process_group`."""

    rank: int
    world: int
    address: str  # the same for all ranks of a job: its port, or its URL
    ranks_on_node: int | None


class Arrival(NamedTuple):
    """The process is a rank. The answer is an `Admission`, once the job's ranks have all come."""

    placement: Placement
    argv: tuple[str, ...]
    is_supervised: bool  # a Python process, and not only a shell, is above it
    environment: int  # a checksum of what the shell gave the topmost of those, or this process


class EarlyExit(NamedTuple):
    """A process that was given a rank is about to exit, and has joined no group."""

    arrival: Arrival
    error: ErrorInfo | None
    is_held: bool  # it is certainly the rank, and waits until the connection is closed


class TorchImported(NamedTuple):
    """The process may yet become a rank."""


class Admission(NamedTuple):
    job: Job
    rank: int
    number: int  # of the process, which names its files; a rank's is the rank


def socket_path(folder: str) -> str:
    return os.path.join(folder, "processes")


def job_path(folder: str) -> str:
    return os.path.join(folder, "job")


def send(folder: str, message: object, fds: Sequence[int] = ()) -> Channel:
    """Returns the connection, for the answer. Raises OSError once the run is over."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(True)  # whatever default timeout the program has set
        connection.connect(socket_path(folder))
        socket.send_fds(connection, [b"."], fds)
        channel = Channel(connection.detach())
    channel.send((os.getpid(), message))
    return channel


def number_in(name: str) -> int | None:
    """Returns the value of an environment variable, if it is a whole number."""
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else None


def placement_in_call(url: str, rank: Any, world: Any) -> Placement | None:
    """As in torch, the arguments come first, then the URL's query, and then the environment."""
    try:
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
        named = (rank, "rank"), (world, "world_size")
        given = [query.get(name) if value == -1 else value for value, name in named]
        rank, world = (None if value is None else int(value) for value in given)
    except (TypeError, ValueError):
        return None
    return placement_of(rank, world, url.partition("?")[0])


def placement_of(rank: int | None, world: int | None, url: str = "") -> Placement | None:
    """Takes what is not given from torch's environment variables. Returns None if that fails."""
    rank = number_in("RANK") if rank is None else rank
    world = number_in("WORLD_SIZE") if world is None else world
    if rank is None or world is None or not 0 <= rank < world:
        return None
    return Placement(rank, world, os.environ.get("MASTER_PORT", url), number_in("LOCAL_WORLD_SIZE"))
