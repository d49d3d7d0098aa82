"""Workers on a Ray cluster, whose nodes must see the same files as this one."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import logging
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from dryrank.exploration.workers.local import Work, shipped
from emulator.errors import InputError, MachineError
from emulator.hosts.process.servers import pool


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise MachineError("Ray is not installed; pip install 'dryrank[ray]' adds it") from None


def _actor_class() -> type:
    """A local class travels by value, so it can set up the path before it imports dryrank."""

    class Actor:
        def start(
            self, work: bytes, folder: str, path: list[str], variables: dict[str, str]
        ) -> None:
            os.chdir(folder)
            sys.path[:0] = path
            for name, value in variables.items():
                os.environ.setdefault(name, value)
            self._stack = contextlib.ExitStack()
            self._stack.enter_context(
                importlib.import_module("emulator.hosts.process.servers.pool").keep_warm()
            )
            atexit.register(self._stack.close)
            self._work = pickle.loads(work)

        def do(self, task: bytes) -> bytes:
            return pickle.dumps(self._work(pickle.loads(task)))

    return Actor


class RayWorkers:
    def __init__(self, work: Work, address: str, count: int | None, most: float) -> None:
        self._ray = ray = import_ray()
        self._actors: list[Any] = []
        self._pending: deque[Any] = deque()
        self._running: dict[Any, int] = {}  # by the reference to its answer
        data, self._is_ours = shipped(work), not ray.is_initialized()
        if self._is_ours:
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError, OSError) as error:
                raise MachineError(f"cannot reach Ray at {address}: {error}") from None
        try:
            self._start(data, count, most)
        except BaseException:
            self.close()
            raise
        self.width = 4 * len(self._actors)

    def _start(self, data: bytes, count: int | None, most: float) -> None:
        ray = self._ray
        if (free := int(ray.available_resources().get("CPU", 0))) < 1:
            raise MachineError("the Ray cluster has no free CPU")
        actor = ray.remote(num_cpus=1)(_actor_class())
        self._actors += [actor.remote() for _ in range(int(min(count or free, free, most)))]
        place = ray.put(data), os.getcwd(), pool.import_path(), dict(os.environ)
        with self._asking():
            ray.get([each.start.remote(*place) for each in self._actors])

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            if isinstance(cause, InputError | MachineError):
                raise cause from None
            raise MachineError(f"a worker on Ray failed: {type(cause).__name__}: {cause}") from None

    def submit(self, task: object) -> None:
        """To the actor with the least to do."""
        done, _ = (
            self._ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
            if self._running
            else ((), ())
        )
        for answer in done:
            del self._running[answer]
        loads = list(self._running.values())
        least = min(range(len(self._actors)), key=loads.count)
        self._pending.append(answer := self._actors[least].do.remote(pickle.dumps(task)))
        self._running[answer] = least

    def take(self) -> Any:
        with self._asking():
            return pickle.loads(self._ray.get(self._pending.popleft()))

    def settle(self) -> None:
        if self._pending:
            self._ray.wait(list(self._pending), num_returns=len(self._pending))

    def drop(self) -> None:
        self.settle()
        self._pending.clear()

    def close(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.pop())
        if self._is_ours:
            self._ray.shutdown()
