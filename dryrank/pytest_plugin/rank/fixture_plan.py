"""Which of a test's fixtures run inside each rank, and what they need from the pytest process.

A function-scoped fixture runs in the ranks if it depends on `rank`, directly or not.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from dryrank.pytest_plugin.rank.capture import RANK_FIXTURES
from emulator.errors import InputError

# These act on the code that uses them, so each rank gets its own. A fixture that uses one does not
# move into the ranks for that reason: in the pytest process it gets the ordinary one.
_PER_RANK = frozenset({"monkeypatch", "mocker", "recwarn", *RANK_FIXTURES})
_PYTESTS_MODULES = ("_pytest.", "pytest_subtests")
_TMP_PATH = "tmp_path"


@dataclass(frozen=True)
class RankFixtureDef:
    """The part of pytest's FixtureDef that a rank needs, which can be pickled."""

    function: Callable[..., Any]
    argnames: tuple[str, ...]
    is_method: bool  # of the test's instance


@dataclass
class FixturePlan:
    """Everything that a rank needs to give a test its arguments."""

    # Under each name, a definition overrides the one before it, and the first overrides `values`.
    fixtures: dict[str, list[RankFixtureDef]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # set up in the pytest process
    params: dict[str, Any] = field(default_factory=dict)  # each fixture's `request.param`
    initial_names: list[str] = field(default_factory=list)  # the test's own, and autouse ones


class FixtureSplit:
    """Divides a test's fixtures between the pytest process and the ranks."""

    def __init__(self, item: pytest.Function, world: int) -> None:
        self._item, self._pytest_pid = item, os.getpid()
        self._params: dict[str, Any] = getattr(getattr(item, "callspec", None), "params", {})
        if "rank" in self._params:
            raise InputError("`rank` cannot be a parameter: the test runs on every rank at once")
        if (size := self._params.get("world_size", world)) != world:
            raise InputError(f"the parameter `world_size` is {size!r}, but there are {world} ranks")
        self._rank_def_counts = {"rank": 1}
        # A project's own `world_size` does not know of the marker, so the ranks supply the value.
        modules = [definition.func.__module__ for definition in self._definitions("world_size")]
        if modules[-1:] != ["dryrank.pytest_plugin"] and "world_size" not in self._params:
            self._rank_def_counts["world_size"] = 1

    def _definitions(self, name: str) -> Sequence[Any]:
        """Returns pytest's FixtureDefs of this name, each overriding the one before it."""
        if (known := self._item._fixtureinfo.name2fixturedefs.get(name)) is not None:
            return known
        where: Any = self._item if pytest.version_tuple >= (8, 1) else self._item.nodeid
        return self._item.session._fixturemanager.getfixturedefs(name, where) or ()

    def _count_in_ranks(self, name: str) -> int:
        """Returns how many of the last definitions of this name depend on the rank."""
        if name not in self._rank_def_counts:
            self._rank_def_counts[name] = count = 0  # ends a cycle, which pytest reports itself
            for definition in self._definitions(name):
                others = map(self._count_in_ranks, set(definition.argnames) - {name})
                needs_rank = any(others) or (count and name in definition.argnames)
                count = count + 1 if needs_rank and definition.scope == "function" else 0
            self._rank_def_counts[name] = count
        return self._rank_def_counts[name]

    def is_in_ranks(self, name: str) -> bool:
        is_per_rank = name in _PER_RANK and name not in self._params and self._definitions(name)
        return bool(is_per_rank or self._count_in_ranks(name))

    def plan(self) -> FixturePlan:
        """Call it once the pytest process has set up its share of the fixtures."""
        info = self._item._fixtureinfo
        plan = FixturePlan(initial_names=list(filter(self.is_in_ranks, info.initialnames)))
        for name in (*plan.initial_names, *info.argnames):
            self.add(plan, name)
        needed = [n for chain in plan.fixtures.values() for link in chain for n in link.argnames]
        if "request" in (*info.argnames, *needed) and self._definitions(_TMP_PATH):
            # Otherwise forked ranks that call getfixturevalue would each get another folder.
            self.add(plan, _TMP_PATH, is_dynamic=True)
        return plan

    def add(self, plan: FixturePlan, name: str, is_dynamic: bool = False) -> None:
        """Adds a fixture and its dependencies. A dynamic one comes from `getfixturevalue`."""
        if name in {"rank", "world_size", "request", *plan.fixtures, *plan.values}:
            return
        definitions = self._definitions(name)
        count = len(definitions) if name in _PER_RANK else self._count_in_ranks(name)
        if is_dynamic and not definitions:
            pytest.fail(f"fixture {name!r} not found", pytrace=False)
        is_new = is_dynamic and name not in self._item.fixturenames
        if is_new and name != _TMP_PATH and self._must_be_set_up_by_rank(definitions[-1]):
            count = count or 1
        elif not self.is_in_ranks(name):
            ready = self._item.funcargs
            plan.values[name] = ready[name] if name in ready else self._set_up(name, definitions)
            return
        chain = [self._for_ranks(name, definition) for definition in definitions[-count:]]
        plan.fixtures[name] = chain
        if name in self._params:
            plan.params[name] = self._params[name]
        if name in chain[0].argnames:
            plan.values[name] = self._set_up(name, definitions[:-count])
        for fixture in chain:
            for argname in fixture.argnames:
                self.add(plan, argname, is_dynamic)

    def _must_be_set_up_by_rank(self, definition: Any) -> bool:
        """In a fork, pytest would never tear down what it sets up."""
        is_fork = os.getpid() != self._pytest_pid
        return definition.scope == "function" or (is_fork and not definition.cached_result)

    def _set_up(self, name: str, definitions: Sequence[Any]) -> Any:
        """Has pytest set up the last of these definitions, even if another overrides it."""
        request: Any = self._item._request
        known, request._arg2fixturedefs = request._arg2fixturedefs, dict(request._arg2fixturedefs)
        request._arg2fixturedefs[name] = definitions
        try:
            return request.getfixturevalue(name)
        finally:
            request._arg2fixturedefs = known

    def _for_ranks(self, name: str, definition: Any) -> RankFixtureDef:
        function = definition.func
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise InputError(f"the fixture `{name}` runs in each rank, so it cannot be async")
        if name in RANK_FIXTURES and function.__module__.startswith(_PYTESTS_MODULES):
            return RankFixtureDef(RANK_FIXTURES[name], (), False)
        owner = getattr(function, "__self__", None)
        if owner is not None and isinstance(self._item.instance, type(owner)):
            return RankFixtureDef(function.__func__, definition.argnames, True)
        return RankFixtureDef(function, definition.argnames, False)
