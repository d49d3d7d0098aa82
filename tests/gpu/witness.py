"""A rank's side of a check: setting up, and noting what it observes.

Observations are written at once, so they survive a hang or an abort. None is a duration: whether a
rank waited is read from the order of events in a store, which a busy machine does not change.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

BLOCKED, BROKEN, RETURNED = "blocked", "broken", "returned"
PATIENCE = 25  # seconds for what should end, connecting included
STUCK_AFTER = 6  # seconds after which a call on a connected group counts as blocked
_POLL_EVERY = 0.05


def notes_of(folder: Path, rank: int) -> dict[str, object]:
    file = folder / f"{rank}.jsonl"
    return dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}


def run_as_witness(rank, program, args, backend, folder):
    witness = Witness(rank, backend, folder)
    try:
        program(witness, *args)
    except Exception:
        traceback.print_exc()
        witness.note(BROKEN, True)
        witness.give_up()
    witness.leave()


class Witness:
    def __init__(self, rank: int, backend: str, folder: Path) -> None:
        self.rank, self.world, self.backend = rank, int(os.environ["WORLD_SIZE"]), backend
        self.is_on_a_gpu = backend != "gloo"
        self.device = torch.device("cuda:0" if self.is_on_a_gpu else "cpu")
        self._store = dist.FileStore(str(folder / "store"))  # which outlives any rank
        self._notes = folder / f"{rank}.jsonl"
        self._meetings, self._has_left = 0, False

    def prepare(self, timeout: float | None = 120, is_bound: bool = False):
        """Starts CUDA and the group's store, and returns the call that makes the default group."""
        self.read(self.tensor(0) + 1)
        store, rank, world = next(dist.rendezvous("env://"))
        if limit := timeout and timedelta(seconds=timeout):
            store.set_timeout(limit)
        device = self.device if is_bound and self.is_on_a_gpu else None
        self.meet()
        return lambda: dist.init_process_group(
            self.backend, timeout=limit, world_size=world, rank=rank, store=store, device_id=device
        )

    def init(self, timeout: float | None = 120, is_bound: bool = False) -> None:
        self.prepare(timeout, is_bound)()

    def connect(self, timeout: float | None = None, is_bound: bool = False) -> None:
        """A short timeout is set only afterwards, since connecting can take longer."""
        self.init(is_bound=is_bound)
        self.total()
        if timeout:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
        self.meet()

    def tensor(self, *values, dtype=torch.float32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def synchronize(self) -> None:
        if self.is_on_a_gpu:
            torch.cuda.current_stream().synchronize()

    def read(self, tensor: torch.Tensor) -> list:
        self.synchronize()  # a copy that blocks may hold up other threads' calls of CUDA
        return tensor.tolist()

    def total(self, tensor: torch.Tensor | None = None, **options) -> list:
        tensor = self.tensor(self.rank + 1) if tensor is None else tensor
        dist.all_reduce(tensor, **options)
        return self.read(tensor)

    def note(self, name: str, value: object) -> None:
        if not self._has_left:
            with self._notes.open("a") as file:
                file.write(json.dumps([name, value]) + "\n")

    def see(self, name: str, action, limit: float = PATIENCE) -> None:
        """Notes what the action returns or raises. If it blocks, that ends the rank's check."""
        timer = self.after(limit, lambda: (self.note(name, BLOCKED), self.give_up()))
        try:
            value = action()
        except Exception as error:
            print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
            value = f"raises {type(error).__name__}"
        timer.cancel()
        if self._has_left:
            timer.join()  # which ends the process
        self.note(name, value if isinstance(value, bool | int | float | str | list) else RETURNED)

    def see_who_waits(self, name: str, late: int, action, lateness: float = 5) -> None:
        """Notes whether the action holds each other rank until the late one starts its own.

        That one starts once the others are through, or after `lateness` seconds.
        """
        self.meet()
        through, came = f"{name}/through", f"{name}/came"
        if self.rank == late:
            self._poll(lambda: self._count(through) == self.world - 1, lateness)
            self._store.add(came, 1)

        def act():
            action()
            if self.rank != late:
                has_waited = self._count(came) > 0
                return f"waits for rank {late}" if has_waited else "goes on"
            return None

        self.see(name, act, PATIENCE + lateness)
        self._store.add(through, self.rank != late)

    def after(self, seconds: float, action) -> threading.Timer:
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        return timer

    def meet(self) -> None:
        """A barrier that leaves the backend alone. It ends the rank if a peer has given up."""
        self._meetings += 1
        self._store.add(key := f"meeting {self._meetings}", 1)
        while True:
            is_hopeless = self._count("given up")
            if self._count(key) == self.world:
                return
            if is_hopeless:
                self.give_up()
            time.sleep(_POLL_EVERY)

    def leave(self) -> None:
        """Waits for the peers, which would notice an exit while they are still observing."""
        self._has_left = True
        self._store.add("left", 1)
        self._poll(lambda: self._count("left") >= self.world, PATIENCE + STUCK_AFTER)
        if self._count("given up"):
            self.quit()

    def give_up(self) -> None:
        self._store.add("given up", 1)
        self.leave()

    def quit(self) -> None:
        """Exits without waiting for operations that will never end."""
        os._exit(0)

    def _count(self, key: str) -> int:
        return self._store.add(key, 0)

    def _poll(self, is_done, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not is_done() and time.monotonic() < until:
            time.sleep(_POLL_EVERY)
