"""The start-up hook: a real process tells the run above it when it joins a group or needs a GPU.

Python imports this file by its name, once its folder is on the path. PYTHONPATH puts it there, and
where a script has replaced that variable, `dryrank.pth` does. It may run in any environment's
Python, so it imports next to nothing and touches torch only once the program has imported that.

Below `dryrank exec` the origin names a module, which then takes the process over.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    Around = Callable[..., Any]

FOLDER = os.path.dirname(os.path.abspath(__file__))
HOOK = "DRYRANK_HOOK"  # names the folder
ORIGIN = "DRYRANK_ORIGIN"  # JSON: the run's inbox, and who started the process, when and where

_HELPER_ENTRY = "emulator.hosts.hooked.below_rank"
_ENV_POSITION = 10  # among the arguments of Popen


def variables(origin: str, pythonpath: str | None) -> dict[str, str]:
    """Returns the environment variables that make a process load the hook."""
    folders = pythonpath.split(os.pathsep) if pythonpath else []
    path = os.pathsep.join([FOLDER, *(folder for folder in folders if folder != FOLDER)])
    return {"PYTHONPATH": path, HOOK: FOLDER, ORIGIN: origin}


def with_hook(env: Mapping[Any, Any] | None, origin: str) -> dict[str, Any]:
    given = {
        os.fsdecode(name): value for name, value in (os.environ if env is None else env).items()
    }
    return {**given, **variables(origin, os.fsdecode(given.get("PYTHONPATH", "")))}


def open_with_hook(origin: str, init: Around, child: Any, *args: Any, **kwargs: Any) -> None:
    """Calls Popen's constructor with the hook added to the environment, however that was passed."""
    if len(args) > _ENV_POSITION:
        env = with_hook(args[_ENV_POSITION], origin)
        args = (*args[:_ENV_POSITION], env, *args[_ENV_POSITION + 1 :])
    else:
        kwargs["env"] = with_hook(kwargs.get("env"), origin)
    init(child, *args, **kwargs)


def report(origin: str, **details: object) -> None:
    """Appends a line to the run's inbox, unless the run is over."""
    import contextlib
    import fcntl
    import json
    import traceback

    frames = traceback.walk_stack(sys._getframe())
    stack = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
    with contextlib.suppress(OSError, ValueError):
        starter = json.loads(origin)
        line = json.dumps({**starter, **details, "stack": stack}) + "\n"
        inbox = os.open(starter["inbox"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(inbox, fcntl.LOCK_EX)
            os.write(inbox, line.encode())
        finally:
            os.close(inbox)


class ImportWatcher:
    """A finder for `sys.meta_path` that calls a module's action right after it is imported."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], None]] = {}
        self._searching: set[str] = set()  # two of these finders would ask each other for ever

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(
                filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
            )
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._run_action_after_load(spec.loader)
        return spec

    def _run_action_after_load(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            action = self.actions.pop(module.__name__, None)
            if action is not None:
                action(module)

        loader.exec_module = exec_module


def _wrap(owner: Any, name: str, around: Around) -> None:
    import functools

    original = getattr(owner, name, None)
    if original is not None:
        wrapper = functools.wraps(original)(lambda *args, **kw: around(original, *args, **kw))
        setattr(owner, name, wrapper)


def _is_emulating() -> bool:
    """Whether this process is itself an emulated rank, or the parent of some."""
    ranks = sys.modules.get("emulator.runtime.current_rank")
    return ranks is not None and ranks.is_ready_to_emulate()


def _watch_torch(origin: str, torch: Any) -> None:
    def report_group(size: object) -> None:
        if str(size).isdecimal() and not _is_emulating():
            report(origin, size=int(str(size)))

    def rendezvous(real: Around, url: str, rank: int = -1, world_size: int = -1, **kw: Any) -> Any:
        """Reports first, since the call waits for the others, and fails if they are emulated."""
        report_group(world_size if world_size != -1 else os.environ.get("WORLD_SIZE"))
        return real(url, rank, world_size, **kw)

    def new_group(real: Around, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and args[3] != "fake":
            report_group(args[0])
        return real(*args, **kwargs)

    def use_a_gpu(real: Around, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except Exception:
            if not (_is_emulating() or torch.cuda.is_available()):
                report(origin, needs_a_gpu=True)
            raise

    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    _wrap(c10d, "rendezvous", rendezvous)
    _wrap(c10d, "_new_process_group_helper", new_group)
    for name in ("_lazy_init", "set_device"):
        _wrap(getattr(torch, "cuda", None), name, use_a_gpu)
    if '"helpers"' in origin and "emulator" not in sys.modules:
        import contextlib

        with contextlib.suppress(Exception):  # its torch or its libraries may not be dryrank's
            _activate(_HELPER_ENTRY, origin)


def _watch(origin: str) -> None:
    def hook_children(subprocess: Any) -> None:
        def around(init: Around, child: Any, *args: Any, **kwargs: Any) -> None:
            if _is_emulating() or "emulator.launch.launcher" in sys.modules:
                init(child, *args, **kwargs)  # that run watches its own children
            else:
                open_with_hook(origin, init, child, *args, **kwargs)

        _wrap(subprocess.Popen, "__init__", around)

    after_imports({"torch": lambda torch: _watch_torch(origin, torch), "subprocess": hook_children})


def after_imports(actions: Mapping[str, Callable[[Any], None]]) -> ImportWatcher:
    """Calls each action with the module of its name, once that has been imported."""
    watcher = ImportWatcher()
    for name, action in actions.items():
        if name in sys.modules:
            action(sys.modules[name])
        else:
            watcher.actions[name] = action
    sys.meta_path.insert(0, watcher)
    return watcher


def _activate(entry: str, origin: str) -> bool:
    """Hands the process to this module of dryrank's. Returns False if its Python is too old."""
    import importlib

    if sys.version_info < (3, 10):  # noqa: UP036
        return False
    sys.path.insert(0, os.path.dirname(os.path.dirname(FOLDER)))
    try:
        importlib.import_module(entry.partition(".")[0])
    finally:
        del sys.path[0]
    importlib.import_module(entry).activate(origin)
    return True


def _start(origin: str) -> None:
    if '"entry"' in origin:
        import json

        if _activate(json.loads(origin)["entry"], origin):
            return
    _watch(origin)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    if ORIGIN in os.environ:
        _start(os.environ[ORIGIN])
    # Import the `sitecustomize` that this file shadows. If there is none, `site` expects the error.
    del sys.modules[__name__]
    __import__(__name__)
