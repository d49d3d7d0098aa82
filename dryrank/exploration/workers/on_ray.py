"""An executor on a Ray cluster, whose nodes must see the same files as this one."""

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

from dryrank.exploration.workers.local import TaskFunction, pickle_function
from emulator.errors import InputError, MachineError
from emulator.hosts.process.servers import pool


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise MachineError("Ray is not installed; pip install 'dryrank[ray]' adds it") from None


def _actor_class() -> type:
    """A local class is pickled by value, so it can set sys.path before it imports dryrank."""

    class Actor:
        def start(
            self, function: bytes, folder: str, path: list[str], variables: dict[str, str]
        ) -> None:
            os.chdir(folder)
            sys.path[:0] = path
            for name, value in variables.items():
                os.environ.setdefault(name, value)
            from emulator.hosts.process.servers.pool import keep_warm

            atexit.register((stack := contextlib.ExitStack()).close)
            stack.enter_context(keep_warm())
            self._function = pickle.loads(function)

        def run(self, task: bytes) -> bytes:
            return pickle.dumps(self._function(pickle.loads(task)))

    return Actor


class RayExecutor:
    def __init__(self, function: TaskFunction, address: str, max_actors: float) -> None:
        self._ray = ray = import_ray()
        self._actors: list[Any] = []
        self._pending: deque[Any] = deque()
        self._running: dict[Any, int] = {}  # the actor's index, by its task's object reference
        data, self._owns_connection = pickle_function(function), not ray.is_initialized()
        if self._owns_connection:
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError, OSError) as error:
                raise MachineError(f"cannot reach Ray at {address}: {error}") from None
        try:
            self._start(data, max_actors)
        except BaseException:
            self.close()
            raise
        self.queue_depth = 4 * len(self._actors)

    def _start(self, data: bytes, max_actors: float) -> None:
        ray = self._ray
        if (free := int(ray.available_resources().get("CPU", 0))) < 1:
            raise MachineError("the Ray cluster has no free CPU")
        actor_class = ray.remote(num_cpus=1)(_actor_class())
        self._actors += [actor_class.remote() for _ in range(int(min(free, max_actors)))]
        arguments = ray.put(data), os.getcwd(), pool.import_path(), dict(os.environ)
        with self._translating_errors():
            ray.get([actor.start.remote(*arguments) for actor in self._actors])

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            if isinstance(cause, InputError | MachineError):
                raise cause from None
            raise MachineError(f"a worker on Ray failed: {type(cause).__name__}: {cause}") from None

    def submit(self, task: object) -> None:
        """Gives the task to the actor with the fewest unfinished tasks."""
        if running := list(self._running):
            for reference in self._ray.wait(running, num_returns=len(running), timeout=0)[0]:
                del self._running[reference]
        loads = list(self._running.values())
        idlest = min(range(len(self._actors)), key=loads.count)
        self._pending.append(reference := self._actors[idlest].run.remote(pickle.dumps(task)))
        self._running[reference] = idlest

    def next_result(self) -> Any:
        with self._translating_errors():
            return pickle.loads(self._ray.get(self._pending.popleft()))

    def wait_idle(self) -> None:
        if self._pending:
            self._ray.wait(list(self._pending), num_returns=len(self._pending))

    def discard_pending(self) -> None:
        self.wait_idle()
        self._pending.clear()

    def close(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.pop())
        if self._owns_connection:
            self._ray.shutdown()
