"""Sending a test to a new interpreter: a real rank's, or an emulated one's that cannot be a fork.

The test's module is imported anew there and given its present state. Its arguments are pickled.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import logging
import operator
import pickle
import sys
import warnings
from types import FunctionType
from typing import Any, NamedTuple

import pytest
from _pytest.assertion import util as assertions

from dryrank.pytest_plugin.rank import assertion_rewriting, rank_events
from dryrank.pytest_plugin.rank.pytest_proxies import (
    ConfigProxy,
    NodeProxy,
    RequestProxy,
    is_picklable,
)
from emulator.errors import InputError
from emulator.hosts.pickling import functions, module_state

# A pickled implementation of `pytest_assertrepr_compare`, and the names of its arguments.
Explainer = tuple[bytes, tuple[str, ...]]


class PickledTest(NamedTuple):
    modules: dict[str, assertion_rewriting.ModuleSource]
    data: bytes  # the test's fields and the Explainers, with the state of the user's modules
    warning_filters: list[bytes]
    log_level: int
    captures_logs: bool


def pack(item: pytest.Function, fields: dict[str, Any], parts: dict[str, Any]) -> PickledTest:
    """`parts` are the user's values within `fields`, by name, for saying which one fails."""
    stand_in = functools.partial(_stand_in, item, ConfigProxy(item.config))
    explainers = [
        (functions.dumps(hook.function), hook.argnames)
        for hook in reversed(item.ihook.pytest_assertrepr_compare.get_hookimpls())
        if inspect.isfunction(hook.function) and not inspect.isgeneratorfunction(hook.function)
    ]
    try:
        data = module_state.dumps((fields, explainers), stand_in)
    except InputError:
        raise
    except Exception as error:
        culprits = (name for name, value in parts.items() if not is_picklable(value, stand_in))
        culprit = next(culprits, item.name)
        remedy = "A fixture that takes `rank` is made there, and need not be pickled"
        raise InputError(f"`{culprit}` cannot be pickled: {error}. {remedy}") from None
    filters = [functions.dumps(entry) for entry in filter(is_picklable, warnings.filters)]
    level, captures_logs = logging.getLogger().level, bool(rank_events.pytest_log_handlers())
    return PickledTest(assertion_rewriting.rewritten_modules(), data, filters, level, captures_logs)


class _FixtureFunction(NamedTuple):
    """pickle cannot find a fixture's function, since pytest has put a wrapper in its place."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (self.module, self.name)


def _unwrap(module: str, name: str) -> object:
    return operator.attrgetter(f"{name}.__wrapped__")(importlib.import_module(module))


def _stand_in(item: pytest.Function, config: ConfigProxy, value: Any) -> object:
    """Replaces pytest's objects at any depth, since a closure may hold a fixture's `request`."""
    if value is item.config:
        return config
    if value is item:
        return NodeProxy(item)
    if issubclass(type(value), pytest.FixtureRequest):
        return RequestProxy(value)
    if type(value) is FunctionType and value.__module__ in sys.modules:
        with contextlib.suppress(AttributeError):
            if _unwrap(value.__module__, value.__qualname__) is value:
                return _FixtureFunction(value.__module__, value.__qualname__)
    return None


def restore_pytest_state(
    pickled: PickledTest, explainers: list[Explainer], config: ConfigProxy
) -> None:
    """Gives this interpreter pytest's assertion messages, log capture and warning filters."""
    assertions._reprcompare = functools.partial(_explain, explainers, config)
    logging.getLogger().setLevel(pickled.log_level)
    if pickled.captures_logs:
        logging.getLogger().addHandler(rank_events.LogForwarder())
    warnings.resetwarnings()
    for entry in pickled.warning_filters:
        warnings.filters.append(pickle.loads(entry))  # type: ignore[attr-defined]


def _explain(
    explainers: list[Explainer], config: ConfigProxy, op: str, left: object, right: object
) -> str | None:
    """Formats the first answer to `pytest_assertrepr_compare`, as pytest does."""
    arguments = {"config": config, "op": op, "left": left, "right": right}
    for function, names in explainers:
        if lines := pickle.loads(function)(*(arguments[name] for name in names)):
            return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")
    return None
