"""Showing where the ranks of a slow run are, on the terminal and past pytest's capture."""

from __future__ import annotations

import contextlib
import os

import pytest

from dryrank.running.silent_runs import showing_progress

_TERMINAL_FD = pytest.StashKey[int]()


def progress_on_terminal(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    if _TERMINAL_FD not in config.stash:
        capture = config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            config.stash[_TERMINAL_FD] = os.dup(2)
        config.add_cleanup(lambda: os.close(config.stash[_TERMINAL_FD]))

    def show(text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(config.stash[_TERMINAL_FD], f"\n{text}\n\n".encode(errors="replace"))

    return showing_progress(show)
