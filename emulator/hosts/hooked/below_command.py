"""What the start-up hook does in each Python process below `dryrank exec`.

The process stays a real one until it turns out to be a rank. torch is touched only once the program
has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import pickle
import sys
import zlib
from pathlib import Path
from typing import Any

from emulator.hosts.attached import messages
from emulator.hosts.attached.messages import Arrival, EarlyExit, Placement, TorchImported
from emulator.hosts.hooked import seeds
from emulator.hosts.hooked.ending import Ending
from emulator.model.job import Job
from emulator.runtime.patches import Patches
from emulator.startup import sitecustomize as hook

# A Python process that gives its own child all of these, and other values than it has itself, is a
# launcher, and the child is a rank. The variables alone would not tell: they are inherited.
_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"


def activate(origin: str) -> None:
    details = json.loads(origin)
    try:
        job = pickle.loads(Path(messages.job_path(details["folder"])).read_bytes())
    except FileNotFoundError:
        return  # the run is over
    seeds.restart_for_hash_seed(job, seeds.likely_rank() or 0)
    _StartUp(job, details)


def _checksum_of_environment() -> int:
    """A script may pick a new port for each try."""
    variables = sorted(item for item in os.environb.items() if item[0] != b"MASTER_PORT")
    return zlib.crc32(repr(variables).encode())


def _arguments() -> tuple[str, ...]:
    """While `python -m` imports a module's packages, `sys.argv` does not yet name the module."""
    return tuple(sys.orig_argv[-len(sys.argv) :] if sys.argv[:1] == ["-m"] else sys.argv)


class _StartUp:
    def __init__(self, job: Job, origin: dict[str, Any]) -> None:
        self._job, self._folder, self._pid = job, origin["folder"], os.getpid()
        numbers = [messages.number_in(name) for name in _VARIABLES]
        starter, self._is_supervised = origin.get("starter", {}), "starter" in origin
        is_own_child = starter.get("pid") == os.getppid()
        self._is_assigned = is_own_child and None not in numbers and numbers != starter["numbers"]
        self._environment = starter.get("environment") or _checksum_of_environment()
        own = {"pid": self._pid, "numbers": numbers, "environment": self._environment}
        self._origin = json.dumps(origin | {"starter": own})
        os.environ[hook.ORIGIN] = self._origin
        self._process: Any = None  # an `AttachedProcess`, once torch has been imported
        self._generators, patches = seeds.GlobalGenerators(), Patches()
        ending = Ending(patches, self._on_end)
        self._watcher = hook.after_imports(
            {
                "multiprocessing.process": functools.partial(ending.watch_processes, patches),
                "numpy.random": self._generators.add_numpy,
                "subprocess": functools.partial(self._hook_children, patches),
                "torch": self._on_torch,
            }
        )

    def _hook_children(self, patches: Patches, subprocess: Any) -> None:
        patches.wrap(subprocess.Popen, "__init__", self._open_child)

    def _open_child(self, init: Any, child: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._process and self._process.rank:
            init(child, *args, **kwargs)  # the rank's own seam has added the hook
        else:
            hook.open_with_hook(self._origin, init, child, *args, **kwargs)

    def _arrival(self, placement: Placement) -> Arrival:
        is_supervised = self._is_supervised or os.getpid() != self._pid
        return Arrival(placement, _arguments(), is_supervised, self._environment)

    def _on_torch(self, torch: Any) -> None:
        try:
            messages.send(self._folder, TorchImported()).close()
        except OSError:
            return  # the process has outlived the run
        try:
            attached = importlib.import_module("emulator.hosts.hooked.process")
        except ImportError as error:
            what = f"a process of {sys.executable}, which lacks what dryrank needs ({error})"
            hook.report(self._origin, refused=what)
            return
        self._generators.add_torch(torch)
        self._generators.seed(self._job, seeds.likely_rank())
        self._process = attached.AttachedProcess(
            self._job, self._folder, self._origin, self._arrival, self._generators
        )
        if self._is_assigned and os.getpid() == self._pid:
            self._process.join(messages.placement_of(None, None))

    def _on_end(self, error: BaseException | None) -> None:
        if self._process and self._process.rank:
            self._process.finish(error)
        elif os.getpid() == self._pid and (placement := messages.placement_of(None, None)):
            with contextlib.suppress(OSError, EOFError, ImportError):
                self._report_early_exit(placement, error)

    def _report_early_exit(self, placement: Placement, error: BaseException | None) -> None:
        """A launcher would end the other ranks as soon as it saw a failure, so that one waits."""
        described = None
        if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self._watcher.actions.clear()
            from emulator.runtime.call_sites import describe_ending  # late, as it imports torch

            described = describe_ending(error)
        is_held = self._is_assigned and described is not None
        message = EarlyExit(self._arrival(placement), described, is_held)
        with contextlib.closing(messages.send(self._folder, message)) as channel:
            channel.receive()
