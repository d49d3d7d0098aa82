"""Sending a test to another interpreter: a real rank's, or an emulated one's that cannot be a fork.

The test's module is imported anew there and given its present state. Its arguments are pickled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import logging
import operator
import pickle
import sys
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import pytest
from _pytest.assertion import util as assertions

from dryrank.pytest_plugin.rank import assertion_rewriting, rank_events
from dryrank.pytest_plugin.rank.body import Body
from dryrank.pytest_plugin.rank.pytest_proxies import FarConfig, FarNode, FarRequest, picklable
from emulator.errors import InputError
from emulator.hosts.pickling import functions, module_state


class Luggage(NamedTuple):
    modules: dict[str, assertion_rewriting.Source]
    body: bytes  # with the state of the modules, and how pytest explains assertions
    warning_filters: list[bytes]
    log_level: int
    captures_logs: bool


def pack(body: Body) -> Luggage:
    item, menu = body.request.node, body.menu
    stand_in = functools.partial(_stand_in, item, FarConfig(item.config))
    fields = vars(dataclasses.replace(body, division=None, home=None))
    hooks = item.ihook.pytest_assertrepr_compare.get_hookimpls()[::-1]
    explainers = [(functions.dumps(it.function), it.argnames) for it in hooks if _is_plain(it)]
    try:
        data = module_state.dumps((fields, explainers), stand_in)
    except InputError:
        raise
    except Exception as error:
        parts = menu.values | menu.params | {"self": body.instance} | menu.recipes
        culprit = next(
            (name for name, it in parts.items() if not picklable(it, stand_in)), item.name
        )
        remedy = "A fixture that takes `rank` is made there, and need not be pickled"
        raise InputError(f"`{culprit}` cannot be pickled: {error}. {remedy}") from None
    filters = [functions.dumps(each) for each in filter(picklable, warnings.filters)]
    logs = logging.getLogger().level, bool(rank_events.pytests_handlers())
    return Luggage(assertion_rewriting.rewritten_modules(), data, filters, *logs)


def _is_plain(hook: Any) -> bool:
    return inspect.isfunction(hook.function) and not inspect.isgeneratorfunction(hook.function)


class _Wrapped(NamedTuple):
    """pickle cannot find a fixture's function, since pytest has put a wrapper in its place."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (self.module, self.name)


def _unwrap(module: str, name: str) -> object:
    return operator.attrgetter(f"{name}.__wrapped__")(importlib.import_module(module))


def _stand_in(item: pytest.Function, config: FarConfig, value: Any) -> object:
    """Wherever it is met: a fixture may return a closure that holds its `request`."""
    if value is item.config:
        return config
    if value is item:
        return FarNode(item)
    if issubclass(type(value), pytest.FixtureRequest):
        return FarRequest(value)
    if type(value) is FunctionType and value.__module__ in sys.modules:
        with contextlib.suppress(AttributeError):
            if _unwrap(value.__module__, value.__qualname__) is value:
                return _Wrapped(value.__module__, value.__qualname__)
    return None


def unpack(luggage: Luggage) -> Callable[[int], object]:
    assertion_rewriting.import_as_pytest_did(luggage.modules)
    try:
        fields, explainers = pickle.loads(luggage.body)
    except BaseException as error:
        return functools.partial(_fail, error)  # as the test's failure, not the machine's
    body = Body(**fields)
    assertions._reprcompare = functools.partial(_explain, explainers, body.request.config)
    logging.getLogger().setLevel(luggage.log_level)
    if luggage.captures_logs:
        logging.getLogger().addHandler(rank_events.LogForwarder())
    warnings.resetwarnings()
    for packed in luggage.warning_filters:
        warnings.filters.append(pickle.loads(packed))  # type: ignore[attr-defined]
    return body


def _fail(error: BaseException, rank: int) -> NoReturn:
    rank_events.Post(is_at_home=False, shows_locals=False).report(error)
    raise error


def _explain(
    explainers: list[tuple[bytes, tuple[str, ...]]],
    config: FarConfig,
    op: str,
    left: object,
    right: object,
) -> str | None:
    """As pytest does with the answers to `pytest_assertrepr_compare`."""
    given = {"config": config, "op": op, "left": left, "right": right}
    for packed, names in explainers:
        if lines := pickle.loads(packed)(*(given[name] for name in names)):
            return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")
    return None
