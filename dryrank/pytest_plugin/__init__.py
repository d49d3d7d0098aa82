"""The pytest plugin. pytest loads it in every project, so it imports next to nothing.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from dryrank.pytest_plugin.failure_notes import move_notes_to
from dryrank.pytest_plugin.file_detection import SUFFIXES, is_replay, is_scenario

if TYPE_CHECKING:
    from dryrank.result import Result

# The registry of backends is not imported here, since a project may have its own `emulator`.
_HARDWARE_BACKENDS = ("gloo", "nccl", "nccl2", "nccl-lazy", "nccl-legacy", "ucc")
_MARKER = (
    "ranks(N, backend=None, faults=(), seeds=1, expect='ok', isolation='process', ...): "
    "run the test's body on N emulated ranks, with the fixtures `rank` and `world_size`"
)


def _positive_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"takes a positive number of seconds, not {text!r}")


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    option = parser.getgroup("dryrank", "distributed tests on emulated ranks").addoption
    option("--dryrank", action="store_true", help="also emulate tests that spawn their own ranks")
    option("--dryrank-seed", type=int, metavar="N", help="the seed of every run (default: 0)")
    option("--dryrank-seeds", type=int, metavar="N", help="explore N schedules of each test")
    option(
        "--dryrank-replay",
        metavar="FILE",
        help="run the test that this file is of, on its schedule",
    )
    option(
        "--dryrank-gpus",
        type=int,
        metavar="N",
        help="virtual GPUs (default: one for each marked rank, and 4 for tests that spawn)",
    )
    option(
        "--dryrank-wall-limit",
        type=_positive_seconds,
        metavar="SECONDS",
        help="with --dryrank, how long a spawned rank may run without communicating",
    )
    # One flag for each backend: an option with an optional value would swallow the path after it.
    for backend in ("", *_HARDWARE_BACKENDS):
        option(
            f"--dryrank-hardware={backend}".rstrip("="),
            action="store_const",
            dest="dryrank_hardware",
            const=backend,
            help=f"likewise, with {backend} in place of their own backend"
            if backend
            else "run marked tests and scenarios on real process groups",
        )
    option("--dryrank-share-gpus", action="store_true", help="put several real ranks on one GPU")
    # pytest would compile every module of a plugin's distribution anew, to rewrite assertions.
    to_rewrite: set[str] = getattr(pluginmanager.rewrite_hook, "_must_rewrite", set())
    to_rewrite.difference_update(("dryrank", "emulator", "hwmode"))


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Emulation starts this early because a conftest.py may already ask for GPUs."""
    _register_spawning_plugin(early_config, early_config.known_args_namespace)


def _register_spawning_plugin(config: pytest.Config, option: argparse.Namespace) -> None:
    is_wanted = option.dryrank and option.dryrank_hardware is None
    if is_wanted and not config.pluginmanager.has_plugin("dryrank-spawning"):
        from dryrank.pytest_plugin.name_clash import exit_on_name_clash

        exit_on_name_clash()
        from dryrank.pytest_plugin.spawning import SpawningPlugin

        plugin = SpawningPlugin(option.dryrank_seed, option.dryrank_gpus, option.dryrank_wall_limit)
        config.add_cleanup(plugin.close)
        config.pluginmanager.register(plugin, "dryrank-spawning")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if (seeds := config.getoption("dryrank_seeds")) is not None and seeds < 1:
        raise pytest.UsageError(f"--dryrank-seeds takes a number from 1, not {seeds}")
    _register_spawning_plugin(config, config.option)


@pytest.hookimpl(hookwrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
    outcome = yield
    if file_path.suffix.lower() not in SUFFIXES or outcome.excinfo or outcome.get_result():
        return
    if is_replay(file_path, is_named=parent.session.isinitpath(file_path)):
        from dryrank.pytest_plugin.file_tests import ReplayFile

        outcome.force_result([ReplayFile.from_parent(parent, path=file_path)])
    elif parent.session.isinitpath(file_path) or is_scenario(file_path):
        from dryrank.pytest_plugin.file_tests import ScenarioFile

        outcome.force_result([ScenarioFile.from_parent(parent, path=file_path)])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("dryrank_replay") is not None:
        from dryrank.pytest_plugin.name_clash import exit_on_name_clash

        exit_on_name_clash()
        from dryrank.pytest_plugin.exploring import select_replayed_test

        select_replayed_test(config, items)


def pytest_runtest_setup(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if isinstance(item, pytest.Function) and item.get_closest_marker("ranks"):
        from dryrank.pytest_plugin.name_clash import fail_on_name_clash

        fail_on_name_clash()
        from dryrank.pytest_plugin.marked_test import prepare_marked_test

        prepare_marked_test(item)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if outcome.excinfo is None and (report := outcome.get_result()).failed:
        move_notes_to(report, item)


@pytest.fixture(name="rank")  # a function named `rank` would be replaced by the subpackage
def rank_fixture(request: pytest.FixtureRequest) -> Any:
    """This rank's number, in a test marked `ranks`. A fixture that takes it runs in each rank."""
    return _from_another_plugin(request, "rank")


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> Any:
    """The number of ranks, in a test marked `ranks`."""
    if not request.node.get_closest_marker("ranks"):
        return _from_another_plugin(request, "world_size")
    from dryrank.pytest_plugin.marker import read_marker

    return read_marker(request.node).world


def _from_another_plugin(request: pytest.FixtureRequest, name: str) -> Any:
    """Outside the ranks, these fixtures defer to any other plugin's fixture of the same name."""
    try:
        return request.getfixturevalue(name)
    except pytest.FixtureLookupError as error:
        if error.argname != name:
            raise
    if request.node.get_closest_marker("ranks"):
        pytest.fail(f"`{name}` must be an argument of the fixture that uses it", pytrace=False)
    pytest.fail(f"`{name}` needs @pytest.mark.ranks(N) on the test", pytrace=False)


@pytest.fixture
def dryrank_run(request: pytest.FixtureRequest) -> Callable[..., Result]:
    """`dryrank.run`, with the --dryrank options. If the test fails, the diagnosis is shown."""
    from dryrank.pytest_plugin.name_clash import fail_on_name_clash

    fail_on_name_clash()
    from dryrank.pytest_plugin.runner import SessionRunner

    runner = SessionRunner.of(request.config)
    return lambda *args, **options: runner.run_for_fixture(request.node, *args, **options)
