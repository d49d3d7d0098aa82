"""A marked test as each rank runs it: its fixtures, its function, and reporting its exceptions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import pdb
import pickle
import sys
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import pytest

from dryrank.pytest_plugin.rank import pickling, rank_events
from dryrank.pytest_plugin.rank.assertion_rewriting import RewrittenModuleFinder
from dryrank.pytest_plugin.rank.fixture_plan import FixturePlan, FixtureSplit
from dryrank.pytest_plugin.rank.fixtures import RankFixtures
from dryrank.pytest_plugin.rank.rank_events import ExceptionReporter
from dryrank.pytest_plugin.rank.unittest_cases import run_test_case
from emulator.comm.host import RankEnded
from emulator.errors import StepLimit
from emulator.hosts.pickling.copies import Copier
from emulator.runtime.seeding import inherited_seeds


@dataclass
class RankTest:
    """The job's function. A rank may be a thread of pytest, a fork of it, or a new interpreter."""

    function: Callable[..., Any]  # takes the instance first, if `is_method`
    is_method: bool
    instance: Any
    argnames: tuple[str, ...]
    plan: FixturePlan
    world: int
    request: Any
    split: FixtureSplit | None  # None in a new interpreter
    pytest_pid: int | None = dataclasses.field(default_factory=os.getpid)
    random_states: dict[str, Any] = dataclasses.field(default_factory=dict)  # seeded by fixtures
    shows_locals: bool = False
    is_traced: bool = False  # rank 0 stops at the test's first line
    post_mortem_rank: int | None = None  # this rank stops at its first exception

    @property
    def __globals__(self) -> dict[str, Any]:
        """The emulator looks here for imported names, such as `sleep`, that it has to patch."""
        return getattr(inspect.unwrap(self.function), "__globals__", {})

    def __reduce__(self) -> tuple[Any, ...]:
        fields = vars(dataclasses.replace(self, split=None, pytest_pid=None))
        parts = self.plan.values | self.plan.params | {"self": self.instance} | self.plan.fixtures
        return _unpickle, (pickling.pack(self.request.node, fields, parts),)

    def __call__(self, rank: int) -> object:
        __tracebackhide__ = True
        is_thread = self.pytest_pid == os.getpid()
        reporter = ExceptionReporter(is_thread, self.shows_locals, rank == self.post_mortem_rank)
        if not is_thread:
            rank_events.forward_warnings()
        with reporter.reporting():
            teardown = contextlib.ExitStack()
            try:
                with reporter.reporting():  # before the teardown, which may never return
                    value = self._run(rank, is_thread, teardown, reporter)
            except RankEnded:
                with contextlib.suppress(Exception, pytest.fail.Exception):
                    teardown.close()
                raise
            finally:
                teardown.close()
        return value

    def _run(
        self,
        rank: int,
        is_thread: bool,
        teardown: contextlib.ExitStack,
        reporter: ExceptionReporter,
    ) -> object:
        __tracebackhide__ = True
        plan, instance = self._copies_for_thread() if is_thread else (self.plan, self.instance)
        inherited_seeds.restore_states(self.random_states)
        known = {"rank": rank, "world_size": self.world}
        add_dynamic = functools.partial(self._add_dynamic_fixture, plan, is_thread)
        fixtures = RankFixtures(plan, known, instance, self.request, teardown, add_dynamic)
        for name in plan.initial_names:
            fixtures.get(name)
        function = self.function.__get__(instance) if self.is_method else self.function
        if self.is_traced and rank == 0:
            function = functools.wraps(function)(functools.partial(pdb.Pdb().runcall, function))
        if isinstance(instance, unittest.TestCase):
            setattr(instance, instance._testMethodName, function)
            run_test_case(instance, reporter)
            return None
        arguments = {name: fixtures.get(name) for name in self.argnames}
        try:
            value = function(**arguments)
        except StepLimit:
            return None
        except SystemExit as exit:
            if exit.code in (None, 0):  # the rank would count as finished
                raise pytest.fail.Exception("the test called sys.exit before its end") from exit
            raise
        if inspect.isawaitable(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
            pytest.fail(f"the test returned {value!r} in place of running it", pytrace=False)
        return value

    @functools.cached_property
    def _class_attributes(self) -> dict[str, Any]:
        """The data that `self` reaches through its class, such as what `setup_class` has set."""
        classes = type(self.instance).__mro__[::-1] if self.instance is not None else ()
        found = {k: v for cls in classes for k, v in vars(cls).items() if not k.startswith("__")}
        return {k: v for k, v in found.items() if not hasattr(type(v), "__get__")}

    @functools.cached_property
    def _copier(self) -> Copier:
        values = [*self.plan.values.values(), *self.plan.params.values()]
        always_copied = [] if self.instance is None else [self.instance, vars(self.instance)]
        if isinstance(self.instance, unittest.TestCase):
            always_copied.append(vars(self.instance)["_cleanups"])
        return Copier([*values, *self._class_attributes.values()], always_copied)

    def _copies_for_thread(self) -> tuple[FixturePlan, Any]:
        """Ranks on threads must not share the fixtures' tensors, nor the test's instance."""
        copy: Callable[[Any], Any] = self._copier.for_one_rank()
        values = {name: _copy(copy, name, value) for name, value in self.plan.values.items()}
        params = {name: _copy(copy, name, value) for name, value in self.plan.params.items()}
        instance = _copy(copy, "self", self.instance)
        for name, value in self._class_attributes.items():
            if (copied := _copy(copy, f"self.{name}", value)) is not value:
                vars(instance).setdefault(name, copied)
        plan = FixturePlan(dict(self.plan.fixtures), values, params, self.plan.initial_names)
        return plan, instance

    def _add_dynamic_fixture(self, plan: FixturePlan, is_thread: bool, name: str) -> None:
        __tracebackhide__ = True
        if self.split is None:
            where = "a rank in another interpreter; make it an argument"
            pytest.fail(f"getfixturevalue({name!r}) cannot be answered in {where}", pytrace=False)
        known = set(plan.values)
        self.split.add(plan, name, is_dynamic=True)
        if is_thread:
            for added in plan.values.keys() - known:
                value = plan.values[added]
                plan.values[added] = _copy(Copier([value]).for_one_rank(), added, value)


def _copy(copy: Callable[[Any], Any], name: str, value: object) -> Any:
    __tracebackhide__ = True
    try:
        return copy(value)
    except Exception as error:
        message = (
            f"`{name}` holds tensors, and cannot be copied for each rank: {error}\n"
            "Make it in a fixture that takes `rank`, or leave out isolation='thread'."
        )
        raise pytest.fail.Exception(message, pytrace=False) from None


def _unpickle(pickled: pickling.PickledTest) -> Callable[[int], object]:
    sys.meta_path.insert(0, RewrittenModuleFinder(pickled.modules))
    try:
        fields, explainers = pickle.loads(pickled.data)
    except BaseException as error:
        return functools.partial(_raise_in_rank, error)  # so the test fails, and is not skipped
    test = RankTest(**fields)
    pickling.restore_pytest_state(pickled, explainers, test.request.config)
    return test


def _raise_in_rank(error: BaseException, rank: int) -> NoReturn:
    ExceptionReporter(is_thread=False, shows_locals=False).report(error)
    raise error
