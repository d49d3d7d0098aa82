"""pdb in a rank. A rank has no terminal, so its host relays what is printed and typed."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

from emulator.runtime.current_rank import on_main_thread
from emulator.runtime.debugging.debugger_prompt import Prompt
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_NOT_STEPPED_INTO = frozenset({"dryrank.*", "emulator.*"})


class _DebuggerStream(io.TextIOBase):
    """The debugger's input and output, relayed through the rank's host."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self.unsent = rank, ""

    def write(self, text: str) -> int:
        self.unsent += text
        return len(text)

    def readline(self, size: int | None = -1, /) -> Any:
        return self.send(wants_a_line=True)

    def send(self, wants_a_line: bool = False, quits: bool = False) -> str:
        prompt: Any = Prompt(self.unsent, wants_a_line, quits)
        self.unsent = ""
        return str(self._rank.line.ask(prompt).answer)


def _interact(interact: Callable[..., None], debugger: Any, *args: Any, **kwargs: Any) -> None:
    if (rank := on_main_thread()) is None:
        return interact(debugger, *args, **kwargs)
    stream = debugger.stdin = debugger.stdout = rank.part(_DebuggerStream)
    debugger.use_rawinput, debugger.nosigint = False, True
    debugger.skip = debugger.skip or _NOT_STEPPED_INTO
    stream.unsent = f"\n[rank {rank.index}]\n{stream.unsent}"
    with Patches() as patches:
        for name in ("stdin", "stdout", "stderr"):  # for the user's own statements, and `interact`
            patches.set(sys, name, stream)
        # Only the main thread may restore the SIGINT handler that an earlier session has saved.
        patches.set(sys.modules["pdb"].Pdb, "_previous_sigint_handler", None)
        interact(debugger, *args, **kwargs)
    stream.send(quits=getattr(debugger, "quitting", False))
    return None


def _set_trace(set_trace: Callable[..., None], *, header: str | None = None, **rest: Any) -> None:
    """Bypasses pytest's `set_trace`, which would turn off the capture of the rank's output."""
    if (rank := on_main_thread()) is None:
        return set_trace(header=header, **rest)
    rank.part(_DebuggerStream).write("" if header is None else f"{header}\n")
    sys.modules["pdb"].Pdb().set_trace(sys._getframe(2))
    return None


def _patch(patches: Patches, pdb: Any) -> None:
    patches.wrap(pdb.Pdb, "interaction", _interact)
    if getattr(pdb.set_trace, "__module__", None) == "_pytest.debugging":
        patches.wrap(pdb, "set_trace", _set_trace)


def install(patches: Patches) -> None:
    """Importing pdb here would shadow a program's own `cmd` or `code` module."""
    once_imported(patches, "pdb", _patch)
