"""Which of a test's fixtures run inside each rank, and what they need from the pytest process."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from emulator.errors import InputError

# They act on the code that uses them, so a rank gets its own. A fixture of the pytest process
# that takes one of these gets the ordinary one, and is not drawn into the ranks by that.
ONE_FOR_EACH = frozenset(
    {"monkeypatch", "mocker", "recwarn", "caplog", "subtests", "record_property"}
    | {"capsys", "capsysbinary", "capteesys", "capfd", "capfdbinary"}
)
_FOLDER = "tmp_path"


@dataclass(frozen=True)
class Recipe:
    """A fixture's definition, for a rank to follow."""

    function: Callable[..., Any]
    needs: tuple[str, ...]
    is_a_method: bool  # of the test's instance


@dataclass
class Menu:
    """All that a rank needs to give a test its arguments."""

    # By name; each overrides the one before it, and the first overrides what is in `values`.
    recipes: dict[str, list[Recipe]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # from the pytest process
    params: dict[str, Any] = field(default_factory=dict)  # each recipe's `request.param`
    first: list[str] = field(default_factory=list)  # what the test asks for, autouse included


class Division:
    """Of a test's fixtures, between the pytest process and the ranks."""

    def __init__(self, item: pytest.Function, world: int) -> None:
        self._item, self._home = item, os.getpid()
        self._params: dict[str, Any] = getattr(getattr(item, "callspec", None), "params", {})
        if "rank" in self._params:
            raise InputError("`rank` cannot be a parameter: the test runs on every rank at once")
        if (size := self._params.get("world_size", world)) != world:
            raise InputError(f"the parameter `world_size` is {size!r}, but there are {world} ranks")
        # A project's own `world_size` does not know of the marker, so each rank is told instead.
        sizes = [it.func.__module__ for it in self._definitions("world_size")]
        is_ours = sizes[-1:] == ["dryrank.pytest_plugin"] or "world_size" in self._params
        self._given = {"rank"} if is_ours else {"rank", "world_size"}
        self._counts: dict[str, int] = dict.fromkeys(self._given, 1)

    def _definitions(self, name: str) -> Sequence[Any]:
        if (known := self._item._fixtureinfo.name2fixturedefs.get(name)) is not None:
            return known
        where: Any = self._item if pytest.version_tuple >= (8, 1) else self._item.nodeid
        return self._item.session._fixturemanager.getfixturedefs(name, where) or ()

    def _count_in_ranks(self, name: str) -> int:
        """How many of the last definitions of this name depend on the rank."""
        if name not in self._counts:
            self._counts[name] = count = 0  # for now, which ends a cycle; pytest reports those
            for definition in self._definitions(name):
                needs = map(self._count_in_ranks, set(definition.argnames) - {name})
                is_drawn_in = any(needs) or (count and name in definition.argnames)
                count = count + 1 if is_drawn_in and definition.scope == "function" else 0
            self._counts[name] = count
        return self._counts[name]

    def is_in_ranks(self, name: str) -> bool:
        is_own = name in ONE_FOR_EACH and name not in self._params and self._definitions(name)
        return bool(is_own or self._count_in_ranks(name))

    def menu(self) -> Menu:
        """Once the pytest process has set up its share."""
        menu = Menu(first=[n for n in self._item._fixtureinfo.initialnames if self.is_in_ranks(n)])
        for name in (*menu.first, *self._item._fixtureinfo.argnames):
            self.add(menu, name)
        needs = [it for recipes in menu.recipes.values() for each in recipes for it in each.needs]
        if "request" in (*self._item._fixtureinfo.argnames, *needs) and self._definitions(_FOLDER):
            # Ranks in processes that asked for it on the way would each get another folder.
            self.add(menu, _FOLDER, is_late=True)
        return menu

    def add(self, menu: Menu, name: str, is_late: bool = False) -> None:
        """A fixture that a rank asks for on the way `is_late`: it is set up there, if it can be."""
        if name in {"rank", "world_size", "request", *menu.recipes, *menu.values}:
            return
        definitions = self._definitions(name)
        count = len(definitions) if name in ONE_FOR_EACH else self._count_in_ranks(name)
        if is_late and not definitions:
            pytest.fail(f"fixture {name!r} not found", pytrace=False)
        is_new = is_late and name not in self._item.fixturenames
        if is_new and name != _FOLDER and self._is_for_the_rank_to_set_up(definitions[-1]):
            count = count or 1
        elif not self.is_in_ranks(name):
            funcargs = self._item.funcargs
            is_there = name in funcargs
            menu.values[name] = funcargs[name] if is_there else self._value(name, definitions)
            return
        own = menu.recipes[name] = [self._recipe(name, it) for it in definitions[-count:]]
        if name in self._params:
            menu.params[name] = self._params[name]
        if name in own[0].needs:
            menu.values[name] = self._value(name, definitions[:-count])
        for needed in (needed for recipe in own for needed in recipe.needs):
            self.add(menu, needed, is_late)

    def _is_for_the_rank_to_set_up(self, definition: Any) -> bool:
        """In a fork, pytest would never tear down what it sets up."""
        is_in_a_fork = os.getpid() != self._home
        return definition.scope == "function" or (is_in_a_fork and not definition.cached_result)

    def _value(self, name: str, definitions: Sequence[Any]) -> Any:
        """By the last of these definitions, which need not be the last of all."""
        request: Any = self._item._request
        known, request._arg2fixturedefs = request._arg2fixturedefs, dict(request._arg2fixturedefs)
        request._arg2fixturedefs[name] = definitions
        try:
            return request.getfixturevalue(name)
        finally:
            request._arg2fixturedefs = known

    def _recipe(self, name: str, definition: Any) -> Recipe:
        function = definition.func
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise InputError(f"the fixture `{name}` runs in each rank, so it cannot be async")
        if name in ONE_FOR_EACH and function.__module__.startswith(("_pytest.", "pytest_subtests")):
            from dryrank.pytest_plugin.rank.capture import STAND_INS

            if name in STAND_INS:
                return Recipe(STAND_INS[name], (), False)
        owner = getattr(function, "__self__", None)
        if owner is not None and isinstance(self._item.instance, type(owner)):
            return Recipe(function.__func__, definition.argnames, True)
        return Recipe(function, definition.argnames, False)
