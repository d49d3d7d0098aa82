import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dryrank import pytest_plugin
from emulator.backends import registry, versions
from emulator.backends.registry import (
    BACKEND_NAMES,
    BACKENDS,
    DEFAULT_BACKEND,
    backend_named,
    traits_of,
)


def test_every_folder_is_a_backend_of_that_name():
    folders = Path(registry.__file__).parent.glob("*/__init__.py")
    assert [backend.traits.name for backend in BACKENDS] == sorted(it.parent.name for it in folders)
    assert [backend for backend in BACKENDS if backend.traits.is_default] == [DEFAULT_BACKEND]


@pytest.mark.parametrize("traits", [it.traits for it in BACKENDS], ids=lambda it: it.name)
def test_a_backend_is_found_by_any_of_its_names_and_refers_to_real_backends(traits):
    assert all(traits_of(name) is backend_named(name).traits is traits for name in traits.names)
    assert backend_named(traits.cost_model).traits.uses_sockets == traits.uses_sockets
    assert backend_named(traits.recorder).traits.records_messages == traits.records_messages


def test_other_names_have_no_traits():
    assert traits_of(None) is traits_of("mpi") is None


@pytest.mark.parametrize(("name", "tag"), [("gloo", 70_000), ("nccl", 0), ("ucc", 4464)])
def test_a_backend_compares_as_much_of_a_tag_as_it_sends(name, tag):
    assert traits_of(name).tag_on_the_wire(70_000) == tag


@pytest.mark.parametrize(
    ("version", "name", "reason"),
    [
        ("2.13.0", "nccl", None),
        ("2.13.0", "nccl2", "the name came with torch 2.14"),
        ("2.15.1", "nccl-legacy", None),
        ("2.16.0", "nccl-legacy", "torch 2.16 dropped it"),
    ],
)
def test_an_alias_exists_only_in_some_releases(monkeypatch, version, name, reason):
    monkeypatch.setattr(versions, "installed", lambda: version)
    expected = reason and f"torch {version} has no backend {name!r}: {reason}. Use 'nccl'"
    assert versions.lack_of(name) == expected


def test_the_registry_imports_neither_numpy_nor_torch():
    code = "import sys, emulator.backends.registry; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def names_in(source):
    """The lines that test for a backend by its name, or that list backends by their names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            suspects = [node.left, *node.comparators]
        elif isinstance(node, ast.Tuple | ast.List | ast.Set):
            suspects = node.elts
        elif isinstance(node, ast.Dict):
            suspects = node.keys
        elif isinstance(node, ast.MatchValue):
            suspects = [node.value]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("swith"):
            suspects = node.args
        else:
            continue
        for it in suspects:
            is_literal = isinstance(it, ast.Constant) and str(it.value).strip(":") in BACKEND_NAMES
            is_looked_up = isinstance(node, ast.Compare) and re.search(
                r"(TRAITS|BACKEND\.traits)\.name$", ast.unparse(it)
            )
            if is_literal or is_looked_up:
                yield it.lineno


@pytest.mark.parametrize(
    "source",
    [
        'group.backend == "gloo"',
        'name in ("nccl2", "x")',
        'hints = {"ucc": 1}',
        'name.startswith("nccl:")',
        "job.backend != nccl.TRAITS.name",
        'match name:\n case "nccl": pass',
    ],
)
def test_a_comparison_of_names_is_recognized(source):
    assert list(names_in(source))


def test_no_source_outside_the_backends_compares_a_backends_name():
    root = Path(registry.__file__).parents[2]
    files = {it for top in ("dryrank", "emulator", "hwmode") for it in (root / top).rglob("*.py")}
    # The pytest plugin cannot import the registry. Its own tests hold its list to the registry.
    files -= {*(root / "emulator/backends").rglob("*.py"), Path(pytest_plugin.__file__)}
    assert len(files) > 100
    assert [f"{it}:{line}" for it in sorted(files) for line in names_in(it.read_text())] == []
