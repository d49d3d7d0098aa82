"""The terminal's side of a debugger in a rank. It blocks the engine, so all other ranks wait."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from emulator.comm.protocol import Reply
from emulator.kernel import real_time


class Prompt(NamedTuple):
    """A debugger's output and request for input, which the rank's host answers itself."""

    text: str
    wants_a_line: bool = False
    quits: bool = False


def answer(prompt: Prompt) -> Reply:
    with real_time.stopped(), _real_streams():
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


@contextlib.contextmanager
def _real_streams() -> Iterator[None]:
    before = sys.stdin, sys.stdout, sys.stderr
    sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
    plugins = _pytests_plugins()
    if capture := plugins and plugins.getplugin("capturemanager"):
        capture.suspend(in_=True)
    if plugins:  # this hook cancels the timers of pytest-timeout and faulthandler
        config = plugins.getplugin("pytestconfig")
        plugins.hook.pytest_enter_pdb(config=config, pdb=None)
    try:
        yield
    finally:
        if capture:
            capture.resume()
        sys.stdin, sys.stdout, sys.stderr = before


def _quit() -> NoReturn:
    if _pytests_plugins():
        sys.modules["pytest"].exit("Quitting debugger")
    raise KeyboardInterrupt
