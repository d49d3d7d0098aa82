"""--pdb for marked tests. `breakpoint()` and --trace need no help from the plugin."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any
from unittest import mock

import pytest
from _pytest import debugging

# Is called in place of pytest's `post_mortem` function, and takes that function as its argument.
PostMortem = Callable[[Callable[[Any], None]], None]

_POST_MORTEM = pytest.StashKey[PostMortem]()


class _PostMortemPlugin:
    @pytest.hookimpl(hookwrapper=True)
    def pytest_exception_interact(self, node: pytest.Item) -> Generator[None, Any, None]:
        if _POST_MORTEM not in node.stash:
            yield
            return
        replacement, original = node.stash[_POST_MORTEM], debugging.post_mortem
        del node.stash[_POST_MORTEM]
        with mock.patch.object(
            debugging, "post_mortem", side_effect=lambda _: replacement(original)
        ):
            yield


def redirect_post_mortem(item: pytest.Item, replacement: PostMortem) -> None:
    item.stash[_POST_MORTEM] = replacement
    if not item.config.pluginmanager.has_plugin("dryrank-pdb"):
        item.config.pluginmanager.register(_PostMortemPlugin(), "dryrank-pdb")
