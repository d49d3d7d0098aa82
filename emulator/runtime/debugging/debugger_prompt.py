"""The terminal's side of a debugger in a rank. It blocks the engine, so all other ranks wait."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, NoReturn

from emulator.comm.protocol import Reply
from emulator.kernel import real_time
from emulator.runtime.patches import Patches


class Prompt(NamedTuple):
    """A debugger's output and request for input, which the rank's host answers itself."""

    text: str
    wants_a_line: bool = False
    quits: bool = False


def answer(prompt: Prompt) -> Reply:
    with real_time.stopped(), Patches() as patches:
        _use_real_streams(patches)
        shown, newline, question = prompt.text.rpartition("\n")
        print(shown + newline if prompt.wants_a_line else prompt.text, end="", flush=True)
        if prompt.quits:
            _quit()
        try:
            line = f"{input(question)}\n" if prompt.wants_a_line else ""
        except (EOFError, OSError):
            line = ""
    return Reply(0, 0, answer=line)


def _pytests_plugins() -> Any:
    debugging = sys.modules.get("_pytest.debugging")
    return debugging and debugging.pytestPDB._pluginmanager


def _use_real_streams(patches: Patches) -> None:
    for name in ("stdin", "stdout", "stderr"):
        patches.set(sys, name, getattr(sys, f"__{name}__"))
    plugins = _pytests_plugins()
    if capture := plugins and plugins.getplugin("capturemanager"):
        capture.suspend(in_=True)
        patches.callback(capture.resume)
    if plugins:  # this hook cancels the timers of pytest-timeout and faulthandler
        config = plugins.getplugin("pytestconfig")
        plugins.hook.pytest_enter_pdb(config=config, pdb=None)


def _quit() -> NoReturn:
    if _pytests_plugins():
        sys.modules["pytest"].exit("Quitting debugger")
    raise KeyboardInterrupt
