"""Real Gloo ranks that stay up between calls, to compare the emulator against."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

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
        self._pipes = []
        self._processes = []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = rank, world, f"file://{self._folder.name}/store", timeout, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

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
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()


def _serve(rank: int, world: int, store: str, timeout: float, pipe: Connection) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, OMP_NUM_THREADS="1")
    import torch.distributed as dist

    dist.init_process_group("gloo", store, timedelta(seconds=timeout), world, rank)
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = cloudpickle.loads(task)
            answer = cloudpickle.dumps((function(rank, *args), None))
        except Exception:
            answer = cloudpickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(answer)
