"""--pdb for marked tests. `breakpoint()` and --trace need only the emulator's own seam."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any
from unittest import mock

import pytest
from _pytest import debugging

# Takes pytest's own way to debug a traceback, and is called in its place.
PostMortem = Callable[[Callable[[Any], None]], None]

_POST_MORTEM = pytest.StashKey[PostMortem]()


class _Redirection:
    @pytest.hookimpl(hookwrapper=True)
    def pytest_exception_interact(self, node: pytest.Item) -> Generator[None, Any, None]:
        if _POST_MORTEM not in node.stash:
            yield
            return
        own, pytests = node.stash[_POST_MORTEM], debugging.post_mortem
        del node.stash[_POST_MORTEM]
        with mock.patch.object(debugging, "post_mortem", side_effect=lambda _: own(pytests)):
            yield


def redirect_post_mortem(item: pytest.Item, own: PostMortem) -> None:
    item.stash[_POST_MORTEM] = own
    if not item.config.pluginmanager.has_plugin("dryrank-pdb"):
        item.config.pluginmanager.register(_Redirection(), "dryrank-pdb")
