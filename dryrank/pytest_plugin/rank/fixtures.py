"""Setting up fixtures inside a rank. pytest itself caches only one value of each fixture."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Generator
from typing import Any

import pytest

from dryrank.pytest_plugin.rank.fixture_plan import FixturePlan, RankFixtureDef


class RankFixtures:
    def __init__(
        self,
        plan: FixturePlan,
        known: dict[str, Any],
        instance: object,
        request: Any,
        teardown: contextlib.ExitStack,
        add_dynamic: Callable[[str], None],
    ) -> None:
        self.instance, self.request, self.teardown = instance, request, teardown
        self._plan, self._cache, self._add_dynamic = plan, known, add_dynamic
        self._in_progress: list[str] = []

    def get(self, name: str) -> Any:
        __tracebackhide__ = True
        if name == "request":
            return RankRequest(self, None)
        if name in self._cache:
            return self._cache[name]
        if name not in self._plan.fixtures and name not in self._plan.values:
            self._add_dynamic(name)
        # A fixture that asks for its own name means the one that it overrides.
        depth, chain = self._in_progress.count(name), self._plan.fixtures.get(name, [])
        if depth >= len(chain):
            if name not in self._plan.values:
                pytest.fail(f"the fixture `{name}` depends on itself", pytrace=False)
            return self._plan.values[name]
        self._in_progress.append(name)
        try:
            value = self._set_up(name, chain[-1 - depth])
        finally:
            self._in_progress.pop()
        return value if depth else self._cache.setdefault(name, value)

    def _set_up(self, name: str, fixture: RankFixtureDef) -> Any:
        __tracebackhide__ = True
        request = RankRequest(self, name)
        if name in self._plan.params:
            vars(request)["param"] = self._plan.params[name]
        arguments = {
            arg: request if arg == "request" else self.get(arg) for arg in fixture.argnames
        }
        bound = (self.instance,) if fixture.is_method else ()
        result = fixture.function(*bound, **arguments)
        if not inspect.isgeneratorfunction(fixture.function):
            return result
        for value in result:
            self.teardown.callback(_tear_down, name, result)
            return value
        raise ValueError(f"{name} did not yield a value")


def _tear_down(name: str, generator: Generator[object, None, None]) -> None:
    __tracebackhide__ = True
    for _ in generator:
        pytest.fail(f"the fixture `{name}` has more than one `yield`", pytrace=False)


class RankRequest:
    """`request`, with finalizers and further fixtures that belong to the rank."""

    def __init__(self, fixtures: RankFixtures, fixturename: str | None) -> None:
        self.fixturename, self.instance = fixturename, fixtures.instance
        self.getfixturevalue, self.addfinalizer = fixtures.get, fixtures.teardown.callback
        self._test_request = fixtures.request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._test_request, name)
