"""pdb in a rank. A rank has no terminal, so its host relays what is printed and typed."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from emulator.runtime.debugger_prompt import Prompt
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank, driving

_NOT_STEPPED_INTO = frozenset({"dryrank.*", "emulator.*"})


class _Relay(io.TextIOBase):
    """Both the debugger's input and its output."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._unsent = rank, ""

    def write(self, text: str) -> int:
        self._unsent += text
        return len(text)

    def readline(self, size: int | None = -1, /) -> Any:
        return self.send(wants_a_line=True)

    def send(self, wants_a_line: bool = False, quits: bool = False) -> str:
        prompt: Any = Prompt(self._unsent, wants_a_line, quits)
        self._unsent = ""
        return str(self._rank.line.ask(prompt).answer)

    def announce(self) -> None:
        self._unsent = f"\n[rank {self._rank.index}]\n{self._unsent}"


@contextlib.contextmanager
def _standard_streams(relay: _Relay) -> Iterator[None]:
    """For what the user's own statements print, and for `interact`."""
    before = sys.stdin, sys.stdout, sys.stderr
    sys.stdin = sys.stdout = sys.stderr = relay
    try:
        yield
    finally:
        sys.stdin, sys.stdout, sys.stderr = before


def _interact(interact: Callable[..., None], debugger: Any, *args: Any, **kwargs: Any) -> None:
    if (rank := driving()) is None:
        return interact(debugger, *args, **kwargs)
    relay = debugger.stdin = debugger.stdout = rank.part(_Relay)
    debugger.use_rawinput, debugger.nosigint = False, True
    debugger.skip = debugger.skip or _NOT_STEPPED_INTO
    relay.announce()
    with _standard_streams(relay), Patches() as patches:
        # That of an earlier session is for the main thread to put back.
        patches.set(sys.modules["pdb"].Pdb, "_previous_sigint_handler", None)
        interact(debugger, *args, **kwargs)
    relay.send(quits=getattr(debugger, "quitting", False))
    return None


def _set_trace(set_trace: Callable[..., None], *, header: str | None = None, **rest: Any) -> None:
    """pytest's, which has taken the place of pdb's, would undo the capture of the rank's output."""
    if (rank := driving()) is None:
        return set_trace(header=header, **rest)
    rank.part(_Relay).write("" if header is None else f"{header}\n")
    sys.modules["pdb"].Pdb().set_trace(sys._getframe(2))
    return None


def _patch(patches: Patches, pdb: Any) -> None:
    patches.wrap(pdb.Pdb, "interaction", _interact)
    if getattr(pdb.set_trace, "__module__", None) == "_pytest.debugging":
        patches.wrap(pdb, "set_trace", _set_trace)


class _Watch:
    """For the import of pdb. To import it now would hide a program's own `cmd` or `code`."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "pdb" or (spec := PathFinder.find_spec(name)) is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_patch(module: Any) -> None:
            load(module)
            _patch(self._patches, module)

        loader.exec_module = load_and_patch
        return spec


def install(patches: Patches) -> None:
    if (pdb := sys.modules.get("pdb")) is not None:
        _patch(patches, pdb)
    else:
        sys.meta_path.insert(0, watch := _Watch(patches))
        patches.callback(sys.meta_path.remove, watch)
