"""A project that has dryrank installed and does not use it."""

import importlib
import subprocess
import sys

import dryrank
from dryrank.pytest_plugin import _HARDWARE_BACKENDS
from emulator.backends.registry import BACKEND_NAMES


def test_the_plugin_imports_next_to_nothing_and_takes_no_names(script):
    script("world: hello\nsteps: 3\n", "settings.yaml")
    script("NAME = 'ours'", "emulator.py")
    script("import pytest\n@pytest.fixture\ndef rank():\n    return 'captain'", "ranks_plugin.py")
    script(
        """
        import sys, pytest

        @pytest.fixture
        def world_size():
            return "large"

        def test_it(rank, world_size, pytestconfig):
            import emulator
            assert (rank, world_size, emulator.NAME) == ("captain", "large", "ours")
            assert pytestconfig.pluginmanager.has_plugin("dryrank")
            assert not {"torch", "numpy", "simpy", "pydantic", "ruamel"} & sys.modules.keys()
            ours = [name for name in sys.modules if name.startswith(("dryrank", "hwmode"))]
            plugin = "dryrank.pytest_plugin"
            small = [f"{plugin}.failure_notes", f"{plugin}.file_detection"]
            assert sorted(ours) == ["dryrank", plugin, *small]
        """,
        "test_ours.py",
    )
    plugins = ["-pranks_plugin", "-pno:hypothesispytest"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins], capture_output=True, text=True
    )
    assert (done.returncode, "collected 1 item" in done.stdout) == (0, True), done.stdout


def test_there_is_a_hardware_option_for_every_backend():
    assert sorted(_HARDWARE_BACKENDS) == sorted(BACKEND_NAMES)


def test_rank_says_what_it_needs(session):
    importlib.import_module("dryrank.pytest_plugin.rank")  # as an earlier session would have
    ran = session("del pytestmark\ndef test_it(rank): ...")
    assert ran.text("test_it") == "`rank` needs @pytest.mark.ranks(N) on the test"


def test_every_exported_name_is_there_when_asked_for():
    assert [getattr(dryrank, name).__name__ for name in dryrank.__all__] == dryrank.__all__
    assert not hasattr(dryrank, "trace_of")
