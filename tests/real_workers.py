"""Real Gloo ranks that stay up between calls, to compare the emulator against."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from hwmode.launch.process_tree import kill_descendants
from hwmode.settings import LOOPBACK_INTERFACE

_TIME_TO_START = 90


class WorkerError(RuntimeError):
    """A worker raised, died or did not answer. The workers are then of no further use."""


class Workers:
    """`world` processes that share a default group."""

    def __init__(self, world: int, timeout: float = 60) -> None:
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory(prefix="dryrank-")
        context = multiprocessing.get_context("spawn")
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(world)), strict=True)
        arguments = f"file://{self._folder.name}/store", timeout, theirs
        self._first = context.Process(target=_serve, args=arguments, daemon=True)
        self._first.start()
        for pipe in theirs:
            pipe.close()

    def call(self, function: Callable[..., object], *args: object) -> list[Any]:
        """What `function(rank, *args)` returns on each rank."""
        task = cloudpickle.dumps((function, args))
        for pipe in self._pipes:
            pipe.send_bytes(task)
        return [self._answer(rank) for rank in range(len(self._pipes))]

    def _answer(self, rank: int) -> Any:
        pipe = self._pipes[rank]
        try:
            if not pipe.poll(self._timeout + _TIME_TO_START):
                raise WorkerError(f"rank {rank} did not answer")
            value, failure = cloudpickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise WorkerError(f"rank {rank} died") from None
        if failure is not None:
            raise WorkerError(f"rank {rank} raised:\n{failure}")
        return value

    def close(self) -> None:
        kill_descendants(self._first.pid, including_root=True)
        self._first.join()
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()


def _serve(store: str, timeout: float, pipes: Sequence[Connection]) -> None:
    """Rank 0 forks the others once it has read its first task, so that imports are paid once."""
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, OMP_NUM_THREADS="1")
    import torch.distributed as dist

    first_task = pipes[0].recv_bytes()
    cloudpickle.loads(first_task)
    rank = next((rank for rank in range(1, len(pipes)) if os.fork() == 0), 0)
    pipe, unread = pipes[rank], [first_task] * (rank == 0)
    for other in {*pipes} - {pipe}:
        other.close()
    dist.init_process_group("gloo", store, timedelta(seconds=timeout), len(pipes), rank)
    while True:
        try:
            task = unread.pop() if unread else pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = cloudpickle.loads(task)
            answer = cloudpickle.dumps((function(rank, *args), None))
        except Exception:
            answer = cloudpickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(answer)
