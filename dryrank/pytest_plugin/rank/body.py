"""A marked test as each rank runs it: its fixtures, its function, and word of how that went."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import pdb
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from dryrank.pytest_plugin.rank import rank_events
from dryrank.pytest_plugin.rank.fixture_plan import Division, Menu
from dryrank.pytest_plugin.rank.fixtures import RankFixtures
from emulator.comm.host import RankEnded
from emulator.hosts.pickling.copies import Copier
from emulator.runtime import inherited_seeds


@dataclass
class Body:
    function: Callable[..., Any]  # takes the instance first, if `is_a_method`
    is_a_method: bool
    instance: Any
    argnames: tuple[str, ...]
    menu: Menu
    world: int
    request: Any
    division: Division | None  # only where the pytest process, or a fork of it, is at hand
    home: int | None = dataclasses.field(default_factory=os.getpid)
    random_states: dict[str, Any] = dataclasses.field(default_factory=dict)  # seeded by fixtures
    shows_locals: bool = False
    is_traced: bool = False  # rank 0 stops at the test's first line
    post_mortem_on: int | None = None  # this rank stops at its first exception

    @property
    def __globals__(self) -> dict[str, Any]:
        """Where the emulator looks for names such as `sleep`, that stand for what it replaces."""
        return getattr(inspect.unwrap(self.function), "__globals__", {})

    def __reduce__(self) -> tuple[Any, ...]:
        from dryrank.pytest_plugin.rank import pickling

        return pickling.unpack, (pickling.pack(self),)

    def __call__(self, rank: int) -> object:
        __tracebackhide__ = True
        is_at_home = self.home == os.getpid()
        post = rank_events.Post(is_at_home, self.shows_locals, rank == self.post_mortem_on)
        if not is_at_home:
            rank_events.forward_warnings()
        with post.reporting():
            teardown = contextlib.ExitStack()
            try:
                with post.reporting():
                    value = self._run(rank, is_at_home, teardown, post)
            except RankEnded:
                with contextlib.suppress(Exception, pytest.fail.Exception):
                    teardown.close()
                raise
            finally:
                teardown.close()
        return value

    def _run(
        self, rank: int, is_at_home: bool, teardown: contextlib.ExitStack, post: rank_events.Post
    ) -> object:
        __tracebackhide__ = True
        menu, instance = self._own_copies() if is_at_home else (self.menu, self.instance)
        inherited_seeds.take_up(self.random_states)
        given = {"rank": rank, "world_size": self.world}
        late = functools.partial(self._order_late, menu, is_at_home)
        fixtures = RankFixtures(menu, given, instance, self.request, teardown, late)
        for name in menu.first:
            fixtures.get(name)
        function = self.function.__get__(instance) if self.is_a_method else self.function
        if self.is_traced and rank == 0:
            function = _traced(function)
        if isinstance(instance, unittest.TestCase):
            setattr(instance, instance._testMethodName, function)
            _run_case(instance, post)
            return None
        arguments = {name: fixtures.get(name) for name in self.argnames}
        try:
            value = function(**arguments)
        except SystemExit as exit:
            if exit.code in (None, 0):  # the rank would count as finished
                raise pytest.fail.Exception("the test called sys.exit before its end") from exit
            raise
        if inspect.isawaitable(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
            pytest.fail(f"the test returned {value!r} in place of running it", pytrace=False)
        return value

    @functools.cached_property
    def _of_the_class(self) -> dict[str, Any]:
        """What `self` reaches through its class, as `setup_class` leaves it."""
        classes = type(self.instance).__mro__[::-1] if self.instance is not None else ()
        found = {k: v for each in classes for k, v in vars(each).items() if not k.startswith("__")}
        return {k: v for k, v in found.items() if not hasattr(type(v), "__get__")}

    @functools.cached_property
    def _copier(self) -> Copier:
        values = [*self.menu.values.values(), *self.menu.params.values()]
        own = [] if self.instance is None else [self.instance, vars(self.instance)]
        own += (
            [vars(self.instance)["_cleanups"]]
            if isinstance(self.instance, unittest.TestCase)
            else []
        )
        return Copier([*values, *self._of_the_class.values()], own)

    def _own_copies(self) -> tuple[Menu, Any]:
        copy: Callable[[Any], Any] = self._copier.for_one_rank()
        values, params = (
            {name: _copied(copy, name, value) for name, value in each.items()}
            for each in (self.menu.values, self.menu.params)
        )
        instance = _copied(copy, "self", self.instance)
        for name, value in self._of_the_class.items():
            if (own := _copied(copy, f"self.{name}", value)) is not value:
                vars(instance).setdefault(name, own)
        return Menu(dict(self.menu.recipes), values, params, self.menu.first), instance

    def _order_late(self, menu: Menu, is_at_home: bool, name: str) -> None:
        __tracebackhide__ = True
        if self.division is None:
            where = "a rank in another interpreter; make it an argument"
            pytest.fail(f"getfixturevalue({name!r}) cannot be answered in {where}", pytrace=False)
        known = set(menu.values)
        self.division.add(menu, name, is_late=True)
        for new in menu.values.keys() - known if is_at_home else ():
            value = menu.values[new]
            menu.values[new] = _copied(Copier([value]).for_one_rank(), new, value)


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(functools.partial(pdb.Pdb().runcall, function))


def _copied(copy: Callable[[Any], Any], name: str, value: object) -> Any:
    __tracebackhide__ = True
    try:
        return copy(value)
    except Exception as error:
        message = (
            f"`{name}` holds tensors, and cannot be copied for each rank: {error}\n"
            "Make it in a fixture that takes `rank`, or leave out isolation='thread'."
        )
        raise pytest.fail.Exception(message, pytrace=False) from None


class _CaseResult(unittest.TestResult):
    """Keeps the exceptions themselves, and not their text."""

    def __init__(self, post: rank_events.Post) -> None:
        super().__init__()
        self.raised: list[BaseException] = []
        self._post = post

    def _add(self, error: BaseException) -> None:
        self._post.report(error)  # now, since tearDown may never return
        self.raised.append(error)

    def addError(self, test: object, err: Any) -> None:
        self._add(err[1])

    addFailure = addError

    def addSubTest(self, test: object, subtest: object, err: Any) -> None:
        if err is not None:
            self._add(err[1])

    def addSkip(self, test: object, reason: str) -> None:
        self._add(pytest.skip.Exception(reason, _use_item_location=True))

    def addExpectedFailure(self, test: object, err: object) -> None:
        self._add(pytest.xfail.Exception("expected failure"))


def _run_case(case: unittest.TestCase, post: rank_events.Post) -> None:
    """With its setUp, tearDown and clean-ups."""
    __tracebackhide__ = True
    case.run(result := _CaseResult(post))
    if result.raised:
        raise next((it for it in result.raised if isinstance(it, RankEnded)), result.raised[-1])
