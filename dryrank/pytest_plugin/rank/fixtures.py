"""Setting up fixtures inside a rank. pytest's own machinery has room for one of each."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Generator
from typing import Any

import pytest

from dryrank.pytest_plugin.rank.fixture_plan import Menu, Recipe


class RankFixtures:
    def __init__(
        self,
        menu: Menu,
        given: dict[str, Any],
        instance: object,
        request: Any,
        teardown: contextlib.ExitStack,
        order_late: Callable[[str], None],
    ) -> None:
        self.instance, self.request, self.teardown = instance, request, teardown
        self._menu, self._given, self._order_late = menu, given, order_late
        self._under_way: list[str] = []

    def get(self, name: str) -> Any:
        __tracebackhide__ = True
        if name == "request":
            return RankRequest(self, None)
        if name in self._given:
            return self._given[name]
        if name not in self._menu.recipes and name not in self._menu.values:
            self._order_late(name)
        # A fixture that asks for its own name means the one that it overrides.
        depth, recipes = self._under_way.count(name), self._menu.recipes.get(name, [])
        if depth >= len(recipes):
            if name not in self._menu.values:
                pytest.fail(f"the fixture `{name}` depends on itself", pytrace=False)
            return self._menu.values[name]
        self._under_way.append(name)
        try:
            value = self._follow(name, recipes[-1 - depth])
        finally:
            self._under_way.pop()
        return value if depth else self._given.setdefault(name, value)

    def _follow(self, name: str, recipe: Recipe) -> Any:
        __tracebackhide__ = True
        request = RankRequest(self, name)
        if name in self._menu.params:
            vars(request)["param"] = self._menu.params[name]
        arguments = {it: request if it == "request" else self.get(it) for it in recipe.needs}
        made = recipe.function(*[self.instance] * recipe.is_a_method, **arguments)
        if not inspect.isgeneratorfunction(recipe.function):
            return made
        for value in made:
            self.teardown.callback(_finish, name, made)
            return value
        raise ValueError(f"{name} did not yield a value")


def _finish(name: str, fixture: Generator[object, None, None]) -> None:
    __tracebackhide__ = True
    for _ in fixture:
        pytest.fail(f"the fixture `{name}` has more than one `yield`", pytrace=False)


class RankRequest:
    """`request`, with finalizers and further fixtures that belong to the rank."""

    def __init__(self, fixtures: RankFixtures, fixturename: str | None) -> None:
        self.fixturename, self.instance = fixturename, fixtures.instance
        self.getfixturevalue, self.addfinalizer = fixtures.get, fixtures.teardown.callback
        self._of_the_test = fixtures.request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._of_the_test, name)
